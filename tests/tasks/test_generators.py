import hashlib
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from imr_fast.errors import InputError
from imr_fast.tasks.mazes import task as mazes
from imr_fast.tasks.mazes.task import MazeImages, MazeTokens
from imr_fast.tasks.sources import load_data
from imr_fast.tasks.sudoku import task as sudoku
from tests.helpers import FIXTURES

seeded = settings(max_examples=15, derandomize=True, deadline=None, database=None)
SEEDS = st.integers(0, 2**32)


def start_degree(image):
    return MazeImages().groups(torch.from_numpy(image), None)["start_degree"]


def solutions(puzzle, side):
    """An exact-cover solver that shares nothing with the generator."""
    tall, wide = {4: (2, 2), 6: (2, 3), 9: (3, 3)}[side]
    options = {
        (r * side + c, d): {
            ("cell", r, c),
            ("row", r, d),
            ("column", c, d),
            (r // tall, c // wide, d),
        }
        for r, c, d in itertools.product(range(side), range(side), range(1, side + 1))
        if puzzle[r * side + c] in (0, d)
    }

    def search(options, needs, chosen):
        if not needs:
            yield [digit for _, digit in sorted(chosen)]
            return
        ways = {need: [] for need in needs}
        for option, met in options.items():
            for need in met:
                ways[need].append(option)
        for option in min(ways.values(), key=len):
            left = {other: met for other, met in options.items() if not met & options[option]}
            yield from search(left, needs - options[option], [*chosen, option])

    return list(itertools.islice(search(options, set().union(*options.values()), []), 2))


@seeded
@given(seed=SEEDS)
@pytest.mark.parametrize(("side", "givens"), [(4, 5), (6, 12), (9, 38), (9, 27)])
def test_sudoku_has_one_solution_under_every_symmetry(side, givens, seed):
    source = f"sudoku:size={side},givens={givens},seed={seed}"
    puzzle, answer = (
        row[0].numpy() - 1 for row in load_data(source, "train", 1).parts[0].batch([0])
    )
    cells, digits = sudoku.symmetry(side, np.random.default_rng(seed))
    assert (puzzle > 0).sum() == givens
    assert solutions(puzzle, side) == [answer.tolist()]
    assert solutions(digits[puzzle[cells]], side) == [digits[answer[cells]].tolist()]
    assert len(set(sudoku.signatures(np.stack([puzzle, digits[puzzle[cells]]])))) == 1


def test_signatures_tell_puzzles_apart():
    assert len(set(sudoku.signatures(load_data("sudoku", "test", 60).parts[0].inputs - 1))) == 60


def all_paths(passable, start, goal):
    """Every simple path, by exhaustive search."""
    found, stack = [], [[start]]
    while stack:
        path = stack.pop()
        r, c = path[-1]
        if path[-1] == goal:
            found.append(set(path))
        near = {(r + 1, c), (r - 1, c), (r, c + 1), (r, c - 1)} & passable
        stack += [[*path, cell] for cell in near if cell not in path]
    return found


def cells(mask):
    return set(map(tuple, np.argwhere(mask).tolist()))


@seeded
@given(seed=SEEDS)
def test_maze_unique(seed):
    x, y = (
        row.numpy().reshape(30, 30)
        for row in load_data(f"maze-unique:seed={seed}", "test", 1).parts[0].batch([0])
    )
    (start,), (goal,) = cells(x == 3), cells(x == 4)
    assert all_paths(cells(x > 1), start, goal) == [cells(y > 2)]
    assert 100 <= (y > 2).sum() - 1 <= 140 and (x > 1).sum() == 391
    assert (x[[0, 28, 29]] == 1).all() and (x[:, [0, 28, 29]] == 1).all()
    x, y = torch.from_numpy(x.ravel()), torch.from_numpy(y.ravel())
    assert MazeTokens().is_valid(x, y) and not MazeTokens().is_valid(x, x)


@seeded
@given(seed=SEEDS, size=st.sampled_from([5, 9, 21]), dead_end=st.booleans())
def test_dt_mazes(seed, size, dead_end):
    part = load_data(f"dt-mazes:seed={seed},size={size},dead_end={dead_end}", "test", 1).parts[0]
    x, y = part.inputs[0], part.labels[0]
    red, green, _ = x[:, 1:-1:2, 1:-1:2] > 0
    (start,), (goal,) = cells(green & ~red), cells(red & ~green)
    assert x.shape == (3, 2 * size + 6, 2 * size + 6)
    assert all_paths(cells(red | green), start, goal) == [cells(y[1:-1:2, 1:-1:2])]
    assert not dead_end or start_degree(x) == 1


@pytest.mark.parametrize(
    ("source", "count"),
    [("sudoku:size=4", 150), ("dt-mazes:size=5", 60), ("maze-unique:size=8", 60)],
)
def test_splits_share_no_puzzle_whatever_their_seeds(source, count):
    drawn = [
        load_data(f"{source},seed={seed}", split, count).parts[0].inputs
        for seed, split in enumerate(("train", "validation", "test"))
    ]
    assert len({row.tobytes() for rows in drawn for row in rows}) == 3 * count
    if source.startswith("sudoku"):
        assert not set(sudoku.signatures(drawn[0] - 1)) & set(sudoku.signatures(drawn[1] - 1))


def test_ood_mazes_are_the_papers():
    expected, degrees = json.loads((FIXTURES / "ood-mazes.json").read_text()), []
    for part in load_data("ood-mazes", "test").parts:
        assert (
            hashlib.sha256(part.inputs.tobytes()).hexdigest()
            == expected[str(part.size)]["inputs_sha256"]
        )
        assert (
            hashlib.sha256(part.labels.tobytes()).hexdigest()
            == expected[str(part.size)]["targets_sha256"]
        )
        degrees += [start_degree(x) for x in part.inputs]
    assert np.bincount(degrees).tolist() == [0, 104, 800, 95, 1]


def test_any_shortest_path_is_valid_and_nothing_else():
    maze = mazes.Maze(np.ones((2, 3), bool), (0, 0), (1, 2))
    verdicts = {
        (1, 1, 1, 0, 0, 1): True,
        (1, 0, 0, 1, 1, 1): True,
        (1, 1, 1, 1, 0, 1): False,
        (1, 0, 1, 0, 1, 1): False,
    }
    for marks, valid in verdicts.items():
        assert maze.is_shortest_path(np.array(marks, bool).reshape(2, 3)) == valid


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("ood-mazes:10", "sizes are"),
        ("ood-mazes:big", "whole number"),
        ("sudoku:size=5", "4, 6 or 9"),
        ("sudoku:givens=10", "givens"),
        ("sudoku:clues=30", "no option 'clues'"),
        ("dt-mazes:size=8", "odd"),
        ("dt-mazes:size=3,count=500", "distinct puzzles"),
        ("maze-unique:size=7,shortest=90", "hardly ever"),
        ("nowhere", "neither"),
    ],
)
def test_bad_sources(source, message):
    with pytest.raises(InputError, match=message):
        load_data(source, "test")
    assert not list(Path().iterdir())


@pytest.mark.parametrize("side", [4, 6, 9])
def test_a_minimal_puzzle_has_one_solution_and_no_given_to_spare(side):
    x, target = load_data(f"sudoku:minimal=1,size={side}", "test", 1).parts[0].batch([0])
    puzzle = (x[0] - 1).tolist()
    assert list(solutions(puzzle, side)) == [(target[0] - 1).tolist()]
    for cell in np.flatnonzero(puzzle):
        fewer = [0 if place == cell else digit for place, digit in enumerate(puzzle)]
        assert len(list(itertools.islice(solutions(fewer, side), 2))) == 2
