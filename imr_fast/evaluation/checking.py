"""What must be known of the examples and the options before an evaluation begins."""

import warnings
from typing import Any

import numpy as np
import torch

from imr_fast import randomness
from imr_fast.core import trees
from imr_fast.core.answers import Answers
from imr_fast.core.reasoner import device_of
from imr_fast.core.state import by_example
from imr_fast.core.task import Task
from imr_fast.data.dataset import SAMPLE, DataSet
from imr_fast.data.hashing import seeds_for
from imr_fast.engine.tangents import Tangents
from imr_fast.engine.trajectory import Trajectory
from imr_fast.errors import InputError, check_count
from imr_fast.evaluation.fitting import Fit
from imr_fast.evaluation.groups import Groups
from imr_fast.evaluation.job import Job


def unscored_examples(data: DataSet, task: Task) -> set[int]:
    """Those in which no cell counts. They are neither right nor wrong."""
    with randomness.seeded(0):
        scored = torch.cat(
            [
                by_example(task.scored(part.batch(slice(first, first + SAMPLE))[1])).any(1)
                for part in data.parts
                for first in range(0, len(part), SAMPLE)
            ]
        )
    if not scored.any():
        raise InputError(f"{data.name}: no target is scored, since all are negative or ignored")
    return set(np.flatnonzero(~scored.numpy()).tolist())


def check(job: Job, fitted: Fit, groups: Groups) -> None:
    """Refuse what cannot run, before anything is written."""
    options, sample = job.options, fitted.samples[0]
    if options.picture_example is not None:
        check_count("picture_example", options.picture_example, 0, len(fitted.data) - 1)
    logits, halt = sample.mean()
    if options.halt and halt is None:
        raise InputError("halt needs a model with a halting head, such as EqR or ImR(halt=...)")
    if options.max_confidence and not hasattr(job.model, "confidence"):
        raise InputError("max_confidence needs a Deep Thinking model")
    if options.lyapunov:
        if "regime" in groups.names:
            raise InputError("lyapunov makes the group 'regime'; give yours another name")
        with randomness.seeded(0, device_of(job.model)):
            Tangents(sample.state, 1).push(sample.differentiable(), sample.state, 0, counts=False)
    x, target = fitted.data.parts[0].batch([0])
    job.measure(Answers(job.task, sample.x, target.to(logits.device)), logits)
    groups.of(0, x, target)


def _restarts_differ(job: Job, x: Any) -> bool:
    states = []
    for seed in range(2):
        with randomness.seeded(seed, device_of(job.model)):
            trajectory = Trajectory(job.model, x, seeds=seeds_for(seed), backend="reference")
            trajectory.advance(1)
        states.append(trees.tensors(trajectory.state))
    return not all(map(torch.equal, *states))


def idle_options(job: Job, sample: Trajectory) -> list[str]:
    """A sentence for each option that can have no effect. Each is also a warning."""
    options, notes = job.options, []
    # The looks at stopping fall on whole windows back from the full depth.
    last_look = options.depth - options.window
    for name, first in (("halt", 1), ("early_stop", 3 * options.window)):
        if getattr(options, name) and last_look < max(first, job.burn_in + 1):
            notes.append(
                f"--{name.replace('_', '-')} can stop nothing by depth {options.depth:,}, since it "
                f"looks once a window ({options.window:,}) after any burn-in; lower --window."
            )
    if options.restarts > 1 and not options.noise and not _restarts_differ(job, sample.x):
        notes.append(
            "--restarts repeats one trajectory: the start is fixed, and there is no noise."
        )
    for note in notes:
        warnings.warn(note, stacklevel=5)
    return notes


def notes_on_figures(job: Job, unscored: int, trained_on: int | None, examples: int) -> list[str]:
    notes = []
    if job.stability_window == job.options.depth:
        notes.append(
            "The stability window reaches back to depth 1, so only an answer that never changed "
            "counts as stable; lower --stability-window, or go deeper."
        )
    if unscored:
        notes.append(f"{unscored:,} examples have no scored target, and are left out.")
    if trained_on:
        notes.append(overlap_note(trained_on, examples))
    return notes


def unused_identifiers(model: object, data: DataSet) -> list[str]:
    known = data.parts[0].puzzles
    if known is None or known.count == 1 or getattr(model, "_puzzles", 1) > 1:
        return []
    return [
        f"The data's {known.count:,} puzzle identifiers are not used: the model has no embedding "
        "for each. A new --model trm or hrm would."
    ]


def overlap_note(trained_on: int, examples: int) -> str:
    return (
        f"{trained_on:,} of the {examples:,} test examples overlap with those that were trained on."
    )
