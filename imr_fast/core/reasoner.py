"""What a model gives the engine."""

import abc
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Protocol, cast, runtime_checkable

import torch
from torch import Tensor, nn

from imr_fast.core import reach
from imr_fast.core.dynamics import Dynamics
from imr_fast.core.noise import Noise
from imr_fast.errors import InputError

Role = Literal["head", "block", "sign"]


@runtime_checkable
class Reasoner(Protocol):
    """A looped model that `rollout` and `run_evaluation` can run.

    One that is an nn.Module can also be trained and saved. It may then have `depth`, `grad_steps`
    and `burn_in` as its defaults, and `parameter_roles()`, which maps these names to parameters:
    "head" for all that fine-tuning trains, "block" for those under `block_lr_scale`, and "sign"
    for those that signSGD trains.
    """

    training: bool
    noise: float  # the standard deviation of the transition noise in train mode

    def bind(self, x: Any, noise: Noise, backend: str) -> Dynamics:
        """Check the batch x, and return its dynamics."""

    def predict(self, logits: Tensor, x: Any) -> Tensor:
        """The class of each cell."""


class Trainable(nn.Module):
    """A Reasoner that is a module. Other people's need not derive from this."""

    noise = 0.0

    @abc.abstractmethod
    def bind(self, x: Any, noise: Noise, backend: str) -> Dynamics: ...

    def predict(self, logits: Tensor, x: Any) -> Tensor:
        return logits.argmax(-1)

    def parameter_roles(self) -> Mapping[Role, Iterable[Tensor]]:
        return {}


def trainable(model: object) -> Trainable:
    """The Reasoner within torch.compile's and DDP's wrappers, with all its weights registered."""
    while True:
        inner = getattr(model, "_orig_mod", None)
        if inner is None and not isinstance(model, Reasoner):
            inner = getattr(model, "module", None)
        if not isinstance(inner, nn.Module):
            break
        model = inner
    if not (isinstance(model, nn.Module) and isinstance(model, Reasoner)):
        raise InputError(
            f"a {type(model).__name__} is not an EqR, a DeepThinking, an ImR or another Reasoner "
            "that is an nn.Module; wrap a step and a head in imr_fast.ImR"
        )
    getattr(model, "_adopt_closures", lambda: None)()
    return cast(Trainable, model)


def roles_of(model: Trainable) -> dict[Role, set[Tensor]]:
    roles = model.parameter_roles() if hasattr(model, "parameter_roles") else {}
    if unknown := sorted(roles.keys() - {"head", "block", "sign"}):
        raise InputError(f"parameter_roles: {unknown[0]!r} is not head, block or sign")
    return {role: set(weights) for role, weights in roles.items()}


def weights_beside(model: nn.Module, left_out: set[Tensor]) -> dict[str, Tensor]:
    named = model.state_dict(keep_vars=True).items()
    return {name: t for name, t in named if isinstance(t, Tensor) and t not in left_out}


def modules_of(model: object) -> list[nn.Module]:
    """With those that its functions close over."""
    roots = reach.within(model, nn.Module)
    return list(dict.fromkeys(module for root in roots for module in root.modules()))


def tensors_of(model: object) -> list[Tensor]:
    """Its parameters and buffers; or if it has registered none, those that it can reach."""
    own = [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []
    return own or reach.within(model, nn.Parameter) or reach.within(model, Tensor)


def device_of(model: object) -> torch.device:
    tensors = tensors_of(model)
    return tensors[0].device if tensors else torch.device("cpu")
