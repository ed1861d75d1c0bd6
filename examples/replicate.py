"""The paper's comparisons at a small scale; docs/replication.md has the results.

    python examples/replicate.py --out runs/replication

Each run takes one core. After an interruption, the same command goes on where it stopped.
"""

import importlib.metadata
import itertools
import json
import multiprocessing
import shutil
import signal
import sys
import tempfile
from dataclasses import dataclass
from multiprocessing.pool import AsyncResult, Pool
from pathlib import Path
from typing import Any, Literal, NamedTuple

import symmetric_sudoku
import torch
import tyro

import imr_fast

Recipe = dict[str, Any]

SEEDS = (0, 1, 2)
READOUTS = ("last", "mean")
RATES = (0.01, 0.02, 0.04)  # of Muon
DEPTHS = {"sudoku": (6, 36), "mixer": (6, 36)}  # L, for each model of Sudoku
METHODS = ("last", "mean", "late-mean")  # the third leaves out the first half of each inner loop
LEFT_OUT = ("mixer", "late-mean", 36)  # for its time; the other model has this case
PREFIX = 16

SIZES: Recipe = {
    "steps": 800,
    "train_examples": 1000,
    "validation_examples": 200,
    "validation_depth": 96,
    "test_examples": 300,
    "test_depth": 192,
}
MIXER: Recipe = {
    "preset": "demo",
    "data": "sudoku:givens=30",
    "beta1": 0.9,
    "halt_weight": 0.5,
    "validate_every": 1000,
}
SUDOKU: dict[str, Recipe] = {
    "sudoku": symmetric_sudoku.RECIPE | SIZES,
    "mixer": MIXER | SIZES,
}
HEAD: Recipe = {"depth": 96, "burn_in": 21, "validation_depth": 96, "batch": 16}
SUDOKU_HEAD: Recipe = HEAD | {
    **{name: SIZES[name] for name in ("train_examples", "test_examples", "test_depth")},
    "validation_examples": 100,
    "loss": "softmax",
    "lr": 1e-3,
    "weight_decay": 0.01,
    "steps": 40,
    "validate_every": 20,
}
MAZE: Recipe = {
    "preset": "quickstart",
    "data": "maze-unique:size=7,shortest=4,longest=12",
    "mixing": "attention",
    "heads": 4,
    "rope_base": 30,  # on 49 positions, most of the usual frequencies would hardly turn
    "low_updates": 1,
    "depth": 4,
    "batch": 24,
    "lr": 7e-4,  # at 3e-3 it learns nothing
    "steps": 7000,
    "validate_every": 500,
    "train_examples": 3000,
    "validation_examples": 200,
    "test_examples": 500,
    "test_depth": 256,
}
DT_DATA: Recipe = {
    "train_examples": 10_000,
    "validation_examples": 100,
    "test_data": "ood-mazes:9,19,49",
    "test_examples": 40,
    "test_depth": 1200,
}
DT: Recipe = DT_DATA | {
    "preset": "dt-progressive",
    "width": 32,
    "batch": 8,
    "optimizer": "muon",
    "muon_lr": 0.005,
    "muon_decay": 0.01,
    "block_lr_scale": 1,
    "clip": 1,
    "warmup": 100,
    "steps": 1200,
    "validate_every": 400,
    "evaluate": False,  # it is tested with its heads
}
DT_HEAD: Recipe = HEAD | DT_DATA | {"batch": 8, "steps": 100, "validate_every": 50}


SCALED = ("steps", "train_examples", "validation_examples", "test_examples", "test_depth")


class Case(NamedTuple):
    part: str
    method: str
    depth: int
    rate: float

    def __str__(self) -> str:
        return f"{self.part}-{self.method}-L{self.depth}-{self.rate}"

    @property
    def gets_heads(self) -> bool:
        return self[:3] == ("sudoku", "last", 6)


@dataclass
class Study:
    """Does ImR help? Train small models both ways, and compare them."""

    out: Path = Path("runs/replication")
    """The folder for the runs and the comparisons."""
    parts: tuple[Literal["sudoku", "mixer", "maze", "dt"], ...] = ("sudoku", "mixer", "maze", "dt")
    """Which experiments to run."""
    processes: int = 2
    """Runs at a time."""
    scale: float = 1.0
    """Multiplies the updates, the examples and the test depths."""

    def scaled(self, recipe: Recipe) -> Recipe:
        return recipe | {size: max(2, round(recipe[size] * self.scale)) for size in SCALED}

    def train(self, name: str, recipe: Recipe, **changes: Any) -> None:
        """Start a run, or take it up where it stopped."""
        folder, settings = self.out / name, self.scaled(recipe | changes)
        settings["decay_steps"] = settings["steps"]
        # A finished run is resumed too, which checks that its settings are the same.
        settings.setdefault("evaluate", not (folder / "eval" / "report.html").exists())
        try:
            imr_fast.run_training(settings, out=folder, resume=(folder / "settings.yaml").exists())
        except KeyboardInterrupt:
            sys.exit(1)  # it has saved; the main process says so
        print(f"{name}: done", flush=True)

    def tune_heads(self, base: str, recipe: Recipe, seeds: tuple[int, ...]) -> None:
        out = self.out / f"{base}-heads"
        flags = [f"--{name}={value}" for name, value in self.scaled(recipe).items()]
        flags += ["--readouts", *READOUTS, "--seeds", *map(str, seeds), f"--out={out}"]
        flags += ["--resume"] * any(out.glob("*/settings.yaml"))
        if not (out / "comparison.html").exists():
            run("finetune", str(self.out / base), *flags)

    def sudoku(self, case: Case, seed: int, **changes: Any) -> str:
        if case.part == "sudoku":
            torch.manual_seed(seed)
            changes |= {"model": symmetric_sudoku.symmetric_model(), "data": self.out / "puzzles"}
        changes |= {
            "readout": case.method.removeprefix("late-"),
            "depth": case.depth,
            "burn_in": case.depth // 2 if case.method == "late-mean" else 0,
            "muon_lr": case.rate,
        }
        self.train(name := f"{case}-{seed}", SUDOKU[case.part], seed=seed, **changes)
        return name

    def try_rate(self, case: Case) -> tuple[float, float]:
        """The merit of seed 0 at this learning rate, by validation alone."""
        name = self.sudoku(case, 0, evaluate=False)
        lines = map(json.loads, (self.out / name / "metrics.jsonl").read_text().splitlines())
        scored = [line for line in lines if "validation_loss" in line]
        return max((line["validation_accuracy"], -line["validation_loss"]) for line in scored)

    def sudoku_with_heads(self, case: Case, seed: int) -> None:
        name = self.sudoku(case, seed)
        if case.gets_heads:
            self.tune_heads(name, SUDOKU_HEAD, (seed,))

    def maze(self, readout: str, prefix: int) -> None:
        self.train(f"maze-{readout}-prefix{prefix}", MAZE, readout=readout, prefix=prefix)

    def dt(self) -> None:
        self.train("dt", DT)
        self.tune_heads("dt", DT_HEAD, SEEDS)

    def compare(self, part: str, rows: dict[str, str]) -> None:
        """`rows` maps LABEL:READOUT to a run's name, where {seed} stands for each seed."""
        runs = {
            label: list(dict.fromkeys(self.out / name.format(seed=seed) for seed in SEEDS))
            for label, name in rows.items()
        }
        print(imr_fast.compare(runs, out=self.out / part))


def run(*arguments: str) -> None:
    """imr-fast, within this process, so that a signal to it saves the run."""
    (command,) = importlib.metadata.entry_points(group="console_scripts", name="imr-fast")
    if command.load()(list(arguments)):
        raise ValueError(f"imr-fast {arguments[0]} did not finish")


def choose_rates(study: Study, pool: Pool, part: str) -> dict[str, float]:
    """For each readout, at the smallest L."""
    trials = [Case(part, readout, DEPTHS[part][0], rate) for readout in READOUTS for rate in RATES]
    merit = dict(zip(trials, pool.map(study.try_rate, trials, 1), strict=True))
    for case, (accuracy, _) in merit.items():
        print(f"{case}: {accuracy:.1%} in validation")
    return {case.method: case.rate for case in sorted(trials, key=lambda case: merit[case])}


def start_sudoku(
    study: Study, pool: Pool, part: str
) -> tuple[AsyncResult[Any], dict[str, dict[str, str]]]:
    """The runs under way, and the rows of their comparisons."""
    if part == "sudoku" and not (puzzles := study.out / "puzzles").exists():
        limit = f"--limit={study.scaled(SIZES)['train_examples']}"
        with tempfile.TemporaryDirectory() as scratch:  # minimal puzzles are slow to make
            pool.apply(run, ("data", "export", SUDOKU[part]["data"], limit, f"--out={scratch}"))
            shutil.copytree(scratch, puzzles)
    rates = choose_rates(study, pool, part)
    cases = [
        Case(part, method, depth, rates[method.removeprefix("late-")])
        for depth, method in itertools.product(DEPTHS[part], METHODS)
        if (part, method, depth) != LEFT_OUT
    ]
    comparisons: dict[str, dict[str, str]] = {}
    for case in cases:
        rows, runs = comparisons.setdefault(f"{part}-L{case.depth}-results", {}), f"{case}-{{seed}}"
        rows[f"trained on {case.method}"] = runs
        if case.gets_heads:
            comparisons[f"{part}-heads-results"] = {"untouched": runs} | tuned(runs)
    job = pool.starmap_async(study.sudoku_with_heads, itertools.product(cases, SEEDS), 1)
    return job, comparisons


def tuned(base: str) -> dict[str, str]:
    return {f"tuned {each}:{each}": f"{base}-heads/{each}-{{seed}}" for each in READOUTS}


def start_worker() -> None:
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the main process stops it


def replicate(study: Study) -> None:
    jobs: list[AsyncResult[Any]] = []
    comparisons: dict[str, dict[str, str]] = {}
    with multiprocessing.get_context("spawn").Pool(study.processes, start_worker) as pool:
        if "dt" in study.parts:
            jobs.append(pool.apply_async(study.dt))
            comparisons["dt-results"] = {"untouched": "dt-heads/untouched-0"} | tuned("dt")
        if "maze" in study.parts:
            cases = itertools.product(READOUTS, (0, PREFIX))
            jobs.append(pool.starmap_async(study.maze, cases, 1))
            comparisons["maze-results"] = {
                "EqR:last": "maze-last-prefix0",
                "ImR:mean": "maze-mean-prefix0",
                "EqR, prefix:last": f"maze-last-prefix{PREFIX}",
                "ImR, prefix:mean": f"maze-mean-prefix{PREFIX}",
            }
        for part in filter(DEPTHS.__contains__, study.parts):
            job, found = start_sudoku(study, pool, part)
            jobs.append(job)
            comparisons |= found
        for job in jobs:
            job.get()
    for folder, rows in comparisons.items():
        study.compare(folder, rows)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the pool's runs stop too
    try:
        replicate(tyro.cli(Study))
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from here.")
    except ValueError as error:
        sys.exit(str(error))
