"""Randomness: our own counter-based noise, and the global streams that other people's code uses.

The noise is the same on every backend. Columns 4q to 4q+3 of row r come from one call of
Philox4x32-7 (Salmon et al., 2011), with the example's seed as the key and (q, r, stream, 0) as the
counter, through two Box-Muller transforms. So recomputation sees the same noise, and an example's
noise does not depend on its batch.
"""

import contextlib
import functools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imr_fast.core import torch_compat
from imr_fast.core.tensors import as_real, is_capturing, map_tensors, tensors_in
from imr_fast.errors import InputError

START_STREAMS = 2  # streams 0 and 1 draw the starting state; update i draws from stream 2 + i
_LOW_32 = 0xFFFFFFFF
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15  # SplitMix64's increment, which sets the streams' seeds apart
_CPU = torch.device("cpu")


class Noise:
    """The randomness of one rollout: a standard deviation, and a seed for each example.

    Args:
        scale: The standard deviation of the transition noise.
        generator: The source of the seeds; by default torch's global one.
        seeds: (batch,) int64, in place of `generator`.
    """

    def __init__(
        self, scale: float, generator: torch.Generator | None = None, seeds: Tensor | None = None
    ) -> None:
        self.scale = scale
        self._generator = generator
        self._given = seeds
        self._seeds: Tensor | None = None
        # Whether the seeds must also decide what a model's own code draws from the global streams.
        self.covers_own_draws = seeds is not None or generator is not None

    def seeds(self, batch: Tensor) -> Tensor:
        """Return (len(batch),) int64. They are drawn at first use, and so only if needed."""
        if self._seeds is None:
            seeds = self._draw_seeds(batch) if self._given is None else self._given
            is_int64 = isinstance(seeds, Tensor) and seeds.dtype == torch.int64
            if not is_int64 or seeds.shape != (len(batch),):
                raise InputError(f"seeds must be an int64 tensor of shape ({len(batch)},)")
            self._seeds = seeds.to(batch.device, copy=True).contiguous()  # recomputation needs them
        if len(self._seeds) != len(batch):
            raise InputError("with noise, every tensor of the state must begin with the batch axis")
        return self._seeds

    def _draw_seeds(self, batch: Tensor) -> Tensor:
        generator = self._generator
        if generator is None:
            return torch.randint(2**62, (len(batch),), device=batch.device)
        return torch.randint(2**62, (len(batch),), generator=generator, device=generator.device)

    def add_to(
        self,
        state: Tensor,
        index: int,
        backend: str = "reference",
        *,
        normal: Callable[[Tensor, int, int, int, str], Tensor] | None = None,
    ) -> Tensor:
        """Return `state` plus the noise of update `index`.

        The last axis of `state` holds the columns. The real and the imaginary part of a complex
        value each get noise of the full scale. `normal` draws the same values with the kernels of
        `backend`.
        """
        if self.scale == 0:
            return state
        if state.is_complex():
            return torch.view_as_complex(self.add_to(as_real(state), index, backend, normal=normal))
        width = state.shape[-1] if state.dim() > 1 else 1
        rows = state[0].numel() // width
        where = (self.seeds(state), START_STREAMS + index, rows, width)
        draws = plain_normal(*where) if normal is None else normal(*where, backend)
        return torch.add(state, draws.view(state.shape), alpha=self.scale).to(state.dtype)


def philox(counter: list[Tensor], seeds: Tensor) -> list[Tensor]:
    """Apply Philox4x32-7 to four 32-bit words, which are held in int64."""
    key0 = seeds & _LOW_32
    key1 = (seeds >> 32) & _LOW_32
    c0, c1, c2, c3 = counter
    for _ in range(7):
        p0 = c0 * 0xD2511F53
        p2 = c2 * 0xCD9E8D57
        c0 = ((p2 >> 32) ^ c1 ^ key0) & _LOW_32
        c1 = p2
        c2 = ((p0 >> 32) ^ c3 ^ key1) & _LOW_32
        c3 = p0
        key0 = key0 + 0x9E3779B9
        key1 = key1 + 0xBB67AE85
    return [c0, c1 & _LOW_32, c2, c3 & _LOW_32]


def plain_normal(seeds: Tensor, stream: int | Tensor, rows: int, width: int) -> Tensor:
    """Return (examples, rows, width) standard normal draws in float32, in plain PyTorch."""
    quads = torch.arange(-(-width // 4), device=seeds.device)
    lines = torch.arange(rows, device=seeds.device)[:, None]
    zero = seeds.new_zeros(())
    counter = [quads, lines, (zero + stream) & _LOW_32, zero]
    words = philox(counter, seeds[:, None, None])
    uniform = [((word >> 9).float() + 0.5) * 2**-23 for word in words]
    draws = []
    for size, turn in (uniform[:2], uniform[2:]):
        radius = (-2 * size.log()).sqrt()
        angle = (turn - 0.5) * math.tau
        draws += [radius * angle.cos(), radius * angle.sin()]
    return torch.stack(draws, -1).flatten(-2)[..., :width].contiguous()


# The global streams of torch, NumPy and Python


class RandomState:
    """The state of torch's generators for the CPU and for some devices, at one moment."""

    def __init__(self, *devices: torch.device) -> None:
        self._cpu = torch.get_rng_state()
        others = [device for device in devices if device.type not in ("cpu", "meta")]
        self._others = {each: torch.get_device_module(each).get_rng_state(each) for each in others}

    def restore(self) -> None:
        """Put the generators back to that moment."""
        torch.set_rng_state(self._cpu)
        for device, state in self._others.items():
            torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Make all draws within this context follow from `seed`, and then restore the streams."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(RandomState(device).restore)
        reseed(seed, device)
        yield


def reseed(seed: int, device: torch.device = _CPU) -> None:
    """Seed every global stream. Call it only within `seeded`, which restores them."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def stream_marks(*devices: torch.device) -> list[Any]:
    """Return values that change with every draw from Python, NumPy, or torch on those devices."""
    numpy_state: Any = np.random.get_state()
    marks = [hash(random.getstate()), numpy_state[1].tobytes(), *numpy_state[2:]]
    for device in devices:
        is_gpu = device.type == "cuda"
        state = torch.cuda.get_rng_state(device) if is_gpu else torch.get_rng_state()
        marks.append(torch_compat.bytes_of(state))
    return marks


# What a user's own code draws

_PARTS = ("start", "encode", "step", "head", "halt")


class OwnDraws:
    """Makes what a model's parts draw from the global streams follow from each example's seed.

    A part's first call shows whether it draws, as torch.randn_like would. If it does, its random
    operators take their values from Philox, by the example's seed and the depth. It still runs on
    the whole batch, unless a trial shows that an example alone would get other values. It is then
    called for one example at a time, with the global streams seeded for that example too.

    A random start is always made one example at a time, and from the global streams alone. It runs
    only once in a rollout, and stored runs resume on exactly those values.

    Attributes:
        depend_on_depth: Whether a step or a head has drawn.
        normal: A function like `plain_normal`, which may use a kernel.
    """

    def __init__(self, noise: Noise, device: torch.device) -> None:
        self.depend_on_depth = False
        self.normal: Callable[..., Tensor] = plain_normal
        self._noise = noise
        self._device = device
        self._may_draw: set[str] = set()
        self._is_batched: dict[str, bool] = {}  # for each part that has drawn
        self._batch_axes: dict[str, list[bool]] = {}  # which tensors of its result have one

    def cover(self, *parts: str) -> None:
        """Seed these parts' draws, if there are seeds and no graph is being captured or traced."""
        is_traced = torch.compiler.is_compiling() or torch_compat.is_exporting()
        if is_traced or is_capturing(self._device) or self._device.type == "meta":
            return
        if self._noise.covers_own_draws:
            self._may_draw.update(parts)

    def seeded(self, part: str, function: Callable[..., Any], depth: int = 0) -> Callable[..., Any]:
        """Return `function`, with seeded draws if the part is covered and may draw."""
        if part not in self._may_draw:
            return function
        stream = depth * len(_PARTS) + _PARTS.index(part)
        call = self._call if part in self._is_batched else self._call_first
        return functools.partial(call, part, function, stream)

    def _call_first(self, part: str, function: Any, stream: int, *arguments: Any) -> Any:
        """Call a part for the first time, and find out how it draws."""
        given = arguments
        hidden: Any = contextlib.nullcontext()
        is_recomputed = torch.is_grad_enabled() and not torch_compat.is_transformed()
        if part == "step":  # it may write to the state
            given = (map_tensors(Tensor.clone, arguments[0]), *arguments[1:])
            if is_recomputed:  # which would not repeat this trial, so no checkpoint may see it
                hidden = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t)
        with seeded(0, self._device), hidden:
            marks = stream_marks(_CPU, self._device)
            result = function(*given)
            rows = _first_with_rows(result)
            has_drawn = rows is not None and stream_marks(_CPU, self._device) != marks
        if rows is None or not has_drawn:
            self._may_draw.remove(part)
            return function(*arguments) if part == "step" and is_recomputed else result

        self._seeds = self._noise.seeds(rows)
        self._batch_axes[part] = [t.shape[:1] == rows.shape[:1] for t in tensors_in(result)]
        self.depend_on_depth |= part not in ("start", "encode")
        with seeded(0, self._device), torch.no_grad(), torch_compat.eager():
            self._is_batched[part] = part != "start" and self._can_batch(function, arguments)
        torch.clear_autocast_cache()  # its weights have no gradient now
        return self._call(part, function, stream, *arguments)

    def _can_batch(self, function: Any, arguments: tuple[Any, ...]) -> bool:
        """Tell whether Philox makes all draws, and the last example gets the same ones alone."""
        batch = len(self._seeds)
        marks = stream_marks(_CPU, self._device)
        with _PhiloxDraws(self._seeds, 0, self.normal) as together:
            whole = function(*map_tensors(Tensor.clone, arguments))
        if stream_marks(_CPU, self._device) != marks:
            return False
        with _PhiloxDraws(self._seeds[-1:], 0, self.normal) as alone:
            single = function(*_row_of(arguments, batch - 1, batch))
        pairs = zip(tensors_in(_row_of(whole, batch - 1, batch)), tensors_in(single), strict=True)
        return together.shapes == alone.shapes and all(
            a.shape == b.shape and torch.allclose(a, b, rtol=1e-2, atol=1e-2) for a, b in pairs
        )

    def _call(self, part: str, function: Any, stream: int, *arguments: Any) -> Any:
        if self._is_batched[part]:
            with torch_compat.eager(), _PhiloxDraws(self._seeds, stream, self.normal):
                return function(*arguments)
        results = []
        with seeded(0, self._device), torch_compat.eager():
            for row, seed in enumerate(self._seeds.tolist()):
                reseed((seed + stream * _GOLDEN_GAMMA) % 2**63, self._device)
                given = _row_of(arguments, row, len(self._seeds))
                philox_draws = _PhiloxDraws(self._seeds[row : row + 1], stream, self.normal)
                with contextlib.nullcontext() if part == "start" else philox_draws:
                    results.append(function(*given))
                # A part that knows its batch from elsewhere can only be seeded as a whole.
                rows = _first_with_rows(results[0])
                if rows is None or len(rows) != 1:
                    return results[0]
        has_batch_axis = iter(self._batch_axes[part])
        return map_tensors(
            lambda *rows: torch.cat(rows) if next(has_batch_axis) else rows[0], *results
        )


def _first_with_rows(tree: Any) -> Tensor | None:
    return next((tensor for tensor in tensors_in(tree) if tensor.dim()), None)


def _row_of(tree: Any, row: int, batch: int) -> Any:
    """Return one example as a batch of one. Tensors without the batch axis are shared."""
    return map_tensors(lambda t: t[row : row + 1].clone() if t.shape[:1] == (batch,) else t, tree)


_OPERATORS = {
    *("randn", "normal", "rand", "uniform", "exponential"),
    *("bernoulli", "native_dropout", "multinomial"),
}


class _PhiloxDraws(torch_compat.DispatchMode):
    """Gives the usual random operators their values, with a run of the first axis for each seed.

    Attributes:
        shapes: The shape of one example's share of each draw.
    """

    def __init__(self, seeds: Tensor, stream: int, normal: Callable[..., Tensor]) -> None:
        super().__init__()
        self.shapes: list[tuple[int, ...]] = []
        self._seeds = torch_compat.untransformed(seeds)
        self._stream = stream
        self._normal = normal

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in operator.tags or kwargs.get("generator"):
            return operator(*args, **kwargs)
        name = operator.overloadpacket.__name__.removesuffix("_like").removesuffix("_")
        given = torch_compat.named_arguments(operator, args) | kwargs
        if name not in _OPERATORS or given.get("num_samples", 1) > 1 or given.get("train") is False:
            with self:  # in inference mode, dropout and the like arrive whole
                result = operator.decompose(*args, **kwargs)
            return operator(*args, **kwargs) if result is NotImplemented else result

        before = RandomState(self._seeds.device)
        result = operator(*args, **kwargs)  # for its checks, its shape and its dtype
        like = given["self"] if name == "multinomial" else tensors_in(result)[0]
        length, *others = like.shape or (1,)
        if length % len(self._seeds) or like.is_complex() or not like.numel():
            return result
        before.restore()
        shape = (length // len(self._seeds), *others)
        self.shapes.append(shape)
        keys = self._seeds ^ (len(self.shapes) * _GOLDEN_GAMMA % 2**63)
        draws = self._normal(keys, self._stream, math.prod(shape[:-1]), shape[-1])
        values = _from_normal(name, draws.view(like.shape).to(like.device), given, like.dtype)
        return map_tensors(Tensor.copy_, result, values)


def _from_normal(name: str, normal: Tensor, given: dict[str, Any], dtype: torch.dtype) -> Any:
    """Turn standard normal values into the result of a random operator with those arguments."""
    if name in ("randn", "normal"):
        return given.get("mean", 0) + given.get("std", 1) * normal
    uniform = torch.special.ndtr(normal).clamp(2**-24, 1 - 2**-24)
    if name == "bernoulli":
        return uniform < given.get("p", given["self"])
    if name == "native_dropout":
        kept = uniform >= given["p"]
        return (given["input"] / (1 - given["p"])).where(kept, 0), kept
    if name == "exponential":
        return -uniform.log() / given["lambd"]
    if name == "multinomial":
        return (given["self"] / -uniform.log()).argmax(-1, keepdim=True)
    below_one = uniform.clamp(max=1 - torch.finfo(dtype).eps / 2)  # also after rounding
    return given.get("from", 0) + (given.get("to", 1) - given.get("from", 0)) * below_one


# Seeds, as hashes of a run's seed and of counters


def scramble(values: np.ndarray) -> np.ndarray:
    """Hash each uint64, by the output function of SplitMix64."""
    values = values + np.uint64(_GOLDEN_GAMMA)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    values ^= values >> np.uint64(31)
    return values


def host_seeds(*numbers: Any) -> np.ndarray:
    """Return an int64 seed for each combination of `numbers`: integers, or arrays of them."""
    mixed = np.zeros(1, np.uint64)
    for number in numbers:
        mixed = scramble(mixed + np.asarray(number).astype(np.uint64))
    return (mixed >> np.uint64(1)).astype(np.int64)


def seeds_for(*numbers: Any) -> Tensor:
    """Return `host_seeds` as a tensor."""
    return torch.from_numpy(host_seeds(*numbers))
