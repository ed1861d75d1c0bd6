"""Tiles by variant. The sweep of `make gpu-check` rewrites this file."""

# fmt: off
# ruff: noqa: E501
from imr_fast.kernels.variants import Row, Tiles

BETWEEN = {
    "one_kernel": [
        Row(None, 16, None, Tiles(lines=64, units=32, warps=8, stages=2)),
        Row(None, 16, "few", Tiles(lines=32, units=32, warps=4, stages=3)),
        Row(90, 16, None, Tiles(lines=128, units=64, warps=8, stages=2, tma=1)),
        Row(90, 16, "few", Tiles(lines=64, units=64, warps=4, stages=3, tma=1)),
        Row(90, 16, "some", Tiles(lines=64, units=64, warps=4, stages=3, tma=1)),
    ],
    "cublas_down": [
        Row(None, 16, None, Tiles(lines=128, columns=64, units=64, step=32, warps=8, stages=3)),
        Row(None, 16, "few", Tiles(lines=64, columns=64, units=32, step=64, warps=4, stages=3)),
        Row(90, 16, None, Tiles(lines=128, columns=64, units=64, step=64, warps=4, stages=3, tma=1)),
        Row(90, 16, "few", Tiles(lines=64, columns=64, units=64, step=64, warps=4, stages=4, tma=1)),
    ],
    "split": [
        Row(None, 32, None, Tiles(lines=32, columns=64, units=16, step=16, warps=8, stages=2)),
        Row(None, 16, None, Tiles(lines=128, columns=128, units=32, step=32, warps=8, stages=2)),
        Row(None, 16, "few", Tiles(lines=16, columns=128, units=64, step=64, warps=4, stages=2)),
        Row(90, 16, None, Tiles(lines=128, columns=128, units=32, step=64, warps=8, stages=3)),
        Row(90, 16, "few", Tiles(lines=16, columns=128, units=64, step=64, warps=4, stages=3)),
    ],
}
