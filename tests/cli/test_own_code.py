"""A family and a task from outside the package, through the commands."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import imr_fast
from tests import outside
from tests.helpers import DT32

MODEL, TASK = ("--model", "tests.outside:Relaxation"), ("--task", "tests.outside:Difference")


@pytest.fixture(autouse=True)
def files(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("data").mkdir()
    for split, count in (("train", 500), ("test", 40)):
        x, y = outside.differences(count, seed=count)
        np.savez(f"data/{split}.npz", inputs=x, targets=y)


def test_train_save_evaluate_predict_and_compare(command):
    printed = command("train", *MODEL, *TASK, "--data", "data", "--steps", 200, "--out", "run")
    assert "Further figures" in printed and Path("run/eval/predictions.png").exists()
    again = "--depth", 128, "--seed", 1, "--out", "again"
    command("evaluate", "run", *MODEL, *TASK, "--data", "data", *again)
    report = json.loads(Path("again/report.json").read_text())
    assert report["accuracy"]["mean"][-1] > 0.9 and report["loss"]["mean"][-1] < 0.005
    assert report["task"] == TASK[1] and list(report["by_sign"]) == ["=minus", "plus"]
    with Path("again/examples.csv").open() as file:
        assert {row["group_sign"] for row in csv.DictReader(file)} == {"'=minus", "plus"}
    assert "By sign" in command("compare", "mine=run,again", "--out", "both")

    x, _ = outside.differences(7, seed=3)
    np.save("new.npy", x.double().numpy())
    command("predict", "run", *MODEL, *TASK, "--data", "new.npy", "--out", "y.npy", "--depth", 9)
    model = imr_fast.load("run", model=outside.Relaxation())
    truth = imr_fast.rollout(model, x, depth=9).mean_logits[:, 0]
    torch.testing.assert_close(torch.from_numpy(np.load("y.npy")), truth)
    command("finetune", "run", *MODEL, *TASK, "--data", "data", "--steps", 1, "--no-evaluate")


def test_a_module_in_the_working_folder_is_found(command):
    Path("mine_here.py").write_text("from tests.outside import Relaxation as build")
    flags = "--data", "data", "--steps", 1, "--no-evaluate"
    command("train", "--model", "mine_here:build", *TASK, *flags)
    assert "cannot be imported" in command("train", "--model", "mine_here:b", *flags, status=2)
    assert "gives a Difference" in command("train", "--model", TASK[1], *flags, status=2)


def test_no_file_causes_an_import(command):
    Path("trap.py").write_text("open('sprung', 'w')\nfrom tests.outside import *")
    flags = "--data", "data", "--steps", 1, "--no-evaluate"
    command(
        "train", "--model", "trap:Relaxation", "--task", "trap:Difference", *flags, "--out", "run"
    )
    Path("sprung").unlink()
    del sys.modules["trap"]

    config = "--config", "run/settings.yaml"
    for arguments, flag in [
        (("evaluate", "run", "--data", "data"), "--model"),
        (("evaluate", "run", "--data", "data", *MODEL), "--task"),
        (("predict", "run", "--data", "data", "--out", "y.npy"), "--model"),
        (("finetune", "run"), "--model"),
        (("solve", "run", "data"), "--model"),
        (("train", "--resume", "--out", "run", *TASK), "--model"),
        (("train", "--resume", "--out", "run", *MODEL), "--task"),
        (("train", *config, *TASK), "--model"),
        (("train", *config, *MODEL), "--task"),
        (("train", "--init", "run", "--data", "data"), "--model"),
    ]:
        assert f"{flag} package.module:" in command(*arguments, status=2)
    with pytest.raises(ValueError, match=r"Relaxation'.*model=\.\.\."):
        imr_fast.load("run")
    with pytest.raises(ValueError, match=r"model=\.\.\."):
        imr_fast.run_training("run/settings.yaml", task=outside.Difference)
    assert not Path("sprung").exists() and "trap" not in sys.modules


def answers_in(name):
    return [json.loads(line)["answer"] for line in Path(name).read_text().splitlines()]


def test_predict_needs_no_labels(command):
    command("data", "export", "dt-mazes:count=3", "--out", "mazes")
    truth = np.load("mazes/maze_data_test_9/solutions.npy")
    Path("mazes/maze_data_test_9/solutions.npy").unlink()
    for out in ("y.npy", "y.jsonl", "y.csv"):
        command("predict", DT32, "--data", "mazes", "--out", out, "--depth", 60)
    assert np.load("y.npy").tolist() == answers_in("y.jsonl") == truth.tolist()
    assert (
        np.loadtxt("y.csv", delimiter=",", skiprows=1)[:, 2:].tolist()
        == truth.reshape(3, -1).tolist()
    )

    flags = "--data", "ood-mazes:9,19", "--limit", 1, "--depth", 1
    for out, message in [
        ("y.npy", "exists"),
        ("z.npy", "differ in size"),
        ("z.xls", "must end in"),
    ]:
        assert message in command("predict", DT32, *flags, "--out", out, status=2)


def test_predict_reads_puzzle_files_and_marks_what_diverged(command):
    puzzle = "53..7....6..195....98....6.8...6...34..8.3..17...2...6.6....28....419..5....8..79"
    Path("p.txt").write_text(puzzle)
    command("predict", "sudoku-small", "--data", "p.txt", "--out", "y.jsonl", "--depth", 128)
    assert answers_in("y.jsonl")[0].startswith("534678912")

    model = imr_fast.load("sudoku-small")
    model.embedding.data.fill_(1e38)
    imr_fast.save(model, "broken")
    flags = "--data", "p.txt", "--out", "y.jsonl", "--depth", 2, "--overwrite"
    assert "no answer" in command("predict", "broken", *flags) and answers_in("y.jsonl") == [None]
