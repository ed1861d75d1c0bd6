"""The sizes of an EqR model."""

import math
from dataclasses import dataclass
from typing import Literal

from imr_fast.errors import InputError, check_count, check_number
from imr_fast.models.base import MAX_WIDTH, check_flags, described

MAX_PUZZLES = 2**24  # training passes their numbers between processes as float32


@dataclass(frozen=True, kw_only=True)
class EqRConfig:
    """The defaults are the paper's Sudoku model."""

    tokens: int = 11
    cells: int | None = 81  # None lets attention take grids of any size
    width: int = 512
    layers: int = 2
    mixing: Literal["mixer", "attention"] = "mixer"
    heads: int = 8
    prefix: int = 16  # positions in front of the grid; 0 for none
    low_updates: int = 6  # J
    damping: float = 0.95  # lambda
    noise: float = 0.01
    expansion: float = 4.0
    inner_multiple: int = 256
    channel_inner: int | None = None  # None derives it from the two above
    position_inner: int | None = None
    rope_base: float | None = 10_000.0  # None for attention with no position encoding
    eps: float = 1e-5
    stored_start: bool = False  # start from two stored vectors, as TRM does
    high_start_sd: float = 1.0  # of the random start
    low_start_sd: float = 1.0
    rope_2d: bool = False  # half of each head turns with the row, and half with the column
    grid_width: int | None = None  # for that; by default the grid is square
    puzzles: int = 1  # with more, each has a prefix of its own, which its identifier picks
    prefix_size: int | None = None  # its values, by default `width`; zeros fill the rest
    position_table: Literal["learned", "fixed"] | None = None  # added to the input
    halt_margin: bool = False  # the halting logit is the head's first output less its second

    def __post_init__(self) -> None:
        for name in ("tokens", "width", "heads", "inner_multiple"):
            check_count(name, getattr(self, name), 1, MAX_WIDTH)
        for name in ("cells", "channel_inner", "position_inner", "grid_width", "prefix_size"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 1, 4 * MAX_WIDTH)
        check_count("layers", self.layers, 1, 1024)
        check_count("low_updates", self.low_updates, 1, 1024)
        check_count("prefix", self.prefix, 0, 1024)
        check_count("puzzles", self.puzzles, 1, MAX_PUZZLES if self.prefix else 1)
        check_flags(self)
        if (self.prefix_size or 0) > self.prefix * self.width:
            raise InputError(f"{self.prefix_size} values do not fit a prefix of {self.prefix}")
        if self.position_table not in (None, "learned", "fixed"):
            raise InputError(f"position_table cannot be {self.position_table!r}")
        if self.position_table and self.cells is None:
            raise InputError("a table of positions needs a fixed number of cells")
        check_number("damping", self.damping, 0, 1)
        for name in ("noise", "high_start_sd", "low_start_sd"):
            check_number(name, getattr(self, name))
        check_number("eps", self.eps, 0, 1)
        check_number("expansion", self.expansion, 0.01, 1024)
        if self.rope_base is not None:
            check_number("rope_base", self.rope_base, 1)
        if self.mixing not in ("mixer", "attention"):
            raise InputError(f"mixing must be 'mixer' or 'attention', not {self.mixing!r}")
        if self.mixing == "mixer" and self.cells is None:
            raise InputError("the mixer needs a fixed number of cells")
        if self.mixing == "attention" and self.width % self.heads:
            raise InputError(f"width {self.width} does not divide into {self.heads} heads")
        if self.mixing == "attention" and self.rope_base and self.width // self.heads % 2:
            raise InputError(f"RoPE needs an even head size, not {self.width // self.heads}")
        if self.attention_heads and self.rope_2d and (self.prefix or self.width // self.heads % 4):
            raise InputError("2-D RoPE needs a head size that 4 divides, and no prefix")

    def __repr__(self) -> str:
        return described(self, always=17)

    @property
    def attention_heads(self) -> int:
        """0 for the mixer."""
        return self.heads if self.mixing == "attention" else 0

    def inner(self, size: int) -> int:
        """The usual inner size of a swiglu on `size` features."""
        wanted = max(1, round(self.expansion * size * 2 / 3))
        return math.ceil(wanted / self.inner_multiple) * self.inner_multiple


PRESETS = {
    "sudoku": EqRConfig(),
    "maze": EqRConfig(tokens=6, cells=None, width=128, layers=1, mixing="attention", low_updates=4),
}
