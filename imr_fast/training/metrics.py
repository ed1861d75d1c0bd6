"""metrics.jsonl, and optionally TensorBoard and Weights & Biases."""

import collections
import importlib.util
import json
import math
import zlib
from typing import Any

from imr_fast.errors import InputError
from imr_fast.training.folder import METRICS, RunFolder
from imr_fast.training.optimizers import rate_factor
from imr_fast.training.resolve import stored_form
from imr_fast.training.settings import Settings
from imr_fast.training.trainer import Trainer

FORMAT = 1


def check_loggers(settings: Settings) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(settings, name) and importlib.util.find_spec(name) is None:
            raise InputError(f"{name} is not installed: pip install {name}")


class Meter:
    """Averages the figures of the updates since it was last read."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._sums: dict[str, float] = collections.defaultdict(float)

    def add(self, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self._sums[name] += value

    def read(self, step: int) -> dict[str, Any]:
        sums, self._sums = self._sums, collections.defaultdict(float)
        examples = sums["updates"] * self._settings.batch
        rate = sums["timed_updates"] * self._settings.batch / sums["seconds"]
        return {
            "task_loss": sums["task_loss"] / sums["updates"],
            "halt_loss": sums["halt_loss"] / sums["updates"],
            "accuracy": sums["solved"] / examples,
            "outer_steps": sums["outer_steps"] / sums["ended"] if sums["ended"] else None,
            "lr": self._settings.lr * rate_factor(self._settings, step),
            "examples_per_second": rate or None,
        } | ({"startup_seconds": sums["startup_seconds"]} if sums["startup_seconds"] else {})


class Log:
    def __init__(self, folder: RunFolder, settings: Settings, trainer: Trainer) -> None:
        self._folder, path, step = folder, folder.path / METRICS, trainer.step
        self._board: Any = None
        self._wandb: Any = None
        if settings.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(path.parent / "tensorboard"), purge_step=step + 1)
        if settings.wandb:
            import wandb

            self._wandb = wandb.init(
                project=settings.wandb,
                name=path.parent.name,
                id=trainer.wandb_id or f"{zlib.crc32(bytes(path.resolve())):08x}",
                resume="allow",
                config=stored_form(settings),
                dir=path.parent,
            )

    def write(self, step: int, figures: dict[str, Any]) -> None:
        # JSON has no NaN.
        known = {k: v for k, v in figures.items() if v is not None and math.isfinite(v)}
        line = {"format": FORMAT, "step": step, **dict.fromkeys(figures), **known}
        with self._folder.metrics.open("a") as file:
            file.write(json.dumps(line) + "\n")
        for name, value in known.items() if self._board else ():
            self._board.add_scalar(name, value, step)
        if self._wandb:
            self._wandb.log(known, step=step)

    def close(self) -> None:
        if self._board:
            self._board.close()
        if self._wandb:
            self._wandb.finish()
