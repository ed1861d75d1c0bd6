"""What a model gives the engine, what it declares, and what it remembers of its training."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, cast, runtime_checkable

import torch
from torch import Tensor, nn

from imr_fast.core import closures, torch_compat
from imr_fast.core.loop import Loop, PlainLoop
from imr_fast.core.noise import Noise, seeded
from imr_fast.core.tensors import State, copy_state, measured_parts, tensors_in, without_padding
from imr_fast.errors import InputError

Role = Literal["head", "block", "sign"]


class Dynamics(abc.ABC):
    """The map f_x of eq. 1 for one batch x, with its head. It holds what is constant over depth.

    A subclass implements `start`, `substep` and `observe`. The rest have defaults.

    Attributes:
        backend: The kernels that run the steps without gradient.
        kernel_plan: A built-in model's choice of kernel for each operation, or None.
        substeps: The units of recomputation in one recurrent update.
        observe_has_weights: False where all of the head is in `readout`.
        modules: Recomputation restores the random and autocast state, and the buffers of the model
            and of these modules. None promises that the steps have no side effects.
        reads: The tensors that must not change before recomputation; by default the model's
            parameters and x.
        encoded: What an observable of two arguments gets beside the state; by default x.
        mask: (batch, length) bool, false at padding; or None. It applies to each part of the state
            whose shape begins like it. Padding counts in no residual and no Lyapunov exponent.
        draws: Whether the model's own code has drawn random numbers that depend on the depth.
    """

    backend = "reference"
    kernel_plan: Any = None
    substeps = 1
    observe_has_weights = True
    modules: Sequence[nn.Module] | None = ()
    reads: Sequence[Tensor] | None = None
    encoded: Any = None
    mask: Tensor | None = None
    draws = False

    @abc.abstractmethod
    def start(self, state: State | None) -> State:
        """Check and return the caller's state; or for None, a starting state of the model's own."""

    @abc.abstractmethod
    def substep(self, state: State, index: int) -> State:
        """Return the next state. `index` counts the sub-steps since the start."""

    @abc.abstractmethod
    def observe(self, state: State) -> Tensor:
        """Return the quantity to average."""

    def readout(self, mean: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the logits and the halting logit, as affine functions of an observation."""
        return mean, None

    def watched(self, state: State) -> Tensor:
        """Return the tensor whose residual (eq. 23) is measured."""
        return self.measured(state)[0]

    def measured(self, state: State) -> list[Tensor]:
        """Return all of the state's real values, part by part, with zeros at padding."""
        return [without_padding(part, self.mask) for part in measured_parts(state)]

    def step(self, state: State, depth: int) -> State:
        """Return the state after one recurrent update, which follows `depth` others."""
        for index in range(depth * self.substeps, (depth + 1) * self.substeps):
            state = self.substep(state, index)
        return state

    def loop(self, state: State) -> Loop:
        """Return a loop that takes many updates without gradient. Fused kernels override this."""
        return PlainLoop(self.substep, self.observe, state, substeps=self.substeps)

    def compile_with(self, wrap: Callable[[Any], Any]) -> None:  # noqa: B027
        """Pass the callables that are worth compiling through a caller's torch.compile, `wrap`."""


@runtime_checkable
class Reasoner(Protocol):
    """A looped model that `rollout` and `run_evaluation` can run.

    One that is an nn.Module can also be trained and saved. It may declare a `model_info`, or have
    `depth`, `grad_steps` and `burn_in` as its defaults. It may also have `parameter_roles()`, which
    maps these names to parameters: "head" for all that fine-tuning trains, "block" for those under
    `block_lr_scale`, and "sign" for those that signSGD trains.

    Attributes:
        training: Whether it is in train mode.
        noise: The standard deviation of the transition noise in train mode.
    """

    training: bool
    noise: float

    def bind(self, x: Any, noise: Noise, backend: Any) -> Dynamics:
        """Check the batch x, and return its dynamics."""

    def predict(self, logits: Tensor, x: Any) -> Tensor:
        """Return the class of each cell."""


class Trainable(nn.Module):
    """A Reasoner that is a module. Other people's need not derive from this."""

    noise = 0.0

    @abc.abstractmethod
    def bind(self, x: Any, noise: Noise, backend: Any) -> Dynamics:
        """Check the batch x, and return its dynamics."""

    def predict(self, logits: Tensor, x: Any) -> Tensor:
        """Return the class of each cell."""
        return logits.argmax(-1)

    def parameter_roles(self) -> Mapping[Role, Iterable[Tensor]]:
        """Return the parameters of each role that `Reasoner` describes."""
        return {}


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What the trainer and the evaluator may know about a model. The defaults suit any model.

    A model declares it as `model_info`, which may be a property. Read it with `info_of`.

    Attributes:
        title: The model's family, for messages.
        built_in: Whether it is one of ours: its `config` is a dataclass that says all about it
            beside its weights, and its step depends on the depth only through the noise.
        vocab_size: The number of input tokens, or None if the inputs are not tokens.
        cells: The number of tokens in an input, if that is fixed.
        max_length: The most tokens in an input, if there is a limit.
        input_axes: The number of axes of one input, if that is fixed.
        takes_padding: Whether sequences of different lengths may share a batch. Tokens are then
            padded with -1, and its dynamics have a `mask`.
        tokenwise_readout: Whether its `readout` maps (..., width) to (..., classes) for any leading
            shape, so that logits can be made in pieces.
        load_tokenizer: A function that returns its tokenizer.
        head_only: Whether its checkpoints hold the head alone.
        puzzle_embeddings: The rows of its table `prefix`. With more than one, x is
            (tokens, puzzle identifiers).
        task: The name of the task that its `predict` implies, where the data does not tell.
        starts_at_random: False promises that every rollout has the same starting state.
        depth: Its own default for training. `grad_steps` and `burn_in` are the same.
        upstream_depths: The depth of one outer step, and of all, in the file that it came from.
        finetune_preset: The preset that tunes its head.
        has_compute_in: Whether it has `dtype` and `compute_in(dtype)`, which set its arithmetic
            apart from its weights.
        has_confidence: Whether it has `confidence(logits, x)`, for the max-confidence readout.
        traceable: Whether torch.compile can take a whole rollout as one graph.
        cuda_graph: Whether its steps and training updates may be replayed as CUDA graphs.
    """

    title: str = "model"
    built_in: bool = False
    vocab_size: int | None = None
    cells: int | None = None
    max_length: int | None = None
    input_axes: int | None = None
    takes_padding: bool = False
    tokenwise_readout: bool = False
    load_tokenizer: Callable[[], Any] | None = None
    head_only: bool = False
    puzzle_embeddings: int = 0
    task: str | None = None
    starts_at_random: bool = True
    depth: int | None = None
    grad_steps: int | None = None
    burn_in: int | None = None
    upstream_depths: tuple[int, int] | None = None
    finetune_preset: str | None = None
    has_compute_in: bool = False
    has_confidence: bool = False
    traceable: bool = False
    cuda_graph: bool = False

    @property
    def takes_puzzle_identifiers(self) -> bool:
        """Whether x is (tokens, puzzle identifiers)."""
        return self.puzzle_embeddings > 1


def info_of(model: object) -> ModelInfo:
    """Return the model's `model_info`, or else what its public attributes say."""
    declared = getattr(model, "model_info", None)
    if isinstance(declared, ModelInfo):
        return declared

    def count(name: str) -> int | None:
        value = getattr(model, name, None)
        return value if isinstance(value, int) else None

    return ModelInfo(
        title=type(model).__name__,
        depth=count("depth"),
        grad_steps=count("grad_steps"),
        burn_in=count("burn_in"),
        has_compute_in=hasattr(model, "compute_in"),
        has_confidence=hasattr(model, "confidence"),
        traceable=getattr(model, "traceable", False),
        cuda_graph=getattr(model, "cuda_graph", False),
    )


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What a checkpoint remembers of how its model was trained, and is to be read.

    None means that nothing is known.

    Attributes:
        readout: The readout that the loss was taken on.
        burn_in: The updates that training left out of the mean.
        task: A built-in task's name, or package.module:Class for one of the user's own.
        dtype: The dtype that it was trained in, such as "bfloat16".
        identifiers_sha256: The hash of the puzzle identifiers that its embeddings stand for.
        head_tuned: Whether fine-tuning has given the head its own copy of any tied weights.
        trained_on: Sorted int64 hashes of its training examples, by the kind of hash.
        assumptions: One sentence for each thing that loading had to guess.
    """

    readout: Literal["mean", "last"] | None = None
    burn_in: int | None = None
    task: str | None = None
    dtype: str | None = None
    identifiers_sha256: str | None = None
    head_tuned: bool = False
    trained_on: Mapping[str, Tensor] = field(default_factory=dict, compare=False, repr=False)
    assumptions: tuple[str, ...] = ()


def provenance_of(model: object) -> Provenance:
    """Return what the model remembers. That is nothing, unless it was trained or loaded."""
    return getattr(unwrapped(model), closures.PROVENANCE, Provenance())


def set_provenance(model: object, provenance: Provenance) -> None:
    """Give the model a provenance, which its copies and its checkpoints keep."""
    vars(unwrapped(model))[closures.PROVENANCE] = provenance


def unwrapped(model: object) -> Any:
    """Return the model within torch.compile's and DistributedDataParallel's wrappers."""
    while True:
        inner = torch_compat.uncompiled(model)
        if inner is model and not hasattr(model, "bind"):
            inner = getattr(model, "module", None)
        if inner is model or not isinstance(inner, nn.Module):
            return model
        model = inner


def trainable(model: object) -> Trainable:
    """Return the Reasoner within any wrappers, once it owns all that it uses."""
    model = unwrapped(model)
    if not (isinstance(model, nn.Module) and isinstance(model, Reasoner)):
        raise InputError(
            f"a {type(model).__name__} is not an EqR, a DeepThinking, an ImR or another Reasoner "
            "that is an nn.Module; wrap a step and a head in imr_fast.ImR"
        )
    if not info_of(model).built_in:
        closures.adopt(model)
        closures.rejoin(model)
    return cast(Trainable, model)


def check_saveable(model: nn.Module) -> None:
    """Refuse a model that uses something which a checkpoint cannot hold."""
    problems = dict(closures.owned_by(model).unsaveable)
    lost = [name for name, is_cache in caches_of(model).items() if not is_cache]
    if lost:
        problems[" or ".join(lost[:4])] = (
            "a tensor that appeared after the first call began, and that a new module would not "
            "make again; create it before that call"
        )
    for name, tensor in model.state_dict().items():
        if not isinstance(tensor, Tensor):
            continue
        if tensor.layout != torch.strided:
            problems[name] = "a sparse tensor; keep its indices and values, and build it in encode"
        elif tensor.dtype == torch.complex128:
            problems[name] = "a complex128 tensor; keep its torch.view_as_real"
    for name, what in problems.items():
        raise InputError(f"the model cannot be saved, since it uses {name}, which is {what}")


def caches_of(model: nn.Module) -> dict[str, bool]:
    """Tell, by name, whether each tensor that is newer than the first call is a mere cache."""
    if info_of(model).built_in:
        return {}
    return closures.find_caches(model, functools.partial(_gives_the_same, model))


def _gives_the_same(model: Any, x: Any, state: State | None, *contexts: Any) -> bool:
    """Tell whether two updates from `state`, and the head, give the same in both contexts."""
    results = []
    for context in contexts:
        # The seed is one that no tensor of the model's will have been drawn with.
        with context, evaluating(model), seeded(0x5EED5EED, device_of(model)):
            try:
                dynamics = model.bind(copy_state(x), Noise(0.0), "reference")
                last = dynamics.step(dynamics.step(dynamics.start(copy_state(state)), 0), 1)
                results.append(tensors_in((last, dynamics.readout(dynamics.observe(last)))))
            except RuntimeError:  # as when it has moved to another device since
                results.append([])
    first, second = results
    return len(first) == len(second) and all(
        torch.allclose(*pair, rtol=1e-3, atol=1e-4, equal_nan=True)
        for pair in zip(first, second, strict=True)
    )


@contextlib.contextmanager
def evaluating(model: object) -> Iterator[None]:
    """Put a model and all that it uses in eval mode, and turn gradients off, for a while."""
    modes = {module: module.training for module in modules_of(model)}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def newly_owned_keys(model: nn.Module) -> set[str]:
    """Return the keys of the state dict that checkpoints of format 1 may lack.

    Those hold only the modules and parameters that a part names directly.
    """
    owned = closures.owned_by(model)
    names = owned.adopted.keys() - owned.named_directly
    return {key for key in model.state_dict() if key.partition(".")[0] in names}


def roles_of(model: object) -> dict[Role, set[Tensor]]:
    """Return the parameters of each role that the model names."""
    roles = model.parameter_roles() if hasattr(model, "parameter_roles") else {}
    unknown = sorted(roles.keys() - {"head", "block", "sign"})
    if unknown:
        raise InputError(f"parameter_roles: {unknown[0]!r} is not head, block or sign")
    return {role: set(weights) for role, weights in roles.items()}


def head_parameters(model: object, *, tied: bool) -> set[Tensor]:
    """Return the head's parameters that the rest of the model uses too, or those that it does not.

    The head is the model's attribute `head`, or else whatever has the role "head".
    """
    weights = roles_of(model).get("head", set())
    members = closures.members_of(model)
    shared: set[Tensor] = set()
    if weights and "head" in members:
        others = [member for name, member in members.items() if name not in ("head", "halt")]
        places = {_place_of(tensor) for tensor in closures.find(Tensor, others, skip=[model])}
        shared = {weight for weight in weights if _place_of(weight) in places}
    return weights & shared if tied else weights - shared


def _place_of(tensor: Tensor) -> int:
    """Return the address of a tensor's values, which `a.data = b.data` shares; or else its id."""
    has_values = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return (has_values and tensor.data_ptr()) or id(tensor)


def untie_head(model: Trainable) -> None:
    """Give the head its own copy of itself, if the rest of the model uses any of its weights.

    Training the head then leaves the dynamics as they are.
    """
    if not head_parameters(model, tied=True):
        return
    model.head = closures.deep_copy(model.head, shared=[model])
    tied = head_parameters(trainable(model), tied=True)
    for name, weight in model.named_parameters():
        if weight in tied:
            raise InputError(
                f"the head shares {name} with the rest of the model, and cannot get a copy of its "
                "own; make the head a module, or a function that closes over its layers"
            )


def modules_of(model: object) -> list[nn.Module]:
    """Return the model's modules, with those that its functions close over."""
    return closures.find(nn.Module, model)


def tensors_of(model: object) -> list[Tensor]:
    """Return the model's parameters and buffers; or if it has none, those that it can reach."""
    own = [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []
    return own or [*closures.find(nn.Parameter, model)] or closures.find(Tensor, model)


def device_of(model: object) -> torch.device:
    """Return the device of the model's first tensor, or the CPU if it has none."""
    tensors = tensors_of(model)
    return tensors[0].device if tensors else torch.device("cpu")
