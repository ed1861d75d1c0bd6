"""run_evaluation: one pass over a data set that gives every figure."""

import contextlib
import dataclasses
import os
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from imr_fast import distributed
from imr_fast.data.dataset import DataSet
from imr_fast.data.sources import from_arrays, load_data
from imr_fast.engine.reasoner import Reasoner
from imr_fast.errors import InputError, check_count
from imr_fast.evaluation import report as reports
from imr_fast.evaluation.options import Options
from imr_fast.evaluation.progress import Progress
from imr_fast.evaluation.results import Results, Row, describe
from imr_fast.evaluation.schedule import batch_size, class_axis, run_tracks, try_out
from imr_fast.evaluation.track import Track

Source = str | os.PathLike[str] | DataSet | tuple[Any, Any]


@contextlib.contextmanager
def evaluating(model: object) -> Iterator[None]:
    """Eval mode and no gradient, for a while."""
    modes = {m: m.training for m in model.modules()} if isinstance(model, torch.nn.Module) else {}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def run_evaluation(
    model: Reasoner,
    data: Source,
    *,
    out: str | os.PathLike[str] | None = None,
    name: str | None = None,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> reports.Report:
    """Evaluate both readouts at every depth up to `depth`, and return the report.

    Args:
        data: A SOURCE (a path or a name), or a pair of inputs and targets.
        out: A folder for report.json, examples.csv, report.html and the pictures.
        name: What the report calls the model.
        progress: Called with the updates that are done or skipped so far, and their total.
        options: The flags of `imr-fast evaluate`, such as depth, limit and early_stop.
    """
    if unknown := sorted(options.keys() - {field.name for field in dataclasses.fields(Options)}):
        raise InputError(f"run_evaluation has no option {unknown[0]!r}")
    if not isinstance(model, Reasoner):
        raise InputError(f"a {type(model).__name__} is not a Reasoner; imr_fast.load opens a file")
    chosen, began = Options(**options), time.monotonic()
    examples = _examples(data, chosen)
    if chosen.picture_example is not None:
        check_count("picture_example", chosen.picture_example, 0, len(examples) - 1)
    with evaluating(model):
        plans = [_plan(model, examples, index, chosen) for index in range(len(examples.parts))]
        identity = reports.identity(model, examples, chosen)
        store = None if out is None else Progress(Path(out), identity)
        mine = _run(model, examples, chosen, [size for size, _ in plans], store, progress)

        results, shares = Results(), distributed.gather(mine)
        for share in shares:
            results.merge(share)
        results.rows.sort(key=lambda row: row.example)
        report = reports.Report(
            format=reports.FORMAT,
            model=name or type(model).__name__,
            data=examples.name,
            backend="+".join(dict.fromkeys(backend for _, backend in plans)),
            examples_per_process=[len(share.rows) for share in shares],
            seconds=time.monotonic() - began,
            **identity,
            **reports.environment(model),
            **reports.summarise(results, chosen),
        )
        report.rows = results.rows
        if out is not None and store is not None:
            from imr_fast.evaluation.output import write_report  # matplotlib is slow to import

            distributed.on_first(lambda: write_report(Path(out), report, model, examples, chosen))
            store.clear()
    if report["non_finite"]:
        warnings.warn(
            f"the state of {report['non_finite']} of {report['examples']} examples turned "
            "non-finite; they count as unsolved, and belong to no stability class",
            RuntimeWarning,
            stacklevel=2,
        )
    return report


def _examples(data: Source, options: Options) -> DataSet:
    if isinstance(data, str | os.PathLike):
        return load_data(data, options.split, options.limit)
    if isinstance(data, tuple | list) and len(data) == 2:
        data = from_arrays(*data)
    if not isinstance(data, DataSet):
        raise InputError("data must be a path, the name of a data set, or (inputs, targets)")
    return data.with_parts(*(part.first(options.limit) for part in data.parts))


def _plan(model: Reasoner, data: DataSet, index: int, options: Options) -> tuple[int, str]:
    """The batch size for one part of the data, and the backend that will run it."""
    sample = try_out(model, data, data.parts[index], options)
    return options.batch or batch_size(sample), sample.dynamics.backend


def _run(
    model: Reasoner,
    data: DataSet,
    options: Options,
    sizes: list[int],
    store: Progress | None,
    progress: Callable[[int, int], None] | None,
) -> Results:
    """This process's share of the examples that are not yet done."""
    earlier = distributed.on_first(lambda: store.take_over(options) if store else Results())
    results = earlier if distributed.rank() == 0 else Results()
    remaining = sorted(set(range(len(data))) - {row.example for row in earlier.rows})
    mine = remaining[distributed.rank() :: distributed.world_size()]
    each = options.depth * options.restarts
    done, total = len(results.rows) * each, (len(results.rows) + len(mine)) * each

    def count(updates: int) -> None:
        nonlocal done
        done += updates
        if progress:
            progress(done, total)

    try:
        for row, track in _finish_examples(model, data, options, sizes, mine, count):
            results.add(row, track)
            if store:
                store.save_if_due(results)
    finally:
        if store:
            store.save(results)
    return results


def _finish_examples(
    model: Reasoner,
    data: DataSet,
    options: Options,
    sizes: list[int],
    examples: list[int],
    count: Callable[[int], None],
) -> Iterator[tuple[Row, Track]]:
    first, window = 0, reports.stability_window(data, options)
    for part, size in zip(data.parts, sizes, strict=True):
        indices = [example - first for example in examples if 0 <= example - first < len(part)]
        tracks = (Track(index, restart) for index in indices for restart in range(options.restarts))
        ended: dict[int, list[Track]] = {}
        for track in run_tracks(model, part, tracks, options, size, class_axis(data), count):
            ended.setdefault(track.index, []).append(track)
            if len(ended[track.index]) == options.restarts:
                restarts = sorted(ended.pop(track.index), key=lambda track: track.restart)
                yield (
                    describe(model, data, part, first + track.index, restarts, window),
                    restarts[0],
                )
        first += len(part)
