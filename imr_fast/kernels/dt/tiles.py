"""Tiles by variant. The sweep of `make gpu-check` rewrites this file."""

# fmt: off
from imr_fast.kernels.variants import Row, Tiles

DT_LOOP = {
    "wgmma": [
        Row(90, 16, None, Tiles(lines=256)),
        Row(90, 16, "few", Tiles(lines=128)),
        Row(90, 16, "some", Tiles(lines=128)),
    ],
}

DT_STEP = {
    "wgmma": [
        Row(90, 16, None, Tiles(lines=256)),
        Row(90, 16, "few", Tiles(lines=128)),
        Row(90, 16, "some", Tiles(lines=128)),
    ],
}
