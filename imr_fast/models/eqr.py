"""The equilibrium reasoner, EqR (Huang et al., 2026): eqs. 16 to 19."""

import dataclasses
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from imr_fast.engine.reasoner import Dynamics
from imr_fast.engine.rollout import can_read
from imr_fast.errors import InputError
from imr_fast.kernels import backends, eqr
from imr_fast.kernels.attention.reference import rotation_table
from imr_fast.kernels.eqr.reference import Network, Pair
from imr_fast.kernels.loop import Loop
from imr_fast.kernels.noise import Noise, normal, truncate
from imr_fast.kernels.plan import backend_of
from imr_fast.models.base import Model
from imr_fast.models.eqr_config import PRESETS, EqRConfig


def _random(rows: int, columns: int, deviation: float) -> Tensor:
    empty = torch.empty(rows, columns)
    # `load` builds on the meta device, where the first arithmetic costs seconds of imports.
    return empty if empty.is_meta else truncate(empty.normal_()) * deviation


def _matrix(outputs: int, inputs: int) -> nn.Parameter:
    return nn.Parameter(_random(outputs, inputs, inputs**-0.5))


class Layer(nn.Module):
    """The weights of one layer. kernels/eqr/reference.py has its arithmetic."""

    def __init__(self, config: EqRConfig) -> None:
        super().__init__()
        width = config.width
        if config.mixing == "attention":  # qkv, and the output matrix
            self.mix_in, self.mix_out = _matrix(3 * width, width), _matrix(width, width)
        else:  # a swiglu over positions
            positions = (config.cells or 0) + config.prefix
            inner = config.position_inner or config.inner(positions)
            self.mix_in, self.mix_out = _matrix(2 * inner, positions), _matrix(positions, inner)
        inner = config.channel_inner or config.inner(width)
        self.gate_up, self.down = _matrix(2 * inner, width), _matrix(width, inner)


class EqR(Model):
    """x is (batch, cells) tokens, the state (high, low), and the logits (batch, cells, tokens).

    `preset` is "sudoku" or "maze", the paper's models; keywords override its sizes.
    """

    start: Tensor | None
    traceable = True

    def __init__(self, preset: str = "sudoku", **sizes: Any) -> None:
        super().__init__()
        if preset not in PRESETS:
            raise InputError(f"preset must be one of {', '.join(PRESETS)}, not {preset!r}")
        known = [field.name for field in dataclasses.fields(EqRConfig)]
        if unknown := sorted(sizes.keys() - known):
            raise InputError(f"EqR has no size {unknown[0]!r}; it has {', '.join(known)}")
        self.config = config = dataclasses.replace(PRESETS[preset], **sizes)
        self.noise = config.noise
        self.embedding = _matrix(config.tokens, config.width)
        self.prefix = nn.Parameter(torch.zeros(1, config.width)) if config.prefix else None
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.head = _matrix(config.tokens, config.width)
        self.halt_weight = nn.Parameter(torch.zeros(2, config.width))
        self.halt_bias = nn.Parameter(torch.full((2,), -5.0))
        start = _random(2, config.width, 1) if config.stored_start else None
        self.register_buffer("start", start)

    def embed(self, x: Tensor) -> Tensor:
        """E_x: (batch, prefix + cells, width)."""
        config = self.config
        self.check_tensor("x", x, ("batch", config.cells or "cells"))
        if x.is_floating_point() or x.is_complex() or x.dtype == torch.bool:
            raise InputError(f"x must hold integer tokens, not {x.dtype}")
        x = x.long()
        if can_read(x) and (outside := (x < 0) | (x >= config.tokens)).any():
            example, cell = outside.nonzero()[0].tolist()
            raise InputError(
                f"x[{example}, {cell}] is token {int(x[example, cell])}, "
                f"but the model knows tokens 0 to {config.tokens - 1}"
            )
        rows = F.embedding(x, self.embedding)
        if self.prefix is not None:
            prefix = F.pad(self.prefix, (0, 0, 0, config.prefix - 1))
            rows = torch.cat([prefix.expand(len(x), -1, -1), rows], 1)
        return (rows * math.sqrt(config.width)).to(self.dtype)

    def bind(self, x: Tensor, noise: Noise, backend: str) -> Dynamics:
        config, injected = self.config, self.embed(x)
        heads = config.heads if config.mixing == "attention" else 0
        rotation = None
        if heads and config.rope_base:
            positions = injected.shape[1]
            rotation = rotation_table(positions, config.width // heads, config.rope_base, injected)
        if noise.scale:
            noise.seeds(x)  # drawn here, never within a recomputation
        weights: list[Any] = []
        for layer in self.layers:
            weights += [layer.mix_in, layer.mix_out, layer.gate_up, layer.down]
        network = Network(
            weights,
            injected,
            rotation,
            heads,
            config.low_updates,
            config.damping,
            config.eps,
            noise,
        )
        return _Dynamics(self, network, backends.choose("eqr", backend, injected, network.sizes))

    def predict(self, logits: Tensor, x: Tensor) -> Tensor:
        return logits.argmax(-1)


class _Dynamics(Dynamics):
    observe_has_weights = False
    modules = None

    def __init__(self, model: EqR, network: Network, plan: str) -> None:
        self.backend, self._plan, self.substeps = backend_of(plan), plan, network.low_updates + 1
        self._model, self._network = model, network
        self._kernels = eqr.build(plan, network)

    def start(self, state: Pair | None) -> Pair:
        like = self._network.injected
        if state is None:
            state = self._draw(0), self._draw(1)
        if not isinstance(state, tuple | list) or len(state) != 2:
            raise InputError(f"state must be (high, low), each of shape {tuple(like.shape)}")
        self._model.check_tensor("the high state", state[0], tuple(like.shape))
        self._model.check_tensor("the low state", state[1], tuple(like.shape))
        return state[0].to(like.dtype).contiguous(), state[1].to(like.dtype).contiguous()

    def _draw(self, part: int) -> Tensor:
        like = self._network.injected
        if self._model.start is not None:
            return self._model.start[part].expand_as(like)
        seeds = self._network.noise.seeds(like)
        return truncate(normal(seeds, part, like.shape[1], like.shape[2], self.backend))

    def substep(self, state: Pair, index: int) -> Pair:
        return self._kernels.substep(state, index)

    def observe(self, state: Pair) -> Tensor:
        return state[0]

    def readout(self, mean: Tensor) -> tuple[Tensor, Tensor]:
        model = self._model
        with torch.autocast(mean.device.type, enabled=False):
            logits = F.linear(mean, model.head.to(mean.dtype))[:, model.config.prefix :]
            halt = F.linear(mean[:, 0], model.halt_weight.to(mean), model.halt_bias.to(mean))
        return logits.contiguous(), halt[:, 0].contiguous()

    def watched(self, state: Pair) -> Tensor:
        return state[0][:, self._model.config.prefix :]

    def loop(self, state: Pair) -> Loop:
        return eqr.loop(self._plan, self._network, state)
