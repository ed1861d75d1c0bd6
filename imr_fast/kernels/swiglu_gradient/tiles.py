"""Tiles by variant. The sweep of `make gpu-check` rewrites this file."""

# fmt: off
from imr_fast.kernels.variants import Row, Tiles

MIXING_GRADIENT = {
    "recomputed": [
        Row(None, 16, None, Tiles(lines=64, units=16, step=32, warps=4, stages=2)),
        Row(90, 16, None, Tiles(lines=128, units=32, step=64, warps=8, stages=2, tma=1)),
        Row(90, 16, "few", Tiles(lines=64, units=32, step=64, warps=4, stages=2, tma=1)),
    ],
}

SWIGLU_GRADIENT = {
    "recomputed": [
        Row(None, 16, None, Tiles(lines=64, units=16, step=32, warps=4, stages=2)),
        Row(90, 16, None, Tiles(lines=128, units=32, step=64, warps=8, stages=2, tma=1)),
        Row(90, 16, "few", Tiles(lines=64, units=32, step=64, warps=4, stages=2, tma=1)),
    ],
    "recomputed_wide": [
        Row(None, 16, None, Tiles(lines=64, units=64, step=32, warps=8, stages=3)),
        Row(90, 16, None, Tiles(lines=128, units=64, step=64, warps=8, stages=3, tma=1)),
        Row(90, 16, "few", Tiles(lines=64, units=64, step=64, warps=4, stages=3, tma=1)),
    ],
}
