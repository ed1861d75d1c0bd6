"""Sudoku of 4×4, 6×6 and 9×9: the rules, the task, its encodings, and a generator.

A grid is a flat array of digits, with 0 for a blank. As tokens, a blank is 1 and digit d is d + 1.
"""

import dataclasses
import functools
import math
import operator
import random
import re
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from imr_fast.core.noise import scramble
from imr_fast.data.dataset import (
    IGNORE,
    Converted,
    DataSet,
    Form,
    Part,
    Rows,
    chunks,
    draw,
    unlabelled,
)
from imr_fast.errors import InputError
from imr_fast.tasks.builtin import RuledTask

BOXES = {4: (2, 2), 6: (2, 3), 9: (3, 3)}  # side: (rows, columns) of a box
LENGTHS = {side * side for side in BOXES}
FEWEST_GIVENS = {4: 4, 6: 9, 9: 22}  # removing digits at random hardly ever gets below these

_WRONG_COLOUR = (0.96, 0.81, 0.81)
_FILLED_COLOUR = (0.2, 0.45, 0.95)

# The rules


@functools.cache
def units(side: int) -> np.ndarray:
    """Return the cells of each row, column and box, as (3 * side, side)."""
    rows, columns = BOXES[side]
    cells = np.arange(side * side).reshape(side, side)
    boxes = cells.reshape(columns, rows, rows, columns).swapaxes(1, 2).reshape(side, side)
    return np.concatenate([cells, cells.T, boxes])


def are_consistent(grids: np.ndarray) -> np.ndarray:
    """Tell which of (N, cells) grids hold only blanks and digits, and none twice in a unit."""
    side = math.isqrt(grids.shape[1])
    in_range = ((grids >= 0) & (grids <= side)).all(1)
    # With a bit for each digit, a unit's sum equals its union unless a digit is there twice.
    bits = (np.uint16(1) << grids.T.clip(0, side).astype(np.uint16, order="C")) >> 1
    members = bits[units(side).T]
    is_once = members.sum(0, np.uint16) == np.bitwise_or.reduce(members, 0)
    return in_range & is_once.all(0)


def are_solutions(puzzles: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Tell which of (N, cells) answers are full, consistent, and keep their puzzles' givens."""
    keep_givens = (answers > 0) & ((puzzles == 0) | (puzzles == answers))
    return keep_givens.all(1) & are_consistent(answers)


def check_rules(puzzle: np.ndarray, answer: np.ndarray | None, where: str) -> None:
    """Raise an error that says which rule a puzzle, or its answer, breaks."""
    side = math.isqrt(len(puzzle))
    if not 0 <= puzzle.min() <= puzzle.max() <= side:
        raise InputError(f"{where}: holds values that are neither a blank nor a digit to {side}")
    members = np.sort(puzzle[units(side)])
    twice = (members[:, 1:] == members[:, :-1]) & (members[:, 1:] > 0)
    if twice.any():
        unit, place = np.argwhere(twice)[0]
        raise InputError(
            f"{where}: conflicting givens: digit {members[unit, place]} is twice in "
            f"{('row', 'column', 'box')[unit // side]} {unit % side + 1}"
        )
    if answer is not None and not (
        len(answer) == len(puzzle) and are_solutions(puzzle[None], answer[None])[0]
    ):
        raise InputError(f"{where}: the answer is not a solution of the puzzle")


def symmetry(side: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw a symmetry of the rules as (cells, digits): a grid becomes `digits[grid[cells]]`."""

    def lines(per_box: int) -> np.ndarray:
        bands = rng.permutation(np.arange(side).reshape(-1, per_box))
        return rng.permuted(bands, axis=1).ravel()

    rows, columns = BOXES[side]
    cells = lines(rows)[:, None] * side + lines(columns)
    if rows == columns and rng.random() < 0.5:
        cells = cells.T
    return cells.ravel(), np.concatenate([[0], rng.permutation(side) + 1])


def signatures(puzzles: np.ndarray) -> np.ndarray:
    """Hash each of (N, cells) puzzles, so that no symmetry changes the result.

    Each cell's colour is refined by those of its lines, bands, box and digit. Unrelated puzzles
    can share a signature, which only ever keeps one more puzzle out of a validation set.
    """
    at_once = 256  # so that the colours stay in the cache
    pieces = [puzzles[first : first + at_once] for first in range(0, len(puzzles), at_once)]
    return np.concatenate([_refined_colours(piece) for piece in pieces])


def _refined_colours(puzzles: np.ndarray) -> np.ndarray:
    count, cells = puzzles.shape
    side = math.isqrt(cells)
    rows, columns = BOXES[side]
    shape = columns, rows, rows, columns, count  # band, row, stack, column, puzzle
    digits = np.where(puzzles <= side, puzzles, 0).T.astype(np.intp, order="C")
    digit_places = (digits * count + np.arange(count)).ravel()

    def pool(values: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        return scramble(values.sum(axes, keepdims=True))

    colour = scramble(np.arange(2, dtype=np.uint64))[np.minimum(digits, 1)].reshape(shape)
    for _ in range(3):
        row = pool(colour, (2, 3))
        column = pool(colour, (0, 1))
        lines = scramble(row + pool(row, (1,))) + scramble(column + pool(column, (3,)))
        by_digit = np.zeros((side + 1) * count, np.uint64)
        np.add.at(by_digit, digit_places, colour.ravel())
        by_digit = scramble(by_digit)
        by_digit[:count] = 0  # a blank has no digit
        digit = scramble(by_digit)[digit_places].reshape(shape)
        colour = scramble(colour + scramble(lines + scramble(pool(colour, (1, 3)) + digit)))
    return pool(colour, (0, 1, 2, 3)).ravel()


# The task


class Sudoku(RuledTask):
    """x and the target are (batch, cells) tokens. Digit d is the token `blank` + d."""

    name = "sudoku"
    title = "Sudoku"
    has_symmetric_groups = True
    blank = 1

    def has_shape(self, x: Tensor, target: Tensor) -> bool:
        side = math.isqrt(x.shape[-1])
        if not (x.shape[1:] == target.shape[1:] == (side * side,) and side in BOXES):
            return False
        return not x.is_floating_point() and bool(0 <= x.min() <= x.max() <= side + self.blank)

    def are_valid(self, x: Tensor, predictions: Tensor) -> list[bool | None]:
        return are_solutions(x.numpy() - self.blank, predictions.numpy() - self.blank).tolist()

    def traits(self, x: Tensor) -> dict[str, list[Any]]:
        return {"size": [math.isqrt(x.shape[1])] * len(x)}

    def signatures(self, inputs: np.ndarray) -> np.ndarray:
        return signatures(np.maximum(inputs, self.blank) - self.blank)

    def solution(self, logits: Tensor, x: Tensor) -> Tensor:
        """Keep the givens, and give each blank its likeliest digit."""
        first_digit = self.blank + 1
        return x.where(x > self.blank, logits[..., first_digit:].argmax(-1) + first_digit)

    def augment_all(
        self, x: Tensor, target: Tensor, rngs: list[np.random.Generator]
    ) -> tuple[Tensor, Tensor]:
        drawn = [symmetry(math.isqrt(x.shape[1]), rng) for rng in rngs]
        cells, digits = (torch.from_numpy(np.stack(each)) for each in zip(*drawn, strict=True))
        special = torch.arange(self.blank).expand(len(x), -1)
        new_tokens = torch.cat([special, digits + self.blank], 1)
        x = new_tokens.gather(1, x.gather(1, cells))
        target = target.gather(1, cells)
        return x, new_tokens.gather(1, target.clamp(min=0)).where(target >= 0, IGNORE)

    def draw(self, axes: Any, x: Tensor, prediction: Tensor, target: Tensor) -> None:
        side = math.isqrt(len(x))
        wrong = ((prediction != target) & self.scored(target)).view(side, side, 1)
        axes.imshow(np.where(wrong, _WRONG_COLOUR, 1.0))
        for cell, digit in enumerate((prediction - self.blank).tolist()):
            is_given = x[cell] > self.blank
            style = {"color": "k", "weight": "bold"} if is_given else {"color": _FILLED_COLOUR}
            text = str(digit) if digit > 0 else "·"
            row, column = divmod(cell, side)
            axes.text(column, row, text, style, ha="center", va="center", size=8, in_layout=False)
        for rule, step in zip((axes.axhline, axes.axvline), BOXES[side], strict=True):
            for line in range(step, side, step):
                rule(line - 0.5, color="k", lw=0.8)


class NanoTrmSudoku(Sudoku):
    """Sudoku for nano-trm's models, which have one more special token."""

    name = "sudoku-nano-trm"
    title = "Sudoku in nano-trm's tokens"
    blank = 2


# Other encodings than the model's tokens, and the way back to them


@dataclass(frozen=True)
class SudokuForm(Form):
    """Puzzles that were given as text. An answer keeps the givens, and is in digits."""

    blank: int = Sudoku.blank  # the model's token

    def answer(self, x: np.ndarray, prediction: np.ndarray) -> np.ndarray:
        return (np.where(x > self.blank, x, prediction) - self.blank).clip(min=0)

    def text(self, x: np.ndarray, prediction: np.ndarray | None = None) -> str:
        digits = self.answer(x, x if prediction is None else prediction)
        return "".join(map(str, digits.tolist())).replace("0", ".")

    def drawing(self, x: np.ndarray, prediction: np.ndarray) -> str:
        """Lay the answer out as a grid, with lines between its boxes."""
        side = math.isqrt(len(x))
        tall, wide = BOXES[side]
        boxes = np.array(list(self.text(x, prediction))).reshape(side, -1, wide)
        lines = [" | ".join(" ".join(box) for box in row) for row in boxes]
        rule = re.sub(r"[^|]", "-", lines[0]).replace("|", "+")
        return f"\n{rule}\n".join("\n".join(lines[at : at + tall]) for at in range(0, side, tall))


@dataclass(frozen=True)
class _ArrayForm(Form):
    """Puzzles in an array, where digit d is the value `zero` + d."""

    shape: tuple[int, ...]  # of one example: a square, or a square's cells
    side: int  # of the puzzle, which may fill only the square's upper left corner
    zero: int
    blank: int = Sudoku.blank  # the model's token

    def cells(self, rows: np.ndarray) -> np.ndarray:
        frame = math.isqrt(math.prod(self.shape))
        corner = rows.reshape(-1, frame, frame)[:, : self.side, : self.side]
        return corner.reshape(len(corner), self.side**2).astype(np.int64)

    def answer(self, x: np.ndarray, prediction: np.ndarray) -> np.ndarray:
        digits = SudokuForm(self.blank).answer(x, prediction).reshape(self.side, -1)
        margin = math.isqrt(math.prod(self.shape)) - self.side
        return np.pad(digits + self.zero, (0, margin)).reshape(self.shape)


def _array_form(part: Part) -> _ArrayForm | None:
    """Find the encoding in which most of a sample are puzzles: ours, digits, or nano-trm's."""
    shape = tuple(part.inputs.shape[1:])
    frame = math.isqrt(math.prod(shape))
    if frame not in BOXES or [size for size in shape if size > 1] not in ([frame] * 2, [frame**2]):
        return None
    sample = part.inputs[part.sample()]
    if sample.dtype.kind not in "iuf" or (sample % 1).any():
        return None
    forms = [_ArrayForm(shape, frame, zero) for zero in (1, 0, 2)]
    # nano-trm pads a smaller puzzle with zeros.
    filled = set(np.count_nonzero(sample.reshape(len(sample), -1), axis=1).tolist())
    forms[:0] = [_ArrayForm(shape, side, 2) for side in BOXES if filled == {side**2} != {frame**2}]
    for form in forms:
        if are_consistent(form.cells(sample) - form.zero).mean() > 0.5:
            return form
    return None


def _converted(part: Part, form: _ArrayForm, label_zero: int | None, blank: int) -> Part:
    """Return a part in tokens. Among its labels, digit d was the value `label_zero` + d."""

    def labels(rows: np.ndarray) -> np.ndarray:
        cells = form.cells(rows)
        is_scored = (cells >= 0) & (cells != part.ignored)
        return np.where(is_scored, cells - label_zero + blank, cells)

    given = part.form if isinstance(part.form, SudokuForm) else form
    return dataclasses.replace(
        part,
        inputs=Converted(part.inputs, lambda rows: form.cells(rows) - form.zero + blank),
        labels=part.labels if label_zero is None else Converted(cast(Rows, part.labels), labels),
        form=dataclasses.replace(given, blank=blank),
    )


def _answers(part: Part, rows: Any) -> np.ndarray:
    """Return the labels of some rows. A cell that is not scored counts as the puzzle's."""
    labels = cast(Rows, part.labels)[rows]
    return np.where((labels >= 0) & (labels != part.ignored), labels, part.inputs[rows])


def _label_zero(part: Part, form: _ArrayForm) -> int | None:
    """Find the value that digit 0 would have among the labels, which may count from 0 too."""
    if math.prod(cast(Rows, part.labels).shape[1:]) != math.prod(form.shape):
        return None
    rows = part.sample()
    for zero in (1, 0, 2, -1):
        digits = _converted(part, form, zero, blank=0)
        if are_solutions(digits.inputs[rows], _answers(digits, rows)).mean() > 0.5:
            return zero
    return None


def _check_every_row(name: str, digits: Part, *, has_labels: bool) -> None:
    for first, puzzles in chunks(digits.inputs):
        answers: Any = [None] * len(puzzles)
        is_sound = are_consistent(puzzles)
        if has_labels:
            answers = _answers(digits, slice(first, first + len(puzzles)))
            is_sound &= are_solutions(puzzles, answers)
        for row in np.flatnonzero(~is_sound):
            check_rules(puzzles[row], answers[row], f"{name}, example {first + row}")


def in_tokens(data: DataSet, task: Sudoku, *, has_labels: bool) -> DataSet | None:
    """Return arrays of Sudoku in the tokens of `task`, or None if the inputs are no Sudoku.

    Their meaning decides how they are read, since digits are within the range of the tokens too.
    """
    part = data.parts[0]
    if len(data.parts) > 1 or not part.is_one_array:
        return data
    if not has_labels and math.prod(part.inputs.shape) in LENGTHS and len(part) > 1:
        part = Part(part.inputs[:][None], unlabelled(1))  # one puzzle, with no axis for examples
    form = _array_form(part)
    if form is None:
        return None
    label_zero = _label_zero(part, form) if has_labels else None
    if has_labels and label_zero is None:
        if form.zero == 0 and form.side == 9 and data.classes is None:
            raise InputError(
                f"{data.name}: its inputs are Sudoku in digits, but its targets do not solve them; "
                "to read the values as tokens, ask for the task classes"
            )
        return data if form.zero == task.blank else None
    classes = form.side + task.blank + 1
    sudoku = dataclasses.replace(data, task=task.name, classes=classes, parts=[part])
    is_flat = form.shape == (form.side**2,)
    if is_flat and form.zero == task.blank and label_zero in (None, task.blank):
        return data if has_labels else sudoku  # with labels, `choose` says what it assumes
    _check_every_row(data.name, _converted(part, form, label_zero, blank=0), has_labels=has_labels)
    written = ("digits, with 0 for a blank", "tokens", "nano-trm's tokens")[form.zero]
    sentence = f"{data.name}: the values are read as {form.side}×{form.side} Sudoku in {written}."
    if isinstance(task, NanoTrmSudoku):
        sentence = f"{data.name}: digit d is given to the model as token d + 2, as in nano-trm."
    return sudoku.with_parts(_converted(part, form, label_zero, task.blank)).assuming(sentence)


# The generator


class _ExactCover:
    """Sudoku as an exact cover, which quickly completes a grid, or tells that it cannot.

    A set of candidates is an integer, with the bit cell * side + digit - 1 for each. A rule is a
    set of candidates of which a solution has exactly one. The first rules are those of the cells.
    """

    def __init__(self, side: int) -> None:
        self.side = side
        numbers = np.arange(side**3).reshape(-1, side)
        members = np.concatenate([numbers, numbers[units(side)].swapaxes(1, 2).reshape(-1, side)])
        self.rules = [sum(1 << number for number in rule) for rule in members.tolist()]
        self.everything = (1 << side**3) - 1
        self.possible_beside = []  # by the candidate that is chosen
        for number in range(side**3):
            rivals = functools.reduce(operator.or_, (r for r in self.rules if r >> number & 1))
            self.possible_beside.append(self.everything ^ rivals | 1 << number)

    def complete(self, possible: int, blanks: list[int], rng: random.Random) -> int | None:
        """Fill the blanks at random from the `possible` candidates. Return those left, or None."""
        if not blanks:
            return possible
        cell, fewest = blanks[0], self.side
        for blank in blanks:
            count = (possible & self.rules[blank]).bit_count()
            if count < fewest:
                cell, fewest = blank, count
                if count <= 1:
                    break
        numbers = [n for n in range(cell * self.side, (cell + 1) * self.side) if possible >> n & 1]
        rng.shuffle(numbers)
        others = [blank for blank in blanks if blank != cell]
        for number in numbers:
            if solution := self.complete(possible & self.possible_beside[number], others, rng):
                return solution
        return None

    def is_forced(self, digits: dict[int, int], cell: int) -> bool:
        """Tell whether the other digits force this cell's: no solution has another one there."""
        possible = self.everything
        for other, digit in digits.items():
            if other != cell:
                possible &= self.possible_beside[other * self.side + digit - 1]
        possible ^= 1 << cell * self.side + digits[cell] - 1
        return not (possible & self.rules[cell] and self.is_solvable(possible, self.rules))

    def is_solvable(self, possible: int, rules: list[int]) -> bool:
        """Tell whether some of the `possible` candidates meet all of these rules."""
        before = None
        while possible != before:
            before = possible
            undecided = []
            for rule in rules:
                left = possible & rule
                if left.bit_count() > 1:
                    undecided.append(rule)
                elif left:
                    possible &= self.possible_beside[left.bit_length() - 1]
                else:
                    return False
            if not undecided:
                return True
            rules = undecided
        left = min((possible & rule for rule in rules), key=int.bit_count)
        number = left.bit_length() - 1
        tries = possible & self.possible_beside[number], possible ^ 1 << number
        return any(self.is_solvable(each, rules) for each in tries)


_exact_cover = functools.cache(_ExactCover)


@functools.lru_cache(maxsize=2**14)  # the three splits draw on one sequence
def generate(side: int, givens: int | None, seed: str) -> tuple[np.ndarray, np.ndarray]:
    """Return a puzzle with exactly `givens` digits and one solution, and that solution.

    With None it is minimal: without any one of its digits it would have several.
    """
    if side not in BOXES:
        raise InputError(f"a Sudoku's size must be 4, 6 or 9, not {side}")
    cells = list(range(side * side))
    if givens is not None and not FEWEST_GIVENS[side] <= givens < len(cells):
        raise InputError(
            f"givens must be from {FEWEST_GIVENS[side]} to {len(cells) - 1} "
            f"for {side}×{side}, not {givens}"
        )
    rng = random.Random(seed)
    cover = _exact_cover(side)
    while True:
        solution = cover.complete(cover.everything, cells, rng) or 0
        lengths = [(solution & cover.rules[cell]).bit_length() - cell * side for cell in cells]
        answer = np.array(lengths, np.uint8)
        digits = dict(enumerate(answer.tolist()))
        for cell in rng.sample(cells, len(cells)):
            if len(digits) != givens and cover.is_forced(digits, cell):
                del digits[cell]
        if givens in (None, len(digits)):
            return np.array([digits.get(cell, 0) for cell in cells], np.uint8), answer


def sudoku_set(
    split: str, count: int, *, size: int = 9, givens: int = 0, minimal: int = 0, seed: int = 0
) -> DataSet:
    """Generate `count` puzzles. No two splits share one, not even up to symmetry."""
    if minimal and givens:
        raise InputError("takes givens= or minimal=, not both")
    kept = None if minimal else givens or {4: 7, 6: 16}.get(size, 38)

    def make(number: int) -> np.ndarray:
        return np.stack(generate(size, kept, f"{seed}/{number}")) + Sudoku.blank

    numbers = draw(split, count, lambda number: make(number)[0], Sudoku().signatures)
    pairs = np.stack([make(number) for number in numbers])
    part = Part(pairs[:, 0], pairs[:, 1], size, ignored=0)
    return DataSet("sudoku", Sudoku.name, size + 2, [part])
