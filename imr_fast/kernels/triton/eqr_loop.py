"""EqR's steps without gradient: at most 3 launches a layer for the mixer, and 4 for attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from imr_fast.kernels.eqr.loops import InPlaceLoop
from imr_fast.kernels.eqr.padding import attention_weights, padded_rotation
from imr_fast.kernels.eqr.reference import Network, Pair
from imr_fast.kernels.graphs import Replayed
from imr_fast.kernels.triton import attention, launch, qkv, swiglu, tiles

NARROW = 128  # the longest line whose swiglu is one kernel

# The arguments of damping.finish_update, from `h` to `noise`; and their absence.
Ending = tuple[Any, ...]
NO_ENDING: Ending = (*[None] * 7, 0.0, 0.0)
SubLayer = Callable[[Ending], None]


class TritonLoop(InPlaceLoop):
    """Weights are packed and buffers allocated once. After that a step only launches."""

    def __init__(self, network: Network, state: Pair, depth: int = 0) -> None:
        super().__init__(network, state, depth)
        high, low = self.state
        self._x = low + (high + network.injected)  # each update leaves the next one's input here
        # A row of four for each internal update keeps every pointer aligned alike.
        self._streams = torch.full(
            (network.low_updates + 1, 4), self.first_stream(depth), device=high.device
        )
        self._graphs = {average: Replayed(high.device) for average in (False, True)}
        self._buffers: dict[tuple[str, int, int], Tensor] = {}
        self._sublayers: list[SubLayer] = []
        width = high.shape[-1]
        for layer in network.layers:
            mix_in, mix_out, gate_up, down = (weight.detach().to(high.dtype) for weight in layer)
            if network.heads:
                self._sublayers.append(self._attention(mix_in, mix_out))
            else:
                self._sublayers.append(self._swiglu(mix_in, mix_out, width, two_launches=False))
            spare_launch = not network.heads
            self._sublayers.append(self._swiglu(gate_up, down, 1, two_launches=spare_launch))

    def run(self, steps: int, total: Tensor | None) -> None:
        self._graphs[total is not None].run(partial(self.step, total), steps)

    def step(self, total: Tensor | None) -> None:
        """One recurrent update. Nothing that it passes to a kernel changes with depth."""
        net, (high, low) = self.network, self.state
        last = net.low_updates
        for j in range(last + 1):
            h, other = (high, low) if j == last else (low, high)
            injected = None if j + 1 == last else net.injected  # for the update that follows
            streams = self._streams[j], self._streams[(j + 1) % (last + 1)]
            ending = (h, other, injected, total if j == last else None, self.seeds, *streams)
            for sublayer in self._sublayers[:-1]:
                sublayer(NO_ENDING)
            self._sublayers[-1]((*ending, net.damping, net.noise.scale))

    def _buffer(self, name: str, lines: int, columns: int) -> Tensor:
        """Layers share their buffers. Columns that no kernel writes stay zero."""
        if (key := (name, lines, columns)) not in self._buffers:
            self._buffers[key] = self._x.new_zeros(lines, columns)
        return self._buffers[key]

    def _swiglu(self, gate_up: Tensor, down: Tensor, span: int, two_launches: bool) -> SubLayer:
        x, size = self._x, len(down)
        lines = x.numel() // size
        padded = launch.block_size(size, NARROW) if size <= NARROW else _round_up(size)
        gate, up = (_pad(half, _round_up(len(half)), padded) for half in gate_up.chunk(2))
        down = _pad(down, padded, len(gate))
        sizes = {"SIZE": size, "SPAN": span, "PADDED": padded, "INNER": len(gate)}
        if size <= NARROW:
            tiling = tiles.narrow(x, lines)
            return self._ending_in(swiglu.narrow_swiglu, (gate, up, down), lines, sizes | tiling)

        hidden, tiling = self._buffer("hidden", lines, len(gate)), tiles.product(x, lines, size)
        if not two_launches:
            return self._ending_in(
                swiglu.project_norm, (gate, up, hidden, down), lines, sizes | tiling
            )
        project = self._ending_in(
            swiglu.project_norm, (None, None, hidden, down), lines, sizes | tiling
        )
        halved = tiles.product(x, lines, 64)  # it holds gate and up side by side
        programs = triton.cdiv(lines, halved["LINES"]) * (len(gate) // halved["COLUMNS"])

        def both(ending: Ending) -> None:
            launch.launch(swiglu.gate_up, programs, x, gate, up, hidden, lines, **sizes, **halved)
            project(ending)

        return both

    def _ending_in(
        self, kernel: Any, tensors: tuple[Tensor | None, ...], lines: int, constants: dict[str, Any]
    ) -> SubLayer:
        programs = triton.cdiv(lines, constants["LINES"])
        start = partial(launch.launch, kernel, programs, self._x, *tensors, lines, self.network.eps)
        constants = {**constants, "POSITIONS": self._x.shape[1]}
        return lambda ending: start(*ending, **constants)

    def _attention(self, mix_in: Tensor, mix_out: Tensor) -> SubLayer:
        x, heads, rotation = self._x, self.network.heads, padded_rotation(self.network)
        batch, positions, width = x.shape
        lines, padded = batch * positions, _round_up(width)
        mix_in, mix_out = attention_weights(self.network, mix_in, mix_out)
        outputs, inner = len(mix_in), _round_up(mix_out.shape[1])
        mix_in, mix_out = _pad(mix_in, _round_up(outputs), padded), _pad(mix_out, padded, inner)
        rows = self._buffer("qkv", lines, outputs).view(batch, positions, outputs)
        mixed = self._buffer("mixed", lines, inner)

        tiling = tiles.product(x, lines, 64)
        programs = triton.cdiv(lines, tiling["LINES"]) * triton.cdiv(outputs, tiling["COLUMNS"])
        shape = {"POSITIONS": positions, "WIDTH": width, "PADDED": padded, "OUTPUTS": outputs}
        shape |= {"HEAD": outputs // (3 * heads), **tiling}
        sizes = {"SIZE": width, "SPAN": 1, "PADDED": padded, "INNER": inner}
        sizes |= tiles.product(x, lines, width)
        project = self._ending_in(swiglu.project_norm, (None, None, mixed, mix_out), lines, sizes)

        def run(ending: Ending) -> None:
            launch.launch(qkv.project_qkv, programs, x, mix_in, rotation, rows, lines, **shape)
            attention.attend(rows, mixed, None, heads, (width // heads) ** -0.5)
            project(ending)

        return run


def _round_up(size: int) -> int:
    """To a multiple of every tile size."""
    return size + -size % 128


def _pad(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return F.pad(matrix, (0, columns - matrix.shape[1], 0, rows - len(matrix))).contiguous()
