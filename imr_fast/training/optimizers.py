"""AdamATan2 for a training loop of your own, and the learning rate of a run."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from imr_fast.errors import InputError, check_number
from imr_fast.training.settings import Settings


class AdamATan2(Optimizer):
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

    def direction(self, parameter: Tensor, grad: Tensor, group: dict[str, Any]) -> Tensor:
        state, (beta1, beta2) = self.state[parameter], group["betas"]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float64)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(grad), torch.zeros_like(grad)
        step = float(state["step"].add_(1))
        first = state["exp_avg"].lerp_(grad, 1 - beta1)
        second = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        return torch.atan2(first, second.sqrt() / math.sqrt(1 - beta2**step)) / (1 - beta1**step)


def rate_factor(settings: Settings, step: int) -> float:
    """The share of the full learning rate in update `step`, which counts from 1."""
    if step <= settings.warmup and (stages := settings.warmup_stages):
        stage = math.ceil(step * stages / settings.warmup)
        return 1 - math.exp(-stage / stages) if stage < stages else 1.0
    if step < settings.warmup:
        return step / settings.warmup
    if settings.decay_steps is None:
        return 1.0
    done = min(1.0, (step - settings.warmup) / max(1, settings.decay_steps - settings.warmup))
    return 0.02 + 0.49 * (1 + math.cos(math.pi * done))
