"""Clipping, the optimizers and the EMA, on flat buffers and with no help from the host."""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from imr_fast.core.devices import upload
from imr_fast.core.reasoner import Trainable, roles_of
from imr_fast.core.state import wide
from imr_fast.errors import InputError
from imr_fast.training import muon
from imr_fast.training.settings import Settings
from imr_fast.training.table import Table, table_of

EPSILON = 1e-8  # of Adam and AdamW


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class Updater:
    """As with torch's optimizers, a weight that an update's loss does not reach is left alone.

    `flat` holds all that the processes add up: the gradient, how often each weight was reached,
    the loss, and what a `table` of puzzles needs. signSGD's weights come last.
    """

    def __init__(self, model: Trainable, settings: Settings) -> None:
        self._model, self._settings, roles = model, settings, roles_of(model)
        weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        self._others: list[Tensor] = []
        # A model that names no head needs no freezing: with K = 0 nothing else gets a gradient.
        if settings.method == "finetune" and "head" in roles:
            self._others = [w for w in weights.values() if w not in roles["head"]]
            weights = {name: w for name, w in weights.items() if w in roles["head"]}
        table = next((w for w in weights.values() if w is table_of(model)), None)
        weights = {name: w for name, w in weights.items() if w is not table}
        main = {name: w for name, w in weights.items() if w not in roles.get("sign", set())}
        if not main:
            raise InputError("the model has no parameter that this method trains")
        self.weights, block = main | weights, roles.get("block", set())
        matrices = muon.matrices_of(model) if settings.optimizer == "muon" else set()
        self._matrices = [name for name, weight in main.items() if weight in matrices]

        def rate_and_decay(name: str, weight: Tensor) -> tuple[float, float]:
            if name not in main:
                return settings.prefix_lr, settings.weight_decay
            scale = settings.block_lr_scale if weight in block else 1
            if weight in matrices:
                return settings.muon_lr * scale, settings.muon_decay
            return settings.lr * scale, 0 if settings.optimizer == "adam" else settings.weight_decay

        schedule = np.array([rate_and_decay(*item) for item in self.weights.items()], np.float64)

        self._sizes = [_real(weight).numel() for weight in self.weights.values()]
        values, count = self._values(), len(weights)
        self._main, self._device = sum(self._sizes[: len(main)]), values.device
        sizes = [
            len(values),
            count,
            1,
            0 if table is None else settings.batch * (1 + len(table[0])),
        ]
        self.flat = values.new_zeros(sum(sizes))
        self._gradient, self._reached, self._loss, rest = self.flat.split(sizes)
        self.table = (
            None if table is None else Table(table, settings, rest.view(settings.batch, -1))
        )
        self._owner = upload(np.arange(count, dtype=np.int32).repeat(self._sizes), self._device)
        self._rates, self._decays = upload(schedule.T.copy(), self._device)
        self._steps = torch.zeros_like(self._rates)  # that each weight has taken
        self._moments = values.new_zeros(2, self._main)
        self._ema = values[: self._main if settings.ema is not None else 0].clone()
        self.gradients, self.ema = self._by_name(self._gradient), self._by_name(self._ema)
        # The updates so far, and the first of them that was not finite, or 0.
        self.number, self.failed_at = (values.new_zeros((), dtype=torch.int64) for _ in range(2))

    def _values(self) -> Tensor:
        values = torch.cat([_real(weight.detach()).flatten() for weight in self.weights.values()])
        return values.to(wide(values.dtype))

    def _by_name(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of it, for as many weights as it covers."""
        places = zip(self.weights.items(), np.cumsum(self._sizes), self._sizes, strict=True)
        return {
            name: flat[end - size : end].view(_real(weight).shape)
            for (name, weight), end, size in places
            if end <= len(flat)
        }

    def mask(self, weights: Iterable[Tensor]) -> Tensor:
        chosen = set(weights)
        return upload(np.array([w in chosen for w in self.weights.values()]), self._device)

    def clear(self) -> None:
        self._model.zero_grad()
        self.flat.zero_()
        if self.table:
            self.table.forget()

    def backward(self, loss: Tensor) -> None:
        loss.backward()
        self._loss += loss.detach()
        places = zip(self.gradients.values(), self._reached, self.weights.values(), strict=True)
        found = [(*sums, _real(w.grad.to_dense())) for *sums, w in places if w.grad is not None]
        if found:
            gradients, reached, terms = zip(*found, strict=True)
            torch._foreach_add_(gradients, terms)
            torch._foreach_add_(reached, 1)
        self._model.zero_grad()
        if self.table:
            self.table.collect()

    def leave_alone(self, mask: Tensor) -> None:
        self._reached.masked_fill_(mask, 0)

    def step(self, rate_factor: Tensor) -> None:
        """From the first non-finite update on, nothing changes."""
        settings, main, values = self._settings, self._main, self._values()
        self.number += 1
        is_first = ~self.flat.sum(dtype=self._steps.dtype).isfinite() & (self.failed_at == 0)
        is_sound = self.failed_at.add_(is_first * self.number) == 0
        gradient = self._gradient.where(is_sound, 0)
        if settings.clip is not None:
            gradient *= (settings.clip / (gradient.norm() + 1e-6)).clamp(max=1)

        moves = ((self._reached > 0) & is_sound).to(self._steps.dtype)
        steps = self._steps.add_(moves).clamp(min=1)
        corrections = 1 - settings.beta1**steps, (1 - settings.beta2**steps).sqrt()
        rates = moves * self._rates * rate_factor
        by_weight = torch.stack([rates, self._decays, moves, *corrections])
        by_value = by_weight.to(values.dtype).index_select(1, self._owner)
        if settings.optimizer == "adam":
            gradient[:main].add_(values[:main], alpha=settings.weight_decay)
        values.mul_(1 - by_value[0] * by_value[1])
        direction = torch.cat(
            [self._adam(gradient[:main], *by_value[2:, :main]), gradient[main:].sign()]
        )
        if self._matrices:
            self._muon(gradient[:main], direction)
        values.addcmul_(direction, by_value[0], value=-1)
        self._write(values)
        if self.table:
            self.table.step(rate_factor, is_sound)
        if settings.ema is not None:
            self._ema.lerp_(values[:main], is_sound.to(values.dtype) * (1 - settings.ema))

    def _adam(self, gradient: Tensor, moves: Tensor, of_first: Tensor, of_second: Tensor) -> Tensor:
        """The direction of the step. The last two are the bias corrections."""
        settings, (first, second) = self._settings, self._moments
        first.lerp_(gradient, moves * (1 - settings.beta1))
        size = second.lerp_(gradient.square(), moves * (1 - settings.beta2)).sqrt() / of_second
        if settings.optimizer == "adam-atan2":
            return torch.atan2(first, size) / of_first
        return first / (size + EPSILON) / of_first

    def _muon(self, gradient: Tensor, direction: Tensor) -> None:
        """Replace the matrices' directions. Adam's first moment serves as their momentum."""
        nesterov = self._by_name(gradient.lerp(self._moments[0], self._settings.beta1))
        directions = self._by_name(direction)
        for name in self._matrices:
            directions[name].copy_(muon.orthogonalized(nesterov[name]))

    def _write(self, values: Tensor) -> None:
        named = self._by_name(values)
        weights = [_real(self.weights[name].detach()) for name in named]
        if weights:
            torch._foreach_copy_(weights, list(named.values()))

    @contextlib.contextmanager
    def others_frozen(self) -> Iterator[None]:
        try:
            for weight in self._others:
                weight.requires_grad_(False)
            yield
        finally:
            for weight in self._others:
                weight.requires_grad_(True)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """In place, since a copy of the model would share whatever its functions close over."""
        kept = self._values()[: len(self._ema)]
        try:
            self._write(self._ema)
            yield
        finally:
            self._write(kept)

    def ema_by_every_name(self) -> dict[str, Tensor]:
        """A tied weight has several names."""
        averages = {self.weights[name]: average for name, average in self.ema.items()}
        named = self._model.named_parameters(remove_duplicate=False)
        return {
            name: torch.view_as_complex(averages[w].clone()) if w.is_complex() else averages[w]
            for name, w in named
            if w in averages
        }

    def _state(self) -> dict[str, Tensor]:
        first, second = map(self._by_name, self._moments)
        kinds = {"step": dict(zip(first, self._steps, strict=False))}
        kinds |= {"exp_avg": first, "exp_avg_sq": second}
        return {f"{name}/{key}": named[name] for key, named in kinds.items() for name in first}

    def moments(self) -> dict[str, Tensor]:
        """The optimizer's state, as torch's own would hold it, under keys such as "head/step"."""
        steps = dict(zip(self.weights, self._steps.tolist(), strict=True))
        return {path: v for path, v in self._state().items() if steps[path.rpartition("/")[0]]}

    def load(self, moments: dict[str, Tensor], ema: dict[str, Tensor] | None = None) -> None:
        """Fine-tuning takes only the head's moments."""
        for path, value in self._state().items():
            if path in moments:
                value.copy_(moments[path])
        for name, average in self.ema.items() if ema is not None else ():
            average.copy_(_real((ema or {})[name]))
