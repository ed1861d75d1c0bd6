"""The examples, in a reduced form."""

import ast
import runpy

import pytest
import torch

import imr_fast
from tests.helpers import ROOT

EXAMPLES = ROOT / "examples"


def run(name, **options):
    return runpy.run_path(str(EXAMPLES / name))["main"](**options)


def test_the_transformer_solves_longer_inputs_by_running_deeper():
    curve = run("looped_transformer.py", steps=300, examples=80)["by_length"]["24"]["accuracy"]
    assert curve["mean"][-1] > curve["mean"][5] + 0.2


@pytest.mark.slow
def test_the_image_classifier():
    report = run("image_classifier.py", steps=200, examples=80)
    assert report["metrics"]["top two"]["mean"][-1] >= report["accuracy"]["mean"][-1] > 0.7


def test_the_symmetric_model_stays_symmetric_in_training():
    example = runpy.run_path(str(EXAMPLES / "symmetric_sudoku.py"))
    small = {"steps": 3, "warmup": 1, "train_examples": 4, "validation_examples": 2, "batch": 2}
    model = example["symmetric_model"]()
    imr_fast.run_training(example["RECIPE"] | small, model=model, evaluate=False, device="cpu")
    x, state = torch.randint(1, 11, (1, 81)), torch.zeros(2, 1, 81, model.config.width).unbind()
    cells, tokens = torch.arange(81).view(9, 9).T.flatten(), torch.tensor([0, 1, *range(3, 11), 2])
    plain, changed = (model(z, depth=2, state=state).last_logits for z in (x, tokens[x[:, cells]]))
    torch.testing.assert_close(changed[..., tokens], plain[:, cells], rtol=0, atol=1e-2)
    assert plain.std(1).min() > 0.1


def test_examples_use_only_public_names():
    for path in [*EXAMPLES.glob("*.py"), ROOT / "tests" / "outside.py"]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not node.module.startswith("imr_fast"), path
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "imr_fast":
                assert node.attr in imr_fast.__all__, path
