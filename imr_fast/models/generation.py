"""What looped language models share, and generating text with them.

    e = prelude(tokens)
    s = core(s, e)                # one recurrent update
    logits = lm_head(coda(s))

The coda attends, so it runs on every state. `lm_head` is linear, so the mean of the logits is
`lm_head` of the mean of the coda's features, and no sum is as wide as the vocabulary.
"""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from imr_fast.core.model import Dynamics, ModelInfo, Role, Trainable, provenance_of, trainable
from imr_fast.core.noise import Noise, plain_normal
from imr_fast.core.tensors import accumulate_dtype, can_read
from imr_fast.engine.rollout import Output, check_depths, rollout
from imr_fast.errors import InputError, check_count, check_number

PADDING = -1  # stands in x where a sequence has no token
DEFAULT_MAX_LENGTH = 512  # the tokens that a text is cut into, unless the model's context is less
PROMPT_PIECE = 128  # the tokens of a prompt that are read at once

Cache = Any  # the keys and values of earlier tokens, for one pass through some of the layers
Tokens = Tensor | Sequence[int] | Sequence[Sequence[int]] | Mapping[str, Any]


class LanguageModel(Trainable):
    """A causal language model whose middle layers are looped.

    Its input is (batch, length) token numbers, with -1 as padding. Lists of unequal lengths and a
    tokenizer's output are padded for the caller.

    Attributes:
        lm_head: The linear layer that gives the logits, and all that fine-tuning trains. It is
            never tied to the embedding.
        depth: The depth of a call that names none.
        max_length: The number of tokens that a text is cut into, for evaluation and tuning.
        source: The folder or the Hub name that the weights came from, if that is known.
    """

    title: str
    config: Any  # a dataclass that says all about it beside its weights
    lm_head: nn.Linear
    starts_at_random = False

    def __init__(self, *, depth: int, max_length: int) -> None:
        super().__init__()
        check_depths(depth, 0, None)
        check_count("max_length", max_length, 1)
        self.depth = depth
        self.max_length = max_length
        self.source: str | None = None
        self._autocast_dtype: torch.dtype | None = None

    @abc.abstractmethod
    def embed(self, tokens: Tensor, mask: Tensor, *, has_cache: bool = False) -> Any:
        """Return the embeddings as `.hidden`, with the masks and positions that the layers need.

        Args:
            tokens: (batch, length), with any valid token in place of padding.
            mask: (batch, cached + length), False on padding. The tokens are its last columns.
        """

    @abc.abstractmethod
    def encode(self, embedded: Any, cache: Cache = None) -> Any:
        """Run the prelude, and return `embedded` with its output, e, as `.hidden`."""

    @abc.abstractmethod
    def start(self, encoded: Any, draw_normal: Callable[[], Tensor]) -> Tensor:
        """Return the first state, (batch, length, width). `draw_normal` gives draws like it."""

    @abc.abstractmethod
    def step(self, state: Tensor, encoded: Any, cache: Cache = None) -> Tensor:
        """Apply one recurrent update."""

    @abc.abstractmethod
    def features(self, state: Tensor, encoded: Any, cache: Cache = None) -> Tensor:
        """Run the coda and the final norm, and return the input of `lm_head`."""

    @abc.abstractmethod
    def new_cache(self) -> Cache:
        """Return an empty cache, with room for each layer once."""

    def overrides(self) -> dict[str, Any]:
        """Return the settings with which `load(source, config=...)` makes this model again."""
        return {"depth": self.depth, "max_length": self.max_length}

    def forward(self, x: Tokens, **options: Any) -> Output:
        """Run `rollout` on the tokens, by default to the model's own depth."""
        return rollout(self, self.padded(x), **{"depth": self.depth, **options})

    def bind(self, x: Tokens, noise: Noise, backend: str) -> Dynamics:
        return _Sequences(self, self.padded(x), noise)

    def logits(self, features: Tensor) -> Tensor:
        """Map (..., width) features to (..., vocabulary) logits, in at least float32."""
        with torch.autocast(features.device.type, enabled=False):
            logits = self.lm_head(features.to(self.lm_head.weight.dtype))
        return logits.to(accumulate_dtype(logits.dtype))

    def parameter_roles(self) -> Mapping[Role, Iterable[Tensor]]:
        return {"head": list(self.lm_head.parameters())}

    @property
    def model_info(self) -> ModelInfo:
        return ModelInfo(
            title=self.title,
            built_in=True,
            task="text",
            vocab_size=self.lm_head.out_features,
            starts_at_random=self.starts_at_random,
            depth=self.depth,
            finetune_preset="text-finetune",
            has_compute_in=True,
            takes_padding=True,
            tokenwise_readout=True,
            load_tokenizer=lambda: self.tokenizer,
            max_length=self.max_length,
            head_only=True,
        )

    @property
    def base(self) -> dict[str, Any]:
        """What a checkpoint of the head records, so that the rest can be loaded again."""
        dtype = str(self._weights_dtype).removeprefix("torch.")
        return {"source": self.source, "overrides": self.overrides() | {"dtype": dtype}}

    @property
    def tokenizer(self) -> Any:
        """The tokenizer that is stored beside the weights. Reading it needs `transformers`."""
        if self.source is None:
            raise InputError(
                "this model did not come from a folder or the Hub, so it has no tokenizer; give "
                "it tokens, and not text"
            )
        return _read_tokenizer(self.source)

    def padded(self, x: Tokens) -> Tensor:
        """Return `x` as a checked (batch, length) tensor, with -1 as padding."""
        device = self.lm_head.weight.device
        tokens = _as_batch(x, device)
        if tokens.is_floating_point() or tokens.dim() != 2 or not tokens.numel():
            raise InputError(
                "the tokens must be whole numbers of shape (batch, length), not "
                f"{tokens.dtype} of shape {tuple(tokens.shape)}"
            )
        tokens = tokens.to(device, torch.int64)
        vocabulary = self.lm_head.out_features
        unknown = (tokens < PADDING) | (tokens >= vocabulary)
        if can_read(unknown) and unknown.any():
            raise InputError(
                f"token {int(tokens[unknown][0])} is outside the model's vocabulary, 0 to "
                f"{vocabulary - 1:,} (padding is {PADDING}); is it another model's tokenizer?"
            )
        return tokens

    def compute_in(self, dtype: torch.dtype) -> Self:
        """Set the dtype of the arithmetic. No weight is rounded: 16 bits come from autocast."""
        if dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise InputError(f"dtype must be float16, bfloat16, float32 or float64, not {dtype!r}")
        if dtype.itemsize > 2:
            self.to(dtype)
        self._autocast_dtype = None if dtype == self._weights_dtype else dtype
        return self

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the arithmetic."""
        return self._autocast_dtype or self._weights_dtype

    @property
    def _weights_dtype(self) -> torch.dtype:
        """That of all but the head, which is kept in at least float32."""
        return next(self.parameters()).dtype

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which the layers compute in `dtype`."""
        if self._autocast_dtype is None:
            return contextlib.nullcontext()
        return torch.autocast(self.lm_head.weight.device.type, self._autocast_dtype)


def import_transformers() -> Any:
    """Import the library, or say how to install it."""
    try:
        import transformers
    except ImportError as error:
        raise InputError(
            "this needs the transformers library: pip install 'imr_fast[text]'"
        ) from error
    return transformers


@functools.lru_cache(maxsize=4)
def _read_tokenizer(source: str) -> Any:
    try:
        return import_transformers().PreTrainedTokenizerFast.from_pretrained(source)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"{source}: has no tokenizer.json that can be read ({error})") from error


def _as_batch(x: Tokens, device: torch.device) -> Tensor:
    """Pad lists on the right, and mark what a tokenizer has padded."""
    if isinstance(x, Mapping):
        if "input_ids" not in x:
            raise InputError(f"a tokenizer's output has input_ids, and this has {', '.join(x)}")
        tokens = _as_batch(x["input_ids"], device)
        if "attention_mask" not in x:
            return tokens
        return tokens.masked_fill(_as_batch(x["attention_mask"], device) <= 0, PADDING)
    try:
        if isinstance(x, list | tuple) and torch.as_tensor(x[0]).dim():
            rows = [torch.as_tensor(row if len(row) else [PADDING], device=device) for row in x]
            return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PADDING)
        return torch.atleast_2d(torch.as_tensor(x, device=device))
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise InputError(
            "the tokens must be a tensor, lists of token numbers or a tokenizer's output, such as "
            f"model.tokenizer(text); this {type(x).__name__} is none of them"
        ) from error


def positions_of(mask: Tensor, length: int) -> Tensor:
    """Number the last `length` columns of a mask by the real tokens that come before each."""
    return (mask.cumsum(1) - 1).clamp(min=0)[:, -length:]


def _start_draws(noise: Noise, mask: Tensor, width: int) -> Tensor:
    """Draw (batch, length, width) normal values. A token's depend on its seed and position only."""
    length = mask.shape[1]
    draws = plain_normal(noise.seeds(mask), 0, length, width)
    return draws.take_along_dim(positions_of(mask, length)[..., None], dim=1)


class _Sequences(Dynamics):
    """A language model that is bound to one batch. The state is zero on padding."""

    observe_has_weights = False
    mask: Tensor

    def __init__(self, model: LanguageModel, tokens: Tensor, noise: Noise) -> None:
        self._model = model
        self._tokens = tokens
        self._noise = noise
        self.mask = tokens != PADDING

    def start(self, state: Tensor | None) -> Tensor:
        if self.encoded is None:
            with self._model.autocast():
                embedded = self._model.embed(self._tokens.clamp(min=0), self.mask)
                self.encoded = self._model.encode(embedded)
        hidden = self.encoded.hidden
        if state is None:
            draw = functools.partial(_start_draws, self._noise, self.mask, hidden.shape[-1])
            state = self._model.start(self.encoded, draw)
        if not isinstance(state, Tensor) or state.shape != hidden.shape:
            found = tuple(state.shape) if isinstance(state, Tensor) else type(state).__name__
            raise InputError(f"state must be a tensor of shape {tuple(hidden.shape)}, not {found}")
        return self._without_padding(state.to(hidden))

    def substep(self, state: Tensor, index: int) -> Tensor:
        with self._model.autocast():
            following = self._model.step(state, self.encoded).to(state.dtype)
        return self._without_padding(self._noise.add_to(following, index))

    def observe(self, state: Tensor) -> Tensor:
        with self._model.autocast():
            return self._model.features(state, self.encoded)

    def readout(self, mean: Tensor) -> tuple[Tensor, None]:
        return self._model.logits(mean), None

    def _without_padding(self, state: Tensor) -> Tensor:
        # Left to itself it could overflow, and attention's weight of 0 times infinity is NaN.
        return state.masked_fill(~self.mask[..., None], 0)


@torch.no_grad()
def generate(
    model: nn.Module,
    tokens: Tokens,
    *,
    new_tokens: int = 64,
    depth: int | None = None,
    readout: Literal["mean", "last"] | None = None,
    burn_in: int | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    stop: Collection[int] = (),
    generator: torch.Generator | None = None,
    seeds: Tensor | None = None,
) -> Tensor:
    """Continue each prompt, one token at a time, from the mean's or the last state's logits.

    Each recurrence keeps its own keys and values, so the logits are those of running the whole
    sequence again, at the cost of one token.

    Args:
        model: A Huginn or a retrofit from `load`, or the result of `loop_decoder`.
        tokens: The prompts: (batch, length) with -1 as padding, lists of token numbers of any
            lengths, or a tokenizer's output.
        new_tokens: How many tokens to add.
        depth: Recurrent updates for each token; by default the model's own.
        readout: "mean" or "last"; by default the one that the head was tuned on, or else the mean.
        burn_in: Updates that are left out of the mean; by default as in tuning, or else 0.
        temperature: 0 takes the likeliest token. Above 0, tokens are sampled.
        top_k: Sample from only this many of the likeliest tokens.
        stop: Tokens that end a sequence, such as [model.tokenizer.eos_token_id].
        generator: The source of the samples and of the random start.
        seeds: (batch,) int64, which decide the random start as they do in `rollout`.

    Returns:
        (batch, longest prompt + new_tokens) int64: each prompt and its continuation, which is
        `[:, -new_tokens:]`. There is -1 before a shorter prompt, and after a token of `stop`.
    """
    lm = trainable(model)
    if not isinstance(lm, LanguageModel):
        raise InputError(
            f"generate needs a Huginn or a model from loop_decoder, not a {type(lm).__name__}"
        )
    tuned = provenance_of(lm)
    readout = readout or tuned.readout or "mean"
    depth = lm.depth if depth is None else depth
    check_depths(depth, burn_in or 0, None)
    if readout == "last":
        burn_in = depth - 1
    elif burn_in is None:
        burn_in = min(tuned.burn_in or 0, depth - 1)
    check_count("new_tokens", new_tokens, 1)
    check_number("temperature", temperature)
    if readout not in ("mean", "last"):
        raise InputError(f"readout must be mean or last, not {readout!r}")
    if top_k is not None:
        check_count("top_k", top_k, 1)

    prompts = _aligned_right(lm.padded(tokens))
    sequences = nn.functional.pad(prompts, (0, new_tokens), value=PADDING)
    mask = nn.functional.pad(prompts != PADDING, (0, new_tokens), value=True)
    decoder = _CachedDecoder(lm, mask, Noise(0.0, generator, seeds), depth=depth, burn_in=burn_in)
    stop_tokens = torch.tensor(list(stop), dtype=torch.int64, device=prompts.device)
    has_ended = torch.zeros(len(prompts), dtype=torch.bool, device=prompts.device)
    unread = prompts
    for column in range(prompts.shape[1], sequences.shape[1]):
        logits = decoder.next_logits(unread)
        if not logits.amax(-1).isfinite().all():
            raise InputError(
                f"the logits are not finite at depth {depth} in {lm.dtype}; try a smaller depth, "
                "or float32"
            )
        chosen = _choose(logits, temperature, top_k, generator)
        sequences[:, column] = chosen.masked_fill(has_ended, PADDING)
        has_ended |= torch.isin(chosen, stop_tokens)
        if has_ended.all():
            break
        unread = chosen[:, None]
    return sequences


def _aligned_right(prompts: Tensor) -> Tensor:
    """Move the padding to the left, so that every prompt ends in the last column."""
    is_real = prompts != PADDING
    if not is_real.any(1).all():
        raise InputError("a prompt is empty; each needs at least one token")
    return prompts.gather(1, is_real.to(torch.int8).argsort(dim=1, stable=True))


def _choose(
    logits: Tensor, temperature: float, top_k: int | None, generator: torch.Generator | None
) -> Tensor:
    """Pick one token from each row of (batch, vocabulary) logits."""
    if temperature == 0:
        return logits.argmax(-1)
    if top_k is not None:
        least = logits.topk(min(top_k, logits.shape[-1])).values[:, -1:]
        logits = logits.masked_fill(logits < least, -math.inf)
    probabilities = ((logits - logits.amax(-1, keepdim=True)) / temperature).softmax(-1)
    if generator is not None:
        probabilities = probabilities.to(generator.device)
    return probabilities.multinomial(1, generator=generator)[:, 0].to(logits.device)


class _CachedDecoder:
    """Reads a batch of sequences piece by piece, with keys and values for each recurrence.

    `mask` covers all the tokens that will ever be read. The coda takes the states of all averaged
    recurrences as one batch, since a single token's time goes into reading the weights.
    """

    def __init__(
        self, model: LanguageModel, mask: Tensor, noise: Noise, *, depth: int, burn_in: int
    ) -> None:
        self._model = model
        self._mask = mask
        self._burn_in = burn_in
        self._draws = functools.cache(functools.partial(_start_draws, noise, mask))
        self._prelude_cache = model.new_cache()
        self._core_caches = [model.new_cache() for _ in range(depth)]
        self._coda_cache = model.new_cache()
        self._tokens_read = 0

    def next_logits(self, tokens: Tensor) -> Tensor:
        """Read (batch, count) further tokens, and return the last one's mean logits (eq. 22)."""
        with self._model.autocast():
            for piece in tokens.clamp(min=0).split(PROMPT_PIECE, 1):
                features = self._read(piece)
        return self._model.logits(features.mean(0, dtype=accumulate_dtype(features.dtype)))

    def _read(self, tokens: Tensor) -> Tensor:
        """Return the last token's features: (averaged recurrences, batch, width)."""
        model = self._model
        first = self._tokens_read
        self._tokens_read += tokens.shape[1]
        mask = self._mask[:, : self._tokens_read]
        is_padding = ~mask[:, first:, None]

        encoded = model.encode(model.embed(tokens, mask, has_cache=True), self._prelude_cache)
        width = encoded.hidden.shape[-1]
        state = model.start(encoded, lambda: self._draws(width)[:, first : self._tokens_read])
        states = []
        for cache in self._core_caches:
            state = model.step(state, encoded, cache).to(state.dtype).masked_fill(is_padding, 0)
            states.append(state)

        averaged = states[self._burn_in :]
        copies = len(averaged)
        if copies > 1:
            encoded = model.embed(tokens.repeat(copies, 1), mask.repeat(copies, 1), has_cache=True)
        features = model.features(torch.cat(averaged), encoded, self._coda_cache)
        return features[:, -1].unflatten(0, (copies, -1))
