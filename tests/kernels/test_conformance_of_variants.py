"""Every Triton variant against the numbers that upstream's code computed.

Those are float32, and a mixer magnifies 16-bit rounding beyond telling. Triton's interpreter runs
any variant in float32, and sooner on tiles far larger than a GPU's.
"""

import pytest
import torch

from imr_fast.kernels.registry import Choice, Tiles
from tests.kernels.catalogue import OPERATIONS, force
from tests.models.test_conformance import check

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")

PADDED_TO_128 = Tiles(lines=1024, columns=128, units=128, step=128, warps=32, stages=1)
LARGE = Tiles(lines=1024, columns=128, units=256, step=256, warps=256, stages=1, tma=1)
WIDE = LARGE._replace(lines=256, units=512, step=512)
TILES = {"split": PADDED_TO_128, "cublas_down": WIDE, "recomputed_wide": WIDE}
TILES["post_attention=cublas_down"] = LARGE._replace(step=128)
# Each operation that a line leaves out runs on its reference.
PLANS = {
    "mixer": "sudoku-prefix mixing=interleaved swiglu=cublas_down mixing_gradient=recomputed "
    "swiglu_gradient=recomputed_wide damping=fast_noise",
    "mixer's fallbacks": "sudoku-plain mixing=split swiglu=cublas mixing_gradient=pointwise "
    "damping=reference",
    "swiglu in one kernel": "sudoku-plain swiglu=interleaved",
    "split swiglu": "sudoku-plain swiglu=split",
    "attention": "maze-narrow attention=unshifted post_attention=one_kernel "
    "attention_gradient=sdpa swiglu_gradient=recomputed damping=fast_noise",
    "attention's fallbacks": "maze-narrow attention=online post_attention=split "
    "attention_gradient=online swiglu_gradient=pointwise damping=series_noise",
    "cuBLAS after attention": "maze-prefix post_attention=cublas_down",
    "Deep Thinking": "dt-odd dt_loop=scored",
}


def named(plan):
    return [tuple(word.split("=")) for word in plan.split()[1:]]


def case(name):
    is_small = name == "Deep Thinking"
    return pytest.param(PLANS[name], id=name, marks=() if is_small else pytest.mark.slow)


@pytest.mark.parametrize("plan", list(map(case, PLANS)))
def test_conformance(plan, monkeypatch):
    choices = {
        operation: Choice(
            OPERATIONS[operation].variant(name),
            TILES.get(f"{operation}={name}", TILES.get(name, LARGE)),
        )
        for operation, name in named(plan)
    }
    monkeypatch.setattr("imr_fast.kernels.triton_utils.VALUES", 2**17)
    force(monkeypatch, "triton", **choices)
    check(plan.split()[0], "triton", "cpu")


def test_no_variant_is_left_out():
    covered = {pair for plan in PLANS.values() for pair in named(plan)}
    variants = [(name, v) for name, operation in OPERATIONS.items() for v in operation.variants]
    covered |= {("scoring", "one_kernel"), ("distances", "one_pass")}  # no rollout runs these
    assert {(name, v.name) for name, v in variants if v.backend == "triton"} <= covered
