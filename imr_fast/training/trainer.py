"""The state of a run, a stretch of its updates, and its checkpoints."""

import collections
import contextlib
import copy
import dataclasses
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imr_fast import distributed, randomness, startup, tasks
from imr_fast.checkpoints import own
from imr_fast.checkpoints.loading import adam_moments
from imr_fast.core.devices import mark
from imr_fast.core.noise import Noise
from imr_fast.core.reasoner import Trainable, device_of
from imr_fast.data.hashing import host_seeds
from imr_fast.errors import BackendError, DivergedError
from imr_fast.evaluation.fitting import evaluating
from imr_fast.kernels.backends import warn_once
from imr_fast.kernels.plan import backend_of
from imr_fast.models.weights import fill
from imr_fast.training.footprint import Footprint, first_choice
from imr_fast.training.methods import FIGURES, Update
from imr_fast.training.relay import Relay
from imr_fast.training.resolve import stored_form
from imr_fast.training.sampler import Stream
from imr_fast.training.settings import Settings
from imr_fast.training.setup import Setup, Stored
from imr_fast.training.slots import Slots
from imr_fast.training.stepper import Stepper
from imr_fast.training.updater import Updater
from imr_fast.training.validation import validate

AHEAD = 0.5  # seconds of updates that may be queued, and so stand between a signal and the stop


class Trainer:
    def __init__(
        self,
        settings: Settings,
        setup: Setup,
        stored: Stored | None = None,
        say: Callable[[str], None] = lambda _: None,
    ) -> None:
        """A new run, or the one that `stored` continues."""
        self.settings, self._asked, self.setup, self.step = settings, settings, setup, 0
        self.validated_at: int | None = None
        self.best: dict[str, Any] | None = None  # its step and its merit
        self.best_is_stale = False  # whether that merit may be from other validation data
        self.saved_at: int | None = None
        self.wandb_id: str | None = secrets.token_hex(8)  # release 1 stored none
        self._validation_digest, self._device = setup.validation.digest(), device_of(setup.model)
        self._startup, self._lead = startup.seconds(), 2  # the updates that may be queued
        self.model = setup.model.train()
        self.slots, self.updater = (
            Slots(self.model, setup.train, settings),
            Updater(self.model, settings),
        )
        if stored is not None:
            self._restore(*stored)
        elif settings.method == "finetune" and settings.optimizer == "adam" and settings.init:
            self.updater.load(adam_moments(settings.init))
        footprint = distributed.on_first(lambda: self._pick_footprint(stored))
        if footprint.micro_batch < len(self.slots.ids) and settings.micro_batch is None:
            say(f"the batch does not fit in memory at once; running {footprint}")
        self.slots.queue.fill(self.slots.known_finished, 1)
        backend = distributed.on_first(lambda: self._pick_backend(stored, footprint))
        self.settings = dataclasses.replace(settings, backend=backend)
        self.stepper = Stepper(
            Update(setup, self.slots, self.updater, self.settings, footprint), say
        )

    def _pick_footprint(self, stored: Stored | None) -> Footprint:
        """A resumed run keeps its own, since another would round differently."""
        run, asked = stored[1]["run"] if stored else {}, self.settings
        names = ("lean", "micro_batch", "device")
        if "footprint" in run and all(run["settings"][n] == getattr(asked, n) for n in names):
            return Footprint(**run["footprint"])
        return first_choice(self.setup, asked, len(self.slots.ids))

    def _pick_backend(self, stored: Stored | None, footprint: Footprint) -> str:
        """One plan for all processes, which a resumed run keeps while it can."""
        x, asked = self.slots.examples(slice(footprint.micro_batch))[0], self.settings.backend

        def plan(backend: str) -> str:
            with evaluating(self.model), torch.enable_grad(), self._seeded(0):
                return self.model.bind(x, Noise(0.0), backend)._plan or backend

        if stored is not None:
            run = stored[1]["run"]
            try:
                if asked in ("auto", run["backend"]):
                    return plan(run.get("kernels", run["backend"]))  # release 1 stored no kernels
            except BackendError as error:
                warn_once(f"the resumed run changes its kernels, since {error}")
        return plan(asked)

    def _seeded(self, step: int) -> contextlib.AbstractContextManager[None]:
        """For what a module draws itself, such as its dropout."""
        (seed,) = host_seeds(self.settings.seed, Stream.MODULE, step, distributed.rank())
        return randomness.seeded(int(seed), self._device)

    def advance(self, count: int = 1, stop: Callable[[], bool] = bool) -> dict[str, float]:
        """A stretch of at most `count` updates, and the sums of their figures.

        All processes end it after the update in which any of them wants to `stop`.
        """
        slots, began, before = self.slots, time.perf_counter(), startup.seconds()
        steps = range(self.step + 1, self.step + 1 + min(count, slots.queue.stretch))
        slots.queue.fill(slots.known_finished, len(steps))
        slots.numbers.fill(steps)
        self.stepper.notice_changes()
        queued: collections.deque[torch.cuda.Event | None] = collections.deque()
        timed = 0
        for step in steps:
            if len(queued) >= self._lead and (oldest := queued.popleft()):
                oldest.synchronize()
            timed += self._update(step)
            queued.append(mark(self._device))
            if stopped := distributed.anyone(stop()):
                break
        if self._device.type == "cuda":  # while the card is busy
            slots.queue.fill(slots.known_finished, len(steps) + slots.queue.stretch)
        figures = self._read()
        seconds = time.perf_counter() - began - (startup.seconds() - before)
        self._lead = max(2, int(AHEAD * timed / seconds))
        spent, self._startup = startup.seconds() - self._startup, startup.seconds()
        counts = {"updates": self.step - steps[0] + 1, "timed_updates": timed, "stop": stopped}
        return figures | counts | {"seconds": seconds, "startup_seconds": spent}

    def _update(self, step: int) -> bool:
        """Whether it counts towards the rate."""
        before = startup.seconds()
        with self._seeded(step):
            self.stepper.take(step)
        self.step = step
        return startup.seconds() == before

    def _read(self) -> dict[str, float]:
        """The one place where training waits for the device."""
        totals, slots = distributed.add_up(self.stepper.totals), self.slots
        failed_at, *rest = torch.cat(
            [self.updater.failed_at[None], totals, slots.finished]
        ).tolist()
        totals.zero_()
        if failed_at:
            raise DivergedError(
                f"the loss or its gradient turned non-finite in update {int(failed_at)}"
            )
        slots.known_finished = np.array(rest[len(FIGURES) :], np.int64)
        return dict(zip(FIGURES, rest, strict=False))

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """For a while: the EMA weights, the first process's buffers, and eval mode."""
        distributed.share(self.model.buffers())
        with evaluating(self.model), self.updater.averaged():
            yield

    def follow(self, lead: "Trainer") -> None:
        """Take the last states of `lead`'s rollouts, a stretch behind it, in place of own ones."""
        like = lead.setup.train.samples[0].state
        relay = Relay(like, lead.slots.queue.stretch, len(lead.slots.ids))
        lead.stepper.update.gives = self.stepper.update.takes = relay

    def validate_with(self, followers: Sequence["Trainer"]) -> list[dict[str, float]]:
        """The figures of the averaged weights: this run's, and then each follower's."""
        with contextlib.ExitStack() as stack:
            for trainer in (self, *followers):
                stack.enter_context(trainer.averaged())
            return self._validated([trainer.model for trainer in (self, *followers)])

    def validate(self, other: own.Sections) -> dict[str, float]:
        """Another checkpoint of this run."""
        kept = copy.deepcopy(own.storable(self.model))
        try:
            with self.averaged():
                fill(self.model, other["model"] | other.get("ema", {}))
                return self._validated([self.model])[0]
        finally:
            fill(self.model, kept)

    def _validated(self, models: Sequence[Trainable]) -> list[dict[str, float]]:
        setup, size = self.setup, self.stepper.update.footprint.micro_batch
        with self._seeded(0), setup.precision:
            return validate(models, setup.train.task, setup.validation, self.settings, size)

    def save(self, path: Path, *, resumable: bool) -> None:
        sections: dict[str, dict[str, Tensor]] = {"ema": self.updater.ema_by_every_name()}
        if resumable:
            sections |= {"optimizer": self.updater.moments(), "slots": self.slots.gathered()}
        if not all(weight.isfinite().all() for weight in self.model.parameters()):
            raise DivergedError(f"the weights turned non-finite in update {self.step}")
        run = {
            "step": self.step,
            "validated_at": self.validated_at,
            "best": self.best,
            "data_sha256": self.setup.digest,
            "validation_sha256": self._validation_digest,
            "wandb_id": self.wandb_id,
            "task": tasks.name_of(self.setup.task),
            "backend": backend_of(self.settings.backend),
            "kernels": self.settings.backend,
            "footprint": dataclasses.asdict(self.stepper.update.footprint),
            "settings": stored_form(self._asked),
        }
        distributed.on_first(lambda: own.write(path, self.model, sections, {"run": run}))
        self.saved_at = self.step if resumable else self.saved_at

    def _restore(self, sections: own.Sections, header: dict[str, Any]) -> None:
        run = header["run"]
        self.saved_at, self.wandb_id = run["step"], run.get("wandb_id")
        is_other = run.get("validation_sha256") != self._validation_digest
        self.best_is_stale = is_other and run["best"] is not None
        self.step, self.validated_at, self.best = run["step"], run["validated_at"], run["best"]
        if "validation_sha256" in run and is_other:
            self.validated_at = None
        self.updater.load(sections.get("optimizer", {}), sections.get("ema"))
        self.updater.number.fill_(self.step)
        self.slots.restore(sections["slots"], like=self.setup.train.samples[0].state)
