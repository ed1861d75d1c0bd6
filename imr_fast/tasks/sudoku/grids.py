# TEMPORARY
# ruff: noqa
from imr_fast.tasks.sudoku.task import *


def is_solution(puzzle, answer):
    return are_solutions(puzzle[None], answer[None])[0]
