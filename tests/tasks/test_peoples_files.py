"""Files as people have them give the puzzles of a clean one, or a message that names the cause."""

import csv
import gzip
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import imr_fast
from imr_fast.errors import InputError
from imr_fast.tasks.mazes import task as mazes
from imr_fast.tasks.sources import load_data, puzzles_for, splits_of
from tests.helpers import FIXTURES, TINY

FILES = FIXTURES / "files"
PAIRS = list(csv.reader((FILES / "expected-sudoku.csv").read_text().splitlines()))[1:]
PUZZLES = [puzzle for puzzle, _ in PAIRS]
SUDOKU, IMAGES = imr_fast.load("sudoku-small"), imr_fast.DeepThinking(4)
SOLVED = (FILES / "mazes" / "expected.txt").read_text().strip()


def pairs_in(source, split="test", limit=None):
    x, y = load_data(str(source), split, limit).parts[0].batch(slice(None))
    return [["".join(map(str, (g - 1).tolist())) for g in pair] for pair in zip(x, y, strict=True)]


def texts_in(source, model):
    return [puzzle.text() for puzzle in puzzles_for(str(source), model)[1]]


def puzzles_in(source):
    return [text.replace(".", "0") for text in texts_in(source, SUDOKU)]


def rows(grid, blank=0):
    return [[int(digit) or blank for digit in grid[at : at + 9]] for at in range(0, 81, 9)]


def lines(grid):
    return "".join(f"{grid[at : at + 9]}\n" for at in range(0, 81, 9))


@pytest.mark.parametrize(
    "name",
    [
        "skipped-rows/hash-in-a-name.csv",
        "skipped-rows/named-rows.csv",
        "skipped-rows/sections.csv",
        "answer-on-next-line/one-line.txt",
        "parquet/test.parquet",
        "parquet",
        "test-hard-csv",
        "nano-trm-folder",
    ],
)
def test_puzzles_with_answers(name):
    assert pairs_in(FILES / name) == PAIRS
    if (FILES / name).is_file():
        assert puzzles_in(FILES / name) == PUZZLES
        sampled = pairs_in(FILES / name, "train", 2)
        assert len(sampled) == 2 and all(pair in PAIRS for pair in sampled)


def test_puzzles_without_answers():
    assert puzzles_in(FILES / "json/strings.json") == PUZZLES
    assert puzzles_in(FILES / "opensudoku/set.opensudoku") == PUZZLES
    assert puzzles_in(FILES / "json/nulls.json") == PUZZLES[:1]


RELATIVES = {
    "JSON Lines": "\n".join(json.dumps({"id": 1, "puzzle": p, "solution": a}) for p, a in PAIRS),
    "a comment first": "// mine\n" + json.dumps(PAIRS),
    "records": json.dumps(
        {"sudoku": [{"name": "x", "board": rows(p, None), "Answer": rows(a)} for p, a in PAIRS]}
    ),
    "columns": json.dumps({"solutions": [a for _, a in PAIRS], "puzzles": PUZZLES}, indent=1),
    "pandas": json.dumps(
        {n: dict(enumerate(p[i] for p in PAIRS)) for i, n in enumerate(("question", "answer"))}
    ),
    "pairs": json.dumps([[rows(p, "."), sum(rows(a), [])] for p, a in PAIRS]),  # noqa: RUF017
    "one long line": json.dumps([{"note": "x" * 30_000, "quiz": p, "solved": a} for p, a in PAIRS]),
    "lists in a table": "puzzle,solution\n"
    + "".join(f'"{rows(p)}","{rows(a)}"\n' for p, a in PAIRS),
    "Python": "".join(f"grid = {rows(g, None)}\n" for pair in PAIRS for g in pair),
    "NumPy": "".join(f"{np.array(rows(g))}\n" for pair in PAIRS for g in pair),
    "grids": "".join(f"Puzzle\n{lines(p)}\nSolution:\n{lines(a)}\n" for p, a in PAIRS),
    "sdk": "".join(f"[Puzzle]\n{lines(p)}[Solution]\n{lines(a)}[Hard]\n" for p, a in PAIRS),
    "numbered": "".join(f"#{n},{p},{a}\n# {p},{a}\n" for n, (p, a) in enumerate(PAIRS)),
    "a count first": "3\n" + "".join(f"{p},{a}\n" for p, a in PAIRS),
    "the answer first": json.dumps([{"solution": a, "initial_board": p} for p, a in PAIRS]),
    "other numbers": json.dumps({"ids": list(range(100, 130)), "time": 10**18, "all": PAIRS}),
    "a hash between": "".join(f"{p},Daily #2,{a}\n" for p, a in PAIRS),
}


@pytest.mark.parametrize("name", RELATIVES)
def test_their_relatives(name):
    Path("file").write_text(RELATIVES[name], "utf-8-sig", newline="\r\n")
    assert pairs_in("file") == PAIRS and puzzles_in("file") == PUZZLES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(PUZZLES[0].encode()), "compressed with gzip"),
        (b"PK\x03\x04\x14\0", r"spreadsheet \(.xlsx"),
        (b"%PDF-1.7\n", "a PDF"),
        (b"PAR1 and no more", "Parquet file cannot be read"),
        (b"<html><body>1</body></html>", "XML or HTML"),
        (f'{{"puzzle": "{PUZZLES[0]}"}}\n{{"puzzle": '.encode(), "line 2: this is not valid JSON"),
        (json.dumps([{"puzzle": PUZZLES[0]}, {"puzzle": "n/a"}]).encode(), r"\[1\].*holds 'n'"),
        (json.dumps([*PUZZLES, "lost"]).encode(), r"\[3\]: is no puzzle"),
        (json.dumps({"sudoku": rows(PUZZLES[0])[:8]}).encode(), "wrong length|holds"),
        (json.dumps({"grid": [[10, *row[1:]] for row in rows(PUZZLES[0])]}).encode(), "holds"),
    ],
    ids=range(10),
)
def test_what_is_not_read_is_named(content, message):
    Path("file").write_bytes(content)
    with pytest.raises(InputError, match=message):
        puzzles_in("file")


def test_parquet_without_its_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(InputError, match=r"Parquet.*pip install pyarrow"):
        pairs_in(FILES / "parquet")


def test_a_row_that_is_left_out_is_mentioned():
    Path("file").write_text(f"{PUZZLES[0]}:1:{PAIRS[0][1]}\n{PUZZLES[1]}:2\n")
    with pytest.warns(UserWarning, match="line 2: is left out"):
        assert pairs_in("file") == PAIRS[:1]


def test_shards_are_joined_and_rival_files_refused():
    Path("set/data").mkdir(parents=True)
    for n, pair in enumerate(PAIRS):
        Path(f"set/data/test-0000{n}-of-00003.csv").write_text(",".join(pair))
    assert pairs_in("set") == PAIRS
    Path("set/test_easy.csv").write_text(",".join(PAIRS[0]))
    with pytest.raises(InputError, match="several test files"):
        pairs_in("set")


def test_a_folder_of_nano_trm():
    folder = str(FILES / "nano-trm-folder")
    assert splits_of(folder) == ("train", "validation", "test")
    notes, settings = [], TINY | {"data": folder, "steps": 1, "train_examples": None}
    imr_fast.run_training(settings, progress=lambda *a: notes.append(a[3].get("note", "")))
    assert "32 puzzles" in notes[0] and "5 for validation; task sudoku" in notes[0]
    model = imr_fast.EqR(tokens=12, width=8, inner_multiple=8)
    stored = np.load(f"{folder}/test/all__inputs.npy")
    assert np.array_equal(load_data(folder, "test", model=model).parts[0].inputs[:], stored)


def test_solve_never_changes_a_given(command):
    printed = command("solve", "sudoku-small", FILES / "nearly-full/puzzles.csv", "--json")
    expected = list(csv.reader((FILES / "nearly-full/puzzles.csv").read_text().splitlines()))[1:]
    found = [(line["answer"], line["valid"]) for line in map(json.loads, printed.splitlines())]
    assert found == [(answer, True) for _, answer in expected]


@pytest.mark.parametrize("name", ["s-and-e.txt", "posts-and-walls.txt", "black-white-gaps.png"])
def test_mazes(name):
    assert texts_in(FILES / "mazes" / name, IMAGES) == [SOLVED.replace("o", " ")]


@pytest.mark.parametrize(
    "text",
    [
        "+  +--+\n|  |  |\n+  +  +\n|     |\n+--+  +",
        "+-+-+\n|S| |\n+ + +\n|  E|\n+-+-+",
        "# ###\n# # #\n# # #\n#    \n#####",
        "# # # # #\n# S # . #\n# . # . #\n# . . G #\n# # # # #",
        "5 5 6\n  #####\n  #S# #\n  # # #\n  #  G#\n  #####\nLength: 4",
        "question\n######S# ## # ##  G######",
    ],
)
def test_other_drawings_of_a_maze(text):
    assert texts_in(text, IMAGES) == ["#####\n#S# #\n# # #\n#  G#\n#####"]


@pytest.mark.parametrize("path", sorted((FILES / "pictures").iterdir()), ids=lambda p: p.name)
def test_pictures(path):
    cells = np.asarray(Image.open(FILES / "pictures/plain.png"))[10::20, 10::20] > 127
    (puzzle,) = puzzles_for(str(path), IMAGES)[1]
    expected = mazes.from_tokens(mazes.tokens_of_colours(cells.transpose(2, 0, 1)))
    assert np.array_equal(puzzle.model_input(), mazes.to_image(expected))


@pytest.mark.parametrize(
    ("wall", "room", "radius", "scale", "suffix"),
    [
        (20, 20, 7, 1, "png"),
        (20, 20, 3, 0.77, "jpg"),
        (9, 9, 4, 1.9, "webp"),
        (2, 14, 4, 1, "png"),
        (4, 24, 8, 1, "jpg"),
        (3, 21, 6, 1.37, "png"),
    ],
)
@pytest.mark.parametrize("seed", "012")
def test_round_markers_thin_walls_and_a_margin(wall, room, radius, scale, suffix, seed):
    maze = mazes.lattice_maze(13, False, seed)
    sizes = np.resize([wall, room], 15)
    pixels = np.pad(maze.open.repeat(sizes, 0).repeat(sizes, 1), 11, constant_values=True)
    image, middles = Image.fromarray(pixels).convert("RGB"), 11 + sizes.cumsum() - sizes / 2
    for (row, column), colour in ((maze.start, "green"), (maze.goal, "crimson")):
        x, y = middles[column], middles[row]
        ImageDraw.Draw(image).ellipse(
            (x - radius, y - radius, x + radius - 1, y + radius - 1), colour
        )
    image.resize([round(scale * side) for side in image.size]).save(f"maze.{suffix}")
    (puzzle,) = puzzles_for(f"maze.{suffix}", IMAGES)[1]
    assert np.array_equal(puzzle.model_input(), mazes.to_image(maze))


def test_a_picture_of_something_else():
    Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 60, 3), dtype=np.uint8)).save(
        "a.png"
    )
    with pytest.raises(InputError, match="no maze was found"):
        puzzles_for("a.png", IMAGES)


def test_a_built_in_name_that_is_also_a_path(command):
    Path("sudoku").mkdir()
    Path("sudoku/code.py").touch()
    evaluate = "evaluate", "sudoku-small", "--depth", 1, "--limit", 4, "--no-pictures", "--data"
    assert "4 examples" in command(*evaluate, "sudoku")
    shutil.copy(FILES / "expected-sudoku.csv", "sudoku/test.csv")
    for arguments in (evaluate, ("train", "--data"), ("data", "export")):
        assert "write ./sudoku for the path, or sudoku: for" in command(
            *arguments, "sudoku", status=2
        )
    assert "3 examples" in command(*evaluate, "./sudoku")
    imr_fast.save(imr_fast.DeepThinking(4), "sudoku-small/best.safetensors")
    with pytest.raises(InputError, match=r"write \./sudoku-small"):
        imr_fast.load("sudoku-small")
    assert imr_fast.load("sudoku-small:").config.cells == 81


@pytest.mark.parametrize("ignored", [-100, 255, None])
def test_an_export_keeps_the_ignored_label_and_label_0(command, ignored):
    command("data", "export", "sudoku:size=4,count=3", "--out", "in")
    for split in Path("in").glob("*/"):
        labels = np.load(split / "all__labels.npy").astype(np.int64)
        labels[:, 0], labels[:, 1] = 0, ignored or 0
        np.save(split / "all__labels.npy", labels)
        facts = json.loads((split / "dataset.json").read_text())
        (split / "dataset.json").write_text(json.dumps(facts | {"ignore_label_id": ignored}))
    command("data", "export", "in", "--out", "out")
    before, after = (load_data(name, "test").parts[0].batch(slice(None)) for name in ("in", "out"))
    torch.testing.assert_close(after, before)


def test_the_home_folder_in_every_path(command, monkeypatch):
    monkeypatch.setenv("HOME", str(home := Path("home").resolve()))
    home.mkdir()
    (home / "my.yaml").write_text(json.dumps(TINY | {"steps": 1, "data": "~/data", "out": "~/run"}))
    shutil.copy(FILES / "mazes/s-and-e.txt", home)
    command("data", "export", "sudoku:size=4,count=9", "--out", "~/data")
    command("train", "--config", "~/my.yaml")
    command("train", "--resume", "--out", "~/run", "--steps", 2)
    command("evaluate", "~/run", "--data", "~/data", "--depth", 1, "--no-pictures", "--out", "~/e")
    command("compare", "a=~/e", "--out", "~/joined")
    command("solve", "dt-maze-small", "~/s-and-e.txt", "--picture", "~/answer.png")
    imr_fast.save(imr_fast.load("~/run"), "~/copy")
    assert [path.name for path in Path().iterdir()] == ["home"] and len(list(home.iterdir())) == 8
