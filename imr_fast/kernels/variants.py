"""Operations, the ways to run each of them, and the tiles that those use."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from imr_fast.errors import BackendError
from imr_fast.kernels.cards import Card

# Batches fall into three sizes, by their rows: the positions or pixels of all examples.
Size = Literal["few", "some", "many"]
TYPICAL_ROWS: dict[Size, int] = {"few": 768, "some": 8_192, "many": 65_536}


def size_of(rows: int) -> Size:
    return "few" if rows < 2_048 else "some" if rows < 32_768 else "many"


class Tiles(NamedTuple):
    """How a variant cuts up its work. It leaves at 0 what it has no use for."""

    lines: int = 0  # rows, queries or pixels for each program
    columns: int = 0  # outputs of a product at a time
    units: int = 0  # hidden units of a swiglu at a time
    step: int = 0  # terms of a product's sum, or keys, at a time
    soft: int = 0  # further keys, whose exponentials avoid the special unit
    warps: int = 0
    stages: int = 0
    tma: int = 0  # 1 moves tiles with the tensor memory accelerator


class Row(NamedTuple):
    """One line of a variant's tile table. None stands for any."""

    capability: int | None
    bits: int
    size: Size | None
    tiles: Tiles
    tuned_on: str = ""  # the card on which the sweep chose these tiles


@dataclass(frozen=True)
class Case:
    """One operation of one model, as the choice among its variants sees it."""

    operation: "Operation"
    sizes: Any  # the family's record of sizes, with at least `positions` and `width`
    size: Size
    dtype: torch.dtype
    device: torch.device
    card: Card | None

    @property
    def half(self) -> bool:
        return self.dtype.itemsize == 2

    @property
    def typical_batch(self) -> int:
        rows = min(TYPICAL_ROWS[self.size], 2**25 // self.sizes.width)
        return max(1, rows // self.sizes.positions)


def _always(case: Case) -> bool:
    return True


@dataclass(frozen=True)
class Variant:
    """One way to run one operation."""

    name: str
    backend: str  # the `backend=` that asks for it
    build: Callable[..., Any]  # from its tiles and the operation's arguments to what launches it
    # False where its design does not serve. It raises BackendError where the install falls short.
    takes: Callable[[Case], bool] = _always
    ran_on: tuple[int, ...] = ()  # the compute capabilities on which it has run

    def has_run_on(self, card: Card | None) -> bool:
        return self.backend == "reference" or card is None or card.capability in self.ran_on


@dataclass(frozen=True)
class Lazy:
    """A function of this package, as "module:name". Triton is imported only when it is called."""

    name: str

    def __call__(self, *arguments: Any) -> Any:
        return pkgutil.resolve_name(f"imr_fast.kernels.{self.name}")(*arguments)


@dataclass(frozen=True)
class Choice:
    variant: Variant
    tiles: Tiles

    def build(self, *arguments: Any) -> Any:
        return self.variant.build(self.tiles, *arguments)

    def __str__(self) -> str:
        return self.variant.name + f"/{'.'.join(map(str, self.tiles))}" * any(self.tiles)


@dataclass(frozen=True)
class Operation:
    name: str
    variants: tuple[Variant, ...]  # in the order of their expected speed, with the reference last
    trial: Callable[..., Any]  # from a choice and scratch tensors to a check.scratch.Trial
    tables: Mapping[str, Sequence[Row]] = field(default_factory=dict, compare=False)

    @property
    def reference(self) -> Choice:
        return Choice(self.variants[-1], Tiles())

    def variant(self, name: str) -> Variant:
        for variant in self.variants:
            if variant.name == name:
                return variant
        raise BackendError(f"the operation {self.name} has no variant {name!r}")

    def tiles(self, variant: Variant, case: Case) -> Tiles:
        """From the row that fits most closely: by card first, and then by size."""
        # The interpreter's time goes by the number of tiles, so it takes the largest.
        capability, size = (case.card.capability, case.size) if case.card else (90, "many")
        rows = [
            row
            for row in self.tables.get(variant.name, ())
            if row.capability in (None, capability)
            and row.size in (None, size)
            and row.bits == (16 if case.half or case.card is None else 32)
        ]
        if not rows:
            return Tiles()
        return max(rows, key=lambda row: (bool(row.capability), bool(row.size))).tiles
