"""A command replaces only what it wrote, and checks what it can before its first update."""

import contextlib
import json
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

import imr_fast
from imr_fast.checkpoints.format import read_checkpoint
from imr_fast.training.trainer import Trainer
from tests.helpers import DT32, flags, small_eqr
from tests.training.runs import TINY, assert_same_run, during_update, last

EVALUATE = ("--data", "sudoku:size=4", "--limit", 2, "--depth", 2, "--no-pictures")


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("imr_fast.reports.plots.accuracy_plots", lambda _: {})
    monkeypatch.setattr("imr_fast.evaluation.pca.choose_example", lambda *_: None)


def contents(*folders):
    return {p: p.read_bytes() for f in folders for p in Path(f).rglob("*") if p.is_file()}


def write(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)


USERS = dict.fromkeys(
    ["run/notes.txt", "run/eval/notes.txt", "run/eval/accuracy-mine.png", "run/.mine.partial"], b"x"
) | {"run/tensorboard/mine": b"x", "run/eval/progress-notes.json": b"{}"}


@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_commands_in_one_folder(monkeypatch, seed):
    """Each command may be stopped at any of its writes or updates, politely or not."""
    rng, left, how = random.Random(seed), 0, None
    write(USERS)

    def tripwire(real):
        def call(*arguments, **options):
            nonlocal left
            if (left := left - 1) == 0:
                if how == "dies":
                    raise SystemError
                signal.raise_signal(how)
            return real(*arguments, **options)

        return call

    monkeypatch.setattr(Path, "replace", tripwire(Path.replace))
    monkeypatch.setattr(Trainer, "train_step", tripwire(Trainer.train_step))
    settings, best = TINY | {"out": "run", "evaluate": True, "validate_every": 2}, None
    for turn in range(25):
        action = rng.choice(["train", "resume", "overwrite", "evaluate", "evaluate over", "own"])
        left, how = rng.choice([0, rng.randint(1, 14)]), rng.choice(["dies", signal.SIGINT])
        with contextlib.suppress(ValueError, SystemError, KeyboardInterrupt):
            if action == "resume":
                imr_fast.run_training(resume=True, out="run", steps=4 + turn // 4)
            elif action.startswith("evaluate"):
                options = {"limit": 2, "depth": 2 + turn % 2, "overwrite": "over" in action}
                imr_fast.run_evaluation(
                    imr_fast.load("run"), TINY["data"], out="run/eval", **options
                )
            else:
                init = {"init": "run"} if action == "own" else {}
                imr_fast.run_training(settings | init, seed=turn, overwrite=action != "train")
        assert all(Path(name).read_bytes() == data for name, data in USERS.items())
        before, path = best, Path("run/best.safetensors")
        if before is not None or path.exists():
            best = read_checkpoint(path).run
            run, earlier = best, before or best
            if run["settings"]["seed"] != earlier["settings"]["seed"]:
                # Only a run that was asked to replace it, now or before its interruption.
                assert action in ("overwrite", "resume") and run["settings"]["init"] is None
            else:
                assert run["best"]["score"] >= earlier["best"]["score"]
    left = 0
    assert imr_fast.run_training(resume=True, out="run", steps=12).report["examples"] == 5


def test_overwriting_keeps_the_old_run_until_the_new_one_has_saved(monkeypatch):
    imr_fast.run_training(TINY, out="run", evaluate=True)
    before = contents("run")
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="nothing was saved"):
        during_update(patch, 3, lambda trainer: trainer.model.head.data.fill_(torch.nan))
        imr_fast.run_training(TINY, out="run", overwrite=True, seed=1)
    assert contents("run").items() >= before.items()
    for out in ("run", "alone"):
        imr_fast.run_training(TINY, out=out, overwrite=True, seed=1)
    assert_same_run("run", "alone")
    assert [p.name for p in sorted(contents("run"))] == [p.name for p in sorted(contents("alone"))]


def test_no_input_and_no_file_of_the_users_is_replaced(command):
    command("train", *flags(TINY), "--out", "run")
    command("evaluate", "run", *EVALUATE, "--out", "report")
    command("data", "export", "sudoku:size=4,count=2", "--out", "data")
    shutil.copy("run/best.safetensors", "model.npy")
    pair = "1.3..4.22.4..3.1,1234341221434321"
    write({"a/examples.csv": pair.encode(), "b/settings.yaml": json.dumps(TINY).encode()})
    write({"c/comparison.md": b"# Mine", "d/report.json": b'{"format": 1}'})
    before, predict = contents("."), ("--data", "data", "--depth", 1, "--overwrite", "--out")
    for arguments in (
        ("evaluate", "run", "--data", "a/examples.csv", "--out", "a"),
        ("evaluate", "run", *EVALUATE, "--out", "d", "--overwrite"),
        ("train", "--config", "b/settings.yaml", "--out", "b", "--overwrite"),
        ("train", *flags(TINY), "--init", "run/best.safetensors", "--out", "run", "--overwrite"),
        ("finetune", "run", *flags(TINY), "--out", "run/.", "--overwrite"),
        ("compare", "report", "--out", "c"),
        ("predict", "run", *predict, "data/test/all__inputs.npy"),
        ("predict", "model.npy", *predict, "model.npy"),
    ):
        command(*arguments, status=2)
        assert contents(".") == before, arguments


def test_resuming_with_no_last_checkpoint_keeps_the_best(command):
    command("train", *flags(TINY), "--out", "run")
    Path("run/last.safetensors").unlink()
    assert "would replace best" in command("train", "--resume", "--out", "run", status=2)


def test_a_busy_folder_is_refused(command):
    def second(*_):
        again = (
            ("train", "--resume"),
            ("evaluate", DT32, "--data", "dt-mazes:count=1", "--depth", 1),
        )
        said.extend(command(*arguments, "--out", "run", status=2) for arguments in again)

    said = []
    imr_fast.run_training(TINY, out="run", steps=1, progress=second)
    assert said and all("is in use" in message for message in said)
    command("train", "--resume", "--out", "run")


@pytest.mark.parametrize("source", ["ood-mazes:9", "sudoku:size=6", "sudoku:sise=4", "bad.csv"])
def test_the_test_data_is_checked_before_the_first_update(command, source):
    Path("bad.csv").write_text("1.3..4.22.4..3.1\n")
    command("train", *flags(TINY | {"evaluate": True, "test_data": source}), status=2)
    assert not Path("runs").exists()


@pytest.mark.parametrize("again", [{}, {"overwrite": True}])
def test_an_interrupted_overwrite_goes_on(again):
    def interrupt(done, total):
        seen.append(done)
        if len(seen) == 3:
            raise KeyboardInterrupt

    model, seen, options = small_eqr(cells=16), [], {"limit": 4, "batch": 1, "out": "out"}
    imr_fast.run_evaluation(model, TINY["data"], depth=1, **options)
    options |= {"depth": 2, "progress": interrupt}
    with pytest.raises(KeyboardInterrupt):
        imr_fast.run_evaluation(model, TINY["data"], overwrite=True, **options)
    assert imr_fast.run_evaluation(model, TINY["data"], **options | again)["examples"] == 4
    assert seen == [2, 4, 6, 6, 8]


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGHUP, signal.SIGQUIT])
def test_further_signals_save_unless_they_are_ignored(command, monkeypatch, number):
    def send(_):
        assert signal.getsignal(number) != signal.SIG_DFL
        signal.raise_signal(number)

    during_update(monkeypatch, 2, send)
    earlier = signal.signal(number, signal.SIG_DFL)
    try:
        command("train", *flags(TINY), "--out", "run", status=128 + number)
        assert last("run").run["step"] == 2
        signal.signal(number, signal.SIG_IGN)
        command("train", *flags(TINY), "--out", "under nohup")
    finally:
        signal.signal(number, earlier)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("device: [0, 1]", "device must be text"),
        ("out: 5\nresume: true", "out must be text"),
        ("device: meta", "computes nothing"),
        ("device: cuda:99", "cannot be used"),
        ("batch: 1000000000", "batch must be from 1 to 1,048,576"),
        ("width: 100000", "width must be from 1 to 65,536"),
        ("width: 65536\ninner: null\nlayers: 99\nmixing: attention", "GB"),
        ("batch: 1000000\nwidth: 256\nprefix: 999", "GB"),
        ("train_examples: 1000000000", "10,000,000"),
        ("data: dt-mazes:size=2047\ntrain_examples: 1000", "cells"),
    ],
)
def test_clear_refusals(command, text, message):
    named = {line.split(":")[0] for line in text.splitlines()}
    usual = "".join(f"{k}: {v}\n" for k, v in TINY.items() if k not in named)
    Path("my.yaml").write_text(usual + text)
    assert message in command("train", "--config", "my.yaml", status=2)
    assert not Path("runs").exists()


def test_a_damaged_log(command):
    command("train", *flags(TINY), "--out", "run")
    good = Path("run/metrics.jsonl").read_bytes()
    Path("run/metrics.jsonl").write_bytes(b"\xff\xfe\0\n" + good)
    assert "line 1: is damaged" in command("train", "--resume", "--out", "run", status=2)
    Path("run/metrics.jsonl").write_bytes(good + b'{"format": 1, "st\xff')
    command("train", "--resume", "--out", "run")
    assert Path("run/metrics.jsonl").read_bytes() == good


def test_each_run_has_its_own_wandb_id(monkeypatch):
    Path("wandb.py").write_text(
        "ids = []\nclass init:\n def __init__(self, id, **_): ids.append(id)\n"
        " def finish(self): pass\n def log(self, *_, **__): pass"
    )
    monkeypatch.syspath_prepend(".")
    for start in ({}, {"resume": True}, {"overwrite": True}):
        imr_fast.run_training(TINY | start, out="run", wandb="project", steps=1)
    first, resumed, replaced = sys.modules.pop("wandb").ids
    assert first == resumed != replaced
