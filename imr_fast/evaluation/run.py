"""run_evaluation: one pass over a data set that gives every figure."""

import contextlib
import dataclasses
import functools
import os
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from imr_fast import distributed, randomness, startup, tasks
from imr_fast.core.reasoner import Reasoner, device_of
from imr_fast.core.task import Task
from imr_fast.data.dataset import DataSet
from imr_fast.data.memory import from_memory
from imr_fast.errors import InputError
from imr_fast.evaluation import checking, summary
from imr_fast.evaluation.fitting import Fit, evaluating, fit
from imr_fast.evaluation.groups import Group, Groups
from imr_fast.evaluation.job import Job, Metric
from imr_fast.evaluation.options import Options
from imr_fast.evaluation.portrait import portrait_for
from imr_fast.evaluation.progress import Progress
from imr_fast.evaluation.results import Results
from imr_fast.evaluation.schedule import backend_for, batch_size
from imr_fast.evaluation.share import Share
from imr_fast.files import claimed, path_of
from imr_fast.reports.report import FORMAT, Report
from imr_fast.tasks.overlap import count_seen
from imr_fast.tasks.sources import check_unambiguous, first_that_fits, load_data


def run_evaluation(
    model: Reasoner,
    data: Any,
    *,
    task: tasks.Asked = None,
    metrics: Mapping[str, Metric] | None = None,
    groups: Mapping[str, Group] | Group | None = None,
    out: str | os.PathLike[str] | None = None,
    name: str | None = None,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> Report:
    """Evaluate both readouts at every depth up to `depth`, and return the report.

    The model keeps its own precision. Examples that overflow float16 are run again in float32.

    Args:
        data: A SOURCE (a path or a name), (inputs, targets), or a map-style Dataset of such pairs.
        task: A Task or a built-in one's name. By default, the one whose rules the data obeys.
        metrics: By name, f(logits, target) -> (batch,). Each gives a curve for each readout.
        groups: By name, a value for each example or f(x, target) -> (batch,). The report gives its
            figures for each value, under "by_NAME".
        out: A folder for report.json, examples.csv, report.html and the pictures.
        name: What the report calls the model.
        progress: Called with the updates that are done or skipped so far, and their total,
            which grows with each example that must run again.
        options: The flags of `imr-fast evaluate`, such as depth, burn_in, limit and early_stop.
    """
    if unknown := sorted(options.keys() - {field.name for field in dataclasses.fields(Options)}):
        raise InputError(f"run_evaluation has no option {unknown[0]!r}")
    if not isinstance(model, Reasoner):
        raise InputError(f"a {type(model).__name__} is not a Reasoner; imr_fast.load opens a file")
    chosen, folder = Options(**options), None if out is None else path_of(out)
    with (
        distributed.joined(device_of(model), keep_device=True),
        contextlib.ExitStack() as held,
        evaluating(model),
    ):
        began, earlier = time.monotonic(), startup.seconds()
        examples = first_that_fits(
            data, functools.partial(_Examples.of, model, tasks.named(task), chosen)
        )
        fitted, grouping = examples.fitted, Groups(groups, examples.available)
        job, data = Job(model, fitted.task, chosen, _metrics(metrics), fitted.has_loss), fitted.data
        checking.check(job, fitted, grouping)
        unscored = checking.unscored_examples(data, job.task)
        trained_on = count_seen(model, examples.task, data)
        notes = checking.idle_options(job, fitted.samples[0])
        notes += checking.notes_on_figures(job, len(unscored), trained_on, len(data))
        sizes = [chosen.batch or batch_size(sample) for sample in fitted.samples]
        identity = summary.identity(job, data, tasks.name_of(examples.task), grouping.names)
        for key, value in identity.items():
            distributed.check_same(key, value)
        if folder is not None:
            distributed.on_first(lambda: held.enter_context(claimed(folder)))
        store = None if folder is None else Progress(folder, identity, chosen.overwrite)
        with randomness.seeded(chosen.seed, device_of(model)):  # for what a step draws itself
            mine = Share(job, data, unscored, grouping, store, progress).run(sizes)

        results, shares = Results(), distributed.gather(mine)
        for share in shares:
            results.merge(share)
        results.rows.sort(key=lambda row: row.example)
        # Progress of format 1 names no backend, and may have left nothing to run.
        backends = results.backends or {backend_for(job, data.parts[0], sizes[0])}
        report = Report(
            format=FORMAT,
            model=name or type(model).__name__,
            data=data.name,
            backend="+".join(sorted(backends)),
            assumption=examples.assumption,
            notes=notes,
            unscored_examples=len(unscored),
            train_overlap=trained_on,
            examples_per_process=[len(share.rows) for share in shares],
            seconds=time.monotonic() - began,
            startup_seconds=startup.seconds() - earlier,
            **identity,
            **summary.environment(model),
            **summary.summarise(results, job),
        )
        report.rows = results.rows
        if folder is not None and store is not None:
            distributed.on_first(lambda: _write(folder, report, job, data))
            store.clear()
    if report["non_finite"]:
        warnings.warn(
            f"the state of {report['non_finite']} of {report['examples']} examples turned "
            "non-finite; they count as unsolved, and belong to no stability class",
            RuntimeWarning,
            stacklevel=2,
        )
    return report


@dataclasses.dataclass(frozen=True)
class _Examples:
    fitted: Fit  # those within the limit
    available: int  # how many the caller gave
    task: Task
    assumption: str

    @classmethod
    def of(cls, model: Reasoner, asked: Task | None, options: Options, source: Any) -> "_Examples":
        if isinstance(source, str | os.PathLike):
            check_unambiguous(source)
            source = load_data(source, options.split, options.limit)
        given = from_memory(source)
        data = given.with_parts(*(part.first(options.limit) for part in given.parts))
        task, assumption = tasks.choose(asked, data, model)
        return cls(fit(model, data, task, options.backend), len(given), task, assumption)


def _metrics(metrics: Mapping[str, Metric] | None) -> Mapping[str, Metric]:
    pairs = metrics.items() if isinstance(metrics, Mapping) else [(None, None)] * bool(metrics)
    if not all(isinstance(name, str) and callable(metric) for name, metric in pairs):
        raise InputError("metrics must map names to functions of (logits, target)")
    return metrics or {}


def _write(out: Path, report: Report, job: Job, data: DataSet) -> None:
    """The figures go to disk first, so that nothing in the drawing can lose them."""
    from imr_fast.reports import folder  # matplotlib is slow to import

    folder.write_figures(out, report)
    portrait = portrait_for(job, data, report.rows) if job.options.pictures else None
    folder.write_page(out, report, portrait, job.task)
