"""The learning rate, the optimizers and the weights' moving average.

A run's `FlatOptimizer` works on one flat buffer and reads no value on the host, so that a whole
update can be a CUDA graph. `AdamATan2` is for a training loop of your own.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from imr_fast.core.model import Trainable, info_of, modules_of, roles_of
from imr_fast.core.tensors import accumulate_dtype, as_real, copy_into, copy_state, upload
from imr_fast.core.torch_compat import foreach_add_, foreach_copy_
from imr_fast.errors import InputError, check_number
from imr_fast.models.base import WithPrefix
from imr_fast.training.config import OptimizerConfig, Settings

ADAM_EPSILON = 1e-8
# The iterates of this quintic take singular values to between about 0.7 and 1.2.
NEWTON_SCHULZ = 3.4445, -4.775, 2.0315
NEWTON_SCHULZ_STEPS = 5


def lr_factor(config: OptimizerConfig, step: int) -> float:
    """Return the share of the full learning rate in update `step`, which counts from 1."""
    if config.warmup_stages and step <= config.warmup:
        stage = math.ceil(step * config.warmup_stages / config.warmup)
        return 1 - math.exp(-stage / config.warmup_stages) if stage < config.warmup_stages else 1.0
    if step < config.warmup:
        return step / config.warmup
    if config.decay_steps is None:
        return 1.0
    done = min(1.0, (step - config.warmup) / max(1, config.decay_steps - config.warmup))
    return 0.02 + 0.49 * (1 + math.cos(math.pi * done))


def adam_direction(
    gradient: Tensor,
    moments: Iterable[Tensor],
    mix: tuple[Any, Any],
    corrections: tuple[Any, Any],
    *,
    atan2: bool,
) -> Tensor:
    """Update Adam's two moments in place, and return the direction of its step.

    Args:
        mix: The share of the new gradient in each moment, 1 − β.
        corrections: The bias corrections at update t, 1 − β₁ᵗ and √(1 − β₂ᵗ).
        atan2: Take atan2 in place of the division. As in upstream EqR, the first moment's bias
            correction stands outside it.
    """
    first, second = moments
    first.lerp_(gradient, mix[0])
    second.lerp_(gradient.square(), mix[1])
    size = second.sqrt() / corrections[1]
    ratio = torch.atan2(first, size) if atan2 else first / (size + ADAM_EPSILON)
    return ratio / corrections[0]


class AdamATan2(torch.optim.Optimizer):
    """Adam with atan2 in place of the division, so it needs no epsilon (Everett et al., 2024).

    This is the optimizer of EqR, TRM and HRM.

    Args:
        params: The parameters or their groups, as for any of torch's optimizers.
        lr: The learning rate.
        betas: The decay of the first and of the second moment.
        weight_decay: Each step shrinks a weight by this times `lr`, as AdamW does.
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

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights that have a gradient. Returns the loss of `closure`, if given."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["step"] = torch.zeros((), dtype=torch.float64)
                    state["exp_avg"] = torch.zeros_like(weight)
                    state["exp_avg_sq"] = torch.zeros_like(weight)
                step = float(state["step"].add_(1))
                direction = adam_direction(
                    weight.grad,
                    (state["exp_avg"], state["exp_avg_sq"]),
                    mix=(1 - beta1, 1 - beta2),
                    corrections=(1 - beta1**step, math.sqrt(1 - beta2**step)),
                    atan2=True,
                )
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(direction, alpha=group["lr"])
        return loss


def muon_matrices(model: Trainable) -> set[Tensor]:
    """Return the block's weights that map features to features, convolutions included."""
    roles = roles_of(model)
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    others = tables | roles.get("head", set()) | roles.get("sign", set())
    return {
        weight
        for weight in roles.get("block", set()) - others
        if weight.dim() > 1 and 1 < len(weight) < weight.numel() and not weight.is_complex()
    }


def orthogonalized(step: Tensor) -> Tensor:
    """Return Muon's direction (Jordan et al., 2024): `step` with its singular values near 1."""
    rows = len(step)
    columns = step.numel() // rows
    is_tall = rows > columns
    x = step.reshape(rows, columns)
    if is_tall:
        x = x.T
    x = x / x.norm().clamp(min=1e-7)
    if x.is_cuda and x.dtype == torch.float32:  # on many CPUs bfloat16 is the slower
        x = x.bfloat16()
    linear, cubic, quintic = NEWTON_SCHULZ
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.addmm(x, polynomial, x, beta=linear)
    if is_tall:
        x = x.T
    return x.to(step.dtype).reshape(step.shape) * max(1, rows / columns) ** 0.5


class PuzzleTable:
    """Sparse signSGD for a table with an embedding for each puzzle.

    The table is never copied and has no gradient of its own, since ARC's holds gigabytes. Each slot
    of the batch has a gradient, which the processes add up along with the other weights'.

    Args:
        shared: (batch, 1 + an embedding's values), for each slot's identifier and gradient.
        own_slots: This process's rows of it.
    """

    def __init__(
        self, weight: Tensor, config: OptimizerConfig, shared: Tensor, own_slots: slice
    ) -> None:
        self._weight = weight
        self._config = config
        self._identifiers = shared[:, 0]
        self._gradient = shared[:, 1:]
        self._own = own_slots
        # Zeros that are added to the embeddings, and so receive their gradient.
        self.probe = weight.new_zeros(self._gradient[own_slots].shape, requires_grad=True)

    def look_up(self, x: Any, rows: slice) -> WithPrefix:
        """Return the model's input for those `rows` of this process's slots."""
        tokens, identifiers = x
        self._identifiers[self._own][rows] = identifiers
        return WithPrefix(tokens, self._weight.detach()[identifiers] + self.probe[rows])

    def collect_gradient(self) -> None:
        if self.probe.grad is not None:
            self._gradient[self._own] += self.probe.grad
        self.probe.grad = None

    def step(self, lr_factor: Tensor, is_finite: Tensor) -> None:
        """Change each of the batch's rows once, by the sign of its slots' summed gradient."""
        weight = self._weight.detach()
        identifiers = self._identifiers.long()
        same = (identifiers[:, None] == identifiers).to(self._gradient.dtype)
        # A puzzle's slots all take the first one's sum, so that they write the same values.
        sums = (same @ self._gradient.where(is_finite, 0))[same.argmax(1)]
        lr = (self._config.prefix_lr * lr_factor * is_finite).to(weight.dtype)
        rows = weight[identifiers] * (1 - lr * self._config.weight_decay) - lr * sums.sign()
        weight.index_copy_(0, identifiers, rows.to(weight.dtype))


def _buffers_beside_head(model: Trainable) -> list[Tensor]:
    """Return the buffers that running the user's dynamics may change, such as BatchNorm's."""
    info = info_of(model)
    if info.built_in or info.head_only:
        return []
    head = set(modules_of(getattr(model, "head", None)))
    weights = roles_of(model).get("head", set())
    others = [module for module in model.modules() if module not in head]
    others = [module for module in others if weights.isdisjoint(module.parameters(recurse=False))]
    return [buffer for module in others for buffer in module.buffers(recurse=False)]


class FlatOptimizer:
    """Gradient accumulation, clipping, a run's optimizers and the EMA, on flat buffers.

    As with torch's optimizers, a weight that an update's loss does not reach is left alone. From
    the first update that is not finite on, nothing changes.

    Args:
        own_slots: This process's places in the batch, for a table of puzzle embeddings.

    Attributes:
        weights: By name, those that are trained. signSGD's come last, and have no moments or EMA.
        buffer: All that the processes must add up: the gradient, how often each weight was reached,
            the loss, and what `table` needs.
        gradients: By name, views of that gradient. `ema` is the same for the averaged weights.
        count: The updates so far.
        failed_at: The first of them that was not finite, or 0.
    """

    def __init__(
        self, model: Trainable, settings: Settings, own_slots: slice = slice(None)
    ) -> None:
        self._model = model
        self._config = settings
        roles = roles_of(model)
        weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        self._frozen: list[Tensor] = []
        # A model that names no head needs no freezing: with K = 0 nothing else gets a gradient.
        if settings.method == "finetune" and "head" in roles:
            self._frozen = [w for w in weights.values() if w not in roles["head"]]
            weights = {name: w for name, w in weights.items() if w in roles["head"]}
        self._frozen_buffers = _buffers_beside_head(model) if settings.method == "finetune" else []
        table = weights.pop("prefix", None) if info_of(model).takes_puzzle_identifiers else None
        main = {name: w for name, w in weights.items() if w not in roles.get("sign", set())}
        if not main:
            raise InputError("the model has no parameter that this method trains")
        self.weights = main | weights
        matrices = muon_matrices(model) if settings.optimizer == "muon" else set()
        self._matrices = [name for name, weight in main.items() if weight in matrices]

        self._sizes = [as_real(weight).numel() for weight in self.weights.values()]
        self._main = sum(self._sizes[: len(main)])  # the values that have moments
        values = self._flat_weights()
        self._device = values.device
        table_size = 0 if table is None else settings.batch * (1 + table.shape[1])
        sizes = [len(values), len(weights), 1, table_size]
        self.buffer = values.new_zeros(sum(sizes))
        self._gradient, self._reached, self._loss, for_table = self.buffer.split(sizes)
        self.table = None
        if table is not None:
            shared = for_table.view(settings.batch, -1)
            self.table = PuzzleTable(table, settings, shared, own_slots)

        # The weight that each value belongs to. A lone weight's numbers are broadcast instead.
        repeats = self._sizes if len(weights) > 1 else 1
        self._owner = upload(np.arange(len(weights), dtype=np.int32).repeat(repeats), self._device)
        rates = [self._rate_and_decay(name, roles) for name in self.weights]
        self._rates, self._decays = upload(np.array(rates, np.float64).T.copy(), self._device)
        self._steps = torch.zeros_like(self._rates)  # that each weight has taken
        self._moments = values.new_zeros(2, self._main)
        self._ema = values[: 0 if settings.ema is None else self._main].clone()
        self.gradients = self._by_name(self._gradient)
        self.ema = self._by_name(self._ema)
        self.count = values.new_zeros((), dtype=torch.int64)
        self.failed_at = torch.zeros_like(self.count)

    def _rate_and_decay(self, name: str, roles: dict[Any, set[Tensor]]) -> tuple[float, float]:
        config = self._config
        if self.weights[name] in roles.get("sign", set()):
            return config.prefix_lr, config.weight_decay
        scale = config.block_lr_scale if self.weights[name] in roles.get("block", set()) else 1
        if name in self._matrices:
            return config.muon_lr * scale, config.muon_decay
        return config.lr * scale, 0 if config.optimizer == "adam" else config.weight_decay

    def _flat_weights(self) -> Tensor:
        """Return a copy of all weights as one vector, in at least float32."""
        values = torch.cat([as_real(weight.detach()).flatten() for weight in self.weights.values()])
        return values.to(accumulate_dtype(values.dtype))

    def _by_name(self, flat: Tensor) -> dict[str, Tensor]:
        """Return views of a flat vector, for as many weights as it covers."""
        places = zip(self.weights.items(), np.cumsum(self._sizes), self._sizes, strict=True)
        return {
            name: flat[end - size : end].view(as_real(weight).shape)
            for (name, weight), end, size in places
            if end <= len(flat)
        }

    def _write_weights(self, flat: Tensor) -> None:
        values = self._by_name(flat)
        if values:
            weights = [as_real(self.weights[name].detach()) for name in values]
            foreach_copy_(weights, list(values.values()))
        # Within a caller's autocast, its cache would go on serving the earlier weights.
        torch.clear_autocast_cache()

    def zero_grad(self) -> None:
        self._model.zero_grad()
        self.buffer.zero_()
        if self.table:
            self.table.probe.grad = None

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of `loss` to that of this update."""
        with torch.autocast(self._device.type, enabled=False):
            loss.backward()
        self._loss += loss.detach()
        sums, counts, terms = [], [], []
        for (name, weight), reached in zip(self.weights.items(), self._reached, strict=True):
            if weight.grad is not None:
                sums.append(self.gradients[name])
                counts.append(reached)
                terms.append(as_real(weight.grad.to_dense()))
        if terms:
            foreach_add_(sums, terms)
            foreach_add_(counts, 1)
        self._model.zero_grad()
        if self.table:
            self.table.collect_gradient()

    def mask_of(self, weights: set[Tensor]) -> Tensor:
        """Return a mask for `leave_alone` that is true for those weights."""
        return upload(np.array([w in weights for w in self.weights.values()]), self._device)

    def leave_alone(self, mask: Tensor) -> None:
        """Treat some weights as if this update's loss had not reached them."""
        self._reached.masked_fill_(mask, 0)

    def step(self, lr_factor: Tensor) -> None:
        """Update the weights and their moving average, at this (1,) share of the learning rate."""
        config = self._config
        main = self._main
        values = self._flat_weights()
        self.count += 1
        fails_now = ~self.buffer.sum(dtype=self._steps.dtype).isfinite() & (self.failed_at == 0)
        self.failed_at += fails_now * self.count
        is_finite = self.failed_at == 0
        gradient = self._gradient.where(is_finite, 0)
        if config.clip is not None:
            gradient *= (config.clip / (gradient.norm() + 1e-6)).clamp(max=1)
        if config.optimizer == "adam":
            gradient[:main].add_(values[:main], alpha=config.weight_decay)

        # The coefficients of each weight, which are then spread over its values.
        moves = ((self._reached > 0) & is_finite).to(self._steps.dtype)
        steps = self._steps.add_(moves).clamp(min=1)
        corrections = 1 - config.beta1**steps, (1 - config.beta2**steps).sqrt()
        rates = moves * self._rates * lr_factor
        coefficients = torch.stack([rates, self._decays, moves, *corrections]).to(values.dtype)
        coefficients = coefficients.index_select(1, self._owner)
        rates, decays = coefficients[:2]
        moves, first_correction, second_correction = coefficients[2:, :main]

        adam = adam_direction(
            gradient[:main],
            self._moments,
            mix=(moves * (1 - config.beta1), moves * (1 - config.beta2)),
            corrections=(first_correction, second_correction),
            atan2=config.optimizer == "adam-atan2",
        )
        direction = torch.cat([adam, gradient[main:].sign()])
        if self._matrices:  # Adam's first moment serves as Muon's momentum
            nesterov = self._by_name(gradient[:main].lerp(self._moments[0], config.beta1))
            directions = self._by_name(direction)
            for name in self._matrices:
                directions[name].copy_(orthogonalized(nesterov[name]))
        values.mul_(1 - rates * decays)
        values.addcmul_(direction, rates, value=-1)
        self._write_weights(values)
        if self.table:
            self.table.step(lr_factor, is_finite)
        if config.ema is not None:
            self._ema.lerp_(values[:main], is_finite.to(values.dtype) * (1 - config.ema))

    def written(self) -> list[Tensor]:
        """Return the tensors that an update writes to, beside the model's."""
        return [self.buffer, self._steps, self._moments, self._ema, self.count, self.failed_at]

    @contextlib.contextmanager
    def others_frozen(self) -> Iterator[None]:
        """Let only the head require a gradient or change its buffers, in fine-tuning."""
        buffers = copy_state(self._frozen_buffers)
        try:
            for weight in self._frozen:
                weight.requires_grad_(False)
            yield
        finally:
            for weight in self._frozen:
                weight.requires_grad_(True)
            copy_into(self._frozen_buffers, [buffers])

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Put the averaged weights into the model for a while."""
        trained = self._flat_weights()[: len(self._ema)]
        try:
            self._write_weights(self._ema)
            yield
        finally:
            self._write_weights(trained)

    def ema_state_dict(self) -> dict[str, Tensor]:
        """Return the averaged weights under the model's names. A tied weight has several."""
        averages = {self.weights[name]: average for name, average in self.ema.items()}
        return {
            name: torch.view_as_complex(averages[w].clone()) if w.is_complex() else averages[w]
            for name, w in self._model.named_parameters(remove_duplicate=False)
            if w in averages
        }

    def _state_views(self) -> dict[str, Tensor]:
        first, second = map(self._by_name, self._moments)
        views = {}
        for name, steps in zip(first, self._steps, strict=False):
            views[f"{name}/step"] = steps
            views[f"{name}/exp_avg"] = first[name]
            views[f"{name}/exp_avg_sq"] = second[name]
        return views

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state of each weight that has moved, under keys such as "head/exp_avg"."""
        steps = dict(zip(self.weights, self._steps.tolist(), strict=True))
        views = self._state_views()
        return {key: value for key, value in views.items() if steps[key.rpartition("/")[0]]}

    def load_state_dict(
        self, state: dict[str, Tensor], ema: dict[str, Tensor] | None = None
    ) -> None:
        """Take over a stored state and EMA. What they hold of other weights is ignored."""
        for key, value in self._state_views().items():
            if key in state:
                value.copy_(state[key])
        if ema is not None:
            for name, average in self.ema.items():
                average.copy_(as_real(ema[name]))
