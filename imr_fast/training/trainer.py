"""The state of a run, one update of it, and its checkpoints."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from imr_fast import distributed, randomness, tasks
from imr_fast.checkpoints import own
from imr_fast.checkpoints.loading import adam_moments
from imr_fast.core.noise import Noise
from imr_fast.core.reasoner import device_of
from imr_fast.data.hashing import seeds_for
from imr_fast.errors import BackendError, DivergedError, InputError
from imr_fast.evaluation.fitting import evaluating
from imr_fast.kernels.backends import warn_once
from imr_fast.kernels.plan import backend_of
from imr_fast.training.methods import FIGURES, METHODS, Update
from imr_fast.training.optimizers import Updater
from imr_fast.training.resolve import stored_form
from imr_fast.training.sampler import Stream
from imr_fast.training.settings import Settings
from imr_fast.training.setup import Setup, Stored
from imr_fast.training.slots import Slots
from imr_fast.training.validation import validate


class Trainer:
    def __init__(self, settings: Settings, setup: Setup, stored: Stored | None = None) -> None:
        """A new run, or the one that `stored` continues."""
        self.settings, self._asked, self.setup, self.step = settings, settings, setup, 0
        self.validated_at: int | None = None
        self.best: dict[str, Any] | None = None  # its step and its merit
        self._digest = setup.train.data.digest()
        self.model = setup.model.train()
        self.slots = Slots(self.model, setup.train, settings)
        backend = distributed.on_first(lambda: self._pick_backend(stored))
        self.settings = dataclasses.replace(settings, backend=backend)
        self.slots.trajectory.backend = backend
        self.updater = Updater(self.model, settings)
        if stored is not None:
            self._restore(*stored)
        elif settings.method == "finetune" and settings.optimizer == "adam" and settings.init:
            self.updater.load_moments(adam_moments(settings.init))

    def _pick_backend(self, stored: Stored | None) -> str:
        """One plan for all processes, which a resumed run keeps while it can."""
        x, asked = (
            self.slots.trajectory.select(self.slots.micro_batches()[0]).x,
            self.settings.backend,
        )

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
        seed = seeds_for(self.settings.seed, Stream.MODULE, step, distributed.rank())
        return randomness.seeded(int(seed), device_of(self.model))

    def accumulate(self, stop: bool = False) -> dict[str, float]:
        """Leave the whole batch's gradient on the weights. `stop` is voted on by all processes."""
        self.model.zero_grad()
        with self._seeded(self.step + 1), torch.enable_grad(), self.updater.others_frozen():
            update = Update(self.setup, self.slots, self.settings, self.step + 1)
            METHODS[self.settings.method](update)
        weights = list(self.updater.weights.values())
        used = [weight.grad is not None for weight in weights]
        grads = [torch.zeros_like(w) if w.grad is None else w.grad.to_dense() for w in weights]
        flat = distributed.add_up(torch.cat([grad.flatten() for grad in grads]))
        mine = torch.stack([*update.sums.values(), flat.sum(dtype=torch.float64)])
        sums = distributed.add_up(torch.cat([mine, mine.new_tensor([stop, *used])])).tolist()
        figures = dict(zip((*FIGURES, "gradient", "stop"), sums, strict=False))
        pieces = flat.split([weight.numel() for weight in weights])
        for weight, piece, uses in zip(weights, pieces, sums[len(figures) :], strict=True):
            weight.grad = piece.view(weight.shape).to(weight.dtype) if uses else None
        return figures

    def update(self, stop: bool = False) -> dict[str, float]:
        figures = self.accumulate(stop)
        if not all(map(math.isfinite, figures.values())):
            raise DivergedError(
                f"the loss or its gradient turned non-finite in update {self.step + 1}"
            )
        self.step += 1
        self.updater.step(self.step)
        return figures

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """For a while: the EMA weights, the first process's buffers, and eval mode."""
        distributed.share(self.model.buffers())
        with evaluating(self.model), self.updater.averaged():
            yield

    def validate(self) -> dict[str, float]:
        with self.averaged(), self._seeded(0), self.setup.precision:
            return validate(self.model, self.setup.train.task, self.setup.validation, self.settings)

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
            "data_sha256": self._digest,
            "task": tasks.name_of(self.setup.task),
            "backend": backend_of(self.settings.backend),
            "kernels": self.settings.backend,
            "settings": stored_form(self._asked),
        }
        distributed.on_first(lambda: own.write(path, self.model, sections, {"run": run}))

    def _restore(self, sections: own.Sections, header: dict[str, Any]) -> None:
        run = header["run"]
        if run["data_sha256"] != self._digest:
            raise InputError(f"{self.settings.data}: is not the data that this run was trained on")
        self.step, self.validated_at, self.best = run["step"], run["validated_at"], run["best"]
        self.updater.load_moments(sections.get("optimizer", {}))
        for name, average in self.updater.ema.items():
            average.copy_(sections["ema"][name])
        self.slots.restore(sections["slots"], like=self.setup.train.samples[0].state)
