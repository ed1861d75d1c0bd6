"""The Deep Thinking network with recall (Bansal et al., 2022): eqs. 20 and 21."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from imr_fast.core.devices import is_exporting, precise
from imr_fast.core.dynamics import Dynamics
from imr_fast.core.loop import Loop
from imr_fast.core.noise import Noise
from imr_fast.core.reasoner import Role
from imr_fast.errors import check_count
from imr_fast.kernels import backends, dt
from imr_fast.kernels.dt.opaque import OpaqueLoop
from imr_fast.kernels.plan import backend_of
from imr_fast.models.base import MAX_WIDTH, Model


@dataclass(frozen=True)
class DeepThinkingConfig:
    width: int = 128

    def __post_init__(self) -> None:
        check_count("width", self.width, 1, MAX_WIDTH)


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)


class DeepThinking(Model):
    """x is (batch, 3, H, W), the state (batch, width, H, W) and the logits (batch, 2, H, W)."""

    _gpu_dtype = torch.float16  # as many bits as TF32
    _task = "pixels"
    _finetune_preset = "dt-finetune"

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.config = DeepThinkingConfig(width)
        self.projection = _conv(3, width)
        self.recall = _conv(width + 3, width)
        self.residual = nn.ModuleList(_conv(width, width) for _ in range(4))
        self.head = nn.ModuleList(_conv(*pair) for pair in itertools.pairwise((width, 32, 8, 2)))

    def bind(self, x: Tensor, noise: Noise, backend: str) -> Dynamics:
        self.check_tensor("x", x, ("batch", 3, "height", "width"))
        x = x.to(self.dtype).contiguous(memory_format=torch.channels_last)
        if noise.scale:
            noise.seeds(x)  # drawn here, never within a recomputation
        if is_exporting():
            return _Exported(self, x, noise, backend)
        return _Dynamics(self, x, noise, backends.choose("dt", backend, x, (self.config.width,)))

    def predict(self, logits: Tensor, x: Tensor) -> Tensor:
        """(batch, H, W): 1 on the path. Walls never are."""
        return ((logits[:, 1] > logits[:, 0]) & (x != 0).any(1)).long()

    def parameter_roles(self) -> Mapping[Role, Iterable[Tensor]]:
        block = [*self.recall.parameters(), *self.residual.parameters()]
        return {"head": self.head.parameters(), "block": block}

    def confidence(self, logits: Tensor, x: Tensor) -> Tensor:
        """(batch,): the top softmax probability, summed over the open pixels."""
        top = (logits[:, 1] - logits[:, 0]).abs().sigmoid()
        return (top * (x != 0).any(1)).sum((1, 2), dtype=precise(x))


class _Dynamics(Dynamics):
    modules = None

    def __init__(self, model: DeepThinking, x: Tensor, noise: Noise, plan: str) -> None:
        self.backend, self._plan, self._model, self._x = backend_of(plan), plan, model, x
        weights = [
            cast(Tensor, conv.weight) for conv in (model.recall, *model.residual, *model.head)
        ]
        self._reads = weights
        self._looping, self._kernels = dt.build(plan, weights, x, noise)

    def start(self, state: Tensor | None) -> Tensor:
        x, model = self._x, self._model
        if state is None:
            weight = model.projection.weight.to(x.dtype)
            state = nn.functional.conv2d(x, weight, padding=1).relu()
        model.check_tensor("state", state, (len(x), model.config.width, *x.shape[2:]))
        return state.to(x.dtype).contiguous(memory_format=torch.channels_last)

    def substep(self, state: Tensor, index: int) -> Tensor:
        return self._kernels.step(state, index)

    def observe(self, state: Tensor) -> Tensor:
        return self._kernels.head(state)

    def readout(self, mean: Tensor) -> tuple[Tensor, None]:
        return mean.contiguous(), None

    def watched(self, state: Tensor) -> Tensor:
        return state.permute(0, 2, 3, 1)

    def loop(self, state: Tensor) -> Loop:
        return self._looping.loop(state)


class _Exported(_Dynamics):
    """Single steps are plain PyTorch, which can be traced."""

    def __init__(self, model: DeepThinking, x: Tensor, noise: Noise, backend: str) -> None:
        super().__init__(model, x, noise, "reference")
        self.backend, self._noise = backend, noise

    def loop(self, state: Tensor) -> Loop:
        return OpaqueLoop(self.backend, self._reads or (), self._x, self._noise, state)
