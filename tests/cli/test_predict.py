"""Answers for inputs without labels, from the command and from Python."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import imr_fast
from tests import outside

PUZZLE = "53..7....6..195....98....6.8...6...34..8.3..17...2...6.6....28....419..5....8..79"
ANSWER = "534678912672195348198342567859761423426853791713924856961537284287419635345286179"
DIGITS = np.array([[int(cell) for cell in PUZZLE.replace(".", "0")]])


@pytest.fixture(autouse=True)
def import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def swinging(**options):
    """Its state changes sign at every update, so each readout and burn-in has its own answers."""
    torch.manual_seed(0)
    layer = nn.Linear(4, 4)
    return imr_fast.ImR(
        lambda state, x: 0.2 * layer(x) - state,
        nn.Linear(4, 5),
        start=lambda x: x,
        **{"depth": 4, "grad_steps": 4, **options},
    )


def noisy():
    return imr_fast.ImR(
        lambda state, x: state + torch.randn_like(state),
        nn.Linear(4, 5),
        start=lambda x: x,
        depth=4,
    )


def inputs(count=40):
    return 3 * torch.randn(count, 4, generator=torch.Generator().manual_seed(1))


def predicted(command, checkpoint, factory, *flags):
    np.save("x.npy", inputs().numpy())
    files = "--data", "x.npy", "--out", "y.npy", "--overwrite"
    command(
        "predict",
        checkpoint,
        "--model",
        f"tests.cli.test_predict:{factory}",
        *files,
        "--depth",
        4,
        *flags,
    )
    return np.load("y.npy").tolist()


@pytest.mark.parametrize("trained", [{"readout": "last"}, {"burn_in": 1}])
def test_the_checkpoints_readout_and_burn_in_are_the_defaults(command, trained):
    data = inputs(), torch.arange(40) % 5
    options = {"steps": 1, "batch": 8, "evaluate": False, "out": "run", "validation_data": data}
    imr_fast.run_training(model=swinging(), data=data, **options, **trained)
    model = imr_fast.load("run", model=swinging())
    with torch.no_grad():
        out = model(inputs(), depth=4, burn_in=trained.get("burn_in", 0))
        plain = model(inputs(), depth=4, burn_in=0).mean_logits.argmax(-1).tolist()
    expected = (out.last_logits if "readout" in trained else out.mean_logits).argmax(-1).tolist()
    assert expected != plain
    assert predicted(command, "run", "swinging") == expected
    assert predicted(command, "run", "swinging", "--readout", "mean", "--burn-in", 0) == plain
    assert imr_fast.predict(model, inputs(), depth=4).tolist() == expected


def test_a_seed_repeats_the_answers_of_a_step_that_draws_noise(command):
    imr_fast.save(noisy(), "model")
    first, again, other = (predicted(command, "model", "noisy", "--seed", n) for n in (1, 1, 2))
    assert first == again != other
    model = imr_fast.load("model", model=noisy())
    state = torch.get_rng_state()
    assert imr_fast.predict(model, inputs(), depth=4, seed=1).tolist() == first
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("source", ["puzzle.txt", "puzzle.npy"])
def test_sudoku_in_digits_is_answered_in_digits(command, source):
    Path("puzzle.txt").write_text(PUZZLE)
    np.save("puzzle.npy", DIGITS)
    for out in ("y.csv", "y.npy", "y.jsonl"):
        command("predict", "sudoku-expert", "--data", source, "--out", out, "--depth", 16)
    with Path("y.csv").open() as file:
        assert "".join(list(csv.reader(file))[1][2:]) == ANSWER
    assert "".join(map(str, np.load("y.npy")[0])) == ANSWER
    assert "".join(map(str, json.loads(Path("y.jsonl").read_text())["answer"])) == ANSWER


def test_python_answers_in_the_form_of_its_inputs():
    model = imr_fast.load("sudoku-expert")
    expected = np.array([list(map(int, ANSWER))])
    with pytest.warns(RuntimeWarning, match="digits"):
        grids = imr_fast.predict(model, DIGITS.reshape(1, 9, 9), depth=16)
    assert isinstance(grids, np.ndarray) and grids.tolist() == expected.reshape(1, 9, 9).tolist()
    tokens = imr_fast.predict(model, torch.from_numpy(DIGITS + 1), depth=16)
    assert torch.equal(tokens, torch.from_numpy(expected + 1))


def test_the_answers_are_those_that_an_evaluation_scores_at_any_batch_size():
    model = imr_fast.load("sudoku-expert").double()
    x = torch.from_numpy(DIGITS + 1).repeat(5, 1)
    answers = imr_fast.predict(model, x, depth=1, seed=3, batch=2)
    assert len(answers.unique(dim=0)) > 1  # each has its own random start
    assert torch.equal(answers, imr_fast.predict(model, x, depth=1, seed=3))
    report = imr_fast.run_evaluation(model, (x, answers), task="classes", depth=1, seed=3)
    assert report["accuracy"]["mean"] == [1]


def test_a_model_in_train_mode_predicts_without_dropout_and_stays_in_train_mode():
    model = outside.module(dropout=0.9).train()
    x, _ = outside.running_maxima(6)
    answers = imr_fast.predict(model, x, depth=3)
    assert model.training
    assert torch.equal(answers, model.eval()(x, depth=3).mean_logits.argmax(-1))


def test_sequences_of_different_lengths_get_the_answers_that_they_have_alone():
    model = outside.module().eval()
    sequences = [
        outside.running_maxima(1, n, length)[0][0] for n, length in enumerate((5, 3, 5, 9))
    ]
    alone = [model(x[None], depth=3).mean_logits.argmax(-1)[0].tolist() for x in sequences]
    assert [answer.tolist() for answer in imr_fast.predict(model, sequences, depth=3)] == alone


def test_an_example_that_turns_non_finite_is_marked_with_a_warning():
    x = inputs(3)
    x[1] = 3e38
    model = imr_fast.ImR(lambda state, x: 4 * state, nn.Linear(4, 5), start=lambda x: x, depth=2)
    with pytest.warns(RuntimeWarning, match="1 examples turned non-finite"):
        answers = imr_fast.predict(model, x, depth=2)
    assert (answers == -1).tolist() == [False, True, False]


def test_a_model_of_an_own_task_needs_that_task():
    data = outside.differences(20)
    options = {"steps": 1, "batch": 8, "evaluate": False, "out": "run"}
    imr_fast.run_training(model=outside.Relaxation(), task=outside.Difference, data=data, **options)
    model = imr_fast.load("run", model=outside.Relaxation())
    with pytest.raises(ValueError, match="was trained on the task"):
        imr_fast.predict(model, data[0], depth=2)
    answers = imr_fast.predict(model, data[0], depth=2, task=outside.Difference)
    torch.testing.assert_close(answers, imr_fast.rollout(model, data[0], depth=2).mean_logits[:, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 0}, "depth"),
        ({"readout": "both"}, "readout"),
        ({"depth": 2, "burn_in": 2}, "burn_in"),
        ({"inputs": torch.zeros(3, 7)}, "does not fit"),
        ({"inputs": torch.zeros(0, 4)}, "examples"),
        ({"model": "sudoku-small"}, "imr_fast.load"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        imr_fast.predict(**{"model": swinging(), "inputs": inputs(), **options})


def test_an_arc_submission_has_two_attempts_for_each_question(command):
    pair = {"input": [[1, 2]], "output": [[2, 1]]}
    questions = [{"input": [[3, 4]]}, {"input": [[5], [6]]}]
    tasks = {
        name: {"train": [pair], "test": questions[:count]} for name, count in [("a", 2), ("b", 1)]
    }
    Path("challenges.json").write_text(json.dumps(tasks))
    sizes = {"width": 8, "heads": 2, "layers": 1, "low_updates": 1, "inner_multiple": 8}
    imr_fast.save(imr_fast.EqR(mixing="attention", cells=900, tokens=12, **sizes), "model")
    flags = "--depth", 1, "--out", "submission.json"
    command("predict", "model", "--data", "challenges.json", *flags)
    submission = json.loads(Path("submission.json").read_text())
    assert {name: len(answers) for name, answers in submission.items()} == {"a": 2, "b": 1}
    for answer in (*submission["a"], *submission["b"]):
        assert list(answer) == ["attempt_1", "attempt_2"]
        assert all(np.ndim(grid) == 2 for grid in answer.values())
    refused = command(
        "predict", "sudoku-small", "--data", "sudoku:count=1", *flags, "--overwrite", status=2
    )
    assert "a submission needs ARC" in refused
