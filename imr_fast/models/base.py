"""What the built-in models share: their precision, and the checks of their arguments."""

import dataclasses
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from imr_fast.core.model import ModelInfo, Trainable, info_of
from imr_fast.engine.rollout import Output, rollout
from imr_fast.errors import InputError

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
MAX_WIDTH = 65_536


class Model(Trainable):
    """A model of a built-in family.

    Attributes:
        config: A dataclass of its constructor's keywords. A checkpoint stores it.
    """

    config: Any
    model_info: ModelInfo
    _half: torch.dtype | None = None  # the 16-bit dtype of the arithmetic, if it has one

    def forward(self, x: Any, **options: Any) -> Output:
        """Return `rollout(self, x, **options)`."""
        return rollout(self, x, **options)

    def head_weights(self) -> list[Tensor]:
        """Return the weights of the prediction head, in the order in which it applies them."""
        return list(self.parameter_roles()["head"])

    def compute_in(self, dtype: torch.dtype) -> Self:
        """Set the dtype of the arithmetic. Parameters stay float32 under a 16-bit one."""
        if dtype not in DTYPES:
            raise InputError(f"dtype must be one of {', '.join(map(str, DTYPES))}, not {dtype!r}")
        if dtype.itemsize == 2:
            self._half = dtype
            return self.to(torch.float32)
        self._half = None
        return self.to(dtype)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the arithmetic, here and now: autocast overrides all but float64."""
        weight = next(self.parameters())
        if weight.dtype != torch.float64 and torch.is_autocast_enabled(weight.device.type):
            return torch.get_autocast_dtype(weight.device.type)
        if self._half and weight.dtype == torch.float32:
            return self._half
        return weight.dtype

    def check_tensor(self, name: str, value: object, shape: tuple[int | str, ...]) -> None:
        """Refuse all but a tensor on the model's device. A name in `shape` is any size above 0."""
        wanted = f"({', '.join([str(size) for size in shape])})"
        if not isinstance(value, Tensor):
            raise InputError(
                f"{name} must be a tensor of shape {wanted}, not {type(value).__name__}"
            )
        if value.dim() != len(shape) or not all(
            found > 0 if isinstance(size, str) else found == size
            for found, size in zip(value.shape, shape, strict=True)
        ):
            raise InputError(f"{name} must have shape {wanted}, not {tuple(value.shape)}")
        device = next(self.parameters()).device
        if value.device != device:
            raise InputError(f"{name} is on {value.device}, but the model is on {device}")


class WithPrefix(NamedTuple):
    """An input whose puzzles' embeddings the trainer has looked up, to keep the gradient small."""

    tokens: Tensor
    prefix: Tensor


def check_flags(config: Any) -> None:
    """Refuse anything but a boolean in a config's flags, since text such as "no" counts as true."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.type is bool and value not in (True, False):
            raise InputError(f"{field.name} must be true or false, not {value!r}")


def title_of(model: Trainable) -> str:
    """Return the model's family and size, as in "TRM, 5,028,866 parameters"."""
    weights = [w for w in model.parameters() if not torch.nn.parameter.is_lazy(w)]
    return f"{info_of(model).title}, {sum(weight.numel() for weight in weights):,} parameters"
