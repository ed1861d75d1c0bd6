"""The state of a run, one update of it, and its checkpoints."""

import copy
import dataclasses
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from imr_fast import distributed
from imr_fast.checkpoints import own
from imr_fast.checkpoints.loading import head_moments, load
from imr_fast.data.dataset import DataSet
from imr_fast.errors import BackendError, DivergedError, InputError
from imr_fast.evaluation.options import Options
from imr_fast.evaluation.schedule import try_out
from imr_fast.kernels.backends import warn_once
from imr_fast.kernels.noise import Noise
from imr_fast.kernels.plan import backend_of
from imr_fast.models.deep_thinking import DeepThinking
from imr_fast.models.eqr import EqR
from imr_fast.training.methods import FIGURES, METHODS, Update
from imr_fast.training.optimizers import Updater
from imr_fast.training.resolve import stored_form
from imr_fast.training.settings import Settings
from imr_fast.training.slots import Slots

Stored = tuple[own.Sections, dict[str, Any]]


def dtype_of(settings: Settings, device: torch.device) -> torch.dtype:
    if settings.precision != "auto":
        return getattr(torch, settings.precision)
    native_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if native_bfloat16 else torch.float32


def new_model(settings: Settings, data: DataSet) -> Any:
    if settings.init is not None:
        return load(settings.init)
    if (settings.model == "dt") != (data.kind == "image"):
        raise InputError(f"{data.name}: the {settings.model} model does not fit {data.kind} data")
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(settings.seed)
        if settings.model == "dt":
            return DeepThinking(settings.width)
        names = ("width", "layers", "mixing", "heads", "prefix", "low_updates", "damping", "noise")
        return EqR(
            tokens=data.classes,
            cells=data.parts[0].inputs.shape[1] if settings.mixing == "mixer" else None,
            rope_base=settings.rope_base,
            inner_multiple=settings.inner_multiple,
            channel_inner=settings.inner,
            position_inner=settings.inner,
            **{name: getattr(settings, name) for name in names},
        )


class Trainer:
    def __init__(
        self, settings: Settings, data: DataSet, device: torch.device, stored: Stored | None = None
    ) -> None:
        """A new run, or the one that `stored` continues."""
        self.settings, self.step = settings, 0
        self.validated_at: int | None = None
        self.best: dict[str, Any] | None = None  # its step, its validation figures and its merit
        self._digest = data.digest()
        model = new_model(settings, data) if stored is None else own.restore(*stored, ema=False)
        self.model: Any = model.compute_in(dtype_of(settings, device)).to(device).train()
        self._asked = settings
        self.check_fit(data)
        self.slots = Slots(data, settings, device)
        backend = distributed.on_first(lambda: self._pick_backend(stored))
        self.settings = dataclasses.replace(settings, backend=backend)
        if settings.method == "finetune":
            for name, weight in self.model.named_parameters():
                weight.requires_grad_(name.split(".")[0] == "head")
        self.updater = Updater(self.model, settings)
        if stored is not None:
            self._restore(*stored)
        elif settings.method == "finetune" and settings.optimizer == "adam" and settings.init:
            self.updater.load_moments(head_moments(settings.init))

    def check_fit(self, data: DataSet) -> None:
        try_out(self.model, data, data.parts[0], Options(backend="reference"))

    def _pick_backend(self, stored: Stored | None) -> str:
        """One plan for all processes, which a resumed run keeps while it can."""
        x = self.slots.x[self.slots.micro_batches()[0]]
        if stored is not None:
            run = stored[1]["run"]
            earlier = run.get("kernels", run["backend"])  # release 1 stored only the backend
            try:
                if self.settings.backend in ("auto", run["backend"]):
                    return self.model.bind(x, Noise(0.0), earlier)._plan
            except BackendError as error:
                warn_once(f"the resumed run changes its kernels, since {error}")
        return self.model.bind(x, Noise(0.0), self.settings.backend)._plan

    def accumulate(self, stop: bool = False) -> dict[str, float]:
        """Leave the whole batch's gradient on the weights. `stop` is voted on by all processes."""
        self.model.zero_grad()
        update = Update(self.model, self.slots, self.settings, self.step + 1)
        METHODS[self.settings.method](update)
        weights = list(self.updater.weights.values())
        used = [weight.grad is not None for weight in weights]
        grads = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
        flat = distributed.add_up(torch.cat([grad.flatten() for grad in grads]))
        mine = torch.stack([*update.sums.values(), flat.sum(dtype=torch.float64)])
        sums = distributed.add_up(torch.cat([mine, mine.new_tensor([stop, *used])])).tolist()
        figures = dict(zip((*FIGURES, "gradient", "stop"), sums, strict=False))
        pieces = flat.split([weight.numel() for weight in weights])
        for weight, piece, uses in zip(weights, pieces, sums[len(figures) :], strict=True):
            weight.grad = piece.view(weight.shape) if uses else None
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

    def averaged_model(self) -> Any:
        """A copy with the EMA weights, in eval mode."""
        model = copy.deepcopy(self.model).eval()
        model.load_state_dict(self.updater.ema, strict=False)
        return model

    def save(self, path: Path, *, resumable: bool) -> None:
        sections: dict[str, dict[str, Tensor]] = {"ema": self.updater.ema}
        if resumable:
            sections |= {"optimizer": self.updater.moments(), "slots": self.slots.gathered()}
        if not all(weight.isfinite().all() for weight in self.model.parameters()):
            raise DivergedError(f"the weights turned non-finite in update {self.step}")
        run = {
            "step": self.step,
            "validated_at": self.validated_at,
            "best": self.best,
            "data_sha256": self._digest,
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
        self.slots.restore(sections["slots"])
