"""Every Triton kernel, compiled at the paper's shapes for cards that need not be here."""

import json
import os
from pathlib import Path

import pytest

from tests.helpers import ROOT, python

SHARED_KB = {80: 163, 89: 99, 90: 227, 120: 99}
KERNELS = {
    *("narrow_swiglu", "gate_up", "project_norm", "project_qkv", "_attend"),
    *("_query_gradients", "_key_gradients", "_rope", "_gate", "_add_norm", "_damp", "_add_into"),
}


@pytest.mark.parametrize(
    ("capability", "case"),
    [
        *((capability, "bfloat16:768") for capability in SHARED_KB),
        (90, "bfloat16:1"),
        (80, "float16:768"),
        (89, "float32:768"),
    ],
)
def test_machine_code(capability, case):
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": str(ROOT)}
    script, limit = Path(__file__).with_name("compile_triton.py"), 1024 * SHARED_KB[capability]
    compiled = list(
        map(json.loads, python(script, capability, limit, case, env=environment).splitlines())
    )
    assert {facts["kernel"] for facts in compiled} == KERNELS
    for facts in compiled:
        assert facts["spilled"] == 0 and facts["shared"] <= limit, facts
        if facts["products"]:
            assert facts["tensor_cores"] == ("16" in case) and facts["pipelined"], facts
