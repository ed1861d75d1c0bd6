"""Growth in peak memory during one forward and backward pass, and the peak of an evaluation."""

import subprocess
import sys
from pathlib import Path

import pytest

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def peak(*arguments):
    command = [sys.executable, "-m", "benchmarks.peak_memory", *map(str, arguments)]
    return int(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "depth", "case"),
    [("eqr", 6, "EqR Sudoku, batch 16, K = 4"), ("dt", 100, "DT, batch 8, L = K = 100")],
)
def test_lean_training(record_memory, kind, depth, case, device):
    lean, plain = (peak(device, kind, path, depth) for path in ("lean", "plain"))
    record_memory(f"{case}, {device}", lean, plain, "plain autograd", 1 / 8)


@pytest.mark.parametrize("device", DEVICES)
def test_finetuning_over_depth(record_memory, device):
    deep, shallow = (peak(device, "finetune", "lean", depth) for depth in (384, 38))
    record_memory(f"DT head only, batch 8, depth 384, {device}", deep, shallow, "depth 38", 1.2)


def test_evaluation_over_depth(record_memory):
    deep, shallow = (peak("cpu", "evaluate", 20, depth) for depth in (5000, 50))
    record_memory("Evaluation, 20 mazes, depth 5,000", deep, shallow, "depth 50", 1.1)


def test_evaluation_over_examples(record_memory):
    many, few = (peak("cpu", "evaluate", count, 10) for count in (3000, 300))
    record_memory("Evaluation, 3,000 mazes, depth 10", many, few, "300 mazes", 1.1)
