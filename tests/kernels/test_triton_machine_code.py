"""Every Triton variant, compiled at the paper's shapes for cards that need not be here."""

import json
import os

import pytest

from imr_fast.kernels.registry import TILES
from tests.helpers import ROOT, python
from tests.kernels.catalogue import OPERATIONS

SHARED_KB = {80: 163, 89: 99, 90: 227, 120: 99}
# These alone have rows for a size of batch.
SIZED = sorted(
    {name.partition("=")[0] for name, rows in TILES.items() if any(r.size for r in rows)}
)
LOOPS = ["mixing", "swiglu", "attention", "post_attention"]


@pytest.mark.parametrize(
    ("capability", "dtype", "size", "operations"),
    [
        (90, "bfloat16", "many", ["mixing", "attention", "dt_loop", "scoring", "distances"]),
        pytest.param(90, "bfloat16", "many", list(OPERATIONS), marks=pytest.mark.slow),
        pytest.param(
            90, "float16", "few", [*SIZED, "attention", "dt_loop"], marks=pytest.mark.slow
        ),
        pytest.param(80, "float16", "many", list(OPERATIONS), marks=pytest.mark.slow),
        pytest.param(89, "bfloat16", "few", LOOPS, marks=pytest.mark.slow),
        pytest.param(89, "float32", "many", [*LOOPS, "attention_gradient"], marks=pytest.mark.slow),
        pytest.param(120, "bfloat16", "many", list(OPERATIONS), marks=pytest.mark.slow),
    ],
)
def test_machine_code(capability, dtype, size, operations):
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": str(ROOT)}
    arguments = "-m", "tests.kernels.compile_triton", capability, dtype, size, *operations
    compiled = list(map(json.loads, python(*arguments, env=environment).splitlines()))
    if dtype != "float32":
        variants = [(name, v) for name in operations for v in OPERATIONS[name].variants]
        wanted = {f"{name}={v.name}" for name, v in variants if v.backend == "triton"}
        assert {facts["variant"] for facts in compiled} == wanted
    for facts in compiled:
        assert facts["spilled"] == 0 and facts["shared"] <= 1024 * SHARED_KB[capability], facts
        if facts["lines"]:
            found = set(facts["instructions"])
            assert bool(found & {"HMMA", "HGMMA"}) == (dtype != "float32"), facts
            if capability == 90 and facts["lines"] >= 64:
                assert "HGMMA" in found and "HMMA" not in found, facts
            assert found & {"LDGSTS", "UTMALDG"} or facts["kernel"] == "_project", facts
