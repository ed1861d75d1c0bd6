"""What an evaluation spends beyond its rollouts: time for each example, and memory for depth."""

import timeit
import tracemalloc
from functools import partial

import pytest
import torch

import imr_fast
from benchmarks.conftest import TIMES
from imr_fast.tasks.sources import load_data

EXAMPLES, DEPTH = 20_000, 2
MOST_SECONDS = 0.05e-3  # for each example, beyond the bare rollout


@pytest.mark.parametrize("writes", [False, True], ids=["in memory", "with files"])
def test_the_host_keeps_up(race, capsys, tmp_path, writes):
    """The bare rollout runs at the better of two batch sizes.

    What an evaluation of one example costs, mostly for drawing its plots, is not spread over all.
    """
    model = imr_fast.load("sudoku-small")
    x, target = load_data("sudoku", "test", 200).parts[0].batch(slice(None))
    data = x.repeat(EXAMPLES // 200, 1), target.repeat(EXAMPLES // 200, 1)
    options = {"out": tmp_path, "overwrite": True, "pictures": False} if writes else {}
    evaluate = partial(imr_fast.run_evaluation, model, data, depth=DEPTH, **options)

    @torch.no_grad()
    def roll_out(batch):
        for some in data[0].split(batch):
            model(some, depth=DEPTH)

    case = f"Host, {EXAMPLES:,} Sudoku at depth {DEPTH}{', with files' * writes}, CPU"
    rivals = {f"plain rollout, batch {size}": partial(roll_out, size) for size in (100, 400)}
    race(case, "run_evaluation", evaluate, EXAMPLES * DEPTH, rounds=2, rivals=rivals)
    fixed = min(timeit.repeat(partial(evaluate, limit=1), number=1, repeat=3))

    *bare, ours = (row for row in TIMES if row["case"] == case)
    fastest = min(row["best"] for row in bare)
    ours["target"] = fastest / (fastest + fixed + EXAMPLES * MOST_SECONDS)
    each = 1000 * (ours["best"] - fastest - fixed) / EXAMPLES
    with capsys.disabled():
        print(f"\n{case}: beyond the bare rollout, {fixed:.2f} s and {each:.3f} ms an example")


def test_memory_goes_with_the_curves(record_memory):
    model = imr_fast.ImR(lambda state, x: state / 2 + x, torch.clone, start=torch.zeros_like)

    def peak(examples, depth):
        data = torch.randn(examples, 2), torch.zeros(examples, dtype=torch.long)
        tracemalloc.start()
        imr_fast.run_evaluation(model, data, depth=depth)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    one, many = (peak(examples, 20_000) - peak(examples, 10_000) for examples in (1, 256))
    case = "The host's arrays for 10,000 further depths, 256 examples"
    record_memory(case, many, one, "1 example", 1.2)
