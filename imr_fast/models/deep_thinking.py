"""The Deep Thinking network (Bansal et al., 2022), for maze images and for strings of bits.

Every C is a convolution of size 3 with no bias, and [s, x] joins the channels:

    s_0 = ReLU(C_in(x))
    f_x(s) = B_2(B_1(C_rec([s, x]))),   B_j(u) = ReLU(u + C_j2(ReLU(C_j1(u))))     eq. 20
    g(s) = C_g3(ReLU(C_g2(ReLU(C_g1(s)))))                                         eq. 21

The head g is not linear, so it is applied at every depth, and the logits are averaged.

This file computes that in plain PyTorch, with upstream's variants. The paper's network, which has
recall, no GroupNorm and two dimensions, can also run on the fused kernels of kernels/dt.
"""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from imr_fast.core.loop import Loop
from imr_fast.core.model import Dynamics, ModelInfo, Role
from imr_fast.core.noise import Noise
from imr_fast.core.tensors import metric_dtype
from imr_fast.core.torch_compat import is_exporting
from imr_fast.errors import InputError, check_count
from imr_fast.kernels import dt as kernels
from imr_fast.kernels import select
from imr_fast.kernels.common import normal
from imr_fast.kernels.registry import KernelPlan
from imr_fast.models.base import MAX_WIDTH, Model, check_flags

GROUPS = 4  # of the GroupNorm


@dataclass(frozen=True)
class DeepThinkingConfig:
    """The arguments of `DeepThinking`. The defaults are the paper's maze model."""

    width: int = 128
    recall: bool = True
    group_norm: bool = False
    dimensions: int = 2

    def __post_init__(self) -> None:
        check_count("dimensions", self.dimensions, 1, 2)
        least_width = 2 if self.dimensions == 1 else 1  # the 1-D head halves it
        check_count("width", self.width, least_width, MAX_WIDTH)
        check_flags(self)
        if self.group_norm and self.width % GROUPS:
            raise InputError(f"GroupNorm needs a width that {GROUPS} divides, not {self.width}")

    @property
    def channels(self) -> int:
        """The channels of the input: a pixel's colour, or one bit."""
        return 3 if self.dimensions == 2 else 1

    @property
    def has_kernels(self) -> bool:
        """Whether it is the network that the fused kernels compute."""
        return self.recall and not self.group_norm and self.dimensions == 2


class DeepThinking(Model):
    """Deep Thinking's recurrent convolutional network.

    x is (batch, 3, H, W), the state (batch, width, H, W), and the logits (batch, 2, H, W). In one
    dimension x is (batch, 1, length), and the others have that length in place of H and W.

    Args:
        width: The channels of the state.
        recall: Every update sees x again, through C_rec.
        group_norm: A GroupNorm with no weights follows each convolution of the residual blocks.
        dimensions: 2 for mazes, or 1 for prefix sums.
    """

    def __init__(
        self, width: int = 128, recall: bool = True, group_norm: bool = False, dimensions: int = 2
    ) -> None:
        super().__init__()
        config = DeepThinkingConfig(width, recall, group_norm, dimensions)
        self.config = config
        self.model_info = _describe(config)
        kind = nn.Conv2d if dimensions == 2 else nn.Conv1d
        conv = partial(kind, kernel_size=3, padding=1, bias=False)
        head_widths = (width, 32, 8, 2) if dimensions == 2 else (width, width, width // 2, 2)
        self.projection = conv(config.channels, width)  # C_in
        self.recall = conv(width + config.channels, width) if recall else None  # C_rec
        self.residual = nn.ModuleList(conv(width, width) for _ in range(4))  # C_11 to C_22
        self.head = nn.ModuleList(conv(*widths) for widths in itertools.pairwise(head_widths))

    def bind(self, x: Tensor, noise: Noise, backend: str | KernelPlan) -> Dynamics:
        """Check the batch x, choose the kernels, and return f_x."""
        config = self.config
        sides = ("height", "width") if config.dimensions == 2 else ("length",)
        self.check_tensor("x", x, ("batch", config.channels, *sides))
        x = _channels_last(x.to(self.dtype))
        if noise.scale:
            noise.seeds(x)  # drawn here, never within a recomputation
        if not config.has_kernels:
            return PlainDynamics(self, x, noise, select.choose("variant", backend, x))
        if is_exporting():
            return ExportedDynamics(self, x, noise, str(backend))
        plan = select.choose("dt", backend, x, (config.width,))
        if plan.is_fused:
            return FusedDynamics(self, x, noise, plan)
        return PlainDynamics(self, x, noise, plan)

    def predict(self, logits: Tensor, x: Tensor) -> Tensor:
        """Return (batch, H, W) with 1 on the path. A wall is never on it."""
        return ((logits[:, 1] > logits[:, 0]) & self._is_open(x)).long()

    def confidence(self, logits: Tensor, x: Tensor) -> Tensor:
        """Return each example's top softmax probabilities, summed over its open pixels."""
        top = (logits[:, 1] - logits[:, 0]).abs().sigmoid()
        return (top * self._is_open(x)).flatten(1).sum(1, dtype=metric_dtype(x))

    def _is_open(self, x: Tensor) -> Tensor:
        """A wall is a black pixel. A string of bits has none."""
        return (x != 0).any(1) | (self.config.dimensions == 1)

    def parameter_roles(self) -> Mapping[Role, Iterable[Tensor]]:
        """Return the head's convolutions, and the recurrent block's."""
        recall = [] if self.recall is None else [self.recall.weight]
        return {"head": _weights(self.head), "block": recall + _weights(self.residual)}


def _describe(config: DeepThinkingConfig) -> ModelInfo:
    title = f"Deep Thinking in {config.dimensions}-D"
    title += " with recall" if config.recall else " without recall"
    if config.group_norm:
        title += ", with GroupNorm"
    is_for_mazes = config.dimensions == 2
    return ModelInfo(
        title=title,
        built_in=True,
        input_axes=1 + config.dimensions,
        task="pixels" if is_for_mazes else None,
        starts_at_random=False,
        finetune_preset="dt-finetune" if is_for_mazes else "prefix-sums-finetune",
        has_compute_in=True,
        has_confidence=True,
        cuda_graph=True,
    )


def _weights(convolutions: nn.ModuleList) -> list[Any]:
    return [convolution.weight for convolution in convolutions]


def _channels_last(h: Tensor) -> Tensor:
    if h.dim() == 3:
        return h.contiguous()
    return h.contiguous(memory_format=torch.channels_last)


def convolve(h: Tensor, weight: Tensor) -> Tensor:
    """Apply one convolution in the dtype of h, keeping its size."""
    conv = F.conv1d if h.dim() == 3 else F.conv2d
    return conv(h, weight.to(h.dtype), padding=1)


class DeepThinkingDynamics(Dynamics):
    """What f_x and g for one batch have in common, whichever kernels compute them."""

    modules = None

    def __init__(self, model: DeepThinking, x: Tensor, noise: Noise, plan: KernelPlan) -> None:
        self.model = model
        self.x = x
        self.noise = noise
        self.kernel_plan = plan
        self.backend = plan.backend
        roles = model.parameter_roles()
        self.weights = [*roles["block"], *roles["head"]]
        self.reads = self.weights

    def start(self, state: Tensor | None) -> Tensor:
        """Check the caller's state, or compute s_0 of eq. 20."""
        x = self.x
        if state is None:
            state = convolve(x, self.model.projection.weight).relu()
        self.model.check_tensor("state", state, (len(x), self.model.config.width, *x.shape[2:]))
        return _channels_last(state.to(x.dtype))

    def readout(self, mean: Tensor) -> tuple[Tensor, None]:
        """Return the mean logits as they are. There is no halting head."""
        return mean.contiguous(), None

    def watched(self, state: Tensor) -> Tensor:
        """Measure the residual on the whole state, in the order of its memory."""
        return state.movedim(1, -1)


class PlainDynamics(DeepThinkingDynamics):
    """Eqs. 20 and 21 in plain PyTorch."""

    def __init__(self, model: DeepThinking, x: Tensor, noise: Noise, plan: KernelPlan) -> None:
        super().__init__(model, x, noise, plan)
        self._residual = _weights(model.residual)
        self._head = _weights(model.head)
        if model.recall is not None:
            # C_rec([s, x]) is the sum of two convolutions, and that of x is the same at each depth.
            self._of_state, of_input = model.recall.weight.split(
                [model.config.width, model.config.channels], 1
            )
            self._recalled = _channels_last(convolve(x, of_input))

    def substep(self, state: Tensor, index: int) -> Tensor:
        """Eq. 20: return f_x(state), plus the noise of update `index`."""
        config = self.model.config
        u = state
        if config.recall:
            u = convolve(u, self._of_state) + self._recalled
            if config.dimensions == 1:  # only upstream's 1-D network has this ReLU
                u = u.relu()
        u = self._residual_block(u, *self._residual[:2])
        u = self._residual_block(u, *self._residual[2:])
        if not self.noise.scale:
            return u
        return self.noise.add_to(u.movedim(1, -1), index, normal=normal).movedim(-1, 1)

    def _residual_block(self, u: Tensor, first: Tensor, second: Tensor) -> Tensor:
        inner = self._norm(convolve(u, first)).relu()
        return (u + self._norm(convolve(inner, second))).relu()

    def _norm(self, h: Tensor) -> Tensor:
        if not self.model.config.group_norm:
            return h
        return F.group_norm(h, GROUPS).to(h.dtype)  # autocast would widen it

    def observe(self, state: Tensor) -> Tensor:
        """Eq. 21: return the logits g(state)."""
        first, second, third = self._head
        return convolve(convolve(convolve(state, first).relu(), second).relu(), third)


class FusedDynamics(DeepThinkingDynamics):
    """The same on the plan's kernels, which may differ between the loop and single steps."""

    def __init__(self, model: DeepThinking, x: Tensor, noise: Noise, plan: KernelPlan) -> None:
        super().__init__(model, x, noise, plan)
        self._looping, self._stepping = kernels.build(plan, self.weights, x, noise)

    def substep(self, state: Tensor, index: int) -> Tensor:
        return self._stepping.step(state, index)

    def observe(self, state: Tensor) -> Tensor:
        return self._stepping.head(state)

    def loop(self, state: Tensor) -> Loop:
        return self._looping.loop(state)


class ExportedDynamics(PlainDynamics):
    """For torch.export: the loop is one operator, which chooses its kernels when it runs."""

    def __init__(self, model: DeepThinking, x: Tensor, noise: Noise, backend: str) -> None:
        super().__init__(model, x, noise, KernelPlan("reference"))
        self.backend = backend

    def loop(self, state: Tensor) -> Loop:
        return kernels.OpaqueLoop(self.backend, self.weights, self.x, self.noise, state)
