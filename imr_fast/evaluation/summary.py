"""From result rows to the figures of report.json."""

import collections
import functools
import hashlib
import importlib.metadata
import platform
import statistics
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from imr_fast.core import reach
from imr_fast.core.reasoner import device_of
from imr_fast.data.dataset import DataSet
from imr_fast.evaluation.job import Job
from imr_fast.evaluation.options import Options
from imr_fast.evaluation.results import CURVES, EVERYONE, Key, Results, keys_of
from imr_fast.kernels import cards
from imr_fast.reports.report import READOUTS, SELECTIONS, STABILITY, Row


def _weights_digest(model: object) -> str:
    digest = hashlib.sha256(repr(getattr(model, "config", None)).encode())
    named, modules = {}, list(model.modules()) if isinstance(model, torch.nn.Module) else []
    if isinstance(model, torch.nn.Module):
        named = model.state_dict()
    tables = [table for m in modules for table in (m._parameters, m._buffers, vars(m))]
    own = {id(value) for table in tables for value in table.values()}
    own |= set(map(id, getattr(model, "_trained_on", {}).values()))
    closed_over = [t for t in reach.within(model, torch.Tensor) if id(t) not in own]
    for name, tensor in [*named.items(), *(("", tensor) for tensor in closed_over)]:
        digest.update(name.encode())
        if isinstance(tensor, torch.Tensor) and tensor.numel():
            digest.update(
                tensor.detach()
                .cpu()
                .to_dense()
                .contiguous()
                .view(-1)
                .view(torch.uint8)
                .numpy()
                .data
            )
    return digest.hexdigest()


def _precision(model: object) -> str:
    kind = device_of(model).type
    other = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else "as given"
    return str(getattr(model, "dtype", other)).removeprefix("torch.")


def identity(job: Job, data: DataSet, task: str, groups: list[str]) -> dict[str, Any]:
    """All that decides the results: an interrupted evaluation goes on only if this is the same."""
    model, options = job.model, job.options
    return {
        "model_sha256": _weights_digest(model),
        "data_sha256": data.digest(),
        "precision": _precision(model),
        "task": task,
        "metric_names": list(job.metrics),
        "group_names": groups,
        "burn_in": job.burn_in,
        "depth": options.depth,
        "noise": options.noise,
        "seed": options.seed,
        "stability_window": job.stability_window,
        "window": options.window,
        "early_stop": options.early_stop,
        "halt": options.halt,
        "restarts": options.restarts,
        "max_confidence": options.max_confidence,
        "lyapunov": options.lyapunov,
        "vote": job.election is not None,
    }


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("imr_fast", "torch", "triton", "numpy"):
        found = importlib.metadata.distributions(name=package)
        versions[package] = next((distribution.version for distribution in found), "not installed")
    return versions


def environment(model: object) -> dict[str, Any]:
    device = device_of(model)
    card = cards.card_of(device)
    return {"device": card.name if card else device.type, "versions": dict(_versions())}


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


def _group(rows: list[Row], sums: np.ndarray, job: Job) -> dict[str, Any]:
    with np.errstate(invalid="ignore", divide="ignore"):
        shares = sums[:, :2] / sums[:, 2:]
    known = shares.astype(object)
    known[~np.isfinite(shares)] = None  # JSON has no NaN
    curves = [dict(zip(READOUTS, pair, strict=True)) for pair in known.tolist()]
    figures = dict(zip(CURVES, curves, strict=False)) | ({} if job.has_loss else {"loss": None})
    metrics = dict(zip(job.metrics, curves[len(CURVES) :], strict=True))
    return {**_stability(rows), **figures, "metrics": metrics, **_medians(rows, job)}


def _medians(rows: list[Row], job: Job) -> dict[str, Any]:
    finite = [row for row in rows if row.finite]

    def median(column: str) -> float:
        return statistics.median([getattr(row, column) for row in finite] or [0])

    found: dict[str, Any] = {"median_settled_at": {n: median(f"{n}_settled_at") for n in READOUTS}}
    if job.options.lyapunov:
        exponent = median("lyapunov")  # −∞ where the step forgets its state altogether
        found["median_lyapunov"] = exponent if finite and np.isfinite(exponent) else None
    return found


def _order(key: Key) -> tuple[float, str]:
    """Numbers by their value, and then text."""
    try:
        return float(str(key[1])), ""
    except ValueError:
        return np.inf, str(key[1])


def _by_group(results: Results, job: Job) -> dict[str, Any]:
    members = collections.defaultdict(list)
    for row in results.rows:
        for key in keys_of(row)[1:]:
            members[key].append(row)
    names = dict.fromkeys(["start_degree", "size", *(name for name, _ in members)])
    found: dict[str, Any] = {f"by_{name}": {} for name in names}
    for key in sorted(members, key=_order):
        found[f"by_{key[0]}"][str(key[1])] = _group(members[key], results.sums[key], job)
    return {"grouped_by": list(names), **found}


def _stopping(rows: list[Row], options: Options, groups: list[str]) -> dict[str, Any]:
    full, updates = len(rows) * options.depth * options.restarts, sum(row.updates for row in rows)
    stopped = [row for row in rows if row.stopped_by]
    figures = ["accuracy", "stability", "valid", "groups", "periods", "median_settled_at"]
    figures += ["cell_accuracy", "loss", "metrics", *(f"by_{name}" for name in groups)]
    figures += ["restart_accuracy"] * (options.restarts > 1)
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


def summarise(results: Results, job: Job) -> dict[str, Any]:
    rows, options, by_group = results.rows, job.options, _by_group(results, job)
    finite = [row for row in rows if row.finite]
    periods = collections.Counter(row.period for row in finite)
    figures = {
        **_group(rows, results.sums[EVERYONE], job),
        **_stopping(rows, options, by_group["grouped_by"]),
        "non_finite": len(rows) - len(finite),
        "rerun_in_float32": sum(row.rerun_in_float32 for row in rows),
        "tf32": results.tf32,
        "valid": None,
        "non_fixed_rate": _share(row.fixed is False for row in rows),
        "groups": {
            "fixed": _stability([row for row in finite if row.fixed]),
            "non_fixed": _stability([row for row in finite if not row.fixed]),
        },
        **by_group,
        "periods": {str(p or "none"): periods[p] for p in sorted(periods, key=lambda p: p or 1e9)},
    }
    if finite and all(row.mean_valid is not None for row in finite):
        figures["valid"] = {n: _share(getattr(r, f"{n}_valid") for r in rows) for n in READOUTS}
    if options.restarts > 1:
        figures["restart_accuracy"] = {
            name: _share(getattr(row, f"{name}_correct") for row in rows) for name in SELECTIONS
        }
    if options.max_confidence:
        figures["max_confidence_accuracy"] = _share(row.max_confidence_correct for row in rows)
    return figures | (job.election.count(rows) if job.election else {})
