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
