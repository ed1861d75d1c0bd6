"""The soft exponential's PTX, read from its text and run in NumPy on every input it can tell."""

import re

import numpy as np
import pytest
import torch

from tests.helpers import DEVICE

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from imr_fast.kernels.triton_utils import EXP2_PAIR, exp2_in_bfloat16  # noqa: E402


def fused(*words):
    a, b, c = (word.view(np.float32).astype(np.float64) for word in words)
    return a * b + c


def in_pairs(*words):
    halves = [fused(*(word >> shift << 16 for word in words)) for shift in (0, 16)]
    low, high = (torch.tensor(half).bfloat16().view(torch.uint16).numpy() for half in halves)
    return low.astype(np.uint32) | high.astype(np.uint32) << 16


def permuted(a, b, selector):
    both = a.astype(np.uint64) | b.astype(np.uint64) << 32
    picks = [int(selector[0]) >> 4 * place & 7 for place in range(4)]
    return sum((both >> 8 * pick & 255) << 8 * place for place, pick in enumerate(picks))


def logic(a, b, c, table):
    rows = [row for row in range(8) if int(table[0]) >> row & 1]
    return sum((a if r & 4 else ~a) & (b if r & 2 else ~b) & (c if r & 1 else ~c) for r in rows)


INSTRUCTIONS = {
    "fma.rn.f32": lambda *w: fused(*w).astype(np.float32).view(np.uint32),
    "fma.rn.sat.f32": lambda *w: (
        np.fmin(np.fmax(fused(*w), 0), 1).astype(np.float32).view(np.uint32)
    ),
    "fma.rn.bf16x2": in_pairs,
    "prmt.b32": permuted,
    "lop3.b32": logic,
    "mov.b32": lambda word: word,
}


def run_ptx(first, second):
    registers = {"$1": first.view(np.uint32), "$2": second.view(np.uint32)}
    for name, target, sources in re.findall(r"^([a-z]\S+) (\S+), (.*);", EXP2_PAIR.value, re.M):
        words = [
            registers[word] if word in registers else np.full(len(first), int(word[2:], 16), "u4")
            for word in sources.split(", ")
        ]
        registers[target] = INSTRUCTIONS[name](*words).astype(np.uint32)
    return [(registers["$0"] >> shift << 16).view(np.float32) for shift in (0, 16)]


# It keeps 7 bits of the fraction, so these reach each of its results several times.
SCORES = np.arange(-126, 127, 2**-10, dtype=np.float32)


def test_every_score_in_range():
    low, high = run_ptx(SCORES, SCORES[::-1].copy())
    errors = low / np.exp2(SCORES.astype(np.float64)) - 1
    assert np.array_equal(low, high[::-1])
    # Rounding alone leaves 0.16% and 0.4%.
    assert np.sqrt(np.mean(errors**2)) < 0.0035 and np.abs(errors).max() < 0.0105


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_what_is_out_of_range_forces_the_second_pass():
    scores = np.array([127, 1e30, np.inf, np.nan, -127, -1e30, -np.inf], np.float32)
    weights, _ = run_ptx(scores, scores)
    assert (weights[:4] > 1e27).all() and (weights[4:] < 1e-37).all() and (weights >= 0).all()


@triton.jit
def _apply(scores, out, COUNT: tl.constexpr):
    at = tl.program_id(0) * COUNT + tl.arange(0, COUNT)
    tl.store(out + at, exp2_in_bfloat16(tl.load(scores + at)).to(tl.float32))


@pytest.mark.kernel
def test_the_kernels_get_what_the_text_says(interpreter):
    """The twin in the interpreter, and the instructions themselves on a GPU."""
    scores = torch.tensor(SCORES, device=DEVICE)
    out = torch.empty_like(scores)
    _apply[(len(scores) // 1024,)](scores, out, 1024)
    expected = run_ptx(SCORES, SCORES)[0]
    # The twin rounds its products, so a score on a boundary may fall on the other side.
    assert (out.cpu().numpy() != expected).mean() < 0.03
    assert np.abs(out.cpu().numpy() / expected - 1).max() < 2**-6
