"""Searches for faster tiles on this GPU, at the paper's sizes, and rewrites tiles.json.

python -m benchmarks.sweep [OPERATION[=VARIANT] ...] --seconds 3000
"""

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from statistics import median

import torch

from imr_fast.cli.doctor import PAPER_SIZES
from imr_fast.kernels import autotune, check, registry, select
from imr_fast.kernels.registry import Case, Choice, TileRow, Tiles

SIZES = ("many", "few", "some")  # in the order of their importance
# The last two, wide attention and a narrow mixer, meet variants that the paper's models do not.
MODELS = [
    *PAPER_SIZES.values(),
    ("eqr", (916, 512, 1, 8, 512, 1536, 1)),
    ("eqr", (97, 128, 1, 0, 512, 512, 0)),
]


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
        around = neighbours(self.best.tiles, case.gpu.capability)
        new = [Choice(self.best.variant, t) for t in [self.best.tiles, *around]]
        new = [choice for choice in new if choice.tiles not in self.tried]

        def is_right(choice):
            left = min(check.CHILD_SECONDS, deadline - time.monotonic())
            return left > 1 and not check.check_in_child(case, choice, batch, left).problem

        # The children also leave the compiled kernels in Triton's cache, for the timing.
        with ThreadPoolExecutor(check.children_at_once(case.device)) as pool:
            right = [c for c, passed in zip(new, pool.map(is_right, new), strict=True) if passed]
        right = [self.best] * bool(self.tried) + right
        self.tried |= {choice.tiles for choice in new}
        if not right:
            self.moving = False
            return False
        times = autotune.measure(case, right, batch)
        winner = autotune.pick(times)[0]
        self.moving, self.best = winner != self.best, winner
        taken = 1000 * median(times[winner])
        print(f"{case.operation.name}, {case.size}: {winner} of {len(right)}, {taken:.3f} ms")
        return True

    def record(self):
        """Store the best tiles, and that they have run on this architecture."""
        case = self.case
        rows = registry.TILES[f"{case.operation.name}={self.best.variant.name}"]
        row = TileRow(case.gpu.capability, 16, case.size, self.best.tiles, case.gpu.name)
        rows[:] = [*(old for old in rows if old[:3] != row[:3]), row]
        registry.write_tiles(registry.TILES, registry.TILES_FILE)
        autotune.mark_as_run([(case, self.best)])


def searches(device, wanted=(), gpu=None, models=MODELS):
    """Each operation's first variant comes before any second one."""
    found = {}
    gpu = gpu or registry.gpu_of(device)
    for size in SIZES:
        for family, numbers in models:
            kind = select.FAMILIES[family]
            sizes = kind.sizes(*numbers)
            looping = kind.operations(sizes, gradient=False)
            for operation in looping + kind.operations(sizes, gradient=True):
                dtype = torch.float16 if family == "dt" else torch.bfloat16
                case = Case(operation, sizes, size, dtype, device, gpu)
                for rank, choice in enumerate(select.candidates(family, case, "auto")):
                    names = operation.name, f"{operation.name}={choice.variant.name}"
                    if any(choice.tiles) and (not wanted or set(names) & set(wanted)):
                        found.setdefault((names, size), (rank, Search(case, choice)))
    return [search for _, search in sorted(found.values(), key=lambda entry: entry[0])]


def sweep(waiting, seconds):
    """Every search takes a step before any takes its next."""
    deadline = time.monotonic() + seconds
    while waiting and time.monotonic() < deadline:
        search, *waiting = waiting
        if search.step(deadline):
            search.record()
        waiting += [search] * search.moving
    print(f"{len(waiting)} searches were left unfinished")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wanted", nargs="*", help="operations or variants; by default all")
    parser.add_argument("--seconds", type=float, default=3000)
    parser.add_argument("--dry-run", action="store_true", help="list the searches, on the CPU")
    arguments = parser.parse_args()
    if arguments.dry_run:
        os.environ["TRITON_INTERPRET"] = "1"
        in_triton = [model for model in MODELS if model[0] != "dt"]  # DT's kernels ask the card
        gpu = registry.Gpu("H100", 90)
        for search in searches(torch.device("cpu"), arguments.wanted, gpu, in_triton):
            print(f"{search.case.operation.name}, {search.case.size}: from {search.best}")
        return
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    waiting = searches(torch.device("cuda"), arguments.wanted)
    if not waiting:
        parser.error("no such variant has tiles on this card; imr-fast doctor names them")
    sweep(waiting, arguments.seconds)


if __name__ == "__main__":
    sys.exit(main())
