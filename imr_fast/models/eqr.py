"""The equilibrium reasoner EqR (Huang et al., 2026), with TRM and HRM, which share its layers.

The state is a pair (high, low). With B the network, E_x the embedded input and λ the damping:

    F(h, a) = (1 − λ) h + λ B(h + a)                                       eq. 16
    f_x:  low ← F(low, high + E_x), J times;  then high ← F(high, low)     eq. 17
    g(high, low) = high[grid] W_gᵀ                                         eq. 18

The head g is linear, so the mean of the logits is g of the mean state (eq. 19). TRM has λ = 1 and
starts from two stored vectors. HRM is a TRM whose high state has a network of its own.

This file computes all of that in plain PyTorch, which is what `backend="reference"` runs. The other
backends put the fused kernels of kernels/eqr in place of `apply_layer` or of the whole loop.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from imr_fast.core.loop import Loop, PlainLoop
from imr_fast.core.model import Dynamics, ModelInfo, Role, provenance_of, set_provenance
from imr_fast.core.noise import Noise
from imr_fast.core.tensors import accumulate_dtype, can_read
from imr_fast.errors import InputError, check_count, check_number
from imr_fast.kernels import eqr as kernels
from imr_fast.kernels import select
from imr_fast.kernels.common import normal, truncate
from imr_fast.kernels.eqr import LayerWeights, Network, Pair
from imr_fast.kernels.registry import KernelPlan
from imr_fast.models.base import MAX_WIDTH, Model, WithPrefix, check_flags

MAX_PUZZLES = 2**24  # training passes their numbers between processes as float32


@dataclass(frozen=True, kw_only=True)
class EqRConfig:
    """The sizes of an EqR. The defaults are the paper's Sudoku model.

    Attributes:
        tokens: The size of the vocabulary, of the inputs and of the classes alike.
        cells: The tokens in one input. None lets attention take grids of any size.
        width: The channels of each position of the state.
        layers: The layers of the network B.
        mixing: How a layer mixes positions: by a swiglu across them, or by attention.
        heads: The heads of the attention.
        prefix: The positions in front of the grid; 0 for none.
        low_updates: J, the updates of the low state in one recurrent update.
        damping: λ of eq. 16.
        noise: The standard deviation of the noise after each internal update, in train mode.
        expansion: A swiglu on d features has an inner size of about 2/3 · expansion · d.
        inner_multiple: That size is rounded up to a multiple of this.
        channel_inner: The inner size of the swiglu along the channels, in place of that rule.
        position_inner: The same for the mixer's swiglu across the positions.
        rope_base: RoPE's base; None for attention without it.
        eps: The epsilon of the RMS norms.
        stored_start: Start from two stored vectors, as TRM does, and not at random.
        high_start_sd: The standard deviation of the high state's random start.
        low_start_sd: The same for the low state.
        rope_2d: Turn half of each head with the cell's row, and half with its column.
        grid_width: The columns of the grid, for that; by default it is square.
        puzzles: With more than one, each puzzle has a prefix of its own, picked by its identifier.
        prefix_size: The learned values in a prefix, by default `width`. Zeros fill the rest.
        position_table: A table of positions that is added to the input, trained or not.
        halt_margin: The halting logit is the halting head's first output less its second.
    """

    tokens: int = 11
    cells: int | None = 81
    width: int = 512
    layers: int = 2
    mixing: Literal["mixer", "attention"] = "mixer"
    heads: int = 8
    prefix: int = 16
    low_updates: int = 6
    damping: float = 0.95
    noise: float = 0.01
    expansion: float = 4.0
    inner_multiple: int = 256
    channel_inner: int | None = None
    position_inner: int | None = None
    rope_base: float | None = 10_000.0
    eps: float = 1e-5
    stored_start: bool = False
    high_start_sd: float = 1.0
    low_start_sd: float = 1.0
    rope_2d: bool = False
    grid_width: int | None = None
    puzzles: int = 1
    prefix_size: int | None = None
    position_table: Literal["learned", "fixed"] | None = None
    halt_margin: bool = False

    def __post_init__(self) -> None:
        for name in ("tokens", "width", "heads", "inner_multiple"):
            check_count(name, getattr(self, name), 1, MAX_WIDTH)
        for name in ("cells", "channel_inner", "position_inner", "grid_width", "prefix_size"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 1, 4 * MAX_WIDTH)
        check_count("layers", self.layers, 1, 1024)
        check_count("low_updates", self.low_updates, 1, 1024)
        check_count("prefix", self.prefix, 0, 1024)
        check_count("puzzles", self.puzzles, 1, MAX_PUZZLES if self.prefix else 1)
        check_number("damping", self.damping, 0, 1)
        check_number("eps", self.eps, 0, 1)
        check_number("expansion", self.expansion, 0.01, 1024)
        for name in ("noise", "high_start_sd", "low_start_sd"):
            check_number(name, getattr(self, name))
        if self.rope_base is not None:
            check_number("rope_base", self.rope_base, 1)
        check_flags(self)
        if self.mixing not in ("mixer", "attention"):
            raise InputError(f"mixing must be 'mixer' or 'attention', not {self.mixing!r}")
        if self.position_table not in (None, "learned", "fixed"):
            raise InputError(f"position_table cannot be {self.position_table!r}")
        self._check_combinations()

    def _check_combinations(self) -> None:
        if (self.prefix_size or 0) > self.prefix * self.width:
            raise InputError(f"{self.prefix_size} values do not fit a prefix of {self.prefix}")
        if self.position_table and self.cells is None:
            raise InputError("a table of positions needs a fixed number of cells")
        if self.mixing == "mixer":
            if self.cells is None:
                raise InputError("the mixer needs a fixed number of cells")
            return
        head_size, rest = divmod(self.width, self.heads)
        if rest:
            raise InputError(f"width {self.width} does not divide into {self.heads} heads")
        if self.rope_base and head_size % 2:
            raise InputError(f"RoPE needs an even head size, not {head_size}")
        if self.rope_2d and (self.prefix or head_size % 4):
            raise InputError("2-D RoPE needs a head size that 4 divides, and no prefix")

    def inner(self, size: int) -> int:
        """Return the usual inner size of a swiglu on `size` features."""
        wanted = max(1, round(self.expansion * size * 2 / 3))
        return math.ceil(wanted / self.inner_multiple) * self.inner_multiple


@dataclass(frozen=True, kw_only=True)
class HRMConfig(EqRConfig):
    """The sizes of an HRM. `layers` are those of the low state's network."""

    high_layers: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("high_layers", self.high_layers, 1, 1024)


PRESETS = {
    "sudoku": EqRConfig(),
    "maze": EqRConfig(tokens=6, cells=None, width=128, layers=1, mixing="attention", low_updates=4),
}
HRM_PRESETS = {
    "sudoku": HRMConfig(
        cells=None,
        layers=4,
        mixing="attention",
        prefix=1,
        low_updates=2,
        damping=1.0,
        noise=0.0,
        stored_start=True,
    )
}


# One layer of the network B. h is (batch, positions, width), in the dtype of the arithmetic.


def apply_layer(
    h: Tensor, weights: LayerWeights, config: EqRConfig, rotation: Tensor | None
) -> Tensor:
    """Mix the positions of h, and then its channels. A norm follows each residual."""
    if config.mixing == "attention":
        mixed = attention(h, weights.mix_in, weights.mix_out, config.heads, rotation)
        h = rms_norm(h + mixed, config.eps)
    else:
        h = h.mT.contiguous()  # so the mixer's norm is over the positions too
        h = rms_norm(h + swiglu(h, weights.mix_in, weights.mix_out), config.eps)
        h = h.mT.contiguous()
    return rms_norm(h + swiglu(h, weights.gate_up, weights.down), config.eps)


def rms_norm(h: Tensor, eps: float) -> Tensor:
    """Normalise the last axis, in at least float32 and with no gain."""
    return F.rms_norm(h.to(accumulate_dtype(h.dtype)), h.shape[-1:], eps=eps).to(h.dtype)


def swiglu(h: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """Apply a gated MLP to the last axis."""
    gate, up = F.linear(h, gate_up.to(h.dtype)).chunk(2, -1)
    return F.linear(F.silu(gate) * up, down.to(h.dtype))


def attention(
    h: Tensor, qkv: Tensor, output: Tensor, heads: int, rotation: Tensor | None
) -> Tensor:
    """Let every position attend to every other."""
    projected = F.linear(h, qkv.to(h.dtype)).unflatten(-1, (3, heads, -1))
    q, k, v = projected.permute(2, 0, 3, 1, 4)  # each (batch, heads, positions, head size)
    if rotation is not None:
        q = rotate(q, rotation)
        k = rotate(k, rotation)
    attended = F.scaled_dot_product_attention(q, k, v)
    return F.linear(attended.transpose(1, 2).flatten(2), output.to(h.dtype))


def rotate(h: Tensor, rotation: Tensor) -> Tensor:
    """Apply RoPE, pairing each value in a head's first half with one in its second."""
    cos, sin = rotation
    first, second = h.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(h.dtype)


def rotation_for(config: EqRConfig, h: Tensor) -> Tensor | None:
    """Return RoPE's cosines and sines for h, (2, positions, head size / 2); or None for no RoPE."""
    if config.mixing != "attention" or not config.rope_base:
        return None
    cells = h.shape[1]
    head_size = config.width // config.heads
    if not config.rope_2d:
        return _rotation_table(cells, head_size, config.rope_base, h)
    columns = config.grid_width or math.isqrt(cells)
    if cells % columns or not (config.grid_width or columns**2 == cells):
        raise InputError(f"2-D RoPE needs a whole grid, and {cells} cells are none; set grid_width")
    rows = cells // columns
    by_row = _rotation_table(rows, head_size // 2, config.rope_base, h)
    by_column = _rotation_table(columns, head_size // 2, config.rope_base, h)
    return torch.cat([by_row.repeat_interleave(columns, 1), by_column.repeat(1, rows, 1)], 2)


def _rotation_table(positions: int, size: int, base: float, like: Tensor) -> Tensor:
    arange = partial(torch.arange, dtype=accumulate_dtype(like.dtype), device=like.device)
    frequencies = 1 / base ** (arange(0, size, 2) / size)
    angles = arange(positions)[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()])


class Layer(nn.Module):
    """The four matrices of one layer.

    Attributes:
        mix_in: Attention's q, k and v; or the gate and up of the mixer's swiglu.
        mix_out: Attention's output; or the down of the mixer's swiglu.
        gate_up: The gate and up of the swiglu along the channels.
        down: Its down.
    """

    def __init__(self, config: EqRConfig) -> None:
        super().__init__()
        self.config = config
        if config.mixing == "attention":
            self.mix_in = _matrix(3 * config.width, config.width)
            self.mix_out = _matrix(config.width, config.width)
        else:
            positions = (config.cells or 0) + config.prefix
            inner = config.position_inner or config.inner(positions)
            self.mix_in = _matrix(2 * inner, positions)
            self.mix_out = _matrix(positions, inner)
        inner = config.channel_inner or config.inner(config.width)
        self.gate_up = _matrix(2 * inner, config.width)
        self.down = _matrix(config.width, inner)

    @property
    def weights(self) -> LayerWeights:
        """The matrices as they are now."""
        return LayerWeights(self.mix_in, self.mix_out, self.gate_up, self.down)

    def forward(self, h: Tensor) -> Tensor:
        """Apply the layer to (batch, positions, width), in plain PyTorch."""
        return apply_layer(h, self.weights, self.config, rotation_for(self.config, h))


def _matrix(outputs: int, inputs: int) -> nn.Parameter:
    return nn.Parameter(_truncated_normal(outputs, inputs, deviation=inputs**-0.5))


def _truncated_normal(rows: int, columns: int, *, deviation: float) -> Tensor:
    values = torch.empty(rows, columns)
    if values.is_meta:  # `load` builds there, where the first arithmetic costs seconds of imports
        return values
    return truncate(values.normal_()) * deviation


class EqR(Model):
    """The equilibrium reasoner. With `damping=1` and `stored_start=True` it is TRM.

    x is (batch, cells) tokens, or (tokens, puzzle_identifiers) with several `puzzles`. The state
    is (high, low), each (batch, prefix + cells, width). The logits are (batch, cells, tokens).

    Args:
        preset: "sudoku" or "maze", the paper's two models.
        **sizes: Fields of `EqRConfig`, which override the preset's.
    """

    presets: Mapping[str, EqRConfig] = PRESETS
    high_layers = 0  # how many of the last `layers` update the high state alone, as in HRM
    start: Tensor | None

    def __init__(self, preset: str = "sudoku", **sizes: Any) -> None:
        super().__init__()
        if preset not in self.presets:
            raise InputError(f"preset must be one of {', '.join(self.presets)}, not {preset!r}")
        known = list(vars(self.presets[preset]))
        unknown = sorted(sizes.keys() - known)
        if unknown:
            raise InputError(f"EqR has no size {unknown[0]!r}; it has {', '.join(known)}")
        config = dataclasses.replace(self.presets[preset], **sizes)
        self.config = config
        self.model_info = _describe(config)
        self.noise = config.noise

        self.embedding = _matrix(config.tokens, config.width)
        self.prefix: nn.Parameter | None = None
        if config.prefix:
            prefix_size = config.prefix_size or config.width
            self.prefix = nn.Parameter(torch.zeros(config.puzzles, prefix_size))
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.head = _matrix(config.tokens, config.width)
        self.halt_weight = nn.Parameter(torch.zeros(2, config.width))
        self.halt_bias = nn.Parameter(torch.tensor([-5.0, 0.0 if config.halt_margin else -5.0]))
        start = _truncated_normal(2, config.width, deviation=1) if config.stored_start else None
        self.register_buffer("start", start)
        if config.position_table:
            table = _matrix(config.prefix + (config.cells or 0), config.width)
            is_learned = config.position_table == "learned"
            self.positions = table if is_learned else nn.Buffer(table.detach())

    def embed(self, x: Any) -> Tensor:
        """Return E_x, of shape (batch, prefix + cells, width)."""
        config = self.config
        tokens, prefix = self._tokens_and_prefix(x)
        rows = F.embedding(tokens, self.embedding)
        if prefix is not None:
            prefix = F.pad(prefix, (0, config.prefix * config.width - prefix.shape[1]))
            prefix = prefix.unflatten(1, (config.prefix, config.width))
            rows = torch.cat([prefix.expand(len(tokens), -1, -1), rows], 1)
        if config.position_table:
            rows = (rows + self.positions) * math.sqrt(0.5)
        return (rows * math.sqrt(config.width)).to(self.dtype)

    def _tokens_and_prefix(self, x: Any) -> tuple[Tensor, Tensor | None]:
        """Check x. The prefix has a row for each example, or one row for all."""
        config = self.config
        is_pair = isinstance(x, tuple | list) and len(x) == 2 and isinstance(x[0], Tensor)
        tokens = x[0] if is_pair else x
        self.check_tensor("x", tokens, ("batch", config.cells or "cells"))
        tokens = _as_indices("x", tokens, "token", config.tokens)
        if isinstance(x, WithPrefix):
            return tokens, x.prefix
        if not is_pair:
            if config.puzzles > 1:
                raise InputError(
                    f"it has an embedding for each of {config.puzzles:,} puzzles, and so takes "
                    "(tokens, puzzle_identifiers), or a token folder that holds both"
                )
            return tokens, self.prefix
        self.check_tensor("puzzle_identifiers", x[1], (len(tokens),))
        count = self.model_info.puzzle_embeddings
        identifiers = _as_indices("puzzle_identifiers", x[1], "identifier", count)
        if self.prefix is None:
            return tokens, None
        return tokens, F.embedding(identifiers, self.prefix)

    def bind(self, x: Any, noise: Noise, backend: str | KernelPlan) -> Dynamics:
        """Check and embed the batch x, choose the kernels, and return f_x."""
        config = self.config
        injected = self.embed(x)
        if noise.scale:
            noise.seeds(injected)  # drawn here, never within a recomputation
        network = Network(
            layers=[cast(Layer, layer).weights for layer in self.layers],
            injected=injected,
            rotation=rotation_for(config, injected),
            heads=config.heads if config.mixing == "attention" else 0,
            low_updates=config.low_updates,
            damping=config.damping,
            eps=config.eps,
            noise=noise,
            high_layers=self.high_layers,
        )
        substeps = config.low_updates + 1
        plan = select.choose("eqr", backend, injected, network.sizes, substeps=substeps)
        return EqRDynamics(self, network, plan)

    def parameter_roles(self) -> Mapping[Role, Iterable[Tensor]]:
        """Return the head, the layers as the block, and the prefix for signSGD."""
        prefix = [] if self.prefix is None else [self.prefix]
        return {"head": [self.head], "block": list(self.layers.parameters()), "sign": prefix}

    def resize_puzzle_table(self, count: int) -> None:
        """Replace the puzzles' embeddings by `count` copies of their mean, as TRM does.

        Call it before training on puzzles that the table's rows do not stand for.
        """
        if self.prefix is None:
            raise InputError("the model has no prefix, and so no table of puzzle embeddings")
        self.config = dataclasses.replace(self.config, puzzles=count)
        self.model_info = dataclasses.replace(self.model_info, puzzle_embeddings=count)
        mean = self.prefix.detach().mean(0)
        self.prefix = nn.Parameter(mean.repeat(count, 1), self.prefix.requires_grad)
        set_provenance(self, dataclasses.replace(provenance_of(self), identifiers_sha256=None))


class HRM(EqR):
    """The Hierarchical Reasoning Model (Wang et al., 2025). Its sizes are an `HRMConfig`.

    In `layers`, the low state's network comes first, and the high state's after it.
    """

    presets = HRM_PRESETS

    def __init__(self, preset: str = "sudoku", **sizes: Any) -> None:
        super().__init__(preset, **sizes)
        self.model_info = dataclasses.replace(self.model_info, title="HRM")
        self.high_layers = self.config.high_layers
        self.layers.extend(Layer(self.config) for _ in range(self.high_layers))


def _describe(config: EqRConfig) -> ModelInfo:
    is_sudoku = config.mixing == "mixer" or config.tokens == PRESETS["sudoku"].tokens
    return ModelInfo(
        title="TRM" if config.stored_start and config.damping == 1 else "EqR",
        built_in=True,
        vocab_size=config.tokens,
        cells=config.cells,
        input_axes=1,
        puzzle_embeddings=config.puzzles if config.prefix else 0,
        starts_at_random=not config.stored_start,
        finetune_preset="sudoku-finetune" if is_sudoku else "maze-finetune",
        has_compute_in=True,
        traceable=True,
        cuda_graph=True,
    )


def _as_indices(name: str, values: Tensor, noun: str, count: int) -> Tensor:
    """Return the values as int64, if they are below `count`. With a count of 0 any value is."""
    if values.is_floating_point() or values.is_complex() or values.dtype == torch.bool:
        raise InputError(f"{name} must hold integer {noun}s, not {values.dtype}")
    values = values.long()
    if not count or not can_read(values):
        return values
    outside = (values < 0) | (values >= count)
    if outside.any():
        place = outside.nonzero()[0].tolist()
        raise InputError(
            f"{name}{place} is {noun} {int(values[tuple(place)])}, "
            f"but the model knows {noun}s 0 to {count - 1}"
        )
    return values


class EqRDynamics(Dynamics):
    """f_x and g for one batch. A sub-step is one internal update, so f_x is J + 1 of them."""

    observe_has_weights = False
    modules = None

    def __init__(self, model: EqR, network: Network, plan: KernelPlan) -> None:
        self.model = model
        self.network = network
        self.kernel_plan = plan
        self.backend = plan.backend
        self.substeps = network.low_updates + 1
        self.reads = network.weights

        self._fused = kernels.fused_steps(plan, network)
        layers: Sequence[Callable[[Tensor], Tensor]]
        if self._fused is None:
            plain = partial(apply_layer, config=model.config, rotation=network.rotation)
            layers = [partial(plain, weights=weights) for weights in network.layers]
        else:
            layers = self._fused.layers
        self._low_layers = layers[: model.config.layers]
        self._high_layers = layers[model.config.layers :] or self._low_layers

    def start(self, state: Pair | None) -> Pair:
        """Check the caller's (high, low), or make the model's own."""
        like = self.network.injected
        if state is None:
            config = self.model.config
            state = self._initial(0, config.high_start_sd), self._initial(1, config.low_start_sd)
        if not isinstance(state, tuple | list) or len(state) != 2:
            raise InputError(f"state must be (high, low), each of shape {tuple(like.shape)}")
        high, low = state
        self.model.check_tensor("the high state", high, tuple(like.shape))
        self.model.check_tensor("the low state", low, tuple(like.shape))
        return high.to(like.dtype).contiguous(), low.to(like.dtype).contiguous()

    def _initial(self, part: int, deviation: float) -> Tensor:
        like = self.network.injected
        if self.model.start is not None:
            return self.model.start[part].expand_as(like)
        seeds = self.network.noise.seeds(like)
        return truncate(normal(seeds, part, like.shape[1], like.shape[2], self.backend), deviation)

    def substep(self, state: Pair, index: int) -> Pair:
        """Eq. 17: update the low state J times, and then the high state once."""
        high, low = state
        if (index + 1) % self.substeps:
            low = self._update(low, high + self.network.injected, self._low_layers, index)
        else:
            high = self._update(high, low, self._high_layers, index)
        return high, low

    def _update(
        self, h: Tensor, a: Tensor, layers: Sequence[Callable[[Tensor], Tensor]], index: int
    ) -> Tensor:
        """Eq. 16: return F(h, a), plus the noise of internal update `index`."""
        out = h + a
        for layer in layers:
            out = layer(out)
        if self._fused is not None:
            return self._fused.damp(h, out, index)
        wide = accumulate_dtype(h.dtype)
        damped = torch.lerp(h.to(wide), out.to(wide), self.network.damping)
        return self.network.noise.add_to(damped, index, self.backend, normal=normal).to(h.dtype)

    def observe(self, state: Pair) -> Tensor:
        """Eq. 19: average the high state, and apply the heads once."""
        return state[0]

    def readout(self, mean: Tensor) -> tuple[Tensor, Tensor]:
        """Eq. 18: the logits come from the grid's positions, and halting from the first one."""
        model = self.model
        with torch.autocast(mean.device.type, enabled=False):
            logits = F.linear(mean, model.head.to(mean.dtype))[:, model.config.prefix :]
            halt = F.linear(mean[:, 0], model.halt_weight.to(mean), model.halt_bias.to(mean))
        halt = halt[:, 0] - halt[:, 1] if model.config.halt_margin else halt[:, 0]
        return logits.contiguous(), halt.contiguous()

    def watched(self, state: Pair) -> Tensor:
        """Measure the residual on the high state's grid."""
        return state[0][:, self.model.config.prefix :]

    def loop(self, state: Pair) -> Loop:
        """Take many updates without gradient: on the plan's kernels, or by `substep`."""
        if self.backend == "reference" and not torch.compiler.is_compiling():
            return self._plain_loop(state)
        loop = kernels.loop(self.kernel_plan, self.network, state)
        if isinstance(loop, kernels.ScoringLoop):
            like = self.network.injected
            # No kernel is compiled for the number of positions, so one check serves every grid.
            sizes = (81, like.shape[2], len(self.model.head))
            choose = partial(select.choose_one, "scoring", self.backend, like, sizes)
            loop.take_head(self.model.head, choose)
        return loop

    def _plain_loop(self, state: Pair) -> Loop:
        """Cast the weights once, where `apply_layer` would cast them at every update."""
        injected = self.network.injected.detach()
        layers = [layer.converted(injected.dtype) for layer in self.network.layers]
        network = dataclasses.replace(self.network, layers=layers, injected=injected)
        plain = EqRDynamics(self.model, network, KernelPlan("reference"))
        loop = PlainLoop(plain.substep, plain.observe, state, substeps=self.substeps)
        loop.observes_state = True
        return loop
