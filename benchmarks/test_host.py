"""What an evaluation spends beyond its rollouts: time for each example, and memory for depth."""

import timeit
import tracemalloc
from functools import partial

import torch

import imr_fast
from benchmarks.conftest import TIMES
from imr_fast.tasks.sources import load_data
from imr_fast.tasks.sudoku.task import Sudoku

EXAMPLES, DEPTH = 20_000, 2
MOST_SECONDS = 0.05e-3  # for each example, beyond the bare rollout


def test_the_host_keeps_up(race, capsys, tmp_path):
    """Evaluate rows in memory; and read them from a CSV file, and write the whole report.

    The pictures of a report cost the same for any number of examples. So the second way's target
    leaves out the time that it takes for one example, and the printed line gives both figures.
    """
    model = imr_fast.load("sudoku-small")
    pairs = load_data("sudoku", "test", 100).parts[0].batch(slice(None))
    x, target = (each.repeat(EXAMPLES // 100, 1) for each in pairs)
    digits = (torch.stack([x, target], 1) - Sudoku.blank).tolist()
    lines = [",".join("".join(map(str, grid)) for grid in pair) for pair in digits]
    for name, some in {"all.csv": lines, "one.csv": lines[:1]}.items():
        (tmp_path / name).write_text("\n".join(["question,answer", *some, ""]))

    @torch.no_grad()
    def roll_out():
        for some in x.split(128):
            model(some, depth=DEPTH)

    evaluate = partial(imr_fast.run_evaluation, model, depth=DEPTH)
    write = partial(evaluate, out=tmp_path / "out", overwrite=True)
    case = f"Host, {EXAMPLES:,} Sudoku at depth {DEPTH}, CPU"
    rivals = {"plain rollout": roll_out, "with files": partial(write, tmp_path / "all.csv")}
    work = partial(evaluate, (x, target))
    race(case, "in memory", work, EXAMPLES * DEPTH, rounds=2, rivals=rivals)
    bare, with_files, in_memory = TIMES[-3:]
    fixed = min(timeit.repeat(partial(write, tmp_path / "one.csv"), number=1, repeat=2))

    for row, spared in ((in_memory, 0), (with_files, fixed)):
        row["target"] = bare["best"] / (bare["best"] + spared + EXAMPLES * MOST_SECONDS)
        row["seconds_each"] = (row["best"] - bare["best"]) / EXAMPLES
        row["fixed_seconds"] = spared
    with capsys.disabled():
        print(
            f"\n{case}, for each example beyond the bare rollout: "
            f"{1000 * in_memory['seconds_each']:.3f} ms in memory, and "
            f"{1000 * with_files['seconds_each']:.3f} ms with files, of which "
            f"{1000 * fixed / EXAMPLES:.3f} ms is a fixed {fixed:.2f} s"
        )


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
