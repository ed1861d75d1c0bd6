"""Operations, their variants and tiles, and the plan that names one variant for each operation.

An *operation* is a piece of a model's update, such as attention. A *variant* is one way to run it,
and its *tiles* say how it cuts up the work. The tiles for each GPU are data, in `tiles.json`.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from imr_fast.errors import BackendError
from imr_fast.files import write_text

TILES_FILE = Path(__file__).with_name("tiles.json")


@dataclass(frozen=True)
class Gpu:
    """What the choice of kernels knows about a GPU."""

    name: str
    capability: int  # 90 for sm_90


def gpu_of(device: torch.device) -> Gpu | None:
    """Describe a GPU, or return None for any other device.

    Tests put a stand-in here, so call it as `registry.gpu_of`.
    """
    if device.type != "cuda":
        return None
    name = torch.cuda.get_device_name(device)
    if torch.version.hip:
        return Gpu(name, 80)  # AMD's cards have bfloat16, and nothing of Hopper's
    major, minor = torch.cuda.get_device_capability(device)
    return Gpu(name, 10 * major + minor)


def uses_tf32(operation: str) -> bool:
    """Tell whether a GPU rounds the float32 inputs of a "matmul" or a "conv" to TF32."""
    if operation == "matmul":
        return torch.backends.cuda.matmul.fp32_precision == "tf32"
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


Size = Literal["few", "some", "many"]
TYPICAL_ROWS: dict[Size, int] = {"few": 768, "some": 8_192, "many": 65_536}


def size_of(rows: int) -> Size:
    """Classify a batch by its rows, which are the positions or pixels of all its examples."""
    if rows < 2_048:
        return "few"
    return "some" if rows < 32_768 else "many"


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


class TileRow(NamedTuple):
    """One row of a variant's tile table. None stands for any capability, or any size."""

    capability: int | None
    bits: int
    size: Size | None
    tiles: Tiles
    tuned_on: str = ""  # the GPU on which benchmarks/sweep.py chose these tiles


TileTables = dict[str, list[TileRow]]  # by "operation=variant"


def read_tiles(path: Path = TILES_FILE) -> TileTables:
    """Read the tile tables from a JSON file."""
    tables = json.loads(path.read_bytes())["tables"]
    return {
        name: [TileRow(**row | {"tiles": Tiles(**row["tiles"])}) for row in rows]
        for name, rows in tables.items()
    }


def write_tiles(tables: TileTables, path: Path = TILES_FILE) -> None:
    """Write the tile tables as JSON, with one row on each line."""

    def line(row: TileRow) -> str:
        fields = row._asdict()
        fields["tiles"] = {name: value for name, value in row.tiles._asdict().items() if value}
        if not row.tuned_on:
            del fields["tuned_on"]
        return f"    {json.dumps(fields)}"

    blocks = []
    for name, rows in tables.items():
        lines = ",\n".join(map(line, rows))
        blocks.append(f'  "{name}": [\n{lines}\n  ]')
    write_text(path, '{"format": 1, "tables": {\n' + ",\n".join(blocks) + "\n}}\n")


TILES = read_tiles()


@dataclass(frozen=True)
class Case:
    """One operation of one model, at one size of batch, in one dtype, on one device."""

    operation: "Operation"
    sizes: Any  # the family's record of sizes, with at least `positions` and `width`
    size: Size
    dtype: torch.dtype
    device: torch.device
    gpu: Gpu | None  # None on a CPU, which includes Triton's interpreter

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
    """One way to run one operation.

    Attributes:
        name: Its name in plans, tile tables and messages.
        backend: The value of `backend=` that asks for it.
        build: Takes its tiles and the operation's arguments, and returns what launches it.
        takes: Tells whether it is designed for a case. It raises BackendError where the
            installation lacks something.
    """

    name: str
    backend: str
    build: Callable[..., Any]
    takes: Callable[[Case], bool] = _always


def _format_choice(variant: str, tiles: Tiles) -> str:
    if not any(tiles):
        return variant
    return variant + "/" + ".".join([str(number) for number in tiles])


def parse_choice(text: str) -> tuple[str, Tiles]:
    """Read a variant's name and its tiles from the text of a Choice."""
    variant, _, tiles = text.partition("/")
    numbers = tiles.split(".") if tiles else []
    if len(numbers) > len(Tiles._fields) or [n for n in numbers if not n.isdecimal()]:
        raise BackendError(f"backend: the tiles in {text!r} cannot be read")
    return variant, Tiles(*[int(number) for number in numbers])


@dataclass(frozen=True)
class Choice:
    """A variant with its tiles."""

    variant: Variant
    tiles: Tiles

    def build(self, *arguments: Any, **options: Any) -> Any:
        return self.variant.build(self.tiles, *arguments, **options)

    def __str__(self) -> str:
        return _format_choice(self.variant.name, self.tiles)


@dataclass(frozen=True)
class Operation:
    """A piece of a model's update, with all the ways to run it.

    Attributes:
        name: Its name in plans, tile tables and messages.
        variants: In the order of their expected speed. The last is the plain PyTorch reference.
        trial: Takes a Choice and a `check.Scratch`, and returns the `check.Trial` by which that
            choice is checked and timed.
    """

    name: str
    variants: tuple[Variant, ...]
    trial: Callable[..., Any]

    @property
    def reference(self) -> Choice:
        return Choice(self.variants[-1], Tiles())

    def variant(self, name: str) -> Variant:
        for variant in self.variants:
            if variant.name == name:
                return variant
        raise BackendError(f"the operation {self.name} has no variant {name!r}")

    def tiles(self, variant: Variant, case: Case) -> Tiles:
        """Look up the row that fits a case most closely: by GPU first, and then by size."""
        if case.gpu is None:
            # The interpreter's time goes by the number of tiles, so it takes the largest.
            capability = 90
            bits = 16
            size = "many"
        else:
            capability = case.gpu.capability
            bits = 16 if case.half else 32
            size = case.size
        rows = [
            row
            for row in TILES.get(f"{self.name}={variant.name}", [])
            if row.capability in (None, capability)
            and row.bits == bits
            and row.size in (None, size)
        ]
        if not rows:
            return Tiles()
        return max(rows, key=lambda row: (bool(row.capability), bool(row.size))).tiles


class PlanEntry(NamedTuple):
    operation: str
    variant: str
    tiles: Tiles


@dataclass(frozen=True)
class KernelPlan:
    """The kernels of one rollout: a backend, and a variant with its tiles for each operation.

    An operation without an entry runs its reference. A built-in model takes a plan in place of a
    backend's name, which is how a training run keeps its kernels. `str(plan)` is the form in which
    a plan is stored, such as "native dt_loop=wgmma/256.0.0.0.0.0.0.0 dt_step=mma".
    """

    backend: str
    entries: tuple[PlanEntry, ...] = ()

    @staticmethod
    def of(backend: str, choices: Mapping[str, Choice]) -> "KernelPlan":
        """Make a plan from the choice for each operation's name."""
        entries = [PlanEntry(name, c.variant.name, c.tiles) for name, c in choices.items()]
        return KernelPlan(backend, tuple(entries))

    @staticmethod
    def parse(text: str) -> "KernelPlan":
        """Read a plan from its stored form."""
        backend, *words = text.split(" ")
        entries = []
        for word in words:
            operation, _, choice = word.partition("=")
            entries.append(PlanEntry(operation, *parse_choice(choice)))
        return KernelPlan(backend, tuple(entries))

    def __str__(self) -> str:
        words = [f"{e.operation}={_format_choice(e.variant, e.tiles)}" for e in self.entries]
        return " ".join([self.backend, *words])

    @property
    def is_fused(self) -> bool:
        """Whether any part of it is other than plain PyTorch."""
        names = [self.backend, *[entry.variant for entry in self.entries]]
        return names != ["reference"] * len(names)

    def entry(self, operation: str) -> PlanEntry | None:
        """Return the entry for an operation's name, if there is one."""
        for entry in self.entries:
            if entry.operation == operation:
                return entry
        return None

    def choice(self, operation: Operation) -> Choice:
        """Return the variant and tiles that run an operation."""
        entry = self.entry(operation.name)
        if entry is None:
            return operation.reference
        return Choice(operation.variant(entry.variant), entry.tiles)
