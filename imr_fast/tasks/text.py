"""Predicting the next token of a text: the task, its data, and how each token's state moves."""

import dataclasses
import json
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from imr_fast.core.model import Dynamics, Reasoner, info_of
from imr_fast.core.noise import Noise
from imr_fast.core.tensors import State, accumulate_dtype, metric_dtype, tensors_in
from imr_fast.data.dataset import IGNORE, DataSet
from imr_fast.data.readers import Document, from_arrays, from_memory
from imr_fast.engine.lyapunov import REGIMES, Motion, push_forward
from imr_fast.errors import InputError, naming
from imr_fast.files import path_of
from imr_fast.tasks.builtin import BuiltinTask

TOKENS_AT_ONCE = 128  # whose logits a trace makes together
SMALLEST_TANGENT = 1e-20  # a token's least share of the tangent vector, well within float32

Pair = tuple[np.ndarray, np.ndarray]  # the tokens that are read, and the one that follows each


class Text(BuiltinTask):
    """Next-token prediction. Every token counts alike, so that exp(loss) is the perplexity."""

    name = "text"
    title = "text"

    def weights(self, target: Tensor, x: Any) -> Tensor:
        return self.scored(target).to(metric_dtype(target))

    def figures_from_loss(self, loss: float) -> dict[str, float]:
        with np.errstate(over="ignore"):
            return {"perplexity": float(np.exp(loss))}


# Reading


def read_text(source: Any, model: object) -> DataSet:
    """Turn text or tokens into examples whose target at each place is the next token.

    Args:
        source: A file of plain text, JSON Lines or Parquet; a tokenizer's output; a list, a Dataset
            or a DataLoader of texts, of token lists, or of records with "text" or "input_ids"; or
            (input, target) pairs of token lists, in which the target is shifted already.
        model: It supplies the tokenizer, and the length into which a text is cut.
    """
    if isinstance(source, str | os.PathLike):
        with naming(source):
            return _examples(str(source), _records_in_file(path_of(source)), model)
    if isinstance(source, DataSet):
        return source
    if isinstance(source, Iterator):
        source = list(source)
    if _are_pairs(source):
        source = [tuple(pair) for pair in source]
    records = _records_in_memory(source)
    if records is not None:
        return _examples(type(source).__name__, records, model)
    data = from_memory(source)
    return _checked_pairs(_with_plain_tokens(data) if info_of(model).vocab_size else data)


def _records_in_file(path: Path) -> list[Any]:
    """Return the one text of a plain file, or the records of any other."""
    document = Document.open(path)
    if path.suffix.lower() in (".csv", ".tsv"):
        raise InputError('is a table; save its texts as JSON Lines, {"text": ...} on each line')
    if document.kind == "parquet":
        return [record for _, record in document.records()]
    if document.kind not in ("text", "json", "xml"):
        raise InputError(
            f"a language model reads plain text, JSON Lines or Parquet; this is "
            f"{document.description}"
        )
    with document.binary() as file:
        content = file.read()
    try:  # strictly, since a character that was replaced would change the perplexity
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not UTF-8; save the file as UTF-8") from error
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith('{"'):
        return list(_json_records(text))
    return [text]


def _json_records(text: str) -> Iterator[Any]:
    """Yield each value of JSON Lines, or each item of one JSON list."""
    decoder = json.JSONDecoder()
    end = 0
    last = len(text.rstrip())
    while end < last:
        start = end
        while text[start].isspace():
            start += 1
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(f"line {error.lineno} is not valid JSON ({error.msg})") from error
        is_list_of_records = isinstance(value, list) and not _is_tokens(value)
        yield from value if is_list_of_records else [value]


def _records_in_memory(source: Any) -> list[Any] | None:
    """Return a text, a token list or a record for each sequence; or None if these are pairs."""
    if isinstance(source, Mapping):
        return _rows_of(source)
    if isinstance(source, DataLoader):
        if not isinstance(next(iter(source), None), Mapping):
            return _records_in_memory(source.dataset)
        return [record for batch in source for record in _rows_of(batch)]
    if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        return None
    first = next(iter(source), None)
    has_targets = isinstance(source, tuple) and isinstance(first, Mapping) and len(source) == 2
    is_record = isinstance(first, str | Mapping) or _is_tokens(first)
    return list(source) if is_record and not has_targets else None


def _are_pairs(source: Any) -> bool:
    """Tell (input, target) pairs from (inputs, targets), which look alike for two examples."""
    if not isinstance(source, list | tuple) or not source:
        return False
    first = source[0]
    if not isinstance(first, list | tuple) or len(first) != 2 or not all(map(_is_tokens, first)):
        return False
    tokens, target = map(_whole_numbers, first)
    if len(source) != 2:
        return True
    is_alike = tokens.shape == target.shape and len(tokens) > 1
    return is_alike and bool(((tokens[1:] == target[:-1]) | (target[:-1] < 0)).all())


def _is_tokens(value: Any) -> bool:
    """Tell whether this is one flat sequence of numbers."""
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim == 1
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | np.integer)


def _rows_of(batch: Mapping[str, Any]) -> list[Any]:
    """Split a tokenizer's output, or any batch with a "text", into a record for each sequence."""
    if "input_ids" not in batch:
        return list(batch["text"]) if isinstance(batch.get("text"), list) else [batch]
    if _is_tokens(batch["input_ids"]):
        return [batch]
    names = [name for name in ("input_ids", "attention_mask", "labels") if name in batch]
    rows = zip(*(batch[name] for name in names), strict=True)
    return [dict(zip(names, row, strict=True)) for row in rows]


def _examples(name: str, records: Sequence[Any], model: object) -> DataSet:
    """Make examples of records. A text is cut into pieces, and tokens stay as they were given."""
    info = info_of(model)
    pairs: list[Pair] = []
    texts = 0
    for number, record in enumerate(records, 1):
        if isinstance(record, Mapping) and "input_ids" not in record:
            if not isinstance(record.get("text"), str):
                found = ", ".join(map(str, record)) or "nothing"
                raise InputError(f'record {number} needs a string called "text", and has {found}')
            record = record["text"]
        if not isinstance(record, str):
            with naming(f"record {number}"):
                pairs.append(_shifted(record))
        elif info.load_tokenizer is None or info.max_length is None:
            raise InputError(f"{info.title} has no tokenizer, so give it tokens, and not text")
        else:
            pairs += _pieces(record, info.load_tokenizer(), info.max_length)
            texts += 1

    pairs = [(tokens, target) for tokens, target in pairs if (target != IGNORE).any()]
    if not pairs:
        raise InputError("there is no token to predict: a sequence needs at least two")
    inputs, targets = map(list, zip(*pairs, strict=True))
    data = DataSet(name, Text.name, None, [from_arrays(inputs, targets)], format="text")
    if not texts:
        return data
    return data.assuming(
        f"Each text was cut into pieces of at most {info.max_length:,} tokens, which are read "
        "without those before them (the model's setting max_length)."
    )


def _shifted(record: Any) -> Pair:
    """Pair each token of a sequence with the next, leaving out its padding."""
    fields = record if isinstance(record, Mapping) else {"input_ids": record}
    tokens = _whole_numbers(fields["input_ids"])
    labels = _whole_numbers(fields.get("labels", tokens))  # unshifted, as in transformers
    mask = _whole_numbers(fields.get("attention_mask", np.ones_like(tokens)))
    if not tokens.shape == labels.shape == mask.shape:
        raise InputError("input_ids, attention_mask and labels must be equally long")
    is_real = (mask > 0) & (tokens != IGNORE)
    return tokens[is_real][:-1], labels[is_real][1:].clip(min=IGNORE)


def _whole_numbers(values: Any) -> np.ndarray:
    try:
        numbers = torch.as_tensor(values).cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"is neither a text nor a list of token numbers ({error})") from error
    if numbers.dim() != 1 or (numbers.numel() and numbers.is_floating_point()):
        raise InputError("is neither a text nor a flat list of token numbers")
    return numbers.long().numpy()


def _pieces(text: str, tokenizer: Any, length: int) -> Iterator[Pair]:
    """Cut a text so that each token is predicted once, from at most `length` tokens."""
    tokens = np.array(tokenizer(text, verbose=False)["input_ids"], np.int64)
    # A model that was trained with a token that opens each text needs it before every piece.
    has_opening = len(tokens) and tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]
    for first in range(0, len(tokens) - 1, length):
        target = tokens[first + 1 : first + 1 + length]
        opening = tokens[0 if has_opening else first]
        yield np.concatenate([[opening], target[:-1]]), target


def _with_plain_tokens(data: DataSet) -> DataSet:
    """Replace inputs that are a tokenizer's output by their tokens, without the padding."""
    part = data.parts[0]
    if not isinstance(part.read([0])[0], Mapping):
        return data
    x, target = part.read(np.arange(len(part)))
    tokens = _tokens_in(x)
    if tokens is None or tokens.shape != target.shape:
        return data
    is_real = x.get("attention_mask", tokens != IGNORE) > 0
    lengths = is_real.sum(1).tolist()
    inputs, targets = (list(each[is_real].split(lengths)) for each in (tokens, target))
    return data.with_parts(from_arrays(inputs, targets))


def _checked_pairs(data: DataSet) -> DataSet:
    """Refuse pairs that are not a target for each token, and note those that look unshifted."""
    part = data.parts[0]
    x, target = part.read(part.sample())
    tokens = _tokens_in(x)
    if target.dim() != 2 or target.is_floating_point():
        raise InputError("the task text needs a list of token numbers as each example's target")
    if tokens is not None and tokens.shape != target.shape:
        raise InputError(
            "the task text needs a target for each input token, such as (tokens[:-1], tokens[1:])"
        )
    data = dataclasses.replace(data, task=Text.name)
    if tokens is not None and ((tokens == target) | (target < 0)).all():
        return data.assuming(
            "Each target equals its input, and was taken as it is. To predict the next token, "
            "give (tokens[:-1], tokens[1:]), or the token lists alone."
        )
    return data


def _tokens_in(x: Any) -> Tensor | None:
    """Return the (batch, length) tokens of an input, if it has any."""
    tokens = x.get("input_ids") if isinstance(x, Mapping) else x
    return tokens if isinstance(tokens, Tensor) and tokens.dim() == 2 else None


# Following each token


@dataclass(frozen=True)
class TokenTrace:
    """How one sequence's predictions and states moved with the depth. Each list is by token.

    Attributes:
        text: The token that is read. Without a tokenizer, tokens are shown as their numbers.
        target: The token that follows it, or "" if that is not scored.
        mean_prediction: What the mean readout predicts at the full depth.
        mean_settled_at: The depth from which that prediction stayed the same.
        mean_changing: Whether it still changed in the second half of the depths.
        residual: The relative change of the token's state in the last update (eq. 23).
        lyapunov: The rate at which a perturbation of the whole sequence grows at this token, in
            nats an update. It includes what attention brings from earlier tokens.
        regime: Fixed point, cycle, chaos or diverging.
    """

    text: list[str]
    target: list[str]
    mean_prediction: list[str]
    last_prediction: list[str]
    mean_settled_at: list[int]
    last_settled_at: list[int]
    mean_changing: list[bool]
    last_changing: list[bool]
    residual: list[float | None]
    lyapunov: list[float | None] | None
    regime: list[str] | None


@torch.no_grad()
def trace_tokens(
    model: Reasoner,
    x: Any,
    target: Tensor,
    *,
    seeds: Tensor,
    depth: int,
    burn_in: int = 0,
    noise: float = 0.0,
    score_depths: Collection[int] = (),
    lyapunov: bool = False,
    window: int = 50,
) -> TokenTrace:
    """Run one example again, and follow each of its tokens.

    Args:
        x: A batch of one, on the model's device. `target` is (1, length), and `seeds` (1,).
        score_depths: The depths at which predictions are compared; by default all.
        lyapunov: Also find each token's exponent and regime.
        window: The last updates, in which a period is looked for.
    """
    length = target.shape[1]
    dynamics = model.bind(x, Noise(noise, seeds=seeds), "reference")
    state = dynamics.start(None)
    has_token_states = bool(_token_states(state, length))
    regimes = _TokenRegimes(state, length, depth, window) if lyapunov and has_token_states else None
    mean = _Predictions(model, dynamics)
    last = _Predictions(model, dynamics)
    total = torch.zeros(())
    for reached in range(1, depth + 1):
        before = [part.clone() for part in _token_states(state, length)]
        if regimes is None:
            state = dynamics.step(state, reached - 1)
        else:
            state = regimes.step(dynamics, state, reached - 1)
        observed = dynamics.observe(state)
        observed = observed.to(accumulate_dtype(observed.dtype), copy=True)
        terms = reached - burn_in
        total = observed if terms <= 1 else total + observed
        if reached == depth or reached in score_depths or not score_depths:
            mean.update(total / max(1, terms), reached)
            last.update(observed, reached)

    tokens = _tokens_in(x)
    tokens = torch.arange(length) if tokens is None else tokens[0].cpu()
    is_real = tokens != IGNORE if dynamics.mask is None else dynamics.mask[0].cpu()
    spell = _Speller(model)

    def listed(values: Tensor) -> list[Any]:
        return values.cpu()[is_real].tolist()

    def finite(values: Tensor) -> list[float | None]:
        return [value if math.isfinite(value) else None for value in listed(values)]

    half = (depth + 1) // 2
    return TokenTrace(
        text=spell(listed(tokens)),
        target=spell(listed(target[0])),
        mean_prediction=spell(listed(mean.tokens)),
        last_prediction=spell(listed(last.tokens)),
        mean_settled_at=listed(mean.settled_at),
        last_settled_at=listed(last.settled_at),
        mean_changing=listed(mean.settled_at > half),
        last_changing=listed(last.settled_at > half),
        residual=finite(_residuals(before, _token_states(state, length), length)),
        lyapunov=None if regimes is None else finite(regimes.exponents),
        regime=None if regimes is None else [REGIMES[i] for i in listed(regimes.places())],
    )


def _token_states(state: State, length: int) -> list[Tensor]:
    """Return the parts of one example's state that have a row for each token, as (length, n)."""
    parts = [part for part in tensors_in(state) if part.is_floating_point()]
    return [part.reshape(length, -1) for part in parts if part.shape[:2] == (1, length)]


def _residuals(before: list[Tensor], now: list[Tensor], length: int) -> Tensor:
    """Apply eq. 23 to each token. The result is NaN if the state has no row for each."""
    if not now:
        return torch.full((length,), math.nan)
    change = (now[0].float() - before[0].float()).abs().amax(1)
    return change / (now[0].float().abs().amax(1) + 1e-8)


class _Speller:
    """Turns token numbers into text, one token at a time."""

    def __init__(self, model: Reasoner) -> None:
        load_tokenizer = info_of(model).load_tokenizer
        try:
            self._tokenizer = None if load_tokenizer is None else load_tokenizer()
        except InputError:  # a model can be evaluated on tokens without one
            self._tokenizer = None

    def __call__(self, tokens: list[int]) -> list[str]:
        return ["" if token < 0 else self._spelled(token) for token in tokens]

    def _spelled(self, token: int) -> str:
        if self._tokenizer is None:
            return f" {token}"
        # SentencePiece drops the space before a text's first token, so another goes in front.
        once = self._tokenizer.decode([token], clean_up_tokenization_spaces=False)
        twice = self._tokenizer.decode([token, token], clean_up_tokenization_spaces=False)
        return twice.removeprefix(once) or once


class _Predictions:
    """One readout's prediction at each token, and the depth from which it has stayed the same."""

    def __init__(self, model: Reasoner, dynamics: Dynamics) -> None:
        self._dynamics = dynamics
        self._in_pieces = info_of(model).tokenwise_readout
        self.tokens = self.settled_at = torch.empty(0)

    def update(self, observed: Tensor, depth: int) -> None:
        pieces = observed.split(TOKENS_AT_ONCE, 1) if self._in_pieces else [observed]
        tokens = torch.cat([self._dynamics.readout(piece)[0][0].argmax(-1) for piece in pieces])
        if self.tokens.numel():
            self.settled_at = self.settled_at.masked_fill(tokens != self.tokens, depth)
        else:
            self.settled_at = torch.full_like(tokens, depth)
        self.tokens = tokens


class _TokenRegimes:
    """Carries one tangent vector along a trajectory, and measures its growth at each token."""

    def __init__(self, state: State, length: int, depth: int, window: int) -> None:
        self._length = length
        self._first_counted = depth // 2  # until then, the vector turns to the fastest direction
        self._motion = Motion(_token_states(state, length), depth, window)
        self._shapes = [part.shape for part in tensors_in(state) if part.is_floating_point()]
        like = _token_states(state, length)[0]
        size = sum(shape.numel() for shape in self._shapes)
        drawn = torch.randn(1, size, generator=torch.Generator().manual_seed(0))
        self._vector = drawn.to(like.device, accumulate_dtype(like.dtype))
        self._rates: list[Tensor] = []

    def step(self, dynamics: Dynamics, state: State, done: int) -> State:
        """Take the update that follows `done` others, and return its state."""
        before = self._lengths_by_token()
        state, (self._vector,) = push_forward(dynamics, state, done, [self._vector])
        if done >= self._first_counted:
            growth = (self._lengths_by_token() / before).nan_to_num(0)
            self._rates.append(growth.log())
        self._motion.update(_token_states(state, self._length))

        self._vector = self._vector / self._vector.abs().max().clamp(min=SMALLEST_TANGENT)
        # A token that contracts far faster than the others would fade from the vector.
        lengths = self._lengths_by_token().clamp(min=SMALLEST_TANGENT**1.5)
        for rows in self._rows_by_token():
            rows *= (SMALLEST_TANGENT / lengths).clamp(min=1)[:, None]
        return state

    def _rows_by_token(self) -> list[Tensor]:
        """Return views of the vector, (length, n) for each part of the state."""
        pieces = self._vector.split([shape.numel() for shape in self._shapes], 1)
        parts = [piece.view(shape) for piece, shape in zip(pieces, self._shapes, strict=True)]
        return _token_states(parts, self._length)

    def _lengths_by_token(self) -> Tensor:
        rows = torch.cat(self._rows_by_token(), 1)
        return rows.to(metric_dtype(rows)).norm(dim=1)

    @property
    def exponents(self) -> Tensor:
        return torch.stack(self._rates).mean(0)

    def places(self) -> Tensor:
        """Return each token's place in REGIMES."""
        return self._motion.regimes(self.exponents)
