"""The field's own files open by what they mean, through the commands and `run_evaluation`."""

import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import imr_fast
from tests.helpers import FIXTURES, TINY, flags

FILES = FIXTURES / "files"
DIGITS = FILES / "sudoku-digit-arrays"
MAZES = FILES / "maze-text"


def pairs_of(path):
    return list(csv.reader(path.read_text().splitlines()))[1:]


def digits(grids):
    return np.array([list(map(int, grid.replace(".", "0"))) for grid in grids])


PAIRS = pairs_of(DIGITS / "expected.csv")
PUZZLES, ANSWERS = (digits(column) for column in zip(*PAIRS, strict=True))


def solved(command, model, source, *more):
    printed = command("solve", model, source, "--json", *more)
    return [json.loads(line) for line in printed.splitlines()]


def exported(command, source, split="test"):
    shutil.rmtree("out", ignore_errors=True)
    command("data", "export", source, "--out", "out")
    return [np.load(f"out/{split}/all__{kind}.npy") for kind in ("inputs", "labels")]


def figures(model, data, depth):
    report = imr_fast.run_evaluation(model, data, depth=depth)
    return [report[key] for key in ("examples", "accuracy", "cell_accuracy", "loss")]


def test_a_date_beside_the_puzzles_is_no_puzzle(command):
    expected = pairs_of(FILES / "json-with-date/expected.csv")
    found = solved(command, "sudoku-small", FILES / "json-with-date/set.json", "--depth", 1)
    assert [line["puzzle"].replace(".", "0") for line in found] == [p for p, _ in expected]
    assert np.array_equal(
        exported(command, FILES / "json-with-date/set.json")[1] - 1, digits(a for _, a in expected)
    )


def test_the_column_whose_content_fits_holds_the_answers(command):
    rows = pairs_of(FILES / "label-column/set.csv")
    inputs, labels = exported(command, FILES / "label-column/set.csv")
    assert np.array_equal(inputs - 1, digits(row[0] for row in rows))
    assert np.array_equal(labels - 1, digits(row[2] for row in rows))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("puzzle,grid,solution", "17,{p},{a}"),
        ("puzzle,cells,target,full", "easy,{p},hard,{a}"),
        ("made,puzzle,answer", "2024-03-05 09:15:00,{p},{a}"),
        ("", "1709630100000000000,{p},{a}"),
        ("", "550e8400-e29b-41d4-a716-446655440000,{a},{p}"),
        ("note,puzzle,solution", '"two\nlines, and a comma",{p},{a}'),
        ("puzzle,solution", '"{lines}",{a}'),
        ("grid,question,solution", "010" * 27 + ",{p},{a}"),
    ],
)
@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_other_fields_that_compete(command, header, row, suffix):
    def lines(grid):
        return "\n".join(grid[at : at + 9] for at in range(0, 81, 9))

    rows = [row.format(p=p, a=a, lines=lines(p)) for p, a in PAIRS]
    text = "\n".join([header, *rows])
    if suffix == "json":
        names = (header or "id,board,output").split(",")
        text = json.dumps([dict(zip(names, next(csv.reader([r])), strict=True)) for r in rows])
    Path("file").write_text(text)
    if suffix == "json" and row.endswith("{a},{p}"):  # here the names say otherwise
        assert "not a solution" in command("data", "export", "file", status=2)
    else:
        assert np.array_equal(exported(command, "file"), [PUZZLES + 1, ANSWERS + 1])


@pytest.mark.parametrize("split", ["train", "test"])
def test_maze_hards_csv(command, split):
    expected = np.load(FILES / "maze-csv/expected.npz")
    inputs, labels = exported(command, FILES / "maze-csv/data", split)
    assert np.array_equal(inputs, expected[f"{split}_inputs"])
    assert np.array_equal(labels, expected[f"{split}_labels"])


@pytest.mark.parametrize(
    ("name", "expected"),
    [("solved.txt", "expected.txt"), ("row-dropped.txt", "row-dropped-expected.txt")],
)
def test_drawings_with_a_path(command, name, expected):
    (line,) = solved(command, "dt-maze-small", MAZES / name)
    assert line["valid"] and line["answer"] == (MAZES / expected).read_text().strip()


def test_a_drawn_path_is_a_label_for_images_too():
    report = imr_fast.run_evaluation(imr_fast.load("dt-maze-small"), MAZES / "solved.txt", depth=60)
    assert report["accuracy"]["mean"][-1] == 1 and report["task"] == "maze-image"


@pytest.mark.parametrize("row", ["# ? # ###o#", "# typo ###", "# 1 # ### #"])
def test_no_line_within_a_grid_is_a_comment(command, row):
    lines = (MAZES / "solved.txt").read_text().splitlines()
    Path("maze").write_text("\n".join(["# my maze", *lines[:2], row, *lines[3:]]))
    assert "line 4: " in command("solve", "dt-maze-small", "maze", status=2)


def test_an_outer_row_with_a_word_in_it_is_no_title(command):
    assert "line 3: " in command("solve", "dt-maze-small", "#######\n#S   G#\n# oops#", status=2)


def test_a_map_without_ends_is_named(command):
    message = command("solve", "dt-maze-small", MAZES / "grid.map", status=2)
    assert "is a map" in message and "no start and no goal" in message


def test_digit_arrays_give_the_figures_of_their_text():
    model = imr_fast.load("sudoku-small")
    expected = figures(model, DIGITS / "expected.csv", 8)
    np.savez("classes.npz", x=PUZZLES.reshape(-1, 9, 9, 1).astype("f4"), y=ANSWERS - 1)
    for data in (DIGITS / "xy.npz", DIGITS / "named.npz", "classes.npz", (PUZZLES, ANSWERS)):
        assert figures(model, data, 8) == expected
    notes = imr_fast.run_evaluation(model, DIGITS / "xy.npz", depth=1)["notes"]
    assert any("in digits" in note for note in notes)


@pytest.mark.parametrize("shape", [(4, 81), (4, 9, 9)])
def test_answers_come_back_as_digits_in_the_given_shape(command, shape):
    np.save("quizzes.npy", np.load(DIGITS / "quizzes.npy").reshape(shape))
    command("predict", "sudoku-expert", "--data", "quizzes.npy", "--depth", 32, "--out", "a.npy")
    assert np.array_equal(np.load("a.npy"), ANSWERS.reshape(shape))


@pytest.mark.parametrize("array", [PUZZLES[0], PUZZLES[0].reshape(9, 9), PUZZLES[:1] + 1])
def test_solve_takes_an_array_of_sudoku(command, array):
    np.save("one.npy", array)
    assert [line["answer"] for line in solved(command, "sudoku-expert", "one.npy")] == [PAIRS[0][1]]


def test_a_wrong_row_among_digit_arrays_is_refused():
    puzzles = PUZZLES.copy()
    puzzles[2, :2] = 5
    with pytest.raises(ValueError, match="example 2: conflicting givens"):
        imr_fast.run_evaluation(imr_fast.load("sudoku-small"), (puzzles, ANSWERS), depth=1)


def test_digits_whose_labels_solve_nothing_are_not_taken_for_tokens():
    with pytest.raises(ValueError, match="in digits, but its targets do not solve them"):
        imr_fast.run_evaluation(imr_fast.load("sudoku-small"), (PUZZLES, ANSWERS[::-1]), depth=1)


def test_your_own_model_gets_its_digits_untouched():
    seen = []

    def encode(x):
        seen.append(x)
        return torch.nn.functional.one_hot(x, 10).float()

    model = imr_fast.ImR(lambda s, x: x, lambda s: s, encode=encode, start=torch.zeros_like)
    report = imr_fast.run_evaluation(model, DIGITS / "xy.npz", depth=1)
    assert report["task"] == "classes" and min(int(x.min()) for x in seen) == 0


def test_nano_trms_padded_folder(command):
    source = FILES / "nano-trm-padded/data"
    for split, count in (("train", 32), ("validation", 8), ("test", 8)):
        inputs, labels = exported(command, source, split)
        assert inputs.shape == (count, 16) and ((labels > 0).sum(1) == 16).all()
    stored = np.load(source / "test/all__labels.npy").reshape(8, 6, 6)
    assert np.array_equal(labels + 1, stored[:, :4, :4].reshape(8, 16))
    settings = TINY | {"data": source, "train_examples": None, "steps": 1}
    command("train", *flags(settings), "--out", "run")
    command("predict", "run", "--data", source, "--depth", 1, "--out", "a.npy")
    given = np.load(source / "test/all__inputs.npy")
    assert np.array_equal(np.load("a.npy")[given != 2], given[given != 2])


def test_a_model_with_nano_trms_tokens_takes_them_from_any_file():
    model = imr_fast.EqR(tokens=12, width=8, inner_multiple=8).eval()
    expected = figures(model, FILES / "nano-trm-folder", 2)
    assert figures(model, FILES / "expected-sudoku.csv", 2) == expected
    framed = imr_fast.EqR(tokens=7, cells=36, width=8, inner_multiple=8)
    assert figures(framed, FILES / "nano-trm-padded/data", 1)[0] == 8


@pytest.mark.parametrize("source", ["prefix_sums_data", "prefix_sums_data/16_data.pth", "."])
def test_easy_to_hards_prefix_sums(source):
    folder = FILES / "prefix-sums-pth"
    model = imr_fast.load(folder / "model.safetensors")
    assert figures(model, folder / source, 4) == figures(model, folder / "expected.npz", 4)


def larger_sudoku():
    rows = json.loads((FILES / "sudoku-16/set.json").read_text())[0]["puzzle"]
    letters = ["".join(".123456789ABCDEFG"[cell] for cell in row) for row in rows]
    return {
        "json": json.dumps([{"puzzle": rows}]),
        "string": json.dumps({"puzzle": "".join(letters)}),
        "line": "id,puzzle\n7," + "".join(letters),
        "grid": "\n".join(letters),
        "spaced": "\n".join(" ".join(row) for row in letters),
        "numbers": "\n".join(",".join(map(str, row)) for row in rows),
        "cells": " ".join(str(cell) for row in rows for cell in row),
    }


@pytest.mark.parametrize("form", larger_sudoku())
def test_sudoku_of_16_is_refused_by_that_name(command, form):
    Path("file").write_text(larger_sudoku()[form])
    for source in ("file", FILES / "sudoku-16/set.json"):
        message = command("data", "export", source, status=2)
        assert "16×16" in message and "9×9 are read" in message


@pytest.mark.parametrize(
    ("content", "seen"),
    [
        ("sepal,petal,kind\n5.1,3.5,setosa\n4.9,3.0,setosa\n", "begins 'sepal,petal,kind'"),
        ('{"name": "x", "made": "2024-03-05 09:15:00"}', "JSON with the fields 'name', 'made'"),
        ("", "an empty file"),
    ],
)
def test_a_file_that_nothing_claims_gets_no_sudoku_error(command, content, seen):
    Path("file").write_text(content)
    message = command("solve", "dt-maze-small", "file", status=2)
    assert seen in message and "a maze drawn in text" in message and "Sudoku" not in message


def test_the_model_settles_a_file_that_two_formats_claim(command):
    pair = {"input": PUZZLES[0].reshape(9, 9).tolist(), "output": ANSWERS[0].reshape(9, 9).tolist()}
    Path("file.json").write_text(json.dumps({"train": [pair], "test": [pair]}))
    message = command("data", "export", "file.json", status=2)
    assert "could be Sudoku in JSON or Parquet or ARC's JSON" in message
    assert len(solved(command, "sudoku-small", "file.json", "--depth", 1)) == 2


def test_long_doubles(command):
    model = imr_fast.load(FILES / "prefix-sums-pth/model.safetensors")
    arrays = dict(np.load(FILES / "prefix-sums-pth/expected.npz"))
    long = arrays["inputs"].astype(np.longdouble), arrays["targets"].astype(np.longdouble)
    assert figures(model, long, 2) == figures(model, tuple(arrays.values()), 2)


def test_a_pyarrow_that_cannot_be_imported_is_not_called_missing(command, monkeypatch):
    Path("site/pyarrow").mkdir(parents=True)
    Path("site/pyarrow/__init__.py").write_text("raise ImportError('libarrow.so is not found')")
    for name in [name for name in sys.modules if name.startswith("pyarrow")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.syspath_prepend("site")
    message = command("data", "export", FILES / "parquet", status=2)
    assert "libarrow.so is not found" in message and "pip install" not in message


@pytest.mark.parametrize(
    ("source", "settings", "task"),
    [
        ("sudoku-digit-arrays/named.npz", {}, "sudoku"),
        ("maze-csv/data", {}, "maze"),
        (
            "maze-csv/data",
            {"preset": "dt-progressive", "task": "maze-image", "width": 4},
            "maze-image",
        ),
        ("arc-json", {"model": "trm", "mixing": "attention", "heads": 2}, "classes"),
    ],
)
def test_a_new_model_trains_on_them_and_is_tested(source, settings, task):
    small = {"steps": 1, "batch": 2, "depth": 2, "test_depth": 2, "test_examples": 2}
    if "preset" not in settings:
        small = TINY | small | {"grad_steps": 1, "outer_steps": 1}
    run = imr_fast.run_training(small | settings, data=str(FILES / source), evaluate=False)
    report = imr_fast.run_evaluation(imr_fast.load(run.folder), FILES / source, depth=1, limit=2)
    assert report["task"] == task and report["examples"] == 2


MAZE = ["#######", "#S..#.#", "#.#.#.#", "#.#..G#", "#######"]
GAPS = ["#.#####", "#...#.#", "#.#.#.#", "#.#....", "#######"]


def redrawn(rows, symbols, between=""):
    table = dict(zip("#.", symbols, strict=True))
    return "\n".join(between.join(table.get(cell, cell) for cell in row) for row in rows)


@pytest.mark.parametrize(
    "text",
    [
        redrawn(MAZE, "10"),
        "Maze 1\n" + redrawn(GAPS, "01", " "),
        redrawn(GAPS, "10", ","),
        redrawn(MAZE, ["#", ""], ";"),
        "My maze,,,,,,,\n,,,,,,,\n" + redrawn(GAPS, ['"1"', '"0"'], ",").replace("\n", ",\n"),
        redrawn(MAZE, "X ").replace("\n", "  \n"),
        redrawn(MAZE, "% "),
        json.dumps({"maze": [[int(cell == "#") for cell in row] for row in GAPS]}),
    ],
)
def test_the_wall_is_the_symbol_that_frames_a_maze(command, text):
    Path("maze").write_text(text)
    (line,) = solved(command, "dt-maze-small", "maze", "--depth", 1)
    assert line["puzzle"] == redrawn(MAZE, "# ")


@pytest.mark.parametrize("wall", [0, 1])
def test_an_array_of_walls_with_two_gaps(command, wall):
    np.save("maze.npy", [[wall if cell == "#" else 1 - wall for cell in row] for row in GAPS])
    (line,) = solved(command, "dt-maze-small", "maze.npy", "--depth", 1)
    assert line["puzzle"] == redrawn(MAZE, "# ")


def test_zeros_and_ones_without_a_frame_are_not_guessed_at(command):
    Path("maze").write_text("0S010\n01010\n01000\n0001G")
    assert "none of the formats" in command("solve", "dt-maze-small", "maze", status=2)


def test_arrays_that_were_saved_without_names(command):
    np.savez("pair.npz", PUZZLES, ANSWERS)
    assert np.array_equal(exported(command, "pair.npz"), [PUZZLES + 1, ANSWERS + 1])
    assert "in digits" in command("data", "export", "pair.npz")


def test_an_array_that_is_no_sudoku_does_not_pass_without_a_word():
    puzzle = PUZZLES[:1].copy()
    puzzle[0, :2] = 5
    with pytest.warns(RuntimeWarning, match="breaks the rules of Sudoku"):
        imr_fast.predict(imr_fast.load("sudoku-small"), puzzle, depth=1)


def test_bits_and_colours_on_another_scale_do_not_pass_without_a_word():
    arrays = np.load(FILES / "prefix-sums-pth/expected.npz")
    model = imr_fast.load(FILES / "prefix-sums-pth/model.safetensors")
    with pytest.warns(RuntimeWarning, match="values up to 1,.*as −0.5 or 0.5"):
        imr_fast.predict(model, arrays["inputs"] + 0.5, depth=1)
    with pytest.warns(RuntimeWarning, match="values up to 255,.*from 0 to 1"):
        imr_fast.predict(imr_fast.DeepThinking(4), np.full((1, 3, 8, 8), 255, np.uint8), depth=1)


def test_an_image_model_says_why_it_takes_no_maze_of_tokens(command):
    command("data", "export", "maze-unique:size=8,count=1", "--out", "tokens")
    assert "takes images" in command("evaluate", "dt-maze-small", "--data", "tokens", status=2)


def test_hashes_beside_the_puzzles_are_no_larger_sudoku(command):
    hashes = [np.random.default_rng(seed).bytes(8).hex() for seed in range(20)]
    puzzle, solution = PAIRS[0]
    rows = [{"key": key, "puzzle": puzzle, "solution": solution} for key in hashes]
    Path("file").write_text(json.dumps(rows))
    assert len(exported(command, "file")[0]) == 20


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_column_that_at_first_equals_the_answers_is_not_taken_for_them(command, suffix):
    rows = [{"puzzle": p, "guess": PAIRS[0][1], "solution": a} for p, a in PAIRS]
    table = [",".join(rows[0]), *(",".join(row.values()) for row in rows)]
    Path("file").write_text("\n".join(table if suffix == "csv" else map(json.dumps, rows)))
    assert np.array_equal(exported(command, "file")[1], ANSWERS + 1)


@pytest.mark.parametrize("column", [list, lambda cells: dict(enumerate(cells))])
def test_mazes_in_the_columns_of_one_json_object(command, column):
    rows = list(csv.DictReader((FILES / "maze-csv/data/test.csv").read_text().splitlines()))
    columns = {name: column(row[name] for row in rows) for name in ("question", "answer")}
    Path("file").write_text(json.dumps(columns))
    assert np.array_equal(exported(command, "file"), exported(command, FILES / "maze-csv/data"))


def test_a_rating_called_labels_does_not_compete_with_the_solutions(command):
    np.savez("set.npz", puzzles=PUZZLES, labels=np.arange(len(PUZZLES)), solutions=ANSWERS)
    assert np.array_equal(exported(command, "set.npz")[1], ANSWERS + 1)


def test_a_date_above_the_puzzles_is_no_row(command):
    Path("file").write_text(f"2024.03.05\n{PAIRS[0][0]}")
    assert len(solved(command, "sudoku-small", "file", "--depth", 1)) == 1


@pytest.mark.parametrize("text", [json.dumps({"inputs": [1, 2, 2] * 300}), "122" * 300])
def test_the_digits_of_another_grid_get_no_sudoku_error(command, text):
    Path("file").write_text(text)
    assert "Sudoku" not in command("solve", "dt-maze-small", "file", status=2)
