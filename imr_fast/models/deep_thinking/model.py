"""The Deep Thinking network (Bansal et al., 2022): eqs. 20 and 21, and their variants."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from imr_fast.core.devices import is_exporting, precise
from imr_fast.core.dynamics import Dynamics
from imr_fast.core.loop import Loop
from imr_fast.core.model import info_of
from imr_fast.core.noise import Noise
from imr_fast.core.reasoner import Role
from imr_fast.errors import InputError, check_count
from imr_fast.kernels import backends, dt
from imr_fast.kernels.dt.opaque import OpaqueLoop
from imr_fast.kernels.dt.reference import Kernels
from imr_fast.kernels.dt.unfused import GROUPS, VariantKernels, convolve
from imr_fast.kernels.plan import backend_of
from imr_fast.models.base import MAX_WIDTH, Model, check_flags, described


@dataclass(frozen=True)
class DeepThinkingConfig:
    width: int = 128
    recall: bool = True
    group_norm: bool = False
    dimensions: int = 2

    def __post_init__(self) -> None:
        check_count("dimensions", self.dimensions, 1, 2)
        check_count("width", self.width, 3 - self.dimensions, MAX_WIDTH)
        check_flags(self)
        if self.group_norm and self.width % GROUPS:
            raise InputError(f"GroupNorm needs a width that {GROUPS} divides, not {self.width}")

    def __repr__(self) -> str:
        return described(self, always=1)

    @property
    def channels(self) -> int:
        return 3 if self.dimensions == 2 else 1

    @property
    def has_kernels(self) -> bool:
        return self.recall and not self.group_norm and self.dimensions == 2


class DeepThinking(Model):
    """x is (batch, 3, H, W), the state (batch, width, H, W) and the logits (batch, 2, H, W).

    In one dimension x is (batch, 1, length). With `recall` every update sees x again.
    """

    _gpu_dtype = torch.float16  # as many bits as TF32

    def __init__(
        self, width: int = 128, recall: bool = True, group_norm: bool = False, dimensions: int = 2
    ) -> None:
        super().__init__()
        self.config = config = DeepThinkingConfig(width, recall, group_norm, dimensions)
        is_flat = dimensions == 1
        self._task = None if is_flat else "pixels"
        self._finetune_preset = "prefix-sums-finetune" if is_flat else "dt-finetune"
        self._title = f"Deep Thinking in {dimensions}-D with{'' if recall else 'out'} recall"
        self._title += ", with GroupNorm" * group_norm
        conv = partial(nn.Conv1d if is_flat else nn.Conv2d, kernel_size=3, padding=1, bias=False)
        self.projection = conv(config.channels, width)
        self.recall = conv(width + config.channels, width) if recall else None
        self.residual = nn.ModuleList(conv(width, width) for _ in range(4))
        head = (width, width, width // 2, 2) if is_flat else (width, 32, 8, 2)
        self.head = nn.ModuleList(conv(*pair) for pair in itertools.pairwise(head))
        self.model_info = replace(info_of(self), input_axes=1 + dimensions)

    def bind(self, x: Tensor, noise: Noise, backend: str) -> Dynamics:
        config = self.config
        sides = ("height", "width") if config.dimensions == 2 else ("length",)
        self.check_tensor("x", x, ("batch", config.channels, *sides))
        x = _laid_out(x.to(self.dtype))
        if noise.scale:
            noise.seeds(x)  # drawn here, never within a recomputation
        if not config.has_kernels:
            return _Variant(self, x, noise, backends.choose("variant", backend, x))
        if is_exporting():
            return _Exported(self, x, noise, backend)
        return _Dynamics(self, x, noise, backends.choose("dt", backend, x, (self.config.width,)))

    def predict(self, logits: Tensor, x: Tensor) -> Tensor:
        """(batch, H, W): 1 on the path. Walls never are."""
        return ((logits[:, 1] > logits[:, 0]) & self._open(x)).long()

    def _open(self, x: Tensor) -> Tensor:
        """A sequence has no walls."""
        return (x != 0).any(1) | (self.config.dimensions == 1)

    def _block(self) -> list[Tensor]:
        convs = [*([] if self.recall is None else [self.recall]), *self.residual]
        return [cast(Tensor, conv.weight) for conv in convs]

    def _head_weights(self) -> list[Tensor]:
        return [cast(Tensor, conv.weight) for conv in self.head]

    def parameter_roles(self) -> Mapping[Role, Iterable[Tensor]]:
        return {"head": self.head.parameters(), "block": self._block()}

    def confidence(self, logits: Tensor, x: Tensor) -> Tensor:
        """(batch,): the top softmax probability, summed over the open pixels."""
        top = (logits[:, 1] - logits[:, 0]).abs().sigmoid()
        return (top * self._open(x)).flatten(1).sum(1, dtype=precise(x))


def _laid_out(images: Tensor) -> Tensor:
    return images.contiguous(
        memory_format=torch.channels_last if images.dim() == 4 else torch.contiguous_format
    )


class _Dynamics(Dynamics):
    modules = None

    def __init__(self, model: DeepThinking, x: Tensor, noise: Noise, plan: str) -> None:
        self.backend, self._plan, self._model, self._x = backend_of(plan), plan, model, x
        self._reads = weights = model._block() + model._head_weights()
        self._looping, self._kernels = self._build(weights, noise)

    def _build(self, weights: list[Tensor], noise: Noise) -> tuple[Kernels, Kernels]:
        return dt.build(self._plan, weights, self._x, noise)

    def start(self, state: Tensor | None) -> Tensor:
        x, model = self._x, self._model
        if state is None:
            state = convolve(x, model.projection.weight).relu()
        model.check_tensor("state", state, (len(x), model.config.width, *x.shape[2:]))
        return _laid_out(state.to(x.dtype))

    def substep(self, state: Tensor, index: int) -> Tensor:
        return self._kernels.step(state, index)

    def observe(self, state: Tensor) -> Tensor:
        return self._kernels.head(state)

    def readout(self, mean: Tensor) -> tuple[Tensor, None]:
        return mean.contiguous(), None

    def watched(self, state: Tensor) -> Tensor:
        return state.movedim(1, -1)

    def loop(self, state: Tensor) -> Loop:
        return self._looping.loop(state)


class _Variant(_Dynamics):
    def _build(self, weights: list[Tensor], noise: Noise) -> tuple[Kernels, Kernels]:
        kernels = VariantKernels(weights, self._x, noise, self._model.config.group_norm)
        return kernels, kernels


class _Exported(_Dynamics):
    """Single steps are plain PyTorch, which can be traced."""

    def __init__(self, model: DeepThinking, x: Tensor, noise: Noise, backend: str) -> None:
        super().__init__(model, x, noise, "reference")
        self.backend, self._noise = backend, noise

    def loop(self, state: Tensor) -> Loop:
        return OpaqueLoop(self.backend, self._reads or (), self._x, self._noise, state)
