"""What an evaluation spends beyond its rollouts: time for each example, and memory for depth."""

import tracemalloc

import pytest
import torch

import imr_fast
from benchmarks.conftest import TIMES
from imr_fast.tasks.sources import load_data

EXAMPLES, DEPTH = 20_000, 2
MOST_SECONDS = 0.05e-3  # for each example, beyond the bare rollout


@pytest.mark.parametrize("writes", [False, True], ids=["in memory", "with files"])
def test_the_host_keeps_up(race, capsys, tmp_path, writes):
    """The bare rollout runs at the better of two batch sizes. The plots' fixed cost counts too."""
    model = imr_fast.load("sudoku-small")
    x, target = load_data("sudoku", "test", 200).parts[0].batch(slice(None))
    x, target = x.repeat(EXAMPLES // 200, 1), target.repeat(EXAMPLES // 200, 1)
    options = {"out": tmp_path, "pictures": False} if writes else {}

    def evaluate():
        assert imr_fast.run_evaluation(model, (x, target), depth=DEPTH, **options).rows

    @torch.no_grad()
    def roll_out(batch):
        for some in x.split(batch):
            model(some, depth=DEPTH)

    rivals = {f"plain rollout, batch {n}": lambda n=n: roll_out(n) for n in (100, 400)}
    case = f"Host, {EXAMPLES:,} Sudoku at depth {DEPTH}{', with files' * writes}, CPU"
    race(case, "run_evaluation", evaluate, EXAMPLES * DEPTH, rounds=2, rivals=rivals)

    rows = [row for row in TIMES if row["case"] == case]
    *bare, ours = rows
    fastest = min(row["best"] for row in bare)
    ours["target"] = fastest / (fastest + EXAMPLES * MOST_SECONDS)
    with capsys.disabled():
        beyond = 1000 * (ours["best"] - fastest) / EXAMPLES
        print(f"\n{case}: {beyond:.3f} ms for each example beyond the bare rollout")


def test_memory_goes_with_the_curves(record_memory):
    model = imr_fast.ImR(lambda state, x: state / 2 + x, torch.clone, start=torch.zeros_like)

    def peak(examples):
        data = torch.randn(examples, 2), torch.zeros(examples, dtype=torch.long)
        tracemalloc.start()
        imr_fast.run_evaluation(model, data, depth=20_000)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    one = peak(1)
    record_memory(
        "The host's arrays, 256 examples to depth 20,000", peak(256), one, "1 example", 1.2
    )
