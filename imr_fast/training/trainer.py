"""The trainer: the outer loop of the paper's Algorithm 1, with validation and checkpoints.

Comments mark lines 1, 2 and 13 to 17 of the algorithm. Lines 3 to 12 are `inner_loop` in
engine/rollout.py, and the terms of the loss are in algorithms.py.

An update reads no value on the host, and leaves its results in tensors that are older than it. So
the host can queue a stretch of updates without waiting, and each can be a CUDA graph. Read
`self._staged(method)()` as `method()`: it only lets a part of an update be a graph of its own.
"""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imr_fast import distributed, startup
from imr_fast.checkpoints.format import Checkpoint
from imr_fast.checkpoints.load import adam_moments
from imr_fast.core.identity import model_identity
from imr_fast.core.model import device_of, evaluating, provenance_of, set_provenance
from imr_fast.core.noise import Noise
from imr_fast.core.task import LabelledBatch
from imr_fast.core.tensors import (
    State,
    copy_into,
    map_tensors,
    no_host_sync,
    record_event,
    select_rows,
    tensors_in,
)
from imr_fast.engine.cuda_graphs import GraphCache
from imr_fast.engine.rollout import Output, inner_loop
from imr_fast.engine.trajectory import Trajectory
from imr_fast.errors import BackendError, DivergedError
from imr_fast.evaluation.job import Metric
from imr_fast.kernels import graphs, warn_once
from imr_fast.kernels.registry import KernelPlan
from imr_fast.signals import StopRequest
from imr_fast.training import algorithms
from imr_fast.training.algorithms import Figures, StateRelay, Term, seeded_for_update
from imr_fast.training.data import Slots
from imr_fast.training.memory import plan_memory
from imr_fast.training.optim import FlatOptimizer
from imr_fast.training.prepare import Setup
from imr_fast.training.run_folder import BEST, LAST, Best, Meter, RunFolder, RunRecord
from imr_fast.training.validation import Validator, selection_score

# Called with the stage ("training" or "evaluating"), the work done, its total, and new figures.
Listener = Callable[[str, int, int, dict[str, Any]], None]
# Called with the update's number, its new figures, and the model.
Callback = Callable[[int, dict[str, Any], Any], object]

QUEUED_SECONDS = 0.5  # of updates that may stand between a signal and the stop


@dataclass(frozen=True)
class Hooks:
    """The caller's functions, as `run_training` describes them."""

    progress: Listener = lambda *_: None
    callbacks: Sequence[Callback] = ()
    metrics: Mapping[str, Metric] = field(default_factory=dict)


class Trainer:
    """Trains `setup.model` in place, from the start or from the checkpoint of its plan.

    `train` runs to the end, `advance` takes a stretch of updates, and `train_step` is one update.
    Nothing is written to `folder` before `train`.

    Attributes:
        step: The updates so far.
        memory: Whether an update recomputes its activations, and its micro-batch.
        kernels: The choice of kernels, or for the user's own model the backend's name.
        follower: The trainer of another head, which reads this one's last states.
    """

    def __init__(self, setup: Setup, folder: Path, hooks: Hooks | None = None) -> None:
        self.setup = setup
        self.settings = settings = setup.settings
        self.model = setup.model.train()
        self.device = device_of(self.model)
        self.hooks = hooks or Hooks()
        self.folder = RunFolder(folder, settings, self.model)
        self.validator = Validator(setup, self.hooks.metrics)
        self.follower: Trainer | None = None

        # What an update reads and writes, on the device.
        self.slots = Slots(self.model, setup.train, settings)
        ids = self.slots.ids
        self.randomness = algorithms.StepRandomness(settings, ids, self.slots.stretch, self.device)
        self.optimizer = FlatOptimizer(self.model, settings, slice(ids[0], ids[-1] + 1))
        self.figures = Figures(self.device)
        self._totals = torch.zeros_like(self.figures.sums)  # since the host last read them
        self._batch_weight = self._totals.new_zeros(())
        self._start_only = self.optimizer.mask_of(setup.start_only)
        self._midway: State | None = None  # between two terms of the progressive loss
        self._relay: StateRelay | None = None

        # How far the run has come.
        self.step = 0
        self.record = setup.record
        self._meter = Meter(settings)
        self._new_figures: dict[str, Any] = {}  # that the callbacks have not seen
        if setup.plan.checkpoint is not None:
            self._restore(setup.plan.checkpoint)
        elif settings.method == "finetune" and settings.optimizer == "adam" and settings.init:
            self.optimizer.load_state_dict(adam_moments(settings.init))

        # How updates are run. All processes take the first one's choices.
        self.slots.prefetch(1)
        memory = setup.plan.record and setup.plan.record.memory_plan_for(settings)
        memory = memory or plan_memory(setup.probe, settings, len(self.slots))
        self.memory = distributed.gather(memory)[0]
        self.kernels = distributed.on_first(self._choose_kernels)
        self.record.kernels = str(self.kernels)
        self.record.backend = self.record.kernels.split()[0]
        self.graphs = GraphCache(self.device, "the update", large=True)
        # Collectives lie between graphs, and the progressive loss differs from update to update.
        self._is_one_graph = not distributed.is_active() and settings.method != "progressive"
        self._captured_attributes = self.record.attributes_sha256[:1]
        self._may_queue = 2  # updates
        self._is_first_update = True
        self._is_changing_weights = False

    # Algorithm 1

    def train(self) -> int:
        """Update, log, validate and save until the run has its steps.

        Returns:
            The update of the best checkpoint, whose weights the model now has.

        Raises:
            KeyboardInterrupt: A signal came, and the run is saved.
            DivergedError: The loss or its gradient turned non-finite.
        """
        group = [self] if self.follower is None else [self, self.follower]
        with StopRequest() as stop, self._announced(), contextlib.ExitStack() as stack:
            stack.callback(self._free_graphs)
            for trainer in group:
                stack.enter_context(trainer.folder.opened(trainer.step, trainer.record.wandb_id))
                with stop.at_once():
                    trainer._score_best_again()
            while True:  # line 2
                self._validate_and_select(group, stop)
                for trainer in group:
                    trainer._call_back()
                if self.step >= self.settings.steps:
                    break
                stopped = self.advance(self._updates_until_due(), stop)
                if self.follower:
                    self.follower.advance(self.step - self.follower.step)
                self._log_and_save(group, stopped=stopped)
                if stopped:
                    self._call_back()
                    raise stop.interruption()
            # line 17: the outer loop has ended
            with stop.at_once():  # a signal during the last save still counts
                for trainer in group:
                    trainer.model.eval().zero_grad()
                best_steps = [trainer.folder.load(BEST, ema=True) for trainer in group]
            return best_steps[0]

    def train_step(self) -> None:
        """Take one optimizer update, by the run's method."""
        self._staged(self._zero_grad)()
        if self.settings.method == "deep-supervision":
            self._staged(self.outer_step)()
        elif self.settings.method == "finetune":
            self._staged(self.head_step)()
        else:
            for term in algorithms.progressive_terms(self.settings, self.model, self.step + 1):
                self._staged(self.progressive_step, term)()
        distributed.add_up(self.optimizer.buffer)
        self._staged(self._update_weights)()  # line 15

    def outer_step(self) -> None:
        """Run one inner loop in every slot, and backpropagate its loss: deep supervision."""
        settings = self.settings
        term = Term(settings.depth, settings.burn_in, settings.grad_steps, halting=True)
        is_new = self.slots.outer_steps == 0  # line 1: these take the model's own start
        states, halts = [], []
        for rows in self._micro_batches():
            batch = self._batch(rows)
            out = self._inner_loop(batch, rows, term, self.slots.state, is_new)  # lines 3 to 12
            loss = self._loss(out, batch, term)  # line 13
            self.optimizer.backward(loss)  # line 14
            states.append(map_tensors(Tensor.detach, out.state))
            if out.halt_logit is None:
                halts.append(torch.zeros_like(out.finite))
            else:
                halts.append(out.halt_logit > 0)
        self.slots.state = copy_into(self.slots.state, states)  # line 16
        self.optimizer.leave_alone(self._start_only & ~is_new.any())

        least, most = self.randomness.limits()
        steps = self.slots.outer_steps + 1
        self._end_inner_loop(done=(torch.cat(halts) & (steps >= least)) | (steps >= most))

    def head_step(self) -> None:
        """Backpropagate into the head alone, on a trajectory whose states are constants."""
        term = Term(self.settings.depth, self.settings.burn_in, grad_steps=0)
        row = self.randomness.row
        for rows in self._micro_batches():
            batch = self._batch(rows)
            if self._relay and not self.follower:
                state = self._relay.get(row, rows)
                out = algorithms.read_last_state(self.model, batch.x, state, self.kernels)
            else:
                out = self._inner_loop(batch, rows, term)
                if self._relay:
                    self._relay.put(row, rows, out.state)
            self.optimizer.backward(self._loss(out, batch, term))

    def progressive_step(self, term: Term) -> None:
        """Backpropagate one term of the progressive loss, or advance the states for a later one."""
        states = []
        for rows in self._micro_batches():
            batch = self._batch(rows)
            out = self._inner_loop(batch, rows, term, self._midway if term.goes_on else None)
            if term.grad_steps is None:
                states.append(out.state)
            else:
                self.optimizer.backward(self._loss(out, batch, term))
        if states:
            self._midway = copy_into(self._midway, states)

    # The parts of an update

    def _zero_grad(self) -> None:
        self.optimizer.zero_grad()
        self.figures.sums.zero_()
        if not distributed.is_active():  # or else `_updating` has done it, for all processes
            self._weigh_batch()

    def _weigh_batch(self) -> None:
        weights = LabelledBatch(self.setup.task, *self.slots.examples()).weight
        self._batch_weight.copy_(weights.sum(dtype=self._batch_weight.dtype))

    def _micro_batches(self) -> list[slice]:
        size = self.memory.micro_batch
        return [slice(first, first + size) for first in range(0, len(self.slots), size)]

    def _batch(self, rows: slice) -> LabelledBatch:
        x, target = self.slots.examples(rows)
        if self.setup.trims_padding:
            length = int((x >= 0).sum(1).max())
            x = x[:, :length]
            target = target[:, :length]
        return LabelledBatch(self.setup.task, x, target)

    def _inner_loop(
        self,
        batch: LabelledBatch,
        rows: slice,
        term: Term,
        state: State | None = None,
        is_new: Tensor | None = None,
    ) -> Output:
        """Roll those slots out from `state`, or where they are new from the model's own start."""
        table = self.optimizer.table
        trajectory = Trajectory(
            self.model,
            table.look_up(batch.x, rows) if table else batch.x,
            state=select_rows(state, rows),
            fresh=select_rows(is_new, rows),
            seeds=self.randomness.seeds()[rows],
            noise=self.settings.noise,
            backend=self.kernels,
            is_seeded=True,
        )
        with self.setup.precision:
            return inner_loop(
                trajectory,
                depth=term.depth,
                burn_in=self.settings.burn_in_for(term.depth, term.burn_in),
                grad_steps=term.grad_steps,
                lean=self.memory.lean,
                detach=False,  # so that a term of the loss may use the last state
            )

    def _loss(self, out: Output, batch: LabelledBatch, term: Term) -> Tensor:
        return algorithms.compute_loss(
            out, batch, term, self.settings, self._batch_weight, self.figures
        )

    def _end_inner_loop(self, done: Tensor) -> None:
        self.slots.outer_steps += 1
        self.figures.add("ended", done.sum())
        self.figures.add("outer_steps", (self.slots.outer_steps * done).sum())
        self.slots.replace(done)

    def _update_weights(self) -> None:
        self._is_changing_weights = True
        if self.settings.method != "deep-supervision":  # the others carry no state: all slots end
            self._end_inner_loop(done=self.slots.outer_steps >= 0)
        with torch.autocast(self.device.type, enabled=False):
            self.optimizer.step(self.randomness.take_lr_factor())
        self._totals += self.figures.sums

    # Running updates without waiting for them

    def advance(self, count: int = 1, stop: StopRequest | None = None) -> bool:
        """Take a stretch of at most `count` updates, and then read their figures.

        Returns:
            Whether the stretch ended because any process was asked to `stop`.
        """
        began = time.perf_counter() - startup.seconds()  # captures are no part of the rate
        steps = range(self.step + 1, self.step + 1 + min(count, self.slots.stretch))
        self.slots.prefetch(len(steps))
        self.randomness.prefetch(steps)
        queued: list[torch.cuda.Event] = []
        timed = 0
        update = self._graphed(self.train_step) if self._is_one_graph else self.train_step
        for step in steps:
            before = startup.seconds()
            with self._updating(step, queued):
                while True:  # until the weights change, an update can begin again
                    try:
                        update()
                        break
                    except torch.OutOfMemoryError:
                        smaller = self.memory.smaller(self.settings)
                        if smaller is None or self._is_changing_weights:
                            raise
                    self._free_graphs()
                    self.note(f"out of memory with {self.memory}; going on with {smaller}")
                    self.memory = smaller
            timed += startup.seconds() == before
            stopped = distributed.anyone(stop is not None and stop.requested)
            if stopped:
                break
        if self.device.type == "cuda":  # while the card is busy
            self.slots.prefetch(len(steps) + self.slots.stretch)

        self._meter.add(**self._read_figures())
        seconds = time.perf_counter() - startup.seconds() - began
        self._meter.add(updates=self.step - steps[0] + 1, timed_updates=timed, seconds=seconds)
        self._may_queue = max(2, int(QUEUED_SECONDS * timed / seconds))
        return stopped

    @contextlib.contextmanager
    def _updating(self, step: int, queued: list[torch.cuda.Event]) -> Iterator[None]:
        """Set up one update, and count it. `queued` marks those that the GPU may not have done."""
        if len(queued) >= self._may_queue:
            queued.pop(0).synchronize()
        self._is_changing_weights = False
        torch.clear_autocast_cache()  # a caller's autocast may hold weights that have no gradient
        with seeded_for_update(self.settings, step, self.device), contextlib.ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            stack.enter_context(self.optimizer.others_frozen())
            if self.settings.cuda_graph is False:  # then the model's own loops make none either
                stack.enter_context(graphs.enclosed())
            # The first update's recomputation is compared with its forward pass, which is a read.
            if not self._is_first_update:
                stack.enter_context(no_host_sync())
            self._is_first_update = False
            if distributed.is_active():
                self._staged(self._weigh_batch)()
                distributed.add_up(self._batch_weight)
            yield
        self.step = step
        event = record_event(self.device)
        if event is not None:
            queued.append(event)
        if self.graphs.obstacle:
            warn_once(
                f"training without a CUDA graph, since the update {self.graphs.obstacle}; "
                "--no-cuda-graph turns graphs and this warning off"
            )

    def _graphed(self, method: Callable[..., None], *arguments: Any) -> Callable[[], None]:
        """Return a call of `method`, which on a GPU becomes a graph for each of its arguments."""
        work = functools.partial(method, *arguments)
        if not (self.setup.uses_graphs and graphs.allowed(self.device)):
            return work
        key = (method.__name__, *arguments)
        return functools.partial(self.graphs.run, key, work, written=self._written)

    def _staged(self, method: Callable[..., None], *arguments: Any) -> Callable[[], None]:
        """Do the same for a stage of an update, unless the whole update is one graph."""
        if self._is_one_graph:
            return functools.partial(method, *arguments)
        return self._graphed(method, *arguments)

    def _written(self) -> list[Tensor]:
        """Return every tensor that an update writes to, for the check of its graph."""
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        counters = [self.slots.finished, self.slots.outer_steps, self.randomness.row]
        sums = [self.figures.sums, self._totals, self._batch_weight]
        states = tensors_in([self.slots.state, self._midway, self._relay and self._relay.states])
        others = [*self.model.buffers(), *self.optimizer.written()]
        return weights + counters + sums + states + others

    def _free_graphs(self) -> None:
        """Give back the memory that the graphs hold, which is that of an update at its peak."""
        self.graphs.clear()
        if self.follower:
            self.follower.graphs.clear()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _read_figures(self) -> dict[str, float]:
        """Return the sums since the last call. This is the one place where training waits."""
        totals = distributed.add_up(self._totals)
        read = torch.cat([self.optimizer.failed_at[None], totals, self.slots.finished]).tolist()
        failed_at, sums, finished = np.split(read, [1, 1 + len(totals)])
        totals.zero_()
        if failed_at:
            last = self.folder.path / LAST
            is_kept = self.folder.has_last and last.exists()
            raise DivergedError(
                f"the loss or its gradient turned non-finite in update {int(failed_at[0])}; "
                + (f"{last} is the last good checkpoint" if is_kept else "nothing was saved")
            )
        self.slots.known_finished = finished.astype(np.int64)
        return dict(zip(Figures.names, sums.tolist(), strict=True))

    def lead(self, follower: "Trainer") -> None:
        """Let another head train on the last states of this one's rollouts, in step with it."""
        like = self.setup.train.samples[0].state
        self._relay = follower._relay = StateRelay(like, self.slots.stretch, len(self.slots))
        self.follower = follower

    # The kernels. A resumed run keeps its own, to round alike.

    def _choose_kernels(self) -> KernelPlan | str:
        record = self.setup.plan.record
        asked = self.settings.backend
        if record is None or asked not in ("auto", record.backend):
            return self._bind(asked)
        if (asked, record.kernels, self.device.type) == ("auto", "reference", "cuda"):
            return self._bind(asked)  # it may have been too short to repay the kernels' check
        try:
            is_plan = record.kernels != record.backend
            return self._bind(KernelPlan.parse(record.kernels) if is_plan else record.backend)
        except BackendError as error:
            warn_once(f"the resumed run changes its kernels, since {error}")
        return self._bind(asked)

    def _bind(self, backend: KernelPlan | str) -> KernelPlan | str:
        x, _ = self.slots.examples(slice(self.memory.micro_batch))
        seeded = seeded_for_update(self.settings, 0, self.device)
        with evaluating(self.model), torch.enable_grad(), seeded, self._announced():
            return self.model.bind(x, Noise(0.0), backend).kernel_plan or backend

    def _announced(self) -> contextlib.AbstractContextManager[Any]:
        """Tell the kernels how much work is left, so that they are checked only if that pays."""
        examples = max(1, self.settings.steps - self.step) * len(self.slots)
        batch = self.memory.micro_batch
        return startup.job(examples=examples, depth=self.settings.depth, batch=batch)

    # Logging

    def introduce(self) -> None:
        """Say what the run is, and all that its user must know before the first update."""
        setup = self.setup
        dtype = setup.dtype or next(self.model.parameters()).dtype
        self.note(
            f"{self.folder.path}: {setup.summary}; {self.record.backend} backend, "
            f"{str(dtype).removeprefix('torch.')}, noise {self.settings.noise}"
        )
        if self.memory.micro_batch < len(self.slots) and self.settings.micro_batch is None:
            self.note(f"the batch does not fit in memory at once; running {self.memory}")
        for note in setup.notes:
            self.note(note)

    def note(self, text: str) -> None:
        self._tell({"note": text})

    def _tell(self, figures: dict[str, Any]) -> None:
        self.hooks.progress("training", self.step, self.settings.steps, figures)

    def _log(self, figures: dict[str, Any]) -> dict[str, Any]:
        self.folder.log(self.step, figures)
        self._new_figures |= figures
        return figures

    def _log_and_save(self, group: Sequence["Trainer"], *, stopped: bool) -> None:
        """Do for each trainer whichever is due after a stretch."""
        settings = self.settings
        lines = {}
        for trainer in group:
            if stopped or self.step % settings.log_every == 0 or self.step == settings.steps:
                lines[trainer] = trainer._log(trainer._meter.take_line(self.step))
            if stopped or self.step % settings.checkpoint_every == 0:
                trainer.save(LAST)
        for trainer, line in lines.items():  # after the saving, since a lost terminal fails here
            trainer._tell(line)

    def _call_back(self) -> None:
        """Show the callbacks this update's figures, and notice what any hook has changed."""
        figures, self._new_figures = self._new_figures, {}
        if not figures:
            return
        modes = {module: module.training for module in self.model.modules()}
        for callback in self.hooks.callbacks:
            callback(self.step, dict(figures), self.model)
            for module, training in modes.items():  # or its eval() would switch dropout off
                module.training = training
        # A graph would go on with the attributes that it was captured with.
        if self._captured_attributes and self.setup.uses_graphs and graphs.allowed(self.device):
            attributes = [model_identity(self.model, weights=False)]
            if attributes != self._captured_attributes:
                self.graphs.clear()
            self._captured_attributes = attributes

    def _updates_until_due(self) -> int:
        """Return the updates up to the next log line, checkpoint or validation."""
        settings = self.settings
        periods = settings.log_every, settings.checkpoint_every, settings.validate_every
        return min(settings.steps - self.step, *(each - self.step % each for each in periods))

    # Validation

    def _validation_is_due(self) -> bool:
        if self.record.validated_at == self.step:
            return False
        if self.step == self.settings.steps:
            return True
        if self.step == 0:  # the initial head takes part in the selection of a fine-tuned one
            return self.settings.method == "finetune"
        return self.step % self.settings.validate_every == 0

    def _validate_and_select(self, group: Sequence["Trainer"], stop: StopRequest) -> None:
        """Validate the averaged weights of those that are due, and save each one that is best."""
        group = [trainer for trainer in group if trainer._validation_is_due()]
        if not group:
            return
        first = group[0]
        for trainer in group:
            trainer.save(LAST)  # first, so that a long validation can be cut short at no cost
        with stop.at_once(), contextlib.ExitStack() as stack:
            for trainer in group:
                stack.enter_context(trainer.optimizer.averaged())
            models = [trainer.model for trainer in group]
            results = first.validator.validate(
                models, first.kernels, first.memory, self._free_graphs
            )

        lines = []
        for trainer, figures in zip(group, results, strict=True):
            record = trainer.record
            record.validated_at = self.step
            score = selection_score(trainer.settings, figures)
            if record.best is None or score > record.best["score"]:
                record.best = Best(step=self.step, score=score)
                trainer.save(BEST)
            lines.append(trainer._log({f"validation_{k}": v for k, v in figures.items()}))
            trainer.save(LAST)
        for trainer, line in zip(group, lines, strict=True):
            trainer._tell(line)

    def _score_best_again(self) -> None:
        """Score a resumed run's best checkpoint anew, if its score is from other data."""
        stored = self.setup.plan.record
        record = self.record
        if not (stored and stored.best) or stored.validation_sha256 == record.validation_sha256:
            return
        record.best = None
        if distributed.on_first((self.folder.path / BEST).exists):
            provenance = provenance_of(self.model)
            step = self.folder.load(BEST, ema=True)
            try:
                (figures,) = self.validator.validate(
                    [self.model], self.kernels, self.memory, self._free_graphs
                )
            finally:
                self.folder.load(LAST, ema=False)
                set_provenance(self.model, provenance)
            record.best = Best(step=step, score=selection_score(self.settings, figures))
        if record.best is None or stored.validation_sha256:  # the data is known to be new
            record.validated_at = None

    # Checkpoints

    def save(self, name: str) -> None:
        """Write BEST, or LAST with all that resuming needs."""
        sections = {"ema": self.optimizer.ema_state_dict()}
        if name == LAST:
            sections["optimizer"] = self.optimizer.state_dict()
            sections["slots"] = self.slots.state_dict()
        if not all(weight.isfinite().all() for weight in self.optimizer.weights.values()):
            raise DivergedError(f"the weights turned non-finite in update {self.step}")
        record = self.record
        record.step = self.step
        record.memory_plan = dataclasses.asdict(self.memory)
        if record.attributes_sha256:
            present = model_identity(self.model, weights=False)
            record.attributes_sha256 = [record.attributes_sha256[0], present]
        self.folder.save(name, record, sections)

    def _restore(self, checkpoint: Checkpoint) -> None:
        stored = RunRecord.of(checkpoint)
        sections = checkpoint.sections
        self.step = stored.step
        self.record.best = stored.best
        self.record.validated_at = stored.validated_at
        self.optimizer.load_state_dict(sections.get("optimizer", {}), sections.get("ema"))
        self.optimizer.count.fill_(self.step)
        self.slots.load_state_dict(sections["slots"], like=self.setup.train.samples[0].state)
