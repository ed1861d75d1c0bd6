"""The equilibrium reasoner, EqR (Huang et al., 2026): eqs. 16 to 19."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from imr_fast.core.dynamics import Dynamics
from imr_fast.core.loop import Loop
from imr_fast.core.model import info_of, provenance_of, set_provenance
from imr_fast.core.noise import Noise
from imr_fast.core.reasoner import Role
from imr_fast.errors import InputError
from imr_fast.kernels import backends, eqr
from imr_fast.kernels.eqr.loops import ScoringLoop
from imr_fast.kernels.eqr.reference import Network, Pair
from imr_fast.kernels.noise import normal, truncate
from imr_fast.kernels.plan import backend_of
from imr_fast.models.base import Model
from imr_fast.models.eqr.config import PRESETS, EqRConfig
from imr_fast.models.eqr.inputs import prefix_and_tokens
from imr_fast.models.eqr.layer import Layer, matrix, random_matrix, rotation_for


class EqR(Model):
    """x is (batch, cells) tokens, the state (high, low), and the logits (batch, cells, tokens).

    `preset` is "sudoku" or "maze", the paper's models; keywords override its sizes. With an
    embedding for each of several `puzzles`, x is (tokens, puzzle_identifiers).
    """

    start: Tensor | None
    traceable = True
    _presets: Mapping[str, EqRConfig] = PRESETS
    _high_layers = 0

    def __init__(self, preset: str = "sudoku", **sizes: Any) -> None:
        super().__init__()
        if preset not in self._presets:
            raise InputError(f"preset must be one of {', '.join(self._presets)}, not {preset!r}")
        known = [field.name for field in dataclasses.fields(self._presets[preset])]
        if unknown := sorted(sizes.keys() - known):
            raise InputError(f"EqR has no size {unknown[0]!r}; it has {', '.join(known)}")
        self.config = config = dataclasses.replace(self._presets[preset], **sizes)
        self._title = "TRM" if config.stored_start and config.damping == 1 else "EqR"
        self.noise = config.noise
        self._input_tokens, self._puzzles = config.tokens, config.puzzles
        self._starts_at_random = not config.stored_start
        is_sudoku = config.mixing == "mixer" or config.tokens == PRESETS["sudoku"].tokens
        self._finetune_preset = "sudoku-finetune" if is_sudoku else "maze-finetune"
        self.embedding = matrix(config.tokens, config.width)
        prefixes = config.puzzles, config.prefix_size or config.width
        self.prefix = nn.Parameter(torch.zeros(prefixes)) if config.prefix else None
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.head = matrix(config.tokens, config.width)
        self.halt_weight = nn.Parameter(torch.zeros(2, config.width))
        self.halt_bias = nn.Parameter(torch.tensor([-5.0, 0.0 if config.halt_margin else -5.0]))
        start = random_matrix(2, config.width, 1) if config.stored_start else None
        self.register_buffer("start", start)
        if config.position_table:
            table = matrix(config.prefix + (config.cells or 0), config.width)
            is_learned = config.position_table == "learned"
            self.positions = table if is_learned else nn.Buffer(table.detach())
        self.model_info = dataclasses.replace(info_of(self), input_axes=1)

    def resize_puzzle_table(self, count: int) -> None:
        """Replace the puzzles' embeddings by `count` copies of their mean, as TRM does.

        Call it before training on puzzles that the table's rows do not stand for.
        """
        if self.prefix is None:
            raise InputError("the model has no prefix, and so no table of puzzle embeddings")
        self.config = dataclasses.replace(self.config, puzzles=count)
        self.model_info = dataclasses.replace(self.model_info, puzzle_embeddings=count)
        self._puzzles = count
        mean = self.prefix.detach().mean(0)
        self.prefix = nn.Parameter(mean.repeat(count, 1), self.prefix.requires_grad)
        set_provenance(self, dataclasses.replace(provenance_of(self), identifiers_sha256=None))

    def embed(self, x: Any) -> Tensor:
        """E_x: (batch, prefix + cells, width)."""
        config, (prefix, tokens) = self.config, prefix_and_tokens(self, x)
        rows = F.embedding(tokens, self.embedding)
        if prefix is not None:
            prefix = F.pad(prefix, (0, config.prefix * config.width - prefix.shape[1]))
            prefix = prefix.unflatten(1, (config.prefix, config.width))
            rows = torch.cat([prefix.expand(len(tokens), -1, -1), rows], 1)
        if config.position_table:
            rows = (rows + self.positions) * math.sqrt(0.5)
        return (rows * math.sqrt(config.width)).to(self.dtype)

    def bind(self, x: Any, noise: Noise, backend: str) -> Dynamics:
        config, injected = self.config, self.embed(x)
        if noise.scale:
            noise.seeds(injected)  # drawn here, never within a recomputation
        network = Network(
            [weight for layer in self.layers for weight in cast(Layer, layer).weights],
            injected,
            rotation_for(config, injected),
            config.attention_heads,
            config.low_updates,
            config.damping,
            config.eps,
            noise,
            self._high_layers,
        )
        return _Dynamics(self, network, backends.choose("eqr", backend, injected, network.sizes))

    def parameter_roles(self) -> Mapping[Role, Iterable[Tensor]]:
        return {"head": [self.head], "sign": [] if self.prefix is None else [self.prefix]}

    def _head_weights(self) -> list[Tensor]:
        return [self.head]

    def _layer_weights(self) -> Iterable[Tensor]:
        """Not the role "block", since stored runs rely on `block_lr_scale` doing nothing here."""
        return self.layers.parameters()


class _Dynamics(Dynamics):
    observe_has_weights = False
    modules = None

    def __init__(self, model: EqR, network: Network, plan: str) -> None:
        self.backend, self._plan, self.substeps = backend_of(plan), plan, network.low_updates + 1
        self._model, self._network, self._reads = model, network, network.weights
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
        config, draws = (
            self._model.config,
            normal(seeds, part, like.shape[1], like.shape[2], self.backend),
        )
        return truncate(draws, (config.high_start_sd, config.low_start_sd)[part])

    def substep(self, state: Pair, index: int) -> Pair:
        return self._kernels.substep(state, index)

    def observe(self, state: Pair) -> Tensor:
        return state[0]

    def readout(self, mean: Tensor) -> tuple[Tensor, Tensor]:
        model = self._model
        with torch.autocast(mean.device.type, enabled=False):
            logits = F.linear(mean, model.head.to(mean.dtype))[:, model.config.prefix :]
            halt = F.linear(mean[:, 0], model.halt_weight.to(mean), model.halt_bias.to(mean))
        halt = halt[:, 0] - halt[:, 1] if model.config.halt_margin else halt[:, 0]
        return logits.contiguous(), halt.contiguous()

    def watched(self, state: Pair) -> Tensor:
        return state[0][:, self._model.config.prefix :]

    def loop(self, state: Pair) -> Loop:
        loop = eqr.loop(self._plan, self._network, state)
        if isinstance(loop, ScoringLoop):
            like, head = self._network.injected, self._model.head
            # No kernel is compiled for the number of positions.
            sizes = 81, like.shape[2], len(head)
            loop.take_head(head, partial(backends.choose_one, "scoring", self.backend, like, sizes))
        return loop
