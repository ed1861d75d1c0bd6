"""What the built-in models share."""

import dataclasses
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from imr_fast.core.reasoner import Trainable, weights_beside
from imr_fast.engine.output import Output
from imr_fast.engine.rollout import rollout
from imr_fast.errors import InputError

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
MAX_WIDTH = 65_536


def check_device(name: str | torch.device) -> torch.device:
    """The device of that name, if this machine has it. "auto" is a GPU if there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError, TypeError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"device {str(name)!r} cannot be used: {cause}") from error


def working_device(name: str | torch.device) -> torch.device:
    """As `check_device`, for work that needs values."""
    if (device := check_device(name)).type == "meta":
        raise InputError("device 'meta' cannot be used: it computes nothing")
    return device


def described(config: Any, always: int) -> str:
    """It is part of a model's hash, so a later field shows only where it is in use."""
    fields = dataclasses.fields(config)
    later = [f for f in fields[always:] if getattr(config, f.name) != f.default]
    shown = (f"{f.name}={getattr(config, f.name)!r}" for f in (*fields[:always], *later))
    return f"{type(config).__name__}({', '.join(shown)})"


def check_flags(config: Any) -> None:
    """Text such as "no" would count as true."""
    for field in dataclasses.fields(config):
        if field.type is bool and (value := getattr(config, field.name)) not in (True, False):
            raise InputError(f"{field.name} must be true or false, not {value!r}")


def title_of(model: Trainable) -> str:
    """Its family and its size, for a user."""
    kind = model._title if isinstance(model, Model) else type(model).__name__
    weights = [w for w in model.parameters() if not torch.nn.parameter.is_lazy(w)]
    return f"{kind}, {sum(weight.numel() for weight in weights):,} parameters"


class WithPrefix(NamedTuple):
    """An input whose puzzles' embeddings the trainer has looked up, to keep the gradient small."""

    tokens: Tensor
    prefix: Tensor


class Model(Trainable):
    """A built-in family's model. Its `config` is a dataclass of its constructor's keywords."""

    config: Any
    _gpu_dtype = torch.bfloat16  # with the mantissa that upstream evaluates it in
    _task: str | None = None  # the one that `predict` implies, where the data does not tell
    _title: str
    _finetune_preset: str
    _input_tokens: int | None = None  # for the host to check, so that `bind` need not
    _puzzles = 1  # with more, x is (tokens, puzzle identifiers)
    _upstream_depths: tuple[int, int] | None = None  # of its file: one outer step's, and all
    _starts_at_random = False
    _half: torch.dtype | None = None

    def forward(self, x: Any, **options: Any) -> Output:
        """The same as `rollout(self, x, **options)`."""
        return rollout(self, x, **options)

    def head_weights(self) -> list[Tensor]:
        return list(self.parameter_roles()["head"])

    def _beside_head(self) -> tuple[object, dict[str, Tensor]]:
        """All that decides the trajectory: its settings and its weights."""
        return (self.config, self.dtype), weights_beside(self, set(self.parameter_roles()["head"]))

    def compute_in(self, dtype: torch.dtype) -> Self:
        """Set the dtype of the arithmetic. Parameters stay float32 under a 16-bit one."""
        if dtype not in DTYPES:
            raise InputError(f"dtype must be one of {', '.join(map(str, DTYPES))}, not {dtype!r}")
        self._half = dtype if dtype.itemsize == 2 else None
        return self.to(torch.float32 if self._half else dtype)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the arithmetic, here and now: autocast overrides all but float64."""
        weight = next(self.parameters())
        if weight.dtype != torch.float64 and torch.is_autocast_enabled(weight.device.type):
            return torch.get_autocast_dtype(weight.device.type)
        return self._half if self._half and weight.dtype == torch.float32 else weight.dtype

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
