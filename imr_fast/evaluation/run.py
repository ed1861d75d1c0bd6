"""run_evaluation: one pass over a data set that gives every figure."""

import contextlib
import dataclasses
import functools
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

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
from imr_fast.evaluation.share import Share, run_shares
from imr_fast.evaluation.together import same_trajectory
from imr_fast.evaluation.voting import Election
from imr_fast.files import claimed, path_of
from imr_fast.reports.report import FORMAT, Report
from imr_fast.tasks.overlap import count_seen
from imr_fast.tasks.sources import check_unambiguous, first_that_fits, load_data

TANGENTS_KEEP = 100  # states' worth of activations, for one sub-step and its two backward passes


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
    options |= {"task": task, "metrics": metrics, "groups": groups, "progress": progress}
    return evaluate_all([Subject(model, out, name)], data, **options)[0]


class Subject(NamedTuple):
    model: Reasoner
    out: str | os.PathLike[str] | None = None
    name: str | None = None
    seed: int | None = None  # in place of the options' own


def evaluate_all(
    subjects: Sequence[Subject],
    data: Any,
    *,
    task: tasks.Asked = None,
    metrics: Mapping[str, Metric] | None = None,
    groups: Mapping[str, Group] | Group | None = None,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> list[Report]:
    """`run_evaluation` for each, in one pass for all whose trajectories coincide."""
    if unknown := sorted(options.keys() - {field.name for field in dataclasses.fields(Options)}):
        raise InputError(f"run_evaluation has no option {unknown[0]!r}")
    for model, *_ in subjects:
        if not isinstance(model, Reasoner):
            kind = type(model).__name__
            raise InputError(f"a {kind} is not a Reasoner; imr_fast.load opens a file")
    chosen, counts = Options(**options), dict[int, tuple[int, int]]()

    def count(number: int, done: int, total: int) -> None:
        counts[number] = done, total
        if progress:
            progress(sum(n for n, _ in counts.values()), sum(n for _, n in counts.values()))

    with (
        distributed.joined(device_of(subjects[0].model), keep_device=True),
        contextlib.ExitStack() as held,
    ):
        clock, evaluations = _Clock(), []
        read = functools.lru_cache(typed=True)(load_data)  # an AsStored source equals its text
        for subject in subjects:
            held.enter_context(evaluating(subject.model))
            own = chosen if subject.seed is None else dataclasses.replace(chosen, seed=subject.seed)
            fitting = functools.partial(_Examples.of, subject.model, tasks.named(task), own, read)
            examples = first_that_fits(data, fitting)
            job = Job(
                subject.model,
                examples.fitted.task,
                own,
                _metrics(metrics),
                examples.fitted.has_loss,
                Election.of(examples.fitted.data, own.vote),
            )
            evaluations.append(_Evaluation(subject, job, examples, groups))
        for number, evaluation in enumerate(evaluations):
            evaluation.open(held, functools.partial(count, number))
            counts[number] = evaluation.share.progress
        for members in _passes(evaluations):
            _run_pass(members, clock)
            clock = _Clock()
    for report in (evaluation.report for evaluation in evaluations):
        if report["non_finite"]:
            warnings.warn(
                f"the state of {report['non_finite']} of {report['examples']} examples turned "
                "non-finite; they count as unsolved, and belong to no stability class",
                RuntimeWarning,
                stacklevel=3,
            )
    return [evaluation.report for evaluation in evaluations]


@dataclasses.dataclass(frozen=True)
class _Clock:
    began: float = dataclasses.field(default_factory=time.monotonic)
    earlier: float = dataclasses.field(default_factory=startup.seconds)

    def read(self) -> dict[str, float]:
        starting = startup.seconds() - self.earlier
        return {"seconds": time.monotonic() - self.began, "startup_seconds": starting}


def _passes(evaluations: list["_Evaluation"]) -> list[list["_Evaluation"]]:
    passes: list[list[_Evaluation]] = []
    for evaluation in evaluations:
        if members := next((each for each in passes if evaluation.can_join(each[0])), None):
            members.append(evaluation)
        else:
            passes.append([evaluation])
    return passes


def _run_pass(members: list["_Evaluation"], clock: _Clock) -> None:
    job, fitted = members[0].job, members[0].examples.fitted
    options = job.options
    kept = options.window + 4 * len(members) if members[1:] or options.lyapunov else 0
    kept += TANGENTS_KEEP * options.lyapunov
    sizes = [options.batch or batch_size(sample, kept) for sample in fitted.samples]
    with randomness.seeded(options.seed, device_of(job.model)):  # for what a step draws itself
        run_shares([member.share for member in members], fitted.data, sizes)
    for member in members:
        member.conclude(sizes[0], clock.read())
    for member in members:
        member.write()


class _Evaluation:
    """Of one model. Making it checks all that can be, and writes nothing."""

    def __init__(self, subject: Subject, job: Job, examples: "_Examples", groups: Any) -> None:
        self.job, self.examples, self._subject, fitted = job, examples, subject, examples.fitted
        self._folder = None if subject.out is None else path_of(subject.out)
        self._groups, data = Groups(groups, examples.available), fitted.data
        checking.check(job, fitted, self._groups)
        self._unscored = checking.unscored_examples(data, job.task)
        self._trained_on = count_seen(job.model, examples.task, data)
        self._notes = checking.idle_options(job, fitted.samples[0])
        self._notes += checking.notes_on_figures(
            job, len(self._unscored), self._trained_on, len(data)
        )
        self._notes += checking.unused_identifiers(job.model, data)
        name = tasks.name_of(examples.task)
        self._identity = summary.identity(job, data, name, self._groups.names)
        for key, value in self._identity.items():
            distributed.check_same(key, value)

    def open(self, held: contextlib.ExitStack, progress: Callable[[int, int], None]) -> None:
        self._store = None
        if (folder := self._folder) is not None:
            distributed.on_first(lambda: held.enter_context(claimed(folder)))
            self._store = Progress(folder, self._identity, self.job.options.overwrite)
        data = self.examples.fitted.data
        self.share = Share(self.job, data, self._unscored, self._groups, self._store, progress)

    def can_join(self, other: "_Evaluation") -> bool:
        """Stopping early depends on the head, and ends the trajectory."""
        model, options = self.job.model, self.job.options
        free = {"model_sha256"}
        if not (options.noise or getattr(model, "_starts_at_random", True)):
            free.add("seed")
        return (
            not options.stops
            and all(other._identity[k] == v for k, v in self._identity.items() if k not in free)
            and same_trajectory(model, other.job.model)
        )

    def conclude(self, size: int, times: dict[str, float]) -> None:
        job, data = self.job, self.examples.fitted.data
        results, shares = Results(), distributed.gather(self.share.results)
        for share in shares:
            results.merge(share)
        results.rows.sort(key=lambda row: row.example)
        # Progress of format 1 names no backend, and may have left nothing to run.
        backends = results.backends or {backend_for(job, data.parts[0], size)}
        self.report = Report(
            format=FORMAT,
            model=self._subject.name or type(job.model).__name__,
            data=data.name,
            backend="+".join(sorted(backends)),
            assumption=self.examples.assumption,
            notes=self._notes,
            unscored_examples=len(self._unscored),
            train_overlap=self._trained_on,
            examples_per_process=[len(share.rows) for share in shares],
            **times,
            **self._identity,
            **summary.environment(job.model),
            **summary.summarise(results, job),
        )
        self.report.rows = results.rows

    def write(self) -> None:
        if (folder := self._folder) is not None and self._store is not None:
            data = self.examples.fitted.data
            distributed.on_first(lambda: _write(folder, self.report, self.job, data))
            self._store.clear()


@dataclasses.dataclass(frozen=True)
class _Examples:
    fitted: Fit  # those within the limit
    available: int  # how many the caller gave
    task: Task
    assumption: str

    @classmethod
    def of(
        cls,
        model: Reasoner,
        asked: Task | None,
        options: Options,
        read: Callable[..., DataSet],
        source: Any,
    ) -> "_Examples":
        if isinstance(source, str | os.PathLike):
            check_unambiguous(source)
            source = read(source, options.split, options.limit)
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
