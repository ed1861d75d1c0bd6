"""The run folder: its checkpoints with their record of the run, its settings and its logs.

Only a run's own files are replaced, each once its successor is there.
"""

import collections
import contextlib
import functools
import importlib.util
import json
import math
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypedDict

import torch

from imr_fast import distributed, startup
from imr_fast.checkpoints.format import Checkpoint, fill_model, read_checkpoint, write_checkpoint
from imr_fast.core.identity import model_identity
from imr_fast.core.model import Trainable, info_of
from imr_fast.errors import InputError
from imr_fast.files import PARTIAL, begins_with, path_of, refuse_to_replace, write_text
from imr_fast.reports import write as reports
from imr_fast.training.algorithms import LOSSES
from imr_fast.training.config import Settings, read_settings
from imr_fast.training.memory import MemoryPlan
from imr_fast.training.optim import lr_factor

LAST = "last.safetensors"
BEST = "best.safetensors"
METRICS = "metrics.jsonl"
SETTINGS = "settings.yaml"
EVALUATION = "eval"
METRICS_FORMAT = 1
_FILES = (LAST, BEST, METRICS, SETTINGS)
_EVENTS = "tensorboard/events.out.tfevents.*"


class Best(TypedDict):
    """The update with the highest selection score so far, and that score."""

    step: int
    score: list[float]


@dataclass(kw_only=True)
class RunRecord:
    """What a checkpoint's header says of its run. The trainer keeps it up to date.

    Attributes:
        validated_at: The last update that was validated.
        kernels: The choice of kernels as text, and `backend` its first word.
        memory_plan: The fields of the MemoryPlan.
        validation_sha256: The identity of the data on which `best` was scored.
        base_sha256: The identity of the model whose head is fine-tuned.
        attributes_sha256: The identity of the user's own model without its weights, at the start of
            the run and at this checkpoint.
    """

    settings: dict[str, Any]
    step: int = 0
    validated_at: int | None = None
    best: Best | None = None
    task: str | None
    backend: str = ""
    kernels: str = ""
    memory_plan: dict[str, Any] | None = None
    wandb_id: str | None = None
    data_sha256: str
    validation_sha256: str | None
    base_sha256: str | None
    attributes_sha256: list[str]

    @staticmethod
    def of(checkpoint: Checkpoint) -> "RunRecord":
        return RunRecord(**(checkpoint.run or {}))

    def memory_plan_for(self, settings: Settings) -> MemoryPlan | None:
        """Return the plan that a resumed run keeps, to round alike, unless `settings` change it."""
        names = ("lean", "micro_batch", "device")
        is_same = all(self.settings.get(name) == getattr(settings, name) for name in names)
        return MemoryPlan(**self.memory_plan) if self.memory_plan and is_same else None


def holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in _FILES)


def read_run(folder: Path) -> tuple[dict[str, Any], Checkpoint | None]:
    """Return the settings of a run that is to be resumed, and its checkpoint if it saved one."""
    if (folder / LAST).exists():
        checkpoint = read_checkpoint(folder / LAST)
        if checkpoint.run is None or "slots" not in checkpoint.sections:
            raise InputError(f"{folder / LAST}: holds a model, but no training state")
        return RunRecord.of(checkpoint).settings, checkpoint
    if (folder / BEST).exists():
        raise InputError(
            f"{folder}: has no {LAST} to resume from, and starting again would replace {BEST}; "
            f"to go on from that model, pass --init {folder} with another --out"
        )
    if (folder / SETTINGS).exists():
        return read_settings(folder / SETTINGS), None
    raise InputError(f"{folder}: holds no run to resume")


def check_free(folder: Path, settings: Settings) -> None:
    """Refuse a run that would replace what it must not."""
    held = [folder / name for name in _FILES if (folder / name).exists()]
    report = reports.written_in(folder / EVALUATION, reports.REPORT)
    if settings.resume:
        _lines_up_to(folder / METRICS, 0)
    elif (held or report) and not settings.overwrite:
        raise InputError(
            f"{folder}: already holds a run; pass --resume or --overwrite, or choose another folder"
        )
    else:
        refuse_to_replace(held, _is_ours)
        init = path_of(settings.init) if settings.init else None
        if held and init and init.exists() and any(map(init.samefile, [folder, *held])):
            raise InputError(
                f"{folder}: holds the model that this run starts from, which --overwrite would "
                "replace; choose another folder"
            )
    if settings.evaluate:
        reports.check_replaceable(folder / EVALUATION, reports.REPORT)


def _is_ours(path: Path) -> bool:
    if path.suffix == ".safetensors":
        return begins_with(path, b'\\"run\\": {', within=2**24)
    if path.name == METRICS:
        return path.is_file() and (not path.stat().st_size or begins_with(path, b'{"format": '))
    return begins_with(path, b"format: ", within=8)


def _lines_up_to(path: Path, step: int, *, warn: bool = False) -> str:
    """Return a log's lines up to an update. Only its last line can have been torn by a crash."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    kept = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            if json.loads(line)["step"] <= step:
                kept.append(f"{line.decode('utf-8-sig')}\n")
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            if number < len(lines):
                raise InputError(
                    f"{path}, line {number}: is damaged; mend it, or move the file away"
                ) from error
            if warn:
                warnings.warn(f"{path}: its last line is incomplete, and is dropped", stacklevel=2)
    return "".join(kept)


def check_loggers(settings: Settings) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(settings, name) and importlib.util.find_spec(name) is None:
            raise InputError(f"{name} is not installed: pip install {name}")


class Meter:
    """Averages the figures of the updates between two log lines."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._startup_seconds = startup.seconds()

    def add(self, **sums: float) -> None:
        for name, value in sums.items():
            self._sums[name] += value

    def take_line(self, step: int) -> dict[str, Any]:
        """Return the figures since the last line, and begin anew."""
        sums = self._sums
        batch = self._settings.batch
        line: dict[str, Any] = {name: sums[name] / sums["updates"] for name in LOSSES}
        line["accuracy"] = sums["solved"] / (sums["updates"] * batch)
        line["outer_steps"] = sums["outer_steps"] / sums["ended"] if sums["ended"] else None
        line["lr"] = self._settings.lr * lr_factor(self._settings, step)
        line["examples_per_second"] = sums["timed_updates"] * batch / sums["seconds"] or None
        if startup.seconds() > self._startup_seconds:
            line["startup_seconds"] = startup.seconds() - self._startup_seconds
        self._startup_seconds = startup.seconds()
        sums.clear()
        return line


class RunFolder:
    """Writes a run's files. Every process calls it, and only the first one writes.

    Attributes:
        has_last: Whether LAST is this run's, and not absent or that of a run which it replaces.
    """

    def __init__(self, path: Path, settings: Settings, model: Trainable) -> None:
        self.path = path
        self.has_last = settings.resume
        self._settings = settings
        self._model = model
        self._metrics = path / METRICS  # over an earlier run, a scratch file until `_take_over`
        self._earlier_events: list[Path] = []
        self._tensorboard: Any = None
        self._wandb: Any = None

    @contextlib.contextmanager
    def opened(self, step: int, wandb_id: str | None) -> Iterator[None]:
        """Open the logs of a run that is at update `step`."""
        try:
            distributed.on_first(lambda: self._open(step, wandb_id))
            yield
        finally:
            if self._tensorboard:
                self._tensorboard.close()
            if self._wandb:
                self._wandb.finish()

    def _open(self, step: int, wandb_id: str | None) -> None:
        path = self.path
        settings = self._settings
        for name in _FILES:
            for stale in path.glob(f".{name}.*{PARTIAL}"):
                stale.unlink()
        if settings.overwrite:
            self._earlier_events = list(path.glob(_EVENTS))
        if settings.overwrite and ((path / LAST).exists() or (path / BEST).exists()):
            self._metrics = path / f".{METRICS}.new{PARTIAL}"
            self._metrics.touch()
        else:  # lines from after the checkpoint will be written again
            lines = _lines_up_to(self._metrics, step, warn=True) if settings.resume else ""
            write_text(path / SETTINGS, settings.to_yaml())
            write_text(self._metrics, lines)

        if settings.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._tensorboard = SummaryWriter(str(path / "tensorboard"), purge_step=step + 1)
        if settings.wandb:
            import wandb

            self._wandb = wandb.init(
                project=settings.wandb,
                name=path.name,
                id=wandb_id,
                resume="allow",
                reinit="create_new",  # two heads may be open at once
                config=settings.stored(),
                dir=path,
            )

    def log(self, step: int, figures: dict[str, Any]) -> None:
        """Append a line to metrics.jsonl, and send it to TensorBoard and W&B."""
        if distributed.rank():
            return
        # JSON has no NaN.
        known = {k: v for k, v in figures.items() if v is not None and math.isfinite(v)}
        line = {"format": METRICS_FORMAT, "step": step, **dict.fromkeys(figures), **known}
        with self._metrics.open("a") as file:
            file.write(json.dumps(line) + "\n")
        if self._tensorboard:
            for name, value in known.items():
                self._tensorboard.add_scalar(name, value, step)
        if self._wandb:
            self._wandb.log(known, step=step)

    def save(self, name: str, record: RunRecord, sections: dict[str, Any]) -> None:
        """Write the model to BEST or LAST, with further `sections` of tensors."""

        def write() -> None:
            if name == BEST:
                self._drop_report()
            write_checkpoint(
                self.path / name,
                self._model,
                sections=sections,
                run=asdict(record),
                base_sha256=self._frozen_sha256,
            )
            if name == LAST:
                self._take_over()

        distributed.on_first(write)
        self.has_last |= name == LAST

    def load(self, name: str, *, ema: bool) -> int:
        """Make the model that of BEST or LAST. Returns that checkpoint's update."""
        checkpoint = distributed.on_first(lambda: read_checkpoint(self.path / name))
        fill_model(self._model, checkpoint, ema=ema)
        torch.clear_autocast_cache()
        return RunRecord.of(checkpoint).step

    @functools.cached_property
    def _frozen_sha256(self) -> str | None:
        """The identity of a language model's base, which is too large to hash at each save."""
        return model_identity(self._model, head=False) if info_of(self._model).head_only else None

    def _take_over(self) -> None:
        """Replace an earlier run's settings and logs, once this one has a last checkpoint."""
        if self._metrics.name != METRICS:
            write_text(self.path / SETTINGS, self._settings.to_yaml())
            self._metrics = self._metrics.replace(self.path / METRICS)
        while self._earlier_events:
            self._earlier_events.pop().unlink(missing_ok=True)

    def _drop_report(self) -> None:
        """Delete the report in eval/, since the checkpoint that it describes is being replaced."""
        for path in reports.written_in(self.path / EVALUATION, reports.REPORT):
            path.unlink()
        with contextlib.suppress(OSError):
            (self.path / EVALUATION).rmdir()
