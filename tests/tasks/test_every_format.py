"""Seeded properties: every format gives back what was written, and names itself to other models."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import imr_fast
from imr_fast.tasks import arc, formats
from imr_fast.tasks.mazes import io as maze_io
from imr_fast.tasks.mazes import task as mazes
from imr_fast.tasks.sources import export, load_data, puzzles_for, read_inputs
from imr_fast.tasks.sudoku import task as sudoku

SEEDS = range(4)


def write(name, text):
    Path(name).write_text(text)
    return name


def records(name, rows):
    """Write dicts in the format that the name's suffix stands for."""
    if name.endswith(".parquet"):
        pyarrow = pytest.importorskip("pyarrow")
        pytest.importorskip("pyarrow.parquet").write_table(pyarrow.Table.from_pylist(rows), name)
    elif name.endswith("sv"):
        with Path(name).open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter="\t" if "tsv" in name else ",")
            writer.writeheader()
            writer.writerows(rows)
    else:
        write(name, "\n".join(map(json.dumps, rows)) if "jsonl" in name else json.dumps(rows))
    return name


def saved(name, array=None, **arrays):
    np.savez(name, **arrays) if arrays else np.save(name, array)
    return name


def folder_of(source):
    export(source, Path("folder"))
    return "folder"


# Sudoku. A writer takes (N, 2, cells) digits, and its entry says whether it keeps the answers.


def text_of(grid, blank="."):
    return "".join(map(str, grid)).replace("0", blank)


def square(grid):
    return grid.reshape(round(len(grid) ** 0.5), -1)


def sudoku_table(name, cell=text_of):
    return lambda pairs: records(
        name, [{"id": n, "puzzle": cell(p), "solution": cell(a)} for n, (p, a) in enumerate(pairs)]
    )


def sudoku_grids(between, blank):
    def rows(grid):
        return "".join(between.join(text_of(row, blank)) + "\n" for row in square(grid))

    return lambda pairs: write("a.txt", "".join(f"Next\n{rows(p)}\n{rows(a)}" for p, a in pairs))


TEXT, RECORDS, NPZ = "Sudoku as text or CSV", "Sudoku in JSON or Parquet", "a .npz of arrays"
SUDOKU = {
    "lines": (TEXT, False, lambda ps: write("a", "\n".join(text_of(p, "0") for p, _ in ps))),
    "counted": (
        TEXT,
        True,
        lambda ps: write("a", "\n".join(f"{text_of(p)}:1:{text_of(a)}" for p, a in ps)),
    ),
    "grids": (TEXT, True, sudoku_grids("", "_")),
    "sheets": (TEXT, True, sudoku_grids(";", "0")),
    "csv": (TEXT, True, sudoku_table("a.csv")),
    "tsv": (TEXT, True, sudoku_table("a.tsv")),
    "json": (RECORDS, True, sudoku_table("a.json", lambda grid: square(grid).tolist())),
    "jsonl": (RECORDS, True, sudoku_table("a.jsonl")),
    "parquet": (RECORDS, True, sudoku_table("a.parquet", np.ndarray.tolist)),
    "xml": (
        "Sudoku in OpenSudoku's XML",
        False,
        lambda ps: write(
            "a", "<opensudoku>" + "".join(f'<game data="{text_of(p, "0")}"/>' for p, _ in ps)
        ),
    ),
    "digits": (NPZ, True, lambda ps: saved("a.npz", quizzes=ps[:, 0], solutions=ps[:, 1])),
    "npy": ("a NumPy array", False, lambda ps: saved("a.npy", [square(p) for p, _ in ps])),
    "folder": ("a token folder", True, lambda ps: folder_of(sudoku_table("a.csv")(ps))),
}


def draw_sudoku(seed, side):
    givens = {4: 7, 6: 16, 9: 40}[side]
    return np.array([sudoku.generate(side, givens, f"{seed}/{n}") for n in range(3 + seed)])


@pytest.mark.parametrize("side", [4, 6, 9])
@pytest.mark.parametrize("name", SUDOKU)
@pytest.mark.parametrize("seed", SEEDS[:2])
def test_sudoku_comes_back(name, side, seed):
    title, has_answers, writer = SUDOKU[name]
    pairs = draw_sudoku(seed, side)
    source = writer(pairs)
    data = load_data(source, "test") if has_answers else read_inputs(source, None).data
    x, target = data.parts[0].batch(slice(None))
    assert data.format == title and np.array_equal(x - 1, pairs[:, 0])
    assert not has_answers or np.array_equal(target - 1, pairs[:, 1])


# Mazes. A writer takes a list of them.


def maze_table(name, joint=""):
    def cell(*drawn):
        return maze_io.to_text(*drawn).replace("\n", joint)

    return lambda ms: records(
        name, [{"question": cell(m), "answer": cell(m, m.path())} for m in ms]
    )


def drawings(symbols):
    def drawing(maze):
        return maze_io.to_text(maze, maze.path()).translate(str.maketrans("# SGo", symbols))

    return lambda ms: write("a", "\n\n".join(f"# Maze {n}\n{drawing(m)}" for n, m in enumerate(ms)))


def posts(maze):
    lines = []
    for number, row in enumerate(maze_io.to_text(maze, maze.path()).replace("o", "*").split("\n")):
        narrow, wide = ("|", "###") if number % 2 else ("+", "---")
        cells = [(wide if c == "#" else f" {c} ") if n % 2 else c for n, c in enumerate(row)]
        lines.append("".join(cells).replace("#", narrow))
    return "\n".join(lines)


def picture(drawn):
    pixels = mazes.to_image(drawn[0]).transpose(1, 2, 0).repeat(3, 0).repeat(3, 1) * 255
    Image.fromarray(pixels).save("a.png")
    return "a.png"


def image_folder(drawn):
    Path("images").mkdir()
    np.save("images/inputs.npy", [mazes.to_image(maze) for maze in drawn])
    np.save("images/solutions.npy", [mazes.to_pixels(maze.path()) for maze in drawn])
    return "images"


DRAWN, TABLE = "a maze drawn in text", "a table of mazes"
MAZES = {
    "ours": (DRAWN, True, drawings("# SGo")),
    "maze-dataset": (DRAWN, True, drawings("# SEX")),
    "blocks": (DRAWN, True, drawings("█.SG*")),
    "posts": (DRAWN, True, lambda ms: write("a", "\n\n".join(map(posts, ms)))),
    "csv": (TABLE, True, maze_table("a.csv")),
    "csv of drawings": (TABLE, True, maze_table("a.csv", "\n")),
    "jsonl": (TABLE, True, maze_table("a.jsonl")),
    "json": (TABLE, True, maze_table("a.json", "\n")),
    "parquet": (TABLE, True, maze_table("a.parquet")),
    "folder of images": ("a folder of maze images", True, image_folder),
    "picture": ("a picture of a maze", False, picture),
    "tokens": ("a NumPy array", False, lambda ms: saved("a.npy", list(map(mazes.to_tokens, ms)))),
    "images": ("a NumPy array", False, lambda ms: saved("a.npy", list(map(mazes.to_image, ms)))),
}


def draw_mazes(seed):
    return [mazes.lattice_maze(5 + 2 * seed, False, f"{seed}/{n}") for n in range(3)]


@pytest.mark.parametrize("name", MAZES)
@pytest.mark.parametrize("seed", SEEDS)
def test_mazes_come_back(name, seed):
    title, has_paths, writer = MAZES[name]
    drawn = draw_mazes(seed)[: 1 if name == "picture" else None]
    source = writer(drawn)
    model = imr_fast.DeepThinking(4)
    if has_paths:
        data = load_data(source, "test", model=model)
        x, target = data.parts[0].batch(slice(None))
        assert data.format == title
        assert np.array_equal(target, [mazes.to_pixels(maze.path()) for maze in drawn])
    else:
        x = [puzzle.model_input() for puzzle in puzzles_for(source, model)[1]]
    assert np.array_equal(x, list(map(mazes.to_image, drawn)))


# ARC. A writer takes a dict of tasks.


def kaggle(tasks):
    solutions = {name: [pair["output"] for pair in task["test"]] for name, task in tasks.items()}
    asked = {
        name: task | {"test": [{"input": pair["input"]} for pair in task["test"]]}
        for name, task in tasks.items()
    }
    write("arc-agi_evaluation_solutions.json", json.dumps(solutions))
    return write("arc-agi_evaluation_challenges.json", json.dumps(asked))


def task_files(tasks):
    Path("tasks").mkdir()
    for name, task in tasks.items():
        write(f"tasks/{name}.json", json.dumps(task, indent=2))
    return "tasks"


ARC = {
    "kaggle": ("ARC's JSON", kaggle),
    "files": ("ARC's JSON", task_files),
    "lines": ("ARC's JSON", lambda ts: records("a.jsonl", [t | {"id": n} for n, t in ts.items()])),
    "folder": ("a token folder", lambda tasks: folder_of(kaggle(tasks))),
}


def draw_tasks(seed):
    rng = np.random.default_rng(seed)

    def pairs(count):
        sides = rng.choice([1, 2, 4, 6, 9, 29, 30], (count, 2, 2))
        grids = [[rng.integers(10, size=shape).tolist() for shape in pair] for pair in sides]
        return [{"input": question, "output": answer} for question, answer in grids]

    return {f"task{n}": {"train": pairs(n + 2), "test": pairs(2 - n % 2)} for n in range(3)}


@pytest.mark.parametrize("name", ARC)
@pytest.mark.parametrize("seed", SEEDS)
def test_arc_comes_back(name, seed):
    title, writer = ARC[name]
    tasks = draw_tasks(seed)
    source = writer(tasks)
    for split in ("train", "test"):
        data = load_data(source, split)
        assert data.format == title
        for key, rows in (("input", data.parts[0].inputs), ("output", data.parts[0].labels)):
            assert arc.submission(data, list(rows[:])) == {
                name: [{"attempt_1": pair[key], "attempt_2": pair[key]} for pair in task[split]]
                for name, task in tasks.items()
            }


# Each format, given to the models of the other tasks.


def prefix_sums():
    bits = torch.randint(2, (3, 8)).float()
    torch.save(bits, "8_data.pth")
    torch.save(bits.cumsum(1) % 2, "8_targets.pth")
    return "8_data.pth"


FILES = {
    **{("sudoku", n): (t, lambda w=w: w(draw_sudoku(0, 9))) for n, (t, _, w) in SUDOKU.items()},
    **{("mazes", n): (t, lambda w=w: w(draw_mazes(1))) for n, (t, _, w) in MAZES.items()},
    **{("arc", n): (t, lambda w=w: w(draw_tasks(0))) for n, (t, w) in ARC.items()},
    ("bits", "pth"): ("easy-to-hard's prefix sums", prefix_sums),
    ("mazes", "map"): (
        "a map of MovingAI's",
        lambda: write("a", "type o\nheight 1\nwidth 1\nmap\n."),
    ),
}
SMALL = {"width": 8, "inner_multiple": 8, "layers": 1, "heads": 2}


@pytest.fixture(scope="module")
def models():
    return [
        ("sudoku", imr_fast.load("sudoku-small")),
        ("mazes", imr_fast.load("dt-maze-small")),
        ("mazes", imr_fast.EqR("maze", **SMALL)),
        ("arc", imr_fast.EqR("maze", tokens=12, prefix=1, puzzles=25, **SMALL)),
        ("bits", imr_fast.DeepThinking(4, dimensions=1)),
    ]


def test_every_format_is_among_the_files():
    read = {title for title, _ in FILES.values()} - {"a map of MovingAI's"}
    assert read == {each.title for each in formats.FORMATS}


@pytest.mark.parametrize("file", FILES, ids=" as ".join)
def test_another_tasks_model_names_the_format(file, models):
    title, make = FILES[file]
    source = make()
    for task, model in models:
        if task != file[0]:
            with pytest.raises(ValueError, match=f"is {title}"):
                imr_fast.run_evaluation(model, source, depth=1)
            with pytest.raises(ValueError, match=f"is {title}"):
                imr_fast.predict(model, source, depth=1)
