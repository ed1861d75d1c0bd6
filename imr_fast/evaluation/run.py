"""run_evaluation: one pass over a data set that gives every figure, for one model or several."""

import contextlib
import dataclasses
import functools
import gc
import hashlib
import importlib.metadata
import os
import platform
import time
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from imr_fast import distributed, startup, tasks
from imr_fast.core.identity import code_identity, model_identity
from imr_fast.core.model import Reasoner, device_of, evaluating, info_of, provenance_of, unwrapped
from imr_fast.core.noise import seeded, seeds_for
from imr_fast.core.task import Task
from imr_fast.core.tensors import to_device
from imr_fast.data.dataset import DataSet, Part
from imr_fast.errors import InputError, check_known
from imr_fast.evaluation import loop, pca, preflight
from imr_fast.evaluation.collector import Collector, Segment
from imr_fast.evaluation.job import Job, Metric, Options, default_depth, dtype_of
from imr_fast.evaluation.metrics import Election, Group, Groups, summarise
from imr_fast.evaluation.resume import FIRST_RUN, RERUN, Progress, Shard, earlier_defaults
from imr_fast.evaluation.scoring import scores_in_pieces
from imr_fast.files import claimed, path_of
from imr_fast.kernels import registry
from imr_fast.reports import write
from imr_fast.reports.report import FORMAT, Report
from imr_fast.tasks.builtin import count_seen
from imr_fast.tasks.sources import check_unambiguous, load_data
from imr_fast.tasks.text import Text, trace_tokens

# What a trajectory keeps, in multiples of its state.
STATES_FOR_A_HEAD = 4
STATES_FOR_TANGENTS = 100  # the activations of one sub-step and of its two backward passes

MOST_PADDING = 1 / 8  # of a sequence in a batch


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
    """Evaluate the mean and the last-state readout at every depth up to `depth`.

    The model keeps its own precision. Examples that overflow float16 are run again in float32.

    Args:
        model: A model from `load`, an `ImR`, or any other `Reasoner`.
        data: A path, the name of a data set, (inputs, targets), a list of such pairs of any
            lengths, or a Dataset or DataLoader of them.
        task: A `Task`, or a built-in one's name. By default it is the one that the model was
            trained on; failing that, or with "auto", the one whose rules the data obeys.
        metrics: By name, f(logits, target) -> (batch,). Each gives a curve for each readout.
        groups: By name, a value for each example, in the data's order, or a function
            f(x, target) -> (batch,). The report has its figures for each value, as "by_NAME".
        out: A folder for report.json, examples.csv, report.html and the pictures. An interrupted
            evaluation goes on when the same call is made again.
        name: What the report calls the model.
        progress: Called with the updates that are done or skipped so far, and their total,
            which grows with each example that must run again.
        **options: The flags of `imr-fast evaluate`, such as depth, burn_in, limit and lyapunov.

    Returns:
        The report: a dict with the content of report.json, whose `rows` describe each example.
    """
    options |= {"task": task, "metrics": metrics, "groups": groups, "progress": progress}
    return evaluate_all([Subject(model, out, name)], data, **options)[0]


class Subject(NamedTuple):
    """A model to evaluate, with the `out` and `name` of `run_evaluation`, and its own seed."""

    model: Reasoner
    out: str | os.PathLike[str] | None = None
    name: str | None = None
    seed: int | None = None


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
    """Do `run_evaluation` for each subject, in one pass for all whose trajectories coincide."""
    known = [each.name for each in dataclasses.fields(Options)]
    check_known(options, known, "run_evaluation has no option")
    for subject in subjects:
        if not isinstance(subject.model, Reasoner):
            kind = type(subject.model).__name__
            raise InputError(f"a {kind} is not a Reasoner; imr_fast.load opens a file")
    evaluations: list[Evaluation] = []
    already_read: dict[Any, DataSet] = {}

    def on_progress() -> None:
        if progress:
            shards = [evaluation.shard for evaluation in evaluations]
            progress(sum(shard.done for shard in shards), sum(shard.total for shard in shards))

    device = device_of(subjects[0].model)
    with distributed.joined(device), contextlib.ExitStack() as held:
        began = _clocks()
        for subject in subjects:
            held.enter_context(evaluating(subject.model))
            own = _options_for(subject, options)
            examples = _read(data, own, subject.model, task, already_read)
            evaluations.append(Evaluation(subject, own, examples, task, metrics, groups))
        for evaluation in evaluations:
            evaluation.open(held, on_progress)

        for members in _passes(evaluations):
            try:
                _run_pass(members)
                for member in members:
                    member.conclude({name: now - began[name] for name, now in _clocks().items()})
                for member in members:
                    member.write()
            except BaseException:
                for member in members:
                    member.shard.save()
                raise
            began = _clocks()

    reports = [evaluation.report for evaluation in evaluations]
    for report in reports:
        if report["non_finite"]:
            warnings.warn(
                f"the state of {report['non_finite']} of {report['examples']} examples turned "
                "non-finite; they count as unsolved, and belong to no stability class",
                RuntimeWarning,
                stacklevel=3,
            )
    return reports


def _options_for(subject: Subject, given: dict[str, Any]) -> Options:
    options = Options(**given)
    if given.get("depth") is None:
        options = dataclasses.replace(options, depth=default_depth(subject.model))
    if subject.seed is not None:
        options = dataclasses.replace(options, seed=subject.seed)
    options.check()
    if subject.out is not None and not options.overwrite:
        earlier = functools.partial(earlier_defaults, path_of(subject.out), options)
        options = dataclasses.replace(options, **distributed.on_first(earlier))
    return options


def _read(
    source: Any, options: Options, model: Reasoner, task: tasks.Asked, known: dict[Any, DataSet]
) -> DataSet:
    """Read the data in the model's encoding, unless it is `known` for this kind of model."""
    asked = preflight.task_asked(model, task)
    is_named = isinstance(source, str | os.PathLike)
    if is_named:
        check_unambiguous(source)
    kind = info_of(model), provenance_of(model).task
    if kind not in known:
        limit = options.limit if is_named else None  # groups have a value for each that was given
        known[kind] = load_data(source, options.split, limit, model=model, task=asked)
    return known[kind]


class Evaluation:
    """The evaluation of one model. Making it checks all that can be, and writes nothing."""

    shard: Shard
    report: Report

    def __init__(
        self,
        subject: Subject,
        options: Options,
        examples: DataSet,
        asked: tasks.Asked,
        metrics: Mapping[str, Metric] | None,
        groups: Mapping[str, Group] | Group | None,
    ) -> None:
        model = subject.model
        self._name = subject.name or type(model).__name__
        self._folder = None if subject.out is None else path_of(subject.out)
        data = examples.first(options.limit)
        task, self._assumption = preflight.choose_task(
            model, data, tasks.named(asked), as_trained=asked is None
        )
        compatible = preflight.check_compatible(model, data, task, options.backend)
        self.data = data = compatible.data
        self.samples = compatible.samples
        self._targets = preflight.check_targets(compatible)
        self.job = job = Job(
            model,
            compatible.task,
            options,
            preflight.check_metrics(metrics),
            has_loss=compatible.has_loss,
            targets_are_bits=self._targets.are_bits,
        )
        preflight.check_options(job, compatible)
        self.groups = Groups(groups, len(examples))
        if options.lyapunov and "regime" in self.groups.given:
            raise InputError("lyapunov makes the group 'regime'; give yours another name")
        with seeded(0):
            self.groups.of(np.arange(1), *data.parts[0].batch([0]))
        self.election = Election.of(data, insists=options.vote)

        self._seen_in_training = count_seen(model, task, data)
        self._notes = preflight.idle_options(job, self.samples[0])
        self._notes += preflight.notes_on_model(job)
        self._notes += preflight.notes_on_data(model, data, self._targets, self._seen_in_training)
        self.identity = self._identify(task)

    def _identify(self, task: Task) -> dict[str, Any]:
        """Return all that decides the results. A folder takes up only the same evaluation again."""
        job, options = self.job, self.job.options
        identity = {
            "model_sha256": model_identity(job.model),
            "data_sha256": self.data.digest(),
            "precision": str(dtype_of(job.model) or "as given").removeprefix("torch."),
            "task": tasks.name_of(task),
            "metric_names": list(job.metrics),
            "group_names": list(self.groups.given),
            "burn_in": job.burn_in,
            "readout": job.readout,
            "depth": options.depth,
            "score_depths": sorted(set(map(int, options.score_depths))),
            "noise": options.noise,
            "seed": options.seed,
            "stability_window": job.stability_window,
            "window": options.window,
            "early_stop": options.early_stop,
            "halt": options.halt,
            "halt_every": options.halt_every,
            "restarts": options.restarts,
            "max_confidence": options.max_confidence,
            "lyapunov": options.lyapunov,
            "vote": self.election is not None,
        }
        for key, value in identity.items():
            distributed.check_same(key, value)
        # The user's code may hold a process's rank or device, so the first one's stands for all.
        own_code = {
            "model_code_sha256": code_identity(job.model),
            "task_sha256": _hash_of({"task": task, "settings": [task.tolerance, task.class_axis]}),
            "metrics_sha256": _hash_of(job.metrics),
            "groups_sha256": _hash_of(self.groups.given),
        }
        return identity | distributed.gather(own_code)[0]

    @functools.cached_property
    def trajectory_identity(self) -> tuple[Any, ...]:
        """All that decides the states and the examples, whatever the head is."""
        model, options = self.job.model, self.job.options
        of_the_head = {"model_sha256", "readout"}
        if not (options.noise or info_of(model).starts_at_random):
            of_the_head.add("seed")
        shared = {key: value for key, value in self.identity.items() if key not in of_the_head}
        return type(unwrapped(model)), shared, model_identity(model, head=False)

    def open(self, held: contextlib.ExitStack, on_progress: Callable[[], None]) -> None:
        """Claim the folder until `held` is closed, and take over what an earlier run finished."""
        folder = self._folder
        store = None
        if folder is not None:
            distributed.on_first(lambda: held.enter_context(claimed(folder)))
            store = Progress(folder, self.job, self.identity)
        self.shard = Shard(self.job, self._targets.is_scored, store, on_progress)

    def conclude(self, times: dict[str, float]) -> None:
        """Make the report from all processes' results."""
        job = self.job
        results, *others = distributed.gather(self.shard.results)
        counts = [len(each.rows) for each in (results, *others)]
        for other in others:
            results.merge(other)
        results.rows.sort(key=lambda row: row.example)
        gpu = registry.gpu_of(job.device)
        self.report = Report(
            format=FORMAT,
            model=self._name,
            data=self.data.name,
            backend="+".join(sorted(results.backends)) or "unknown",
            assumption=self._assumption,
            notes=self._notes + preflight.rounding_notes(job.model, self.samples[0], results.rows),
            trained_readout=provenance_of(job.model).readout,
            unscored_examples=int((~self._targets.is_scored).sum()),
            train_overlap=self._seen_in_training,
            examples_per_process=counts,
            **times,
            **self.identity,
            device=gpu.name if gpu else job.device.type,
            versions=dict(_versions()),
            **summarise(results, job, self.election),
        )
        self.report.rows = results.rows
        if isinstance(job.task, Text):
            shown = [row for row in results.rows if row.finite][: job.options.token_examples]
            self.report["tokens"] = [self._trace_tokens(row.example) for row in shown]

    def _trace_tokens(self, example: int) -> dict[str, Any]:
        job, options = self.job, self.job.options
        index, *pair = pca.read_example(self.data, example)
        trace = trace_tokens(
            job.model,
            *to_device(pair, job.device),
            seeds=seeds_for(options.seed, index, 0, 0),
            depth=options.depth,
            burn_in=job.burn_in,
            noise=options.noise,
            score_depths=options.score_depths,
            lyapunov=options.lyapunov,
            window=options.window,
        )
        return {"example": example, **dataclasses.asdict(trace)}

    def write(self) -> None:
        """Write the report. Its figures go first, so that nothing in the drawing can lose them."""
        folder, job = self._folder, self.job
        if folder is None or self.shard.store is None:
            return
        distributed.on_first(lambda: write.write_figures(folder, self.report))
        portrait = None
        is_drawn = job.options.pictures and not isinstance(job.task, Text)
        row = pca.choose_example(job, self.data, self.report.rows) if is_drawn else None
        if row is not None and distributed.rank() == 0:
            with job.in_float32() if row.rerun_in_float32 else contextlib.nullcontext(job) as drawn:
                portrait = pca.portray(drawn, self.data, row.example)
        distributed.on_first(lambda: write.write_page(folder, self.report, portrait, job.task))
        self.shard.store.clear()


def _hash_of(named: Mapping[str, Any]) -> str:
    """Hash the user's tasks, functions and lists of values."""
    digest = hashlib.sha256()
    for each in named.values():
        if isinstance(each, list):
            digest.update(repr(each).encode())
        else:
            holder = types.SimpleNamespace(content=each)
            digest.update((model_identity(holder) + code_identity(each)).encode())
    return digest.hexdigest()


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("imr_fast", "torch", "triton", "numpy"):
        found = importlib.metadata.distributions(name=package)
        versions[package] = next((distribution.version for distribution in found), "not installed")
    return versions


def _clocks() -> dict[str, float]:
    return {"seconds": time.monotonic(), "startup_seconds": startup.seconds()}


def _passes(evaluations: list[Evaluation]) -> list[list[Evaluation]]:
    """Group those that can share a trajectory. Stopping early depends on the head, and ends it."""
    passes: list[list[Evaluation]] = []
    for evaluation in evaluations:
        for members in () if evaluation.job.options.stops else passes:
            if members[0].trajectory_identity == evaluation.trajectory_identity:
                members.append(evaluation)
                break
        else:
            passes.append([evaluation])
    return passes


def _run_pass(members: list[Evaluation]) -> None:
    """Run all that the members' shards need, part by part."""
    lead = members[0]
    job, options = lead.job, lead.job.options
    jobs = [member.job for member in members]
    extra_states = STATES_FOR_A_HEAD * (len(members) - 1) + STATES_FOR_TANGENTS * options.lyapunov
    whole_logits = not all(map(scores_in_pieces, jobs))
    examples = max(int(np.count_nonzero(member.shard.needs)) for member in members)
    with (
        startup.job(examples=examples, depth=options.depth * options.restarts),
        seeded(options.seed, job.device),
    ):
        first = 0
        for part, sample in zip(lead.data.parts, lead.samples, strict=True):
            size = options.batch or loop.batch_size(
                sample, extra_states, depth=options.depth, whole_logits=whole_logits
            )
            size = _run_part(members, jobs, part, first, FIRST_RUN, size)
            for member in members:
                if (member.shard.needs == RERUN).any():
                    with member.job.in_float32() as wide:  # with twice the bytes for each
                        _run_part([member], [wide], part, first, RERUN, max(1, size // 2))
            first += len(part)


def _run_part(
    members: list[Evaluation], jobs: list[Job], part: Part, first: int, need: int, size: int
) -> int:
    """Run a part's examples until none has that `need`. Return the batch size that has fitted.

    Args:
        first: The number of the part's first example.
        size: The most trajectories in a batch, if they are as long as the part's longest.
    """
    model, options = jobs[0].model, jobs[0].options
    while True:
        needs = np.stack([member.shard.needs[first : first + len(part)] for member in members])
        indices = np.flatnonzero((needs == need).any(0))
        if not len(indices):
            return size
        segment = _next_segment(model, part, first, indices)
        count = len(segment.indices) * options.restarts
        rows = size
        if options.batch is None:
            if part.lengths is not None and segment.length:
                rows = size * int(part.lengths.max()) // segment.length
            rows = loop.even_batches(model, rows, count)
        collectors = [
            Collector(job, member.shard, member.groups, member.election, segment, need, rows)
            for job, member in zip(jobs, members, strict=True)
        ]
        try:
            for _ in loop.drive(loop.EvaluationWorkload(collectors, segment), rows, jobs[0].device):
                pass
            continue
        except torch.OutOfMemoryError:
            if size == 1:
                raise
        finally:
            for collector in collectors:
                collector.flush()
        # Only now are the tensors of the failed batch free, which its traceback held.
        size = max(1, min(size, count) // 2)
        gc.collect()
        torch.cuda.empty_cache()


def _next_segment(model: Reasoner, part: Part, first: int, indices: np.ndarray) -> Segment:
    """Return the longest of these examples, with all that may be padded to their length."""
    if part.lengths is None:
        return Segment(part, first, indices)
    lengths = part.lengths[indices]
    longest = int(lengths.max())
    shortest = longest * (1 - MOST_PADDING) if info_of(model).takes_padding else longest
    return Segment(part, first, indices[lengths >= shortest], longest)
