"""An embedding for each puzzle, HRM and prefix sums: their data, training and evaluation."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import imr_fast
from imr_fast.kernels import FallbackWarning
from imr_fast.tasks.arc import Augmentation
from imr_fast.tasks.sources import load_data
from tests.helpers import FIXTURES, flags, python
from tests.training.runs import last

SMALL = {"width": 16, "inner": 32, "mixing": "attention", "heads": 2, "prefix": 1, "layers": 1}
SMALL |= {"low_updates": 1, "depth": 2, "grad_steps": 1, "outer_steps": 2, "batch": 16}
SMALL |= {"lr": 1e-2, "prefix_lr": 1e-2, "warmup": 2, "noise": 0.0, "test_depth": 4}
SMALL |= {"stability_window": 2, "device": "cpu", "evaluate": False, "decay_steps": 1500}
TURNS = [np.array, np.rot90, lambda g: np.rot90(g, 2), lambda g: np.rot90(g, 3), np.fliplr]
TURNS += [np.flipud, np.transpose, lambda g: np.fliplr(np.rot90(g))]


def write_set(folder, groups, name="all", **facts):
    """A group is a list of puzzles, and a puzzle is (identifier, inputs, labels)."""
    puzzles = [puzzle for group in groups for puzzle in group]
    arrays = {
        "puzzle_identifiers": [puzzle[0] for puzzle in puzzles],
        "inputs": np.concatenate([puzzle[1] for puzzle in puzzles]),
        "labels": np.concatenate([puzzle[2] for puzzle in puzzles]),
        "puzzle_indices": np.cumsum([0] + [len(puzzle[1]) for puzzle in puzzles]),
        "group_indices": np.cumsum([0, *map(len, groups)]),
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    for kind, values in arrays.items():
        np.save(f"{folder}/{name}__{kind}.npy", np.asarray(values, np.int32))
    Path(folder, "dataset.json").write_text(json.dumps({"sets": [name], **facts}))


def shifts(identifier, count, rng):
    """The answer is the input shifted by the identifier, which nothing else gives away."""
    x = rng.integers(1, 5, (count, 4))
    return identifier, x, (x - 1 + identifier) % 4 + 1


@pytest.fixture
def toy():
    rng = np.random.default_rng(0)
    for split, count in (("train", 60), ("test", 10)):
        groups = [[shifts(identifier, count, rng)] for identifier in (1, 2, 3)]
        write_set(f"toy/{split}", groups, vocab_size=5, num_puzzle_identifiers=6)
    return SMALL | {"data": "toy", "model": "trm"}


def sections(folder):
    return last(folder).sections


@pytest.mark.parametrize("family", ["trm", "hrm"])
def test_it_learns_what_only_the_identifier_tells_and_resumes(toy, family, command):
    settings = toy | {"model": family, "steps": 300, "evaluate": True}
    run = imr_fast.run_training(settings, out="whole")
    assert run.report["accuracy"]["mean"][-1] >= 0.9
    assert run.model.prefix.any(1).tolist() == [False, True, True, True, False, False]
    imr_fast.run_training(settings, out="parts", steps=141, evaluate=False)
    imr_fast.run_training(out="parts", resume=True, steps=300)
    torch.testing.assert_close(sections("parts"), sections("whole"), rtol=0, atol=0)
    command("predict", "whole", "--data", "toy", "--depth", 4, "--out", "answers.npy")
    assert (np.load("answers.npy") == np.load("toy/test/all__labels.npy")).all(1).mean() >= 0.9


def test_one_update_is_sign_sgd_on_the_batchs_rows_alone():
    sizes = {"width": 8, "layers": 1, "cells": 4, "inner_multiple": 8, "low_updates": 1}
    model = imr_fast.EqR(tokens=5, prefix=2, prefix_size=12, puzzles=5, stored_start=True, **sizes)
    with torch.no_grad():
        before = model.double().eval().prefix.normal_().clone()
    x, y = (torch.randint(5, (4, 4)), torch.tensor([3, 1, 3, 3])), torch.randint(5, (4, 4))
    logits = model(x, depth=2, grad_steps=1).mean_logits
    torch.nn.functional.cross_entropy(logits.transpose(1, 2), y).backward()
    wanted = before.clone()
    wanted[[1, 3]] = (before * (1 - 0.1 * 0.5) - 0.1 * model.prefix.grad.sign())[[1, 3]]
    settings = {"steps": 1, "batch": 4, "micro_batch": 3, "depth": 2, "grad_steps": 1, "warmup": 1}
    settings |= {"prefix_lr": 0.1, "weight_decay": 0.5, "halt_weight": 0, "precision": "float64"}
    settings["decay_steps"] = None
    data = {"data": (x, y), "validation_data": (x, y), "device": "cpu", "evaluate": False}
    imr_fast.run_training(settings | data, model=model, out="run")
    torch.testing.assert_close(sections("run")["model"]["prefix"], wanted)


def test_the_table_trains_within_a_graph(toy, graphed):
    settings = toy | {"steps": 8, "backend": "reference", "device": graphed.device, "lean": True}
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        imr_fast.run_training(settings, out="graph")
    imr_fast.run_training(settings, out="eager", cuda_graph=False)
    assert graphed.replays
    torch.testing.assert_close(sections("graph"), sections("eager"))


@pytest.mark.slow
def test_two_processes_train_the_same_table(toy):
    settings = toy | {"steps": 6, "batch": 5, "precision": "float64"}
    python("-m", "imr_fast.train", *flags(settings), "--out", "two", processes=2)
    imr_fast.run_training(settings, out="one")
    torch.testing.assert_close(sections("two")["model"], sections("one")["model"])


def test_heads_early_stopping_and_exponents_take_identifiers_too(toy, command):
    imr_fast.run_training(toy, steps=2, out="base")
    small = {"steps": 2, "batch": 4, "depth": 3, "burn_in": 1, "validation_depth": 3}
    command("finetune", "base", *flags(small), "--test-depth=3", "--readouts", "mean", "last")
    model = imr_fast.load("base")
    plain = imr_fast.run_evaluation(model, "toy", depth=12, lyapunov=True)
    early = imr_fast.run_evaluation(model, "toy", depth=12, window=2, batch=7, early_stop=True)
    assert plain["cell_accuracy"]["mean"][:5] == pytest.approx(early["cell_accuracy"]["mean"][:5])
    assert all(np.isfinite(row.lyapunov) for row in plain.rows)


def test_a_model_without_a_table_says_that_it_leaves_the_identifiers(toy):
    run = imr_fast.run_training(toy, model="eqr", steps=1, evaluate=True)
    assert any("6 puzzle identifiers are not used" in note for note in run.report["notes"])


def test_an_identifier_beyond_the_table_is_refused(toy):
    model = imr_fast.EqR(tokens=5, cells=4, width=8, layers=1, puzzles=3)
    with pytest.raises(ValueError, match="6 puzzle identifiers, and the model's table has 3 rows"):
        imr_fast.run_evaluation(model, "toy", depth=2)


def test_every_set_is_read_reported_and_exported(command):
    rng, facts = np.random.default_rng(0), {"vocab_size": 5, "sets": ["easy", "hard"]}
    easy, hard = [[shifts(1, 2, rng), shifts(2, 1, rng)]], [[shifts(3, 4, rng)]]
    write_set("sets/test", easy, "easy", **facts)
    write_set("sets/test", hard, "hard", **facts)
    model = imr_fast.EqR(tokens=5, cells=4, width=8, layers=1, puzzles=4)
    command("data", "export", "sets", "--out", "copy")
    for folder in ("sets", "copy"):
        (part,) = load_data(folder, "test").for_model(model).parts
        (x, identifiers), _ = part.batch(np.array([6, 0, 2]))
        assert identifiers.tolist() == [3, 1, 2] and x[0].tolist() == hard[0][0][1][3].tolist()
        report = imr_fast.run_evaluation(model, folder, depth=2)
        assert {k: v["examples"] for k, v in report["by_set"].items()} == {"easy": 3, "hard": 4}


def on_canvas(grid, corner=0):
    canvas, (height, width) = np.zeros((6, 6), int), grid.shape
    canvas[corner : corner + height + 1, corner : corner + width + 1] = 1
    canvas[corner : corner + height, corner : corner + width] = grid + 2
    return canvas[:5, :5].flatten()


@pytest.mark.parametrize("turn", range(8))
@pytest.mark.parametrize("mark", ["|||", "_"])
def test_an_augmentation_is_undone(turn, mark):
    grid, colours = np.arange(6).reshape(2, 3), np.array([0, 3, 1, 2, 9, 4, 5, 6, 7, 8])
    change = Augmentation.named(mark.join(["a_b", f"t{turn}", "".join(map(str, colours))]))
    tokens = on_canvas(TURNS[turn](colours[grid]), corner=turn % 3)
    assert change.puzzle == "a_b" and np.array_equal(change.undone(tokens, tokens), grid)


def test_pass_at_k_counts_votes_for_each_readout():
    right, wrong, other = (np.array([[n, 1, 2]]) for n in (3, 4, 5))
    # For each puzzle and each of its questions: what its four augmentations answer.
    votes = {
        "a": [[right, right, right, wrong], [wrong, wrong, right, wrong]],
        "b": [[wrong, other, other, wrong]],
    }
    names, groups, answers = ["<blank>"], [], {}
    for puzzle, questions in votes.items():
        groups.append([])
        for turn in range(4):
            names.append(f"{puzzle}|||t{turn}|||0123456789" if turn else puzzle)
            inputs = [np.array([[len(groups), n], [6, 7]]) for n in range(len(questions))]
            x = [on_canvas(TURNS[turn](grid)) for grid in inputs]
            groups[-1].append((len(names) - 1, x, [on_canvas(TURNS[turn](right))] * len(x)))
            for tokens, given in zip(x, questions, strict=True):
                answers[tuple(tokens)] = [on_canvas(TURNS[turn](g)) for g in (given[turn], right)]
    write_set("arc/test", groups, vocab_size=12)
    Path("arc/identifiers.json").write_text(json.dumps(names))

    def encode(x):
        found = torch.tensor(np.array([answers[tuple(row)] for row in x.tolist()]))
        return torch.nn.functional.one_hot(found, 12).float()

    # The first state outweighs the others in the mean, and the later ones are all right.
    model = imr_fast.ImR(
        lambda state, x: (state[0] + 1, torch.where(state[0] == 0, 9 * x[:, 0], x[:, 1])),
        lambda state: state[1],
        start=lambda x: (x[:, 0, :1, :1] * 0, x[:, 0]),
        encode=encode,
    )
    report = imr_fast.run_evaluation(model, "arc", depth=3, out="out", pictures=False)
    assert report["pass@1"] == {"mean": 0.25, "last": 1.0}
    assert report["pass@2"] == {"mean": 0.5, "last": 1.0}
    assert "pass@2" in Path("out/report.html").read_text()
    Path("arc/identifiers.json").unlink()
    with pytest.raises(ValueError, match=r"identifiers\.json"):
        imr_fast.run_evaluation(model, "arc", depth=3, vote=True)


def test_prefix_sums_train_on_short_sequences_and_are_tested_on_long_ones(command):
    x, y = load_data("prefix-sums:bits=9", "train", 20).parts[0].batch(slice(None))
    assert torch.equal((x[:, 0] + 0.5).cumsum(1) % 2, y.float())
    sizes = {"width": 8, "depth": 3, "steps": 2, "batch": 4, "train_examples": 20, "test_depth": 3}
    sizes |= {"validation_examples": 4, "test_examples": 3, "group_norm": True}
    command("train", "--preset", "prefix-sums", *flags(sizes), "--out", "run")
    report = json.loads(Path("run/eval/report.json").read_text())
    assert list(report["by_size"]) == ["32", "64", "512"] and report["valid"]
    config = imr_fast.load("run").config
    assert config.dimensions == 1 and config.group_norm
    del sizes["width"], sizes["group_norm"]
    command("finetune", "run", *flags(sizes), "--burn-in=0", "--validation-depth=3", "--out=tuned")


def named_folder(folder, names):
    rng = np.random.default_rng(0)
    groups = [[shifts(identifier, 4, rng)] for identifier in range(1, len(names))]
    for split in ("train", "test"):
        write_set(f"{folder}/{split}", groups, vocab_size=5, num_puzzle_identifiers=len(names))
    Path(folder, "identifiers.json").write_text(json.dumps(list(names)))
    return folder


@pytest.mark.parametrize("names", ["_abcde", "_a", "_bca"])
def test_training_on_other_puzzles_starts_from_the_tables_mean(names):
    notes, settings = [], SMALL | {"model": "trm", "steps": 3}
    old = imr_fast.run_training(settings, data=named_folder("old", "_abc"), out="base").model
    settings |= {"init": "base", "steps": 0, "progress": lambda *a: notes.append(a[3].get("note"))}
    same = imr_fast.run_training(**settings, data="old").model
    assert torch.equal(same.prefix, old.prefix) and "new table" not in str(notes)

    run = imr_fast.run_training(**settings, data=named_folder("new", names))
    torch.testing.assert_close(run.model.prefix, old.prefix.mean(0).expand(len(names), -1))
    assert f"new table of {len(names)} rows" in str(notes)
    assert imr_fast.run_training(resume=True, out=run.folder, steps=1).step == 1
    imr_fast.run_evaluation(imr_fast.load(run.folder), "new", depth=1)
    with pytest.raises(ValueError, match="another one's embedding"):
        imr_fast.run_evaluation(imr_fast.load(run.folder), "old", depth=1)
    with pytest.raises(ValueError, match="another one's embedding"):
        imr_fast.run_training(**settings, data="new", method="finetune")


def test_an_upstream_run_goes_on_with_new_arc_puzzles(command):
    case = FIXTURES / "runs" / "arc-new-puzzles"
    arguments = "--preset", "arc-trm", "--init", case / "run", "--data", case / "data"
    small = {"steps": 1, "batch": 2, "evaluate": False, "validation_depth": 1, "out": "run"}
    command("train", *arguments, *flags(small))
    row, table = np.load(case / "expected-row.npy"), imr_fast.load("run").prefix.detach().numpy()
    assert len(table) == 17 and np.allclose(table, row, atol=1e-5)
