"""From result rows to the figures of report.json."""

import collections
import hashlib
import importlib.metadata
import platform
import statistics
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from imr_fast.data.dataset import DataSet
from imr_fast.evaluation.batch import device_of
from imr_fast.evaluation.options import Options
from imr_fast.evaluation.results import READOUTS, SELECTIONS, STABILITY, Results, Row
from imr_fast.kernels import cards

FORMAT = 1


class Report(dict[str, Any]):
    """The content of report.json. `rows` holds the lines of examples.csv."""

    rows: list[Row]


def stability_window(data: DataSet, options: Options) -> int:
    return min(options.depth, options.stability_window or (101 if data.kind == "image" else 64))


def _weights_digest(model: object) -> str:
    digest = hashlib.sha256(repr(getattr(model, "config", None)).encode())
    for name, tensor in model.state_dict().items() if isinstance(model, torch.nn.Module) else ():
        digest.update(name.encode())
        digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def identity(model: object, data: DataSet, options: Options) -> dict[str, Any]:
    """All that decides the results: an interrupted evaluation goes on only if this is the same."""
    return {
        "model_sha256": _weights_digest(model),
        "data_sha256": data.digest(),
        "precision": str(getattr(model, "dtype", "as given")).removeprefix("torch."),
        "depth": options.depth,
        "noise": options.noise,
        "seed": options.seed,
        "stability_window": stability_window(data, options),
        "window": options.window,
        "early_stop": options.early_stop,
        "halt": options.halt,
        "restarts": options.restarts,
        "max_confidence": options.max_confidence,
    }


def environment(model: object) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in ("imr_fast", "torch", "triton", "numpy"):
        found = importlib.metadata.distributions(name=package)
        versions[package] = next((distribution.version for distribution in found), "not installed")
    device = device_of(model)
    card = cards.card_of(device)
    return {"device": card.name if card else device.type, "versions": versions}


def _share(values: Iterable[object]) -> float | None:
    known = [bool(value) for value in values]
    return sum(known) / len(known) if known else None


def _stability(rows: list[Row]) -> dict[str, Any]:
    counts = {
        name: {c: sum(getattr(row, f"{name}_stability") == c for row in rows) for c in STABILITY}
        for name in READOUTS
    }
    shares = {
        name: {c: count / len(rows) if rows else None for c, count in classes.items()}
        for name, classes in counts.items()
    }
    return {"examples": len(rows), "stability": shares, "stability_counts": counts}


def _group(rows: list[Row], counts: Iterable[np.ndarray]) -> dict[str, Any]:
    curves = (np.sum(list(counts), axis=0) / len(rows)).tolist()
    return {**_stability(rows), "accuracy": dict(zip(READOUTS, curves, strict=True))}


def _by(results: Results, trait: str, place: int) -> dict[str, Any]:
    values = sorted({value for key in results.correct if (value := key[place]) is not None})
    return {
        str(value): _group(
            [row for row in results.rows if getattr(row, trait) == value],
            (counts for key, counts in results.correct.items() if key[place] == value),
        )
        for value in values
    }


def _stopping(rows: list[Row], options: Options) -> dict[str, Any]:
    full, updates = len(rows) * options.depth * options.restarts, sum(row.updates for row in rows)
    stopped = [row for row in rows if row.stopped_by]
    figures = ["accuracy", "stability", "valid", "groups", "periods", "median_settled_at"]
    figures += ["by_size", "by_start_degree"] + ["restart_accuracy"] * (options.restarts > 1)
    return {
        "updates": updates,
        "updates_saved": full - updates,
        "stopped_examples": len(stopped),
        "extrapolated": {
            "figures": figures,
            "after_depth": min(row.stopped_at or 0 for row in stopped),
            "mean": "completed from the last window's mean; a halted example keeps its answer",
            "last": "not computed: repeats the last window that ran, so it is only a guess",
        }
        if stopped
        else None,
    }


def summarise(results: Results, options: Options) -> dict[str, Any]:
    rows = results.rows
    finite = [row for row in rows if row.finite]
    periods = collections.Counter(row.period for row in finite)
    figures = {
        **_group(rows, results.correct.values()),
        **_stopping(rows, options),
        "non_finite": len(rows) - len(finite),
        "rerun_in_float32": sum(row.rerun_in_float32 for row in rows),
        "tf32": results.tf32,
        "valid": None,
        "non_fixed_rate": _share(row.fixed is False for row in rows),
        "groups": {
            "fixed": _stability([row for row in finite if row.fixed]),
            "non_fixed": _stability([row for row in finite if not row.fixed]),
        },
        "by_size": _by(results, "size", 0),
        "by_start_degree": _by(results, "start_degree", 1),
        "periods": {str(p or "none"): periods[p] for p in sorted(periods, key=lambda p: p or 1e9)},
        "median_settled_at": {
            name: statistics.median([getattr(row, f"{name}_settled_at") for row in finite] or [0])
            for name in READOUTS
        },
    }
    if finite and all(row.mean_valid is not None for row in finite):
        figures["valid"] = {n: _share(getattr(r, f"{n}_valid") for r in rows) for n in READOUTS}
    if options.restarts > 1:
        figures["restart_accuracy"] = {
            name: _share(getattr(row, f"{name}_correct") for row in rows) for name in SELECTIONS
        }
    if options.max_confidence:
        figures["max_confidence_accuracy"] = _share(row.max_confidence_correct for row in rows)
    return figures
