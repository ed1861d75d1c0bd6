"""Tiles by variant. The sweep of `make gpu-check` rewrites this file."""

# fmt: off
from imr_fast.kernels.variants import Row, Tiles

ATTENTION = {
    "unshifted": [
        Row(None, 16, None, Tiles(lines=64, step=64, warps=4, stages=3)),
        Row(90, 16, None, Tiles(lines=64, step=64, soft=32, warps=4, stages=3)),
    ],
    "online": [
        Row(None, 32, None, Tiles(lines=32, step=32, warps=4, stages=2)),
        Row(None, 16, None, Tiles(lines=64, step=64, warps=4, stages=3)),
    ],
}
