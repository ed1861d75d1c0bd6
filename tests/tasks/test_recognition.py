"""Data is Sudoku or a maze by its content, and never by its shape alone."""

import pytest
import torch

from imr_fast import tasks
from imr_fast.data.readers import from_memory
from imr_fast.tasks.sources import load_data


def task_of(x, target, model=None):
    return tasks.name_of(tasks.choose(None, from_memory((x, target)), model)[0])


@pytest.mark.parametrize(
    ("source", "name"),
    [("sudoku:size=4", "sudoku"), ("maze-unique:size=8", "maze"), ("dt-mazes", "maze-image")],
)
def test_only_data_that_obeys_the_rules_is_recognised(source, name):
    x, target = load_data(source, "test", 6).parts[0].batch(slice(None))
    assert task_of(x, target) == name
    assert task_of(x, target.roll(1, 0)) == task_of(x, target.roll(1, 1)) == "classes"


def test_sudoku_whose_givens_are_not_scored():
    x, target = load_data("sudoku:size=6", "test", 3).parts[0].batch(slice(None))
    assert task_of(x, torch.where(x > 1, -1, target)) == "sudoku"


@pytest.mark.parametrize(
    "source", ["sudoku:size=6", "maze-unique:size=8", "dt-mazes", "prefix-sums"]
)
def test_a_batch_is_judged_as_its_examples_are(source):
    data = load_data(source, "test", 4)
    task = tasks.choose(None, data)[0]
    x, answers = data.parts[0].batch(slice(None))
    answers[1], answers[3] = answers[0], answers[3].flip(-1)
    assert tasks.validity(task, x, answers) == [True, False, True, False]
    assert [task.is_valid(*pair) for pair in zip(x, answers, strict=True)] == [True, False] * 2


def test_an_input_that_is_no_maze_has_no_verdict_and_no_start_degree():
    x, answers = load_data("maze-unique:size=8", "test", 2).parts[0].batch(slice(None))
    x[1] = 2
    task = tasks.named("maze")
    assert tasks.validity(task, x, answers) == [True, None]
    assert tasks.traits(task, x, answers)["start_degree"][1] is None
