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
from imr_fast.data.dataset import DataSet, Part
from imr_fast.data.sources import from_arrays, load_data
from imr_fast.engine.reasoner import Reasoner
from imr_fast.errors import InputError, check_count
from imr_fast.evaluation import report as reports
from imr_fast.evaluation.options import Options
from imr_fast.evaluation.progress import Progress
from imr_fast.evaluation.results import Results
from imr_fast.evaluation.schedule import backend_for, batch_size, try_out
from imr_fast.evaluation.share import Share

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

    The model keeps its own precision. Examples that overflow float16 are run again in float32.

    Args:
        data: A SOURCE (a path or a name), or a pair of inputs and targets.
        out: A folder for report.json, examples.csv, report.html and the pictures.
        name: What the report calls the model.
        progress: Called with the updates that are done or skipped so far, and their total,
            which grows with each example that must run again.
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
        sizes = [_plan(model, examples, part, chosen) for part in examples.parts]
        identity = reports.identity(model, examples, chosen)
        store = None if out is None else Progress(Path(out), identity)
        mine = Share(examples, chosen, store, progress).run(model, sizes)

        results, shares = Results(), distributed.gather(mine)
        for share in shares:
            results.merge(share)
        results.rows.sort(key=lambda row: row.example)
        # Progress of format 1 names no backend, and may have left nothing to run.
        backends = results.backends or {backend_for(model, examples.parts[0], chosen, sizes[0])}
        report = reports.Report(
            format=reports.FORMAT,
            model=name or type(model).__name__,
            data=examples.name,
            backend="+".join(sorted(backends)),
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


def _plan(model: Reasoner, data: DataSet, part: Part, options: Options) -> int:
    """Refuse what cannot run, and return the largest batch for one part of the data."""
    sample = try_out(model, data, part, options)
    return options.batch or batch_size(sample)
