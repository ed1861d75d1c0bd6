"""Looping some layers of an ordinary decoder of the `transformers` library.

    e = layers[:first](embed(x))
    s = layers[first:end]((1 - inject) * s + inject * e)        # from s = e
    logits = lm_head(norm(layers[end:](s)))

The first update is given e, so depth 1 is the stock model.
"""

import contextlib
import copy
import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from imr_fast.core.tensors import accumulate_dtype
from imr_fast.errors import InputError, check_count, check_number
from imr_fast.models.generation import (
    DEFAULT_MAX_LENGTH,
    Cache,
    LanguageModel,
    import_transformers,
    positions_of,
)

FINAL_NORMS = ("norm", "ln_f", "final_layer_norm", "final_layernorm")  # by architecture
PROBE_LENGTH = 8  # the tokens on which depth 1 is compared with the stock model


@dataclass(frozen=True)
class LoopConfig:
    """Which layers of what are looped, and how. See `loop_decoder`."""

    model_type: str
    rope: str  # its settings, since the weights do not show them
    layers: tuple[int, int]
    inject: float


@dataclass(frozen=True)
class LayerCall:
    """The arguments that the library gives one layer after its input: masks, RoPE and the like."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def replacing(self, old: object, new: object) -> "LayerCall":
        """Return the same call with `new` wherever `old` was passed."""
        args = tuple(new if value is old else value for value in self.args)
        kwargs = {name: new if value is old else value for name, value in self.kwargs.items()}
        return LayerCall(args, kwargs)


@dataclass(frozen=True)
class Encoded:
    """A batch of tokens, as the layers take it."""

    hidden: Tensor  # (batch, length, width): the embeddings, and after the first layers e
    calls: list[LayerCall]  # for each layer
    cache: Cache  # the one that the calls hold, which stands for each pass's own


class _Recorded(Exception):
    """Ends the library's forward pass, once the last layer's arguments are known."""


class LoopedDecoder(LanguageModel):
    """A decoder of `transformers` with some of its layers looped. `loop_decoder` makes one."""

    def __init__(self, stock: Any, config: LoopConfig, *, depth: int, max_length: int) -> None:
        super().__init__(depth=depth, max_length=max_length)
        self.config = config
        first, end = config.layers
        self.title = f"{config.model_type} with layers {first} to {end - 1} looped"
        self.decoder = stock.get_decoder()
        self._layers_name, self._norm_name = _find_parts(stock)
        self.lm_head = _copy_of_head(stock)
        # The library has renamed this argument.
        parameters = inspect.signature(self.decoder.forward).parameters
        self._cache_keyword = "cache" if "cache" in parameters else "past_key_values"
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """Set the mode of the head alone. Dropout would make the loop another map at each call."""
        super().train(mode)
        self.decoder.eval()
        return self

    def overrides(self) -> dict[str, Any]:
        loop = {"layers": list(self.config.layers), "inject": self.config.inject}
        return super().overrides() | loop

    def embed(self, tokens: Tensor, mask: Tensor, *, has_cache: bool = False) -> Encoded:
        """Run the library's own forward pass over layers that only note their arguments.

        So the embedding, the masks and RoPE are the library's, whatever the architecture.
        """
        self._check_length(mask)
        layers = self.decoder.get_submodule(self._layers_name)
        inputs: list[Tensor] = []
        calls: list[LayerCall] = []

        def record(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            inputs.append(hidden_states)
            calls.append(LayerCall(args, kwargs))
            if len(calls) == len(layers):
                raise _Recorded
            return inputs[0]

        recorders = [copy.copy(layer) for layer in layers]
        for recorder in recorders:
            recorder.forward = record
        shell = copy.copy(self.decoder)
        vars(shell)[self._layers_name] = recorders  # hides the real layers from the copy alone

        cache = None
        if has_cache:  # the library sizes its masks by the length of a cache
            cache = self.new_cache()
            earlier = torch.zeros(1, 1, mask.shape[1] - tokens.shape[1], 1)
            cache.update(earlier, earlier, 0)
        with contextlib.suppress(_Recorded):
            shell(
                input_ids=tokens,
                attention_mask=mask.long(),
                position_ids=positions_of(mask, tokens.shape[1]),
                use_cache=has_cache,
                **{self._cache_keyword: cache},
            )
        return Encoded(inputs[0], calls, cache)

    def encode(self, embedded: Encoded, cache: Cache = None) -> Encoded:
        before_loop = range(self.config.layers[0])
        hidden = self._run_layers(before_loop, embedded.hidden, embedded, cache)
        return Encoded(hidden, embedded.calls, embedded.cache)

    def start(self, encoded: Encoded, draw_normal: Callable[[], Tensor]) -> Tensor:
        return encoded.hidden

    def step(self, state: Tensor, encoded: Encoded, cache: Cache = None) -> Tensor:
        injected = torch.lerp(state, encoded.hidden, self.config.inject)
        return self._run_layers(range(*self.config.layers), injected, encoded, cache)

    def features(self, state: Tensor, encoded: Encoded, cache: Cache = None) -> Tensor:
        after_loop = range(self.config.layers[1], len(encoded.calls))
        norm = self.decoder.get_submodule(self._norm_name)
        return norm(self._run_layers(after_loop, state, encoded, cache))

    def new_cache(self) -> Cache:
        return import_transformers().DynamicCache()

    def _run_layers(self, numbers: range, hidden: Tensor, encoded: Encoded, cache: Cache) -> Tensor:
        layers = self.decoder.get_submodule(self._layers_name)
        for number in numbers:
            call = encoded.calls[number]
            if cache is not None:
                call = call.replacing(encoded.cache, cache)
            output = layers[number](hidden, *call.args, **call.kwargs)
            hidden = output if isinstance(output, Tensor) else output[0]
        return hidden

    def _check_length(self, mask: Tensor) -> None:
        """Refuse more tokens than a table of learned positions has rows. RoPE has no such end."""
        config = self.decoder.config
        context = _context_of(config)
        if mask.shape[1] <= context or getattr(config, "rope_parameters", None):
            return
        longest = int(mask.sum(1).max())
        if longest > context:
            raise InputError(
                f"a sequence has {longest:,} tokens, and this model has positions for {context:,}"
            )


def loop_decoder(
    model: nn.Module,
    layers: Sequence[int],
    *,
    inject: float = 0.5,
    depth: int = 4,
    max_length: int | None = None,
) -> LoopedDecoder:
    """Loop some layers of a Llama-like or GPT-2-like model of `transformers`.

    The result shares all weights with `model`, except for its own copy of the head. `model` is put
    in eval mode. Depth 1 gives its logits, which is checked here on a few tokens.

    Args:
        model: A causal language model, as from `AutoModelForCausalLM.from_pretrained`.
        layers: (first, end), as in a slice: (14, 16) loops layers 14 and 15.
        inject: The share of the loop's first input, e, that is mixed into the state before each
            update. With 0 the layers are simply repeated.
        depth: The depth of a call that names none.
        max_length: The number of tokens that a text is cut into; by default 512, or the model's
            context if that is less.

    Returns:
        A model like any other: call it on tokens, evaluate it, tune its head, or `generate`.
    """
    stock: Any = model
    transformers = import_transformers()
    is_pretrained = isinstance(model, transformers.PreTrainedModel)
    if not is_pretrained or not isinstance(stock.get_output_embeddings(), nn.Linear):
        raise InputError(
            "loop_decoder needs a model of transformers with its language head, as from "
            f"AutoModelForCausalLM; a {type(model).__name__} is none"
        )
    if stock.config.is_encoder_decoder:
        raise InputError(f"{stock.config.model_type} has an encoder; only decoders can be looped")
    check_number("inject", inject, 0, 1)
    rope = json.dumps(getattr(stock.config, "rope_parameters", None), sort_keys=True)
    looped_layers = _checked_layers(layers, stock)
    config = LoopConfig(stock.config.model_type, rope, looped_layers, float(inject))
    if max_length is None:
        max_length = min(DEFAULT_MAX_LENGTH, _context_of(stock.config))

    looped = LoopedDecoder(stock.eval(), config, depth=depth, max_length=max_length)
    if stock.name_or_path:
        folder = Path(stock.name_or_path)
        looped.source = str(folder.resolve()) if folder.is_dir() else stock.name_or_path
    _check_depth_one(looped, stock)
    return looped


def _context_of(config: Any) -> int:
    """Return the longest sequence that the model was made for."""
    return getattr(config, "max_position_embeddings", None) or 2**31


def _checked_layers(layers: Sequence[int], stock: Any) -> tuple[int, int]:
    count = stock.config.get_text_config().num_hidden_layers
    if not isinstance(layers, list | tuple) or len(layers) != 2:
        raise InputError(
            f"layers must be (first, end), such as (2, 4) for layers 2 and 3; not {layers!r}"
        )
    first, end = layers
    check_count(f"the first looped layer (of {count})", first, 0, count - 1)
    check_count("the end of layers, which is left out as in a slice,", end, first + 1, count)
    return int(first), int(end)


def _find_parts(stock: Any) -> tuple[str, str]:
    """Return the names that the decoder has for its list of layers and for its final norm."""
    parts = dict(stock.get_decoder().named_children())
    lists = [name for name, part in parts.items() if isinstance(part, nn.ModuleList)]
    norms = [name for name in FINAL_NORMS if name in parts]
    if len(lists) != 1 or len(norms) != 1:
        raise InputError(
            f"{stock.config.model_type} is not built like Llama or GPT-2, from one list of layers "
            f"and a final norm; its parts are {', '.join(parts)}"
        )
    return lists[0], norms[0]


def _copy_of_head(stock: Any) -> nn.Linear:
    """Copy the head, so that tuning it changes neither a tied embedding nor the stock model."""
    config = stock.config
    if getattr(config, "final_logit_softcapping", None):
        raise InputError(
            f"{config.model_type} caps its logits (final_logit_softcapping), and the mean readout "
            "of a language model needs a head that ends in a linear layer"
        )
    # Cohere's models multiply their logits by a constant, and Granite's divide them.
    scale = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)
    original = stock.get_output_embeddings()
    dtype = accumulate_dtype(original.weight.dtype)
    weights = {name: weight.to(dtype) * scale for name, weight in original.state_dict().items()}
    head = nn.Linear(
        original.in_features, original.out_features, bias=original.bias is not None, device="meta"
    )
    head.load_state_dict(weights, assign=True)
    return head


@torch.no_grad()
def _check_depth_one(looped: LoopedDecoder, stock: Any) -> None:
    """Refuse an architecture that does more than run its layers in turn, or that is not causal."""
    length = min(PROBE_LENGTH, _context_of(stock.config))
    tokens = torch.linspace(0, looped.lm_head.out_features - 1, length, device=stock.device)
    tokens = tokens.long()[None]
    stock_logits = stock(tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
    expected = stock_logits[:, :-1].float()
    tolerance = max(1e-3, 8 * torch.finfo(stock.dtype).eps) * expected.abs().max()
    refusal = f"{stock.config.model_type} cannot be looped"
    try:
        found = looped(tokens[:, :-1], depth=1).last_logits
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{refusal}: its layers do not run alone ({error})") from error
    if found.shape != expected.shape or (found - expected).abs().max() > tolerance:
        raise InputError(
            f"{refusal}: running its layers in turn, on all tokens but the last, does not give "
            "its own logits for them"
        )
