"""What keeps the package easy to follow: short stacks, and declared protocols."""

import ast
import inspect
import re
import traceback

import pytest
import torch
from torch import nn

import imr_fast
from tests import outside
from tests.helpers import ROOT

PACKAGE = ROOT / "imr_fast"
MOST_FRAMES = 11
DATA = outside.running_maxima(10, length=3)


def deepest_stack(job, **options):
    """The longest list of our frames that lay above the user's step."""
    stacks, layer = {}, nn.Linear(4, 4)

    def step(state, x):
        frames = [frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe())]
        ours = [code.co_name for code in frames if code.co_filename.startswith(str(PACKAGE))]
        stacks.setdefault(len(ours), ours[::-1])
        return layer(state + x).tanh()

    parts = {"encode": nn.Embedding(outside.TOKENS, 4), "start": torch.zeros_like, "depth": 3}
    model = imr_fast.ImR(step, nn.Linear(4, outside.TOKENS), **parts | options)
    job(model)
    return stacks[max(stacks)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lean": True, "grad_steps": 1},
        {"lean": True, "depth": 50, "grad_steps": 50},
        {"method": "finetune"},
        {"evaluate": True, "test_depth": 4},
    ],
    ids=str,
)
def test_few_frames_lie_between_run_training_and_a_step(settings):
    usual = {"data": DATA, "steps": 1, "batch": 2, "evaluate": False}
    stack = deepest_stack(lambda model: imr_fast.run_training(model=model, **usual | settings))
    assert stack[0] == "run_training" and len(stack) <= MOST_FRAMES, stack


@pytest.mark.parametrize("options", [{}, {"lyapunov": True}, {"early_stop": True}], ids=str)
def test_few_frames_lie_between_run_evaluation_and_a_step(options):
    stack = deepest_stack(lambda model: imr_fast.run_evaluation(model, DATA, depth=200, **options))
    assert stack[0] == "run_evaluation" and len(stack) <= MOST_FRAMES, stack


def nodes():
    for path in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            yield path.relative_to(PACKAGE).as_posix(), node


def test_no_getattr_or_hasattr_asks_for_a_private_name():
    probes = [
        f"{path}: {ast.unparse(node)}"
        for path, node in nodes()
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in ("getattr", "hasattr")
        and re.match(r"f?'_[a-zA-Z]", ast.unparse(node.args[1]))
    ]
    assert not probes


def test_private_torch_names_are_in_one_file():
    private = re.compile(
        r"torch(\.\w+)*(\.| import )_[a-zA-Z]|\._(version|parameters|buffers|modules)\b"
    )
    uses = {
        f"{path}: {ast.unparse(node)}"
        for path, node in nodes()
        if path != "core/torch_compat.py"
        and isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom)
        and not ast.unparse(node).startswith("self._")
        and private.search(ast.unparse(node))
    }
    assert not uses
