import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import imr_fast
from imr_fast.core.model import Provenance, set_provenance
from imr_fast.evaluation.solve import solve_batch
from imr_fast.kernels import autotune, registry, select
from imr_fast.tasks.mazes import io as maze_io
from imr_fast.tasks.mazes import pictures
from imr_fast.tasks.mazes import task as mazes
from imr_fast.tasks.sources import load_data
from imr_fast.tasks.sudoku.task import Sudoku
from tests.helpers import outside_data, small_eqr

PUZZLE, ANSWER = (
    "".join(map(str, row[0].numpy() - 1))
    for row in load_data("sudoku", "test", 1).parts[0].batch([0])
)
MAZE = mazes.lattice_maze(9, True, "0")
TEXT, SOLVED = maze_io.to_text(MAZE), maze_io.to_text(MAZE, MAZE.path())


def solved(command, *arguments):
    return [json.loads(line) for line in command("solve", *arguments, "--json").splitlines()]


def test_a_string_a_file_and_standard_input(command, monkeypatch):
    expected = [{"puzzle": PUZZLE.replace("0", "."), "answer": ANSWER, "valid": True}]
    Path("puzzle.txt").write_text(PUZZLE, encoding="utf-16")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(PUZZLE.encode())))
    for source in ([PUZZLE], ["puzzle.txt"], []):
        assert solved(command, "sudoku-small", *source) == expected
    assert " ".join(ANSWER[:3]) + " | " in command("solve", "sudoku-small", PUZZLE)


def test_a_wrong_answer_is_never_shown_as_a_solution(command):
    arguments = [
        "sudoku-small",
        "12345678." + "." * 8 + "9" + "." * 63,
        "--depth",
        8,
    ]  # no solution
    assert not solved(command, *arguments)[0]["valid"]
    printed = command("solve", *arguments)
    assert "NOT solved" in printed and "|" not in printed


def picture(scale):
    image = mazes.to_image(MAZE).transpose(1, 2, 0) * 255
    return Image.fromarray(image).resize((round(24 * scale),) * 2, Image.Resampling.NEAREST)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.txt", lambda path: path.write_text(TEXT)),
        (
            "a.txt",
            lambda path: path.write_text(
                f"# my maze\n\n{SOLVED}\n".replace("\n", "\r\n"), "utf-16"
            ),
        ),
        ("a.txt", lambda path: path.write_text(TEXT.replace(" ", ".").lower())),
        ("a.png", lambda path: picture(1).save(path)),
        ("a.png", lambda path: picture(7).convert("P").save(path)),
        ("a.png", lambda path: picture(5.3).save(path)),
        ("a.npy", lambda path: np.save(path, mazes.to_image(MAZE)[None].astype(float))),
        ("a.npy", lambda path: np.save(path, np.asarray(picture(1)))),
        ("a.npy", lambda path: np.save(path, mazes.to_tokens(MAZE))),
        ("a.npy", lambda path: np.save(path, mazes.to_tokens(MAZE).reshape(1, -1))),
    ],
)
def test_every_form_of_a_maze(command, name, write):
    write(Path(name))
    assert solved(command, "dt-maze-small", name) == [
        {"puzzle": TEXT, "answer": SOLVED, "valid": True}
    ]


def test_drawing_a_maze(command):
    assert SOLVED in command("solve", "dt-maze-small", TEXT, "--picture", "answer.png")
    assert maze_io.to_text(pictures.from_file(Path("answer.png").read_bytes(), "")) == TEXT
    assert "not taken" in command(
        "solve", "dt-maze-small", TEXT, "--picture", "answer.png", status=2
    )


def test_a_token_model_takes_mazes_too(command):
    imr_fast.save(small_eqr("attention", cells=None), "model")
    (line,) = solved(command, "model", "#####\n#S G#\n#####", "--depth", 2)
    assert line["valid"] == (line["answer"] == "#####\n#SoG#\n#####")


@pytest.mark.parametrize(
    ("model", "source", "message"),
    [
        ("sudoku-small", "missing.txt", "missing.txt: no such file"),
        ("sudoku-small", PUZZLE[:80], "line 1: wrong length"),
        ("sudoku-small", "1..." * 1 + "." * 12, "16 cells, which this model does not solve"),
        ("sudoku-small", TEXT, "is a maze drawn in text"),
        ("dt-maze-small", PUZZLE, "which this model does not solve"),
        ("dt-maze-small", TEXT.replace("S", " "), "line 1: a maze needs exactly one start"),
        ("dt-maze-small", TEXT.replace("G", " "), "exactly one goal"),
        ("dt-maze-small", TEXT[:-1], "line 11: wrong length"),
        ("dt-maze-small", TEXT.replace(" ", "?", 1), "line 2: '?' is none of"),
        ("dt-maze-small", "pickled.npy", "pickled"),
        ("dt-maze-small", "huge.png", "longer than 8192"),
        ("dt-maze-small", "cut.png", "cannot be read"),
    ],
    ids=range(12),
)
def test_refusals(command, model, source, message):
    np.save("pickled.npy", np.array([{}]))
    Image.new("1", (9000, 2)).save("huge.png")
    picture(9).save("cut.png")
    Path("cut.png").write_bytes(Path("cut.png").read_bytes()[:100])
    assert message in command("solve", model, source, status=2)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("sudoku/sudoku-easy50.txt", 50),
        ("sudoku/sudoku-top95.txt", 95),
        ("sudoku/sudoku-hardest.txt", 11),
        ("sudoku/tdoku-test-puzzles.txt", 43),
        ("sudoku/example.sdk", 1),
        ("sudoku/kaggle.csv", 4),
        ("easy-to-hard/maze_data_test_9/inputs.npy", 50),
        ("maze-30x30-unique-100/test/all__inputs.npy", 100),
    ],
)
def test_real_files(command, name, count):
    model = "sudoku-small" if name.startswith("sudoku") else "dt-maze-small"
    assert len(solved(command, model, outside_data(name), "--depth", 1, "--restarts", 1)) == count


@pytest.mark.parametrize(
    ("model", "source", "depth", "least"),
    [
        ("sudoku-small", "sudoku:seed=7", 64, 0.95),
        ("sudoku-expert", "sudoku:minimal=1,seed=7", 64, 0.85),
        ("dt-maze-small", "dt-mazes:seed=7", 100, 0.99),
        pytest.param("dt-maze-small", "dt-mazes:size=19,seed=7", 200, 0.8, marks=pytest.mark.slow),
    ],
)
def test_the_bundled_models(model, source, depth, least):
    report = imr_fast.run_evaluation(imr_fast.load(model), source, limit=100, depth=depth)
    assert report["accuracy"]["mean"][-1] >= least


@pytest.mark.parametrize(
    ("name", "least"),
    [("sudoku-easy50.txt", 50), pytest.param("sudoku-top95.txt", 30, marks=pytest.mark.slow)],
)
def test_the_expert_on_norvigs_puzzles(command, name, least):
    answers = solved(command, "sudoku-expert", outside_data(f"sudoku/{name}"))
    assert sum(answer["valid"] for answer in answers) >= least


def test_restarts_side_by_side_solve_what_any_of_them_solves_alone():
    model, task = imr_fast.load("sudoku-expert"), Sudoku()
    x = load_data("sudoku:minimal=1", "test", 12).parts[0].batch(slice(None))[0]
    alone = [[a.valid for a in solve_batch(model, task, x, 8, range(n, n + 1))] for n in range(4)]
    together = [attempt.valid for attempt in solve_batch(model, task, x, 8, range(4))]
    assert together == list(map(any, zip(*alone, strict=True)))
    assert min(map(sum, alone)) < sum(together) < len(x)


@pytest.mark.parametrize(("model", "puzzle"), [("sudoku-expert", PUZZLE), ("dt-maze-small", TEXT)])
def test_one_puzzle_on_a_gpu_waits_for_no_check_of_the_kernels(command, monkeypatch, model, puzzle):
    monkeypatch.setattr(registry, "gpu_of", lambda _: registry.Gpu("stand-in", 90))
    monkeypatch.setattr(select, "obstacle", lambda *_: None)
    monkeypatch.setattr(autotune, "decide", lambda *_, **__: pytest.fail("it began a check"))
    Path("puzzle.txt").write_text(puzzle)
    flags = "--device", "cpu", "--precision", "float32"
    assert solved(command, model, "puzzle.txt", *flags)[0]["valid"]
    command("predict", model, "--data", "puzzle.txt", "--out", "y.npy", "--depth", 8, *flags)


def test_the_checkpoints_readout_and_burn_in_give_the_failed_attempt(command):
    model = imr_fast.load("sudoku-expert")
    for name, readout, burn_in in (("mean", "mean", 0), ("last", "last", 0), ("late", "mean", 5)):
        set_provenance(model, Provenance(readout=readout, burn_in=burn_in))
        imr_fast.save(model, name)
    impossible = "12345678." + "." * 8 + "9" + "." * 63

    def attempt(name, *flags):
        return solved(command, name, impossible, "--depth", 8, "--restarts", 1, *flags)[0]["answer"]

    assert attempt("last") == attempt("mean", "--readout", "last") != attempt("mean")
    assert attempt("late") == attempt("mean", "--burn-in", 5) != attempt("mean")


class Recall(nn.Module):
    """It knows one answer, and only the grid of that size."""

    def forward(self, state, x):
        tokens = torch.tensor([int(digit) + 1 for digit in ANSWER])
        return 0 * x + nn.functional.one_hot(tokens, 11)


def recalling():
    return imr_fast.ImR(
        Recall(), nn.Identity(), encode=nn.Embedding(11, 11), start=torch.zeros_like, depth=2
    )


def test_an_own_model_solves_too(command, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    imr_fast.save(recalling(), "model")
    own = "--model", "tests.cli.test_solve:recalling"
    assert solved(command, "model", PUZZLE, *own)[0]["answer"] == ANSWER
    assert "does not fit" in command("solve", "model", "1.3..4.22.4..3.1", *own, status=2)
