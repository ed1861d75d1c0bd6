"""Searches for faster tiles on this GPU, at the paper's sizes, and rewrites the tile tables.

python -m benchmarks.sweep [OPERATION[=VARIANT] ...] --seconds 3000
"""

import argparse
import importlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import torch

from imr_fast import kernels
from imr_fast.cli.doctor import PAPER_SIZES
from imr_fast.kernels import backends, cards
from imr_fast.kernels.check import child, timing
from imr_fast.kernels.variants import Case, Choice, Row, Tiles

SIZES = ("many", "few", "some")  # in the order of their importance
# The last two, wide attention and a narrow mixer, meet variants that the paper's models do not.
MODELS = [
    *PAPER_SIZES.values(),
    ("eqr", (916, 512, 1, 8, 512, 1536, 1)),
    ("eqr", (97, 128, 1, 0, 512, 512, 0)),
]
HEADER = '''"""Tiles by variant. The sweep of `make gpu-check` rewrites this file."""

# fmt: off
{}from imr_fast.kernels.variants import Row, Tiles
'''


def neighbours(tiles, capability):
    """The tiles that differ in one choice. What a variant leaves at 0 stays 0."""
    changes = [{"stages": tiles.stages + more} for more in (1, -1) if tiles.stages + more > 1]
    changes *= bool(tiles.stages)
    for name in ("lines", "columns", "units", "step", "soft", "warps"):
        least, most = (4, 16) if name == "warps" else (16, 256)
        value = getattr(tiles, name)
        changes += [{name: other} for other in (2 * value, value // 2) if least <= other <= most]
    # A warp keeps its share of the tile, and so its registers.
    for lines, warps in ((2 * tiles.lines, 2 * tiles.warps), (tiles.lines // 2, tiles.warps // 2)):
        if 16 <= lines <= 256 and 4 <= warps <= 16:
            changes.append({"lines": lines, "warps": warps})
    if tiles.units and capability >= 90:
        changes.append({"tma": 1 - tiles.tma})
    return [tiles._replace(**change) for change in changes]


@dataclass
class Search:
    """Coordinate descent for one variant at one size."""

    case: Case
    best: Choice
    tried: set[Tiles] = field(default_factory=set)
    moving: bool = True

    def step(self, deadline):
        """Time the best tiles beside their neighbours. Returns whether there was a result."""
        case, batch = self.case, self.case.typical_batch
        around = neighbours(self.best.tiles, case.card.capability)
        new = [Choice(self.best.variant, t) for t in [self.best.tiles, *around]]
        new = [choice for choice in new if choice.tiles not in self.tried]

        def is_right(choice):
            left = min(child.SECONDS, deadline - time.monotonic())
            return left > 1 and not child.judge(case, choice, batch, left).problem

        # The children also leave the compiled kernels in Triton's cache, for the timing.
        with ThreadPoolExecutor(child.at_once(case.device)) as pool:
            right = [c for c, passed in zip(new, pool.map(is_right, new), strict=True) if passed]
        right = [self.best] * bool(self.tried) + right
        self.tried |= {choice.tiles for choice in new}
        if not right:
            self.moving = False
            return False
        times = timing.measure(case, right, batch)
        winner = timing.pick(times)[0]
        self.moving, self.best = winner != self.best, winner
        taken = 1000 * median(times[winner])
        print(f"{case.operation.name}, {case.size}: {winner} of {len(right)}, {taken:.3f} ms")
        return True

    def record(self):
        case = self.case
        rows = case.operation.tables[self.best.variant.name]
        row = Row(case.card.capability, 16, case.size, self.best.tiles, case.card.name)
        rows[:] = [*(old for old in rows if old[:3] != row[:3]), row]


def searches(device, wanted=()):
    """Each operation's first variant comes before any second one."""
    found, card = {}, cards.card_of(device)
    for size in SIZES:
        for family, numbers in MODELS:
            record, operations = backends.FAMILIES[family]
            sizes = record(*numbers)
            for operation in operations(sizes, False) + operations(sizes, True):
                dtype = torch.float16 if family == "dt" else torch.bfloat16
                case = Case(operation, sizes, size, dtype, device, card)
                for rank, choice in enumerate(backends.candidates(family, case, "auto")):
                    names = operation.name, f"{operation.name}={choice.variant.name}"
                    if any(choice.tiles) and (not wanted or set(names) & set(wanted)):
                        found.setdefault((names, size), (rank, Search(case, choice)))
    return [search for _, search in sorted(found.values(), key=lambda entry: entry[0])]


def source(tables):
    """A tiles.py that defines these tables, by name."""

    def quoted(value):
        return f'"{value}"' if isinstance(value, str) else str(value)

    def written(row):
        tiles = ", ".join(f"{name}={n}" for name, n in row.tiles._asdict().items() if n)
        words = [*map(quoted, row[:3]), f"Tiles({tiles})", *map(quoted, filter(None, row[4:]))]
        return f"        Row({', '.join(words)}),"

    lines = []
    for name, table in tables.items():
        lines += ["", f"{name} = {{"]
        for variant, rows in table.items():
            lines += [f'    "{variant}": [', *map(written, rows), "    ],"]
        lines.append("}")
    long = "# ruff: noqa: E501\n" * any(len(line) > 100 for line in lines)
    return HEADER.format(long) + "\n".join(lines) + "\n"


def sources():
    """The text of every tiles.py, from the tables as they now are in memory."""
    found = {}
    for path in sorted(Path(kernels.__file__).parent.glob("*/tiles.py")):
        module = importlib.import_module(f"{kernels.__name__}.{path.parent.name}.tiles")
        found[path] = source({name: v for name, v in vars(module).items() if name.isupper()})
    return found


def sweep(waiting, seconds, save):
    """Every search takes a step before any takes its next."""
    deadline = time.monotonic() + seconds
    while waiting and time.monotonic() < deadline:
        search, *waiting = waiting
        if search.step(deadline):
            search.record()
            save()
        waiting += [search] * search.moving
    print(f"{len(waiting)} searches were left unfinished")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wanted", nargs="*", help="operations or variants; by default all")
    parser.add_argument("--seconds", type=float, default=3000)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    if not (waiting := searches(torch.device("cuda"), arguments.wanted)):
        parser.error("no such variant has tiles on this card; imr-fast doctor names them")

    def save():
        for path, text in sources().items():
            path.write_text(text)

    sweep(waiting, arguments.seconds, save)


if __name__ == "__main__":
    sys.exit(main())
