from pathlib import Path

import pytest
import torch
import yaml
from markdown_it import MarkdownIt
from torch import nn

import imr_fast
from imr_fast.checkpoints.format import read_checkpoint, write_checkpoint
from tests import outside
from tests.helpers import TINY, flags, lively_dt, small_eqr

DATA = torch.randn(6, 3, generator=torch.Generator().manual_seed(0)), torch.arange(6) % 3


def closed_over(net):
    def helper(state):
        return net(state)

    return imr_fast.ImR(lambda s, x: helper(s + x), torch.clone, start=torch.zeros_like)


def test_modules_in_a_closure_are_in_eval_mode_and_in_the_hash():
    nets = [nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()) for _ in range(2)]
    first, again, other = (
        imr_fast.run_evaluation(closed_over(nets[n]), DATA, depth=3) for n in (0, 0, 1)
    )
    assert first["loss"] == again["loss"] and nets[0].training
    assert nets[0][1].num_batches_tracked == 0
    assert first["model_sha256"] == again["model_sha256"] != other["model_sha256"]


@pytest.mark.parametrize("options", [{}, {"early_stop": True, "window": 4, "restarts": 2}])
def test_a_masked_class_is_no_divergence(options):
    mask = torch.tensor([0, 0, -torch.inf])
    module = imr_fast.ImR(lambda s, x: x, lambda s: s + mask, start=torch.randn_like)
    x = DATA[0]
    report = imr_fast.run_evaluation(module, (x, x[:, :2].argmax(1)), depth=40, **options)
    assert (report["non_finite"], report["accuracy"]["mean"][-1]) == (0, 1)
    assert report["loss"]["mean"][-1] < 1 and report["stopped_examples"] == 6 * bool(options)
    assert module(x, depth=2).finite.all()


def test_an_example_with_no_target_is_neither_right_nor_wrong():
    module, (x, y) = imr_fast.ImR(lambda s, x: x, torch.clone, start=torch.clone), DATA
    y = torch.where(y == 0, -1, (x.argmax(1) + 1) % 3)
    report = imr_fast.run_evaluation(module, (x, y), depth=2, out="out")
    assert (report["examples"], report["unscored_examples"]) == (4, 2)
    assert report["accuracy"]["mean"] == [0, 0]
    with pytest.raises(ValueError, match="no target is scored"):
        imr_fast.run_evaluation(module, (x, -torch.ones_like(y)), depth=2)


def test_a_random_start_follows_the_seed_and_not_the_batch():
    module = imr_fast.ImR(lambda s, x: s, torch.clone, start=torch.randn_like)
    first, again, other = (
        imr_fast.run_evaluation(module, DATA, depth=1, **options)["loss"]["mean"]
        for options in ({}, {"batch": 4}, {"seed": 1})
    )
    assert first == pytest.approx(again) != other


def test_options_that_can_do_nothing_say_so():
    eqr, data = small_eqr(cells=16), {"data": TINY["data"], "limit": 1, "depth": 48}
    for option in ("halt", "early_stop"):
        with pytest.warns(UserWarning, match="can stop nothing by depth 48"):
            imr_fast.run_evaluation(eqr, **data, **{option: True})
    with pytest.warns(UserWarning, match="--restarts repeats one trajectory"):
        imr_fast.run_evaluation(lively_dt(4), "dt-mazes:size=3", limit=1, depth=1, restarts=2)
    (note,) = imr_fast.run_evaluation(eqr, **data, restarts=2, halt=True, halt_every=8)["notes"]
    assert "stability window reaches back to depth 1" in note
    assert not imr_fast.run_evaluation(eqr, **data, stability_window=9)["notes"]


def test_compare_pools_only_other_runs_of_one_experiment():
    model, options = small_eqr(cells=16), {"data": TINY["data"], "limit": 2, "depth": 2}
    first, again, seeded, noisy = (
        imr_fast.run_evaluation(model, **options, **more)
        for more in ({}, {"name": "again"}, {"seed": 1}, {"noise": 0.5})
    )
    double = imr_fast.run_evaluation(model.double(), **options, backend="reference")
    for other, message in ((again, "count twice"), (noisy, "noise"), (double, "precision")):
        with pytest.raises(ValueError, match=message):
            imr_fast.compare({"a": [first, seeded, other]})
    assert "The noise differs" in str(imr_fast.compare({"a": [first, seeded], "b": noisy}))


def test_labels_stay_text_in_markdown_and_on_the_terminal(command):
    label = "*a* _b_ [c](d) `e` <f> &amp; \\| ~~g~~ \x1b[2J"
    imr_fast.run_evaluation(
        small_eqr(cells=16), TINY["data"], limit=1, depth=1, out="r", pictures=False
    )
    assert "\x1b" not in command("compare", f"{label}:mean=r", "--out", "joined")
    assert "\x1b" not in command("compare", "\x1b]0;title\a", status=2)
    tokens = MarkdownIt("js-default").parse(Path("joined/comparison.md").read_text())
    parts = [part for token in tokens for part in token.children or ()]
    assert {part.type for part in parts} == {"text"}
    assert label.replace("\x1b", "\\x1b") in [part.content for part in parts]


def test_the_best_is_scored_again_on_new_validation_data():
    imr_fast.run_training(TINY, out="run")
    last = read_checkpoint(Path("run/last.safetensors"))
    last.run["best"]["score"] = [1.0, 0.0]  # as on data that was far easier
    write_checkpoint(
        Path("run/last.safetensors"), imr_fast.load("run"), sections=last.sections, run=last.run
    )
    assert imr_fast.run_training(resume=True, out="run", steps=8).best_step == 4
    other = "sudoku:size=4,seed=5"
    assert (
        imr_fast.run_training(resume=True, out="run", steps=12, validation_data=other).best_step
        == 12
    )


@pytest.mark.parametrize("arguments", [["--config", "my.yaml"], ["--preset", "quickstart"]])
def test_finetune_always_tunes_the_head_of_its_model(command, arguments):
    command("train", *flags(TINY), "--out", "other")
    Path("my.yaml").write_text(Path("other/settings.yaml").read_text())
    imr_fast.save(model := small_eqr(cells=16), "model")
    command("finetune", "model", *arguments, *flags(TINY), "--out", "run")
    tuned = imr_fast.load("run/last.safetensors").state_dict()
    assert [n for n, w in model.state_dict().items() if not torch.equal(w, tuned[n])] == ["head"]


def test_the_stored_sizes_are_the_models_own():
    imr_fast.save(small_eqr(cells=16), "model")
    notes, settings = [], TINY | {"init": "model", "out": "run", "block_lr_scale": 0.5}
    imr_fast.run_training(settings, progress=lambda *a: notes.append(a[3].get("note", "")))
    stored = yaml.safe_load(Path("run/settings.yaml").read_text())
    assert (stored["width"], stored["heads"]) == (20, 2)
    assert "--width, --inner: no effect" in "".join(notes)
    assert imr_fast.run_training(settings, resume=True, steps=5).settings.width == 20


def test_test_examples_that_were_trained_on_are_counted(command):
    (x, y), notes = outside.running_maxima(30), []
    run = imr_fast.run_training(
        model=outside.module(),
        data=(x[:20], y[:20]),
        validation_data=(x[25:], y[25:]),
        test_data=(x[17:25], y[17:25]),
        progress=lambda *a: notes.append(a[3].get("note", "")),
        steps=1,
        test_depth=1,
    )
    assert run.report["train_overlap"] == 3 and "3 of the 8 test examples" in notes[1]
    command("train", *flags(TINY), "--out", "run")
    evaluate = (
        "evaluate",
        "run",
        "--data",
        TINY["data"],
        "--depth",
        1,
        "--limit",
        4,
        "--no-pictures",
    )
    assert "4 of the 4 test examples overlap" in command(*evaluate, "--split", "train")
    assert "overlap" not in command(*evaluate)
