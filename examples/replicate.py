"""The paper's comparisons at a small scale; docs/replication.md has the results.

    python examples/replicate.py --out runs/replication

Each run takes one core. After an interruption, the same command goes on where it stopped.
"""

import itertools
import json
import multiprocessing
import signal
import sys
from dataclasses import dataclass
from multiprocessing.pool import AsyncResult, Pool
from pathlib import Path
from typing import Any, Literal

import torch
import tyro

import imr_fast

Recipe = dict[str, Any]

SEEDS = (0, 1, 2)
READOUTS = ("last", "mean")
RATES = (3e-3, 6e-3, 1.2e-2)
PREFIX = 16

SUDOKU: Recipe = {
    "preset": "quickstart",
    "data": "sudoku:givens=30",
    "depth": 6,
    "steps": 1500,
    "train_examples": 1000,
    "validation_examples": 200,
    "test_examples": 500,
    "test_depth": 256,
}
SUDOKU_HEAD: Recipe = {
    "preset": "sudoku-finetune",
    **{name: SUDOKU[name] for name in ("data", "train_examples", "test_examples", "test_depth")},
    "depth": 96,
    "burn_in": 21,
    "validation_depth": 96,
    "validation_examples": 200,
    "loss": "softmax",
    "batch": 32,
    "lr": 1e-3,
    "weight_decay": 0.01,
    "steps": 60,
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
DT: Recipe = {
    "preset": "dt-maze-small",
    "readout": "last",
    "steps": 4000,
    "train_examples": 20_000,
    "validation_examples": 200,
    "test_data": "ood-mazes:9,19",
    "test_examples": 100,
    "test_depth": 1000,
}
DT_HEAD: Recipe = {
    "preset": "dt-finetune",
    **{name: DT[name] for name in ("test_data", "test_examples", "test_depth")},
    "train_examples": 20_000,
    "depth": 96,
    "burn_in": 21,
    "validation_depth": 96,
    "validation_examples": 200,
    "batch": 16,
    "steps": 100,
    "validate_every": 25,
}


SCALED = ("steps", "train_examples", "validation_examples", "test_examples", "test_depth")


@dataclass
class Study:
    """Does ImR help? Train small models both ways, and compare them."""

    out: Path = Path("runs/replication")
    """The folder for the runs and the comparisons."""
    parts: tuple[Literal["sudoku", "maze", "dt"], ...] = ("sudoku", "maze", "dt")
    """Which experiments to run."""
    processes: int = 2
    """Runs at a time."""
    scale: float = 1.0
    """Multiplies the updates, the examples and the test depths."""

    def train(self, name: str, recipe: Recipe, **changes: Any) -> None:
        """Start a run, or take it up where it stopped."""
        folder, settings = self.out / name, recipe | changes
        settings |= {size: max(2, round(settings[size] * self.scale)) for size in SCALED}
        if "init" not in settings:
            settings["decay_steps"] = settings["steps"]
        # A finished run is resumed too, which checks that its settings are the same.
        settings.setdefault("evaluate", not (folder / "eval" / "report.html").exists())
        try:
            imr_fast.run_training(settings, out=folder, resume=(folder / "settings.yaml").exists())
        except KeyboardInterrupt:
            sys.exit(1)  # it has saved; the main process says so
        print(f"{name}: done", flush=True)

    def tune_heads(self, base: str, recipe: Recipe, seed: int, name: str) -> None:
        for readout in READOUTS:
            init = self.out / base
            self.train(f"{name}-{readout}-{seed}", recipe, init=init, readout=readout, seed=seed)

    def try_rate(self, readout: str, rate: float) -> tuple[float, float]:
        """The merit of seed 0 at this learning rate, by validation alone."""
        name = f"sudoku-{readout}-{rate}-0"
        self.train(name, SUDOKU, readout=readout, lr=rate, evaluate=False)
        lines = map(json.loads, (self.out / name / "metrics.jsonl").read_text().splitlines())
        scored = [line for line in lines if "validation_loss" in line]
        return max((line["validation_accuracy"], -line["validation_loss"]) for line in scored)

    def sudoku(self, readout: str, rate: float, seed: int) -> None:
        name = f"sudoku-{readout}-{rate}-{seed}"
        self.train(name, SUDOKU, readout=readout, lr=rate, seed=seed)
        if readout == "last":
            self.tune_heads(name, SUDOKU_HEAD, seed, "sudoku-head")

    def maze(self, readout: str, prefix: int) -> None:
        self.train(f"maze-{readout}-prefix{prefix}", MAZE, readout=readout, prefix=prefix)

    def dt(self) -> None:
        self.train("dt", DT)
        for seed in SEEDS:
            self.tune_heads("dt", DT_HEAD, seed, "dt-head")

    def compare(self, part: str, rows: dict[str, str]) -> None:
        """`rows` maps LABEL:READOUT to a run's name, where {} stands for each seed."""
        runs = {
            label: list(dict.fromkeys(self.out / name.format(seed) for seed in SEEDS))
            for label, name in rows.items()
        }
        print(imr_fast.compare(runs, out=self.out / part))


def choose_rates(study: Study, pool: Pool) -> dict[str, float]:
    trials = list(itertools.product(READOUTS, RATES))
    merit = dict(zip(trials, pool.starmap(study.try_rate, trials, 1), strict=True))
    for (readout, rate), (accuracy, _) in merit.items():
        print(f"Sudoku, {readout} readout, rate {rate}: {accuracy:.1%} in validation")
    return {readout: max((merit[readout, r], r) for r in RATES)[1] for readout in READOUTS}


def start_worker() -> None:
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the main process stops it


def replicate(study: Study) -> None:
    jobs: list[AsyncResult[Any]] = []
    comparisons = {}
    with multiprocessing.get_context("spawn").Pool(study.processes, start_worker) as pool:
        if "dt" in study.parts:
            jobs.append(pool.apply_async(study.dt))
            comparisons["dt-results"] = {
                "DT:last": "dt",
                "DT (FT):last": "dt-head-last-{}",
                "ImR (FT):mean": "dt-head-mean-{}",
            }
        if "maze" in study.parts:
            cases = itertools.product(READOUTS, (0, PREFIX))
            jobs.append(pool.starmap_async(study.maze, cases, 1))
            comparisons["maze-results"] = {
                "EqR:last": "maze-last-prefix0",
                "ImR:mean": "maze-mean-prefix0",
                "EqR, prefix:last": f"maze-last-prefix{PREFIX}",
                "ImR, prefix:mean": f"maze-mean-prefix{PREFIX}",
            }
        if "sudoku" in study.parts:
            rates = choose_rates(study, pool)
            runs = [(readout, rates[readout], seed) for readout in READOUTS for seed in SEEDS]
            jobs.append(pool.starmap_async(study.sudoku, runs, 1))
            comparisons["sudoku-results"] = {
                "EqR:last": f"sudoku-last-{rates['last']}-{{}}",
                "EqR (FT):last": "sudoku-head-last-{}",
                "ImR (FT):mean": "sudoku-head-mean-{}",
                "ImR:mean": f"sudoku-mean-{rates['mean']}-{{}}",
            }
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
