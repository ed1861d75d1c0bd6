"""AdamATan2, signSGD, and the optimizers and learning rate of a run."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from imr_fast.core.reasoner import Trainable, roles_of
from imr_fast.errors import InputError, check_number
from imr_fast.training.settings import Settings


class _Decoupled(Optimizer):
    """An optimizer with decoupled weight decay, which steps along `direction`."""

    def direction(self, parameter: Tensor, grad: Tensor, group: dict[str, Any]) -> Tensor:
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        direction = self.direction(parameter, parameter.grad, group)
                        parameter.mul_(1 - group["lr"] * group["weight_decay"])
                        parameter.sub_(direction, alpha=group["lr"])
        return loss


class AdamATan2(_Decoupled):
    """Adam with atan2 in place of the division, so it needs no epsilon (Everett et al., 2024).

    As in upstream EqR, the first moment's bias correction stands outside the atan2.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 1e-2,
    ) -> None:
        check_number("lr", lr)
        check_number("weight_decay", weight_decay)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise InputError(f"betas must be two numbers from 0 to below 1, not {betas}")
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def direction(self, parameter: Tensor, grad: Tensor, group: dict[str, Any]) -> Tensor:
        state, (beta1, beta2) = self.state[parameter], group["betas"]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float64)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(grad), torch.zeros_like(grad)
        step = float(state["step"].add_(1))
        first = state["exp_avg"].lerp_(grad, 1 - beta1)
        second = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        return torch.atan2(first, second.sqrt() / math.sqrt(1 - beta2**step)) / (1 - beta1**step)


class SignSGD(_Decoupled):
    def __init__(self, params: ParamsT, lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    def direction(self, parameter: Tensor, grad: Tensor, group: dict[str, Any]) -> Tensor:
        return grad.sign()


def rate_factor(settings: Settings, step: int) -> float:
    """The share of the full learning rate in update `step`, which counts from 1."""
    if step < settings.warmup:
        return step / settings.warmup
    if settings.decay_steps is None:
        return 1.0
    done = min(1.0, (step - settings.warmup) / max(1, settings.decay_steps - settings.warmup))
    return 0.02 + 0.49 * (1 + math.cos(math.pi * done))


class Updater:
    """The optimizers of a run, and the moving average of the weights."""

    def __init__(self, model: Trainable, settings: Settings) -> None:
        self._model, self._settings, roles = model, settings, roles_of(model)
        self.weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._others: list[Tensor] = []
        # A model that names no head needs no freezing: with K = 0 nothing else gets a gradient.
        if settings.method == "finetune" and "head" in roles:
            self._others = [w for w in self.weights.values() if w not in roles["head"]]
            self.weights = {name: w for name, w in self.weights.items() if w in roles["head"]}
        by_sign = [weight for weight in self.weights.values() if weight in roles.get("sign", set())]
        main = {name: w for name, w in self.weights.items() if w not in set(by_sign)}
        if not main:
            raise InputError("the model has no parameter that this method trains")
        block = roles.get("block", set())
        groups = [
            {"params": weights, "lr": settings.lr * (settings.block_lr_scale if inner else 1)}
            for inner in (False, True)
            if (weights := [weight for weight in main.values() if (weight in block) == inner])
        ]
        kinds = {"adam-atan2": AdamATan2, "adamw": torch.optim.AdamW, "adam": torch.optim.Adam}
        decay, betas = settings.weight_decay, (settings.beta1, settings.beta2)
        self._optimizers = [kinds[settings.optimizer](groups, betas=betas, weight_decay=decay)]
        if by_sign:
            self._optimizers.append(SignSGD(by_sign, settings.prefix_lr, decay))
        self._full_rates = [group["lr"] for group in self._groups()]
        averaged = main if settings.ema is not None else {}
        self.ema = {name: weight.detach().clone() for name, weight in averaged.items()}

    def _groups(self) -> Iterator[dict[str, Any]]:
        return (group for optimizer in self._optimizers for group in optimizer.param_groups)

    @torch.no_grad()
    def step(self, number: int) -> None:
        if self._settings.clip is not None:
            nn.utils.clip_grad_norm_(self.weights.values(), self._settings.clip)
        for group, rate in zip(self._groups(), self._full_rates, strict=True):
            group["lr"] = rate * rate_factor(self._settings, number)
        for optimizer in self._optimizers:
            optimizer.step()
        for name, average in self.ema.items():
            average.lerp_(self.weights[name], 1 - (self._settings.ema or 0))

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
        kept = {name: self.weights[name].detach().clone() for name in self.ema}
        try:
            for name, average in self.ema.items():
                self.weights[name].detach().copy_(average)
            yield
        finally:
            for name, weight in kept.items():
                self.weights[name].detach().copy_(weight)

    def ema_by_every_name(self) -> dict[str, Tensor]:
        """A tied weight has several names."""
        averages = {self.weights[name]: average for name, average in self.ema.items()}
        named = self._model.named_parameters(remove_duplicate=False)
        return {name: averages[weight] for name, weight in named if weight in averages}

    def moments(self) -> dict[str, Tensor]:
        """The optimizer's state, under keys such as "head/exp_avg"."""
        states = self._optimizers[0].state
        return {
            f"{name}/{key}": value
            for name, weight in self.weights.items()
            for key, value in states.get(weight, {}).items()
        }

    def load_moments(self, moments: dict[str, Tensor]) -> None:
        for path, value in moments.items():
            name, _, key = path.rpartition("/")
            if (weight := self.weights.get(name)) is None:
                continue  # fine-tuning takes only the head's
            self._optimizers[0].state[weight][key] = (
                value.clone() if key == "step" else value.to(weight, copy=True)
            )
