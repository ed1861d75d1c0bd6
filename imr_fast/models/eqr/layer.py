"""One layer of EqR's shared network."""

import math

import torch
from torch import Tensor, nn

from imr_fast.errors import InputError
from imr_fast.kernels.attention.reference import rotation_table
from imr_fast.kernels.eqr.reference import layer
from imr_fast.kernels.noise import truncate
from imr_fast.models.eqr.config import EqRConfig


def random_matrix(rows: int, columns: int, deviation: float) -> Tensor:
    empty = torch.empty(rows, columns)
    # `load` builds on the meta device, where the first arithmetic costs seconds of imports.
    return empty if empty.is_meta else truncate(empty.normal_()) * deviation


def matrix(outputs: int, inputs: int) -> nn.Parameter:
    return nn.Parameter(random_matrix(outputs, inputs, inputs**-0.5))


class Layer(nn.Module):
    """Attention or a swiglu across the positions, and then a swiglu along the channels."""

    def __init__(self, config: EqRConfig) -> None:
        super().__init__()
        self._config, width = config, config.width
        if config.mixing == "attention":  # qkv, and the output matrix
            self.mix_in, self.mix_out = matrix(3 * width, width), matrix(width, width)
        else:  # a swiglu over positions
            positions = (config.cells or 0) + config.prefix
            inner = config.position_inner or config.inner(positions)
            self.mix_in, self.mix_out = matrix(2 * inner, positions), matrix(positions, inner)
        inner = config.channel_inner or config.inner(width)
        self.gate_up, self.down = matrix(2 * inner, width), matrix(width, inner)

    @property
    def weights(self) -> list[Tensor]:
        """As the fused kernels take them."""
        return [self.mix_in, self.mix_out, self.gate_up, self.down]

    def forward(self, h: Tensor) -> Tensor:
        """(batch, positions, width) to the same, in plain PyTorch."""
        config = self._config
        return layer(h, self.weights, config.attention_heads, rotation_for(config, h), config.eps)


def rotation_for(config: EqRConfig, h: Tensor) -> Tensor | None:
    """RoPE's table for the positions of h."""
    if not (config.attention_heads and config.rope_base):
        return None
    cells, size = h.shape[1], config.width // config.heads
    if not config.rope_2d:
        return rotation_table(cells, size, config.rope_base, h)
    columns = config.grid_width or math.isqrt(cells)
    if cells % columns or not (config.grid_width or columns**2 == cells):
        raise InputError(f"2-D RoPE needs a whole grid, and {cells} cells are none; set grid_width")
    rows, across = (
        rotation_table(n, size // 2, config.rope_base, h) for n in (cells // columns, columns)
    )
    return torch.cat([rows.repeat_interleave(columns, 1), across.repeat(1, cells // columns, 1)], 2)
