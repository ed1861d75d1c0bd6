"""Huginn (Geiping et al., 2025), and the Llamas that were retrofitted with its loop.

    e = prelude(wte[x] * embed_scale)
    s = core_block(adapter([s, e]))        # one recurrent update
    logits = lm_head(ln_f(coda(s)))

Huginn also applies `ln_f` before the coda. The weights have upstream's names.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from imr_fast.core.tensors import accumulate_dtype
from imr_fast.models.generation import DEFAULT_MAX_LENGTH, LanguageModel, positions_of

START_CUT = 3.0  # the random start is cut off at this many standard deviations

KeysAndValues = dict[nn.Module, tuple[Tensor, Tensor]]  # by attention layer


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Llama 3's way to a longer context: slow rotations are slowed further, and fast ones kept."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int

    def apply(self, frequencies: Tensor) -> Tensor:
        """Return the scaled frequencies, in radians a token."""
        turns = frequencies * self.original_max_position_embeddings / math.tau
        kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        return torch.lerp(frequencies / self.factor, frequencies, kept.clamp(0, 1))


@dataclass(frozen=True, kw_only=True)
class HuginnConfig:
    """The sizes of a Huginn or of a retrofitted Llama."""

    is_retrofit: bool  # Llama's blocks and RoPE, and no norm before the coda
    vocab_size: int
    width: int
    mlp_width: int
    heads: int
    key_value_heads: int
    head_size: int
    prelude_layers: int
    core_layers: int
    coda_layers: int
    qk_bias: bool
    norm_eps: float
    rope_base: float
    rope_scaling: RopeScaling | None = None
    embed_scale: float
    start_std: float  # before the cut, and before `embed_scale`


@dataclass(frozen=True)
class Positions:
    """Where the tokens are: their RoPE angles, and the tokens that each may attend to."""

    cos: Tensor  # (batch, length, 1, head size / 2)
    sin: Tensor
    visible: Tensor  # (batch, 1, length, cached + length) bool

    @classmethod
    def of(cls, config: HuginnConfig, mask: Tensor, like: Tensor) -> "Positions":
        """Place the (batch, length, width) embeddings `like` in the last columns of `mask`."""
        length = like.shape[1]
        dtype = accumulate_dtype(like.dtype)
        pairs = torch.arange(0, config.head_size, 2, dtype=dtype, device=like.device)
        frequencies = 1 / config.rope_base ** (pairs / config.head_size)
        if config.rope_scaling is not None:
            frequencies = config.rope_scaling.apply(frequencies)
        angles = positions_of(mask, length)[..., None, None] * frequencies

        keys = torch.arange(mask.shape[1], device=mask.device)
        queries = keys[-length:, None]
        # Padding attends to itself, so that no row of the softmax is empty.
        visible = ((keys < queries) & mask[:, None, None, :]) | (keys == queries)
        return cls(angles.cos(), angles.sin(), visible)


@dataclass(frozen=True)
class Encoded:
    """A batch of tokens, as the layers take it."""

    hidden: Tensor  # (batch, length, width): the embeddings, and after the prelude e
    positions: Positions


class RMSNorm(nn.Module):
    """Normalises in at least float32, and applies its gain in the input's dtype, as upstream."""

    def __init__(self, config: HuginnConfig) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.weight = nn.Parameter(torch.ones(config.width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.to(accumulate_dtype(x.dtype))
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        return normed.to(x.dtype) * self.weight


class Attention(nn.Module):
    """Causal attention with RoPE. Several query heads may share a head of keys and values."""

    def __init__(self, config: HuginnConfig) -> None:
        super().__init__()
        self.config = config
        all_heads = config.heads + 2 * config.key_value_heads
        self.Wqkv = nn.Linear(config.width, all_heads * config.head_size, bias=False)
        self.proj = nn.Linear(config.heads * config.head_size, config.width, bias=False)
        if config.qk_bias:
            self.qk_bias = nn.Parameter(torch.zeros(2, 1, config.heads, config.head_size))

    def forward(self, x: Tensor, positions: Positions, cache: KeysAndValues | None) -> Tensor:
        config = self.config
        all_heads = self.Wqkv(x).unflatten(-1, (-1, config.head_size))
        q, k, v = all_heads.split([config.heads, config.key_value_heads, config.key_value_heads], 2)
        if config.qk_bias:
            q = q + self.qk_bias[0]
            k = k + self.qk_bias[1]
        q = self._rotate(q, positions).to(v.dtype).transpose(1, 2)
        k = self._rotate(k, positions).to(v.dtype).transpose(1, 2)
        v = v.transpose(1, 2)

        if cache is not None:
            if self in cache:
                earlier_keys, earlier_values = cache[self]
                k = torch.cat([earlier_keys, k], 2)
                v = torch.cat([earlier_values, v], 2)
            cache[self] = k, v
        is_grouped = config.key_value_heads != config.heads
        mixed = F.scaled_dot_product_attention(q, k, v, positions.visible, enable_gqa=is_grouped)
        return self.proj(mixed.transpose(1, 2).flatten(2))

    def _rotate(self, x: Tensor, positions: Positions) -> Tensor:
        """Apply RoPE. Llama pairs the two halves of a head, and Huginn pairs neighbours."""
        if self.config.is_retrofit:
            a, b = x.chunk(2, -1)
        else:
            a, b = x[..., 0::2], x[..., 1::2]
        # Queries and keys come out in the same order, and their product depends on no more.
        cos, sin = positions.cos, positions.sin
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class GatedMLP(nn.Module):
    """SwiGLU. The first half of `fc` is the gate."""

    def __init__(self, config: HuginnConfig) -> None:
        super().__init__()
        self.fc = nn.Linear(config.width, 2 * config.mlp_width, bias=False)
        self.proj = nn.Linear(config.mlp_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.fc(x).chunk(2, -1)
        return self.proj(F.silu(gate) * value)


class SandwichBlock(nn.Module):
    """Huginn's layer, which normalises before each branch and again after each sum."""

    def __init__(self, config: HuginnConfig) -> None:
        super().__init__()
        self.norm_1 = RMSNorm(config)
        self.attn = Attention(config)
        self.norm_2 = RMSNorm(config)
        self.norm_3 = RMSNorm(config)
        self.mlp = GatedMLP(config)
        self.norm_4 = RMSNorm(config)

    def forward(self, x: Tensor, positions: Positions, cache: KeysAndValues | None) -> Tensor:
        x = self.norm_2(x + self.attn(self.norm_1(x), positions, cache))
        return self.norm_4(x + self.mlp(self.norm_3(x)))


class LlamaBlock(nn.Module):
    """A retrofit's layer, which normalises before each branch only."""

    def __init__(self, config: HuginnConfig) -> None:
        super().__init__()
        self.norm_1 = RMSNorm(config)
        self.attn = Attention(config)
        self.norm_2 = RMSNorm(config)
        self.mlp = GatedMLP(config)

    def forward(self, x: Tensor, positions: Positions, cache: KeysAndValues | None) -> Tensor:
        x = x + self.attn(self.norm_1(x), positions, cache)
        return x + self.mlp(self.norm_2(x))


class Blocks(nn.ModuleList):
    """The prelude, the core or the coda."""

    def forward(self, x: Tensor, positions: Positions, cache: KeysAndValues | None) -> Tensor:
        for block in self:
            x = block(x, positions, cache)
        return x


class Huginn(LanguageModel):
    """A language model that was trained with a loop. `imr_fast.load` makes one from its files."""

    starts_at_random = True

    def __init__(
        self, config: HuginnConfig, *, depth: int = 32, max_length: int = DEFAULT_MAX_LENGTH
    ) -> None:
        super().__init__(depth=depth, max_length=max_length)
        self.config = config
        self.title = "Retrofitted Llama" if config.is_retrofit else "Huginn"
        block = LlamaBlock if config.is_retrofit else SandwichBlock
        self.wte = nn.Embedding(config.vocab_size, config.width)
        self.prelude = Blocks(block(config) for _ in range(config.prelude_layers))
        self.adapter = nn.Linear(2 * config.width, config.width, bias=False)
        self.core_block = Blocks(block(config) for _ in range(config.core_layers))
        self.coda = Blocks(block(config) for _ in range(config.coda_layers))
        self.ln_f = RMSNorm(config)
        self.lm_head = nn.Linear(config.width, config.vocab_size, bias=False)

    def embed(self, tokens: Tensor, mask: Tensor, *, has_cache: bool = False) -> Encoded:
        hidden = self.wte(tokens) * self.config.embed_scale
        return Encoded(hidden, Positions.of(self.config, mask, hidden))

    def encode(self, embedded: Encoded, cache: KeysAndValues | None = None) -> Encoded:
        return Encoded(self.prelude(embedded.hidden, embedded.positions, cache), embedded.positions)

    def start(self, encoded: Encoded, draw_normal: Callable[[], Tensor]) -> Tensor:
        # Mapping the quantiles cuts the distribution without drawing a second time.
        share_inside = math.erf(START_CUT / math.sqrt(2))
        cut = math.sqrt(2) * (share_inside * (draw_normal() / math.sqrt(2)).erf()).erfinv()
        return (cut * self.config.start_std * self.config.embed_scale).to(encoded.hidden.dtype)

    def step(self, state: Tensor, encoded: Encoded, cache: KeysAndValues | None = None) -> Tensor:
        joined = self.adapter(torch.cat([state, encoded.hidden], -1))
        return self.core_block(joined, encoded.positions, cache)

    def features(
        self, state: Tensor, encoded: Encoded, cache: KeysAndValues | None = None
    ) -> Tensor:
        if not self.config.is_retrofit:
            state = self.ln_f(state)
        return self.ln_f(self.coda(state, encoded.positions, cache))

    def new_cache(self) -> KeysAndValues:
        return {}
