import contextlib
import json
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from imr_fast import tasks
from imr_fast.errors import InputError
from imr_fast.tasks.sources import load_data, read_inputs
from tests.helpers import outside_data

PART = load_data("sudoku", "test", 2).parts[0]
PUZZLES, ANSWERS = (
    ["".join(map(str, row - 1)) for row in rows] for rows in (PART.inputs, PART.labels)
)
PAIRS = list(zip(PUZZLES, ANSWERS, strict=True))


@pytest.mark.parametrize(
    ("source", "folder"),
    [("sudoku:size=6", "test"), ("maze-unique:size=10", "test"), ("dt-mazes", "maze_data_test_9")],
)
def test_export_then_read(command, source, folder):
    command("data", "export", source, "--out", "data", "--limit", 5)
    for split in ("train", "test"):
        made, read = load_data(source, split, 5), load_data("data", split)
        assert (read.digest(), tasks.choose(None, read)[0].name) == (made.digest(), made.task)
    assert load_data(f"data/{folder}", "test", 3).digest() == load_data(source, "test", 3).digest()
    assert "not an empty folder" in command("data", "export", source, "--out", "data", status=2)
    if folder == "test":
        facts = json.loads(Path("data/test/dataset.json").read_text())
        assert facts["total_puzzles"] == facts["total_samples"] == 5
        assert np.load("data/test/all__group_indices.npy").dtype == np.int32


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("labels", np.ones((4, 16), np.uint8), r"labels.npy: has shape \(4, 16\), but the inputs"),
        ("inputs", np.full((5, 16), 9), "inputs.npy: example 0 has 9"),
        ("inputs", np.ones((5, 16)), "not integer tokens"),
        ("labels", np.zeros((5, 16), np.uint8), "example 0 has no label"),
        ("inputs", np.array([{}, {}]), "pickled"),
        ("group_indices", np.arange(9), "must rise from 0 to 5"),
    ],
)
def test_token_folders_are_checked(command, name, array, message):
    command("data", "export", "sudoku:size=4,count=5", "--out", "data")
    np.save(f"data/test/all__{name}.npy", array)
    with pytest.raises(InputError, match=message):
        load_data("data", "test")


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("maze-30x30-hard-1k", 20),
        ("maze-30x30-unique-100", 20),
        ("easy-to-hard", 40),
        ("sudoku/kaggle.csv", 4),
        ("sudoku/kaggle-no-header.csv", 4),
        ("sudoku/tdoku-test-puzzles.txt", 18),
    ],
)
def test_real_data_obeys_the_rules(name, count):
    data = load_data(outside_data(name), "test", 20)
    assert len(data) == count
    task = tasks.choose(None, data)[0]
    for part in data.parts:
        assert all(task.is_valid(x, y) for x, y in zip(*part.batch(slice(None)), strict=True))


def test_sudoku_extreme_from_the_hub(monkeypatch):
    rows = [f"made,{puzzle.replace('0', '.')},{answer},3" for puzzle, answer in PAIRS]
    Path("file.csv").write_text("\n".join(["source,question,answer,rating", *rows]))
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *a, **k: asked.append((*a, k)) or "file.csv"
    )
    assert np.array_equal(load_data("sudoku-extreme", "test").parts[0].inputs, PART.inputs)
    assert len(load_data("sudoku-extreme", "train", 1)) == 1
    assert asked == [
        ("sapientinc/sudoku-extreme", f"{s}.csv", {"repo_type": "dataset"})
        for s in ("test", "train")
    ]


def read(content, encoding="utf-8"):
    Path("file").write_bytes(content.encode(encoding) if isinstance(content, str) else content)
    puzzles = read_inputs("file", None).data.parts[0].inputs
    answers = [None] * len(puzzles)
    with contextlib.suppress(InputError):
        answers = ["".join(map(str, row - 1)) for row in load_data("file", "test").parts[0].labels]
    return list(zip(("".join(map(str, row - 1)) for row in puzzles), answers, strict=True))


def grid(puzzle, between="", bar="", rule=None):
    rows = [
        bar.join(between.join(puzzle[at : at + 3]) for at in range(r, r + 9, 3))
        for r in range(0, 81, 9)
    ]
    return (
        "\n".join(rows if rule is None else [*rows[:3], rule, *rows[3:6], rule, *rows[6:]]) + "\n"
    )


SPELLINGS = {
    "lines": lambda p: p + "\n",
    "comments": lambda p: f"# by 12345678901234567890\n\n{p}  # rated 3\n",
    "a rating after it": lambda p: f"{p} 7.2\n",
    "fenced": lambda p: f"```text\n{p}\n```\n",
    "spaced": lambda p: " ".join(p) + "\n",
    "a cell a column": lambda p: ",".join(p) + "\n",
    "grids": grid,
    "titled grids": lambda p: "Grid 01\n" + grid(p),
    "ruled grids": lambda p: grid(p, " ", " | ", "------+-------+------") + "\n",
    "drawn grids": lambda p: grid(p, " ", " │ ", "──────┼───────┼──────"),
    "sheets": lambda p: grid(p, ",", ",").replace(".", ""),
    "sdk": lambda p: (
        f"#A Someone\n[Puzzle]\n{grid(p)}[State]\n{grid(ANSWERS[0])}[PencilMarks]\n,29,\n"
    ),
}


@settings(
    max_examples=12,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    blank=st.sampled_from(".0_"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]),
)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_puzzles(spelling, blank, ending, encoding):
    text = "".join(SPELLINGS[spelling](puzzle.replace("0", blank)) for puzzle in PUZZLES)
    assert read(text.replace("\n", ending), encoding) == [(puzzle, None) for puzzle in PUZZLES]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "{p},{a}"),
        ("quizzes,solutions", '"{p}","{a}"'),
        ("My puzzles 2024,\n,\nPUZZLE, Solution", "{p}, {a}\n,"),
        ("id,Answer,rating,Question", "7,{a},2,'{p}"),
        ("#,puzzle,solution", '1,="{p}",{a}'),
        ("first,second", "{p},{a}"),
        ("", "{p}:1:{a}"),
    ],
)
def test_tables(header, row, delimiter):
    text = "\n".join([header, *(row.format(p=p, a=a) for p, a in PAIRS)])
    assert read(text.replace(",", delimiter)) == PAIRS


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("11" + "." * 79, "line 2: conflicting givens: digit 1 is twice in row 1"),
        ("1" + "." * 9 + "1" + "." * 70, "twice in box 1"),
        (PUZZLES[1][:-1], "line 2: wrong length: the puzzle has 80 cells"),
        (PUZZLES[1].replace("0", "-"), "line 2: the puzzle holds '-'"),
        ("12345", "line 2: wrong length"),
        ("x" + PUZZLES[1][1:], "line 2: the puzzle holds 'x'"),
        ("4.3E+78,8.64E+80", "line 2: a spreadsheet"),
        ("4,3E+78;8,64E+80", "line 2: a spreadsheet"),
        (f"{PUZZLES[1]},{ANSWERS[0]}", "line 2: the answer is not a solution"),
        (grid(PUZZLES[1])[:50], "line 2: this grid has 5 rows"),
        ("1" * 70_000, "line 2: is longer than"),
    ],
    ids=range(11),
)
def test_refusals_name_the_file_the_line_and_the_cause(line, message):
    with pytest.raises(InputError, match=f"file.*{message}"):
        read(f"{PUZZLES[0]}\n{line}")


def test_a_fuzzed_file_is_read_or_refused():
    rng, clean = random.Random(0), f"puzzle,solution\n{PUZZLES[0]},{ANSWERS[0]}\n".encode()
    refused = 0
    for sample in [clean, SPELLINGS["ruled grids"](PUZZLES[0]).encode()] * 500:
        data = bytearray(sample)
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 2)] = bytes(
                rng.choices(b'0129.,;:"#[]\n\r\t \0\xff\xe2x', k=rng.randint(0, 2))
            )
        refused += 1
        with contextlib.suppress(InputError):
            assert all(len(puzzle) in (16, 36, 81) for puzzle, _ in read(bytes(data)))
            refused -= 1
    assert 300 < refused < 1000
