"""All that is known of the files that earlier releases stored.

Each `upgrade_` function takes a file's content as it was read, and returns it as this release would
have written it, so no other module knows an older format. The caller has already refused a format
that is too new. The files themselves are never rewritten.

| File | Release 1 | Release 2 | Now |
| --- | --- | --- | --- |
| Checkpoint, settings.yaml, report.json | 1 | 1, with more keys | 2 |
| An evaluation's progress | 1 | 2 | 3 |
"""

import dataclasses
import hashlib
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

Stored = dict[str, Any]


# Checkpoints and training runs


def upgrade_checkpoint(header: Stored) -> Stored:
    """Return a checkpoint's header in the newest format.

    `lacks_closures` says that a module's file may lack the tensors that its parts close over,
    since only some of those were stored.
    """
    if str(header["format"]) != "1":
        return header
    header = header | {"format": 2, "provenance": {}, "lacks_closures": True}
    if "run" not in header:
        return header
    run = _RUN_DEFAULTS | {"kernels": header["run"].get("backend")} | header["run"]
    run["kernels"] = str(run["kernels"]).replace(" between=", " post_attention=")
    run["validation_sha256"] = None  # so the best checkpoint is scored again, by today's rule
    run["memory_plan"] = run.pop("footprint", None)
    if run.get("best"):
        run["best"] = {"step": run["best"]["step"], "score": run["best"]["merit"]}
    run["settings"] = _settings_from_1(run["settings"], header.get("kind"))
    return header | {"run": run, "provenance": _provenance_from_1(run, header.get("kind"))}


NOT_STORED = (
    "the release that wrote this checkpoint did not store {}, so the values that the model was "
    "built with are taken to be those of its training"
)
_RUN_DEFAULTS: Stored = {
    "task": None,
    "wandb_id": None,
    "base_sha256": None,
    "attributes_sha256": [],
}


def _provenance_from_1(run: Stored, kind: object) -> Stored:
    """Work out from a run's record how its model is to be read."""
    settings = run["settings"]
    burn_in = settings["test_burn_in"]
    if burn_in is None:
        burn_in = settings.get("burn_in")
    return {
        "readout": settings.get("readout"),
        "burn_in": burn_in,
        "task": run["task"],
        "dtype": _trained_dtype(run, kind),
    }


def _trained_dtype(run: Stored, kind: object) -> str | None:
    """The precision "auto" was float32 on a CPU, and bfloat16 on a GPU that has it."""
    settings = run["settings"]
    if settings.get("method") == "finetune":
        return None  # only the head was trained in that precision
    if settings.get("precision") != "auto":
        return settings.get("precision")
    if kind == "module":
        return None
    backend = run.get("backend")
    has_cpu_kernels = "winograd" in run["kernels"] or (backend == "native" and kind != "dt")
    if settings["device"] == "cpu" or has_cpu_kernels:
        return "float32"
    if settings["device"].startswith("cuda") or backend in ("triton", "cudnn"):
        return "bfloat16"
    return None


def unrecorded_task(input_shape: tuple[int, ...], classes: int | None) -> str | None:
    """Return the task of a run of release 1, which stored none and guessed it from the data.

    Args:
        input_shape: That of one training input.
    """
    for side in (4, 6, 9):
        if input_shape == (side * side,):
            return {side + 2: "sudoku", side + 3: "classes"}.get(classes or 0)
    return None


def upgrade_settings(settings: Stored) -> Stored:
    """Return the content of a run's settings.yaml in the newest format."""
    if str(settings["format"]) != "1":
        return settings
    kind = None if settings.get("init") else settings.get("model")
    return _settings_from_1(settings, kind) | {"format": 2}


def _settings_from_1(settings: Stored, kind: object) -> Stored:
    """Give each newer setting the value that keeps the run on its own losses."""
    is_finetuning = str(settings.get("preset")).endswith("finetune")
    settings = {
        "warmup_stages": None,
        "sampling": "first",
        "test_burn_in": 0 if is_finetuning else None,
        **settings,
    }
    if settings.get("cuda_graph", True):
        settings["cuda_graph"] = None  # True was the default, and not a choice
    if kind in ("eqr", "trm", "hrm"):
        settings["block_lr_scale"] = 1.0  # it had no effect on these models
    return settings


# Reports and interrupted evaluations

# What a report meant by leaving a key out. Release 1 lacks all of them, and release 2 the last two.
_REPORT_DEFAULTS: Stored = {
    "task": None,
    "assumption": "",
    "notes": [],
    "rerun_in_float32": 0,
    "tf32": None,
    "grouped_by": ["start_degree", "size"],
    "trained_readout": None,
    "mean_minus_last": None,
}


def upgrade_report(report: Stored) -> Stored:
    """Return the content of a report.json in the newest format."""
    if str(report["format"]) != "1":
        return report
    return _REPORT_DEFAULTS | _with_evaluation_settings(report) | {"format": 2}


def upgrade_progress(progress: Stored) -> Stored:
    """Return an interrupted evaluation's file in the newest format.

    A setting that stays absent is one that cannot be known, and is not compared on resuming.
    """
    if str(progress["format"]) == "1":
        progress = _progress_from_1(progress)
    if str(progress["format"]) == "2":
        progress = _progress_from_2(progress)
    return progress


def _progress_from_1(progress: Stored) -> Stored:
    """It counted only whole examples, so the cell accuracy and the loss stay unknown."""
    sums: dict[tuple[str, Any], Any] = {}
    for size, degree, counts in progress["correct"]:
        curves = np.full((3, 3, progress["depth"]), np.nan)
        curves[0, :2] = counts
        curves[0, 2] = sum(
            (row["size"], row["start_degree"]) == (size, degree) for row in progress["rows"]
        )
        for name, value in (("", None), ("size", size), ("start_degree", degree)):
            if not name or value is not None:
                sums[name, value] = sums.get((name, value), 0) + curves
    entries = [[*key, curves.tolist()] for key, curves in sums.items()]
    return progress | {"format": 2, "sums": entries, "backends": [], "tf32": None}


def _progress_from_2(progress: Stored) -> Stored:
    """A row's size and start degree have become groups like any other."""
    rows = [dict(row) for row in progress["rows"]]
    for row in rows:
        moved = {name: row.pop(name) for name in ("size", "start_degree")}
        known = {name: value for name, value in moved.items() if value is not None}
        row["groups"] = known | row.get("groups", {})
    return _with_evaluation_settings(progress) | {"format": 3, "rows": rows}


def _with_evaluation_settings(stored: Stored) -> Stored:
    """Add the settings that an older evaluation had no choice in."""
    implied: Stored = {
        "burn_in": 0,
        "metric_names": [],
        "group_names": [],
        "score_depths": [],
        "lyapunov": False,
        "vote": False,
    }
    if stored.get("halt"):
        implied["halt_every"] = stored.get("window")
    if stored.get("halt") or stored.get("restarts", 1) > 1:
        implied["readout"] = "mean"
    return implied | stored


# Models

# How many of a config's fields release 1 had. A later field counted only where it was in use.
_FIELDS_OF_RELEASE_1 = {"EqRConfig": 17, "HRMConfig": 17, "DeepThinkingConfig": 1}


def earlier_model_hash(model: object, newly_owned: Collection[str] = ()) -> str:
    """Return the `model_sha256` under which releases 1 and 2 evaluated this model.

    Args:
        newly_owned: The keys of its state dict that it did not have then.
    """
    digest = hashlib.sha256(_earlier_repr(getattr(model, "config", None)).encode())
    weights = model.state_dict() if isinstance(model, torch.nn.Module) else {}
    for name in sorted(weights, key=lambda name: name in newly_owned):
        if name not in newly_owned:
            digest.update(name.encode())
        if isinstance(weights[name], torch.Tensor) and weights[name].numel():
            values = weights[name].cpu().to_dense().contiguous()
            digest.update(values.view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _earlier_repr(config: Any) -> str:
    kind = type(config).__name__
    if kind not in _FIELDS_OF_RELEASE_1 or not dataclasses.is_dataclass(config):
        return repr(config)
    shown = [
        f"{field.name}={getattr(config, field.name)!r}"
        for place, field in enumerate(dataclasses.fields(config))
        if place < _FIELDS_OF_RELEASE_1[kind] or getattr(config, field.name) != field.default
    ]
    return f"{kind}({', '.join(shown)})"
