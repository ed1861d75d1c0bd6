"""Mazes as people store them: drawings, tables, arrays, and easy-to-hard's image folders."""

import contextlib
import dataclasses
import io
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from imr_fast.data.dataset import Converted, DataSet, Form, Part, Rows, unlabelled
from imr_fast.data.readers import (
    ArrayFile,
    Document,
    Line,
    Record,
    Request,
    check_values,
    is_input_name,
    split_fields,
    write_array,
)
from imr_fast.errors import InputError, check_count, naming
from imr_fast.tasks.mazes import pictures
from imr_fast.tasks.mazes.task import (
    GOAL,
    MAX_SIZE,
    OPEN,
    PATH,
    START,
    TOKENS,
    WALL,
    Maze,
    MazeImages,
    MazeTokens,
    cells_of,
    distances,
    from_tokens,
    to_image,
    to_pixels,
    to_tokens,
    tokens_of_colours,
    with_ends_at_gaps,
)

MAX_IMAGE_SIDE = 4100
SYMBOLS = "## SGo"  # by token

_SYMBOL_TOKENS = {"#█": WALL, " ._": OPEN, "Ss": START, "GgEe": GOAL, "OoXx*": PATH}
_TOKENS = {symbol: token for symbols, token in _SYMBOL_TOKENS.items() for symbol in symbols}
_POSTS = re.compile(r"\s*([+o])((-+| +)\1)+\s*")  # as in +--+--+
_OTHER_ROW = re.compile("[01Xx%*SGE. ]{3,}")
# By token. The path is light, so that the picture reads back as the same maze.
_PALETTE = np.array(
    [(0, 0, 0), (0, 0, 0), (255, 255, 255), (0, 255, 0), (255, 0, 0), (130, 180, 255)], np.uint8
)


class Entry(NamedTuple):
    """A maze as (rows, columns) tokens, with the path that its file draws."""

    where: str
    tokens: np.ndarray


def _unsolved(tokens: np.ndarray) -> np.ndarray:
    return np.where(tokens == PATH, np.uint8(OPEN), tokens)


def to_text(maze: Maze, path: np.ndarray | None = None) -> str:
    return "\n".join("".join(SYMBOLS[token] for token in row) for row in to_tokens(maze, path))


# Rows of symbols, in a drawing or in a field of a table


def _frame(rows: list[str]) -> str:
    return rows[0] + "".join(row[:1] + row[-1:] for row in rows[1:-1]) + rows[-1]


def _has_ends(rows: list[str], wall: str = "#") -> bool:
    """Tell whether a start or a goal is marked, or else the outer wall has two gaps."""
    return bool(re.search("[SGE]", "".join(rows))) or len(_frame(rows).replace(wall, "")) == 2


def _in_our_symbols(lines: list[str]) -> list[str]:
    """Redraw a maze of 0 and 1, or with walls of X, % or *. The wall is what frames it."""
    rows = [line for line in lines if _OTHER_ROW.fullmatch(line)]
    if len(rows) < 3 or any(_is_row(line) and "#" in line for line in lines):
        return lines
    wall = rows[0][0]
    width = len(rows[0].rstrip())
    rows = [row.ljust(width)[:width] for row in rows]
    if wall in "SGE. " or len(_frame(rows).replace(wall, "")) > 2 or not _has_ends(rows, wall):
        return lines
    symbols = str.maketrans({"0": ".", "1": ".", wall: "#"})
    return [line.translate(symbols) if _OTHER_ROW.fullmatch(line) else line for line in lines]


def _tokens(row: str, where: str) -> list[int]:
    try:
        return [_TOKENS[symbol] for symbol in row]
    except KeyError as stray:
        raise InputError(
            f"{where}: {stray} is none of #, space, ., S, G, E, and o, X or * for a path"
        ) from None


# Drawings


def _is_row(line: str) -> bool:
    return bool(line.strip()) and set(line.rstrip()) <= _TOKENS.keys()


def _blocks(lines: Iterable[Line]) -> Iterator[list[Line]]:
    """Yield the runs of lines between empty ones, with a character for each cell."""
    joined = ((number, _joined(line)) for number, line in lines)
    for is_filled, group in itertools.groupby(joined, lambda line: bool(line[1].strip())):
        if is_filled:
            numbers, texts = zip(*itertools.islice(group, 2 * MAX_SIZE), strict=True)
            yield list(zip(numbers, _in_our_symbols(list(texts)), strict=True))


def _joined(line: str) -> str:
    """Join a spreadsheet's row that has a cell in each column, or a row of spaced digits."""
    is_digits = re.fullmatch("[01SGE ]+", line) and re.search("[01]", line)
    cells = line.split() if is_digits else [cell.strip('" ') for cell in re.split("[,;\t]", line)]
    if len(cells) < 3 or max(map(len, cells)) > 1:
        return line
    return "".join(cell or " " for cell in cells)


def is_drawing(document: Document) -> bool:
    """Tell whether the first lines draw a maze: rows of walls with an end, or a lattice."""
    if document.kind != "text" or is_table(document):
        return False
    lines = [line for block in _blocks(document.head) for _, line in block]
    for line, below in itertools.pairwise(lines):
        is_posts = _POSTS.fullmatch(line) and "-" in line
        if is_posts and re.fullmatch(r"[\sSGEXxo*|]*\|[^\d.]*", below):
            return True
    rows = [line for line in lines if _is_row(line)]
    has_end = any(re.search(r"[#█. ][SGE]|[SGE][#█.]", row.strip()) for row in rows)
    corridors = sum(bool(re.search("[#█].*[^#█].*[#█]", row)) for row in rows)
    return has_end or corridors >= 3


def _without_posts(block: list[Line]) -> list[Line]:
    """Redraw posts and walls with one character for each of them and for each room."""
    top = block[0][1].rstrip()
    if not _POSTS.fullmatch(top) or "-" not in top:
        return block
    posts = [at for at, mark in enumerate(top) if mark == top[-1]]
    cuts = [cut for post in posts for cut in (post, post + 1)]

    def cell(text: str) -> str:
        marks = set(text.upper()) - set(" .")
        return "#" if marks & set("-|+") else min(marks - set("OX*") or marks or ".")

    lines = []
    for place, (number, line) in enumerate(block):
        cells = [cell(line[first:end]) for first, end in itertools.pairwise(cuts)]
        if place % 2 == 0:
            cells[::2] = "#" * len(posts)
        lines.append((number, "".join(cells) + line[cuts[-1] :].rstrip()))
    return lines


def _is_title(line: str, width: int) -> bool:
    """Tell a title from a row with a stray symbol, which must never be dropped."""
    line = line.rstrip()
    words = [word for word in re.findall(r"[^\W_]+", line) if not set(word) <= _TOKENS.keys()]
    if not words or (len(line) == width and line[-1] in "#█"):
        return False
    is_without_walls = not re.search("[#█.]", line.lstrip("#").replace(". ", ""))
    return max(map(len, words)) >= 3 or (is_without_walls and len(line) != width)


def _grid(block: list[Line], name: str) -> np.ndarray:
    """Return the tokens of some lines. An editor may have trimmed open cells, but not a wall."""
    block = _without_posts(block)
    indent = min(len(line) - len(line.lstrip()) for _, line in block)
    block = [(number, line[indent:]) for number, line in block]
    if not any(line[1::2].strip() for _, line in block):  # a space follows each cell
        block = [(number, line[::2]) for number, line in block]
    width = max(len(line.rstrip()) for _, line in block)
    is_walled = all(line.rstrip()[-1] in "#█" for _, line in block)
    rows = []
    for number, line in block:
        row = line.rstrip()
        rows.append(_tokens(row.ljust(width), f"{name}, line {number}"))
        if is_walled and len(line) < width:
            raise InputError(f"{name}, line {number}: wrong length: {len(row)} cells, not {width}")
    tokens = np.array(rows, np.uint8)
    if PATH in tokens and WALL not in tokens:
        raise InputError(f"{name}, line {block[0][0]}: draw the walls as #; X marks a path")
    return tokens


def from_drawings(document: Document) -> Iterator[Entry]:
    """Read mazes with empty lines between them. A title or comment may stand above or below one."""
    for block in _blocks(document.lines()):
        width = max((len(line.rstrip()) for _, line in block if _is_row(line)), default=0)
        rows = [place for place, (_, line) in enumerate(block) if not _is_title(line, width)]
        if rows:
            block = block[rows[0] : rows[-1] + 1]
            yield Entry(f"{document.name}, line {block[0][0]}", _grid(block, document.name))


# Tables, where a field holds a maze's rows one after the other


def _field_rows(value: Any) -> list[str] | None:
    """Return the rows of a field that holds a maze: as one square run of cells, or as lines."""
    if isinstance(value, list) and value and all(isinstance(row, str | list) for row in value):
        if all("S" in row and len(row) >= 9 for row in value):  # these are mazes, and no rows
            return None
        value = "\n".join(_in_our_symbols(["".join(map(str, row)) for row in value]))
    if not isinstance(value, str) or len(value) < 9 or "#" not in value:
        return None
    if sum(symbol not in _TOKENS for symbol in value.replace("\n", "")) > len(value) // 20:
        return None
    if "\n" in value:
        return value.strip("\n").split("\n")
    # A space is an open cell, unless it stands around a field that is a square without it.
    for cells in (value, value.removeprefix(" "), value.strip()):
        side = math.isqrt(len(cells))
        if side * side == len(cells):
            return [cells[first : first + side] for first in range(0, len(cells), side)]
    return [value, ""]  # rows of unequal length, which are refused


def _table_records(document: Document) -> Iterator[Record]:
    columns = 0
    for number, line in document.table_lines():
        where = f"{document.name}, line {number}"
        with naming(where):
            fields = split_fields(line)[0]
        has_maze = any(map(_field_rows, fields))
        if has_maze or any(map(is_input_name, fields)):
            columns = len(fields)
        elif len(fields) == columns and sum(map(bool, fields)) > 1:
            raise InputError(f"{where}: holds no maze, as the rows beside it do")
        if has_maze:
            yield where, dict(enumerate(fields))


def _mazes_in(value: Any) -> list[list[list[str]]]:
    """Return the mazes within a value: for each, the rows of all fields that hold it."""
    if rows := _field_rows(value):
        return [[rows]]
    if not isinstance(value, list | dict):
        return []
    parts = value.values() if isinstance(value, dict) else value
    columns = list(filter(None, map(_mazes_in, parts)))
    if isinstance(value, dict) and len(set(map(len, columns))) == 1:
        # Fields belong together if one draws the paths that another lacks, or if they are alike.
        firsts = {tuple(map(_TOKENS.get, "".join(column[0][0]))) for column in columns}
        if len(firsts) == 1 or len({PATH in first for first in firsts}) > 1:
            return [list(itertools.chain(*fields)) for fields in zip(*columns, strict=True)]
    return list(itertools.chain(*columns))


def is_table(document: Document) -> bool:
    """Tell whether a field of the first records is a whole maze, with its start or its goal."""
    records = [document.first_record]
    if document.kind == "text":
        with contextlib.suppress(InputError):
            lines = itertools.islice(document.table_lines(), 10)
            rows = [split_fields(line)[0] for _, line in lines]
            # A lone field is a drawing's row, unless each has its own start and goal.
            lone = [fields[0] for fields in rows if len(fields) == 1 and "#" in fields[0]]
            are_whole = all(len(text) >= 25 and "S" in text and "G" in text for text in lone)
            records = [dict(enumerate(fields)) for fields in rows if len(fields) > 1 or are_whole]
    grids = (rows for record in records for fields in _mazes_in(record) for rows in fields)
    return any(map(_has_ends, itertools.islice(grids, 10)))


def from_table(document: Document) -> Iterator[Entry]:
    """Read each record's maze. Of two fields with the same walls, one may draw the path."""
    records = _table_records(document) if document.kind == "text" else document.records()
    for where, record in records:
        found = _mazes_in(record)
        if not found:
            raise InputError(f"{where}: holds no maze")
        for fields in found:
            grids = [_field_grid(where, rows) for rows in fields]
            solved = max(grids, key=lambda grid: (grid == PATH).sum())
            if not all(np.array_equal(_unsolved(grid), _unsolved(solved)) for grid in grids):
                raise InputError(f"{where}: its fields hold different mazes")
            yield Entry(where, solved)


def _field_grid(where: str, rows: list[str]) -> np.ndarray:
    tokens = [_tokens(row, where) for row in rows]
    if len(set(map(len, rows))) > 1:
        cells = sum(map(len, rows))
        raise InputError(f"{where}: wrong length: {cells} cells make no square, or no equal rows")
    return np.array(tokens, np.uint8)


# Pictures and arrays


def from_picture(document: Document) -> Iterator[Entry]:
    with document.binary() as file:
        yield Entry(document.name, to_tokens(pictures.from_file(file.read(), document.name)))


def from_array(document: Document) -> Iterator[Entry]:
    """Read images, channels first or last, or tokens as grids or flat rows; one maze or many."""
    file = ArrayFile(document.path, axes=(1, 2, 3, 4))
    shape = file.shape
    has_tokens = OPEN <= file[0 if len(shape) > 2 else slice(None)].max() < TOKENS
    is_image = len(shape) == 4 or (len(shape) == 3 and 3 in shape[::2] and not has_tokens)
    is_flat = len(shape) <= 2 and math.isqrt(shape[-1]) ** 2 == shape[-1]
    is_flat = is_flat and (len(shape) == 1 or all(START in file[row] for row in (0, -1)))
    axes = 3 if is_image else 2 - is_flat  # of one maze
    most = 3 * pictures.MAX_SIDE**2
    check_count(f"{document.name}: values in a maze", math.prod(shape[-axes:]), 1, most)
    for index in range(shape[0]) if len(shape) > axes else [slice(None)]:
        array = file[index]
        where = f"{document.name}, maze {index + 1 if isinstance(index, int) else 1}"
        with naming(where):
            tokens = _image_tokens(array) if is_image else array
            if np.isin(tokens, (0, 1)).all():  # the wall is what frames the maze
                tokens = np.where(tokens == tokens.flat[0], WALL, OPEN)
            if (tokens.ndim == 1 and not is_flat) or not np.isin(tokens, range(TOKENS)).all():
                raise InputError("a grid of 1 (wall), 2 (open), 3 (start) and 4 (goal) is expected")
        yield Entry(where, tokens.reshape(math.isqrt(tokens.size), -1) if is_flat else tokens)


def _image_tokens(image: np.ndarray) -> np.ndarray:
    if 3 not in image.shape[::2]:
        raise InputError(f"an image needs 3 channels, and this has shape {image.shape}")
    colours = image.transpose(1, 2, 0) if image.shape[0] == 3 else image
    is_lit = colours > (127 if image.max() > 1 else 0.5)
    return to_tokens(pictures.from_pixels(is_lit * np.uint8(255)))


# From entries to a model's inputs, and back


@dataclass(frozen=True)
class MazeForm(Form):
    """Mazes of one shape that were read from a file. An answer is a grid of tokens of that shape.

    The model gets each as an image, or as flat tokens that walls pad to a square.
    """

    shape: tuple[int, ...]

    def answer(self, x: np.ndarray, prediction: np.ndarray) -> np.ndarray:
        return to_tokens(self.maze(x), self._path(prediction))

    def text(self, x: np.ndarray, prediction: np.ndarray | None = None) -> str:
        return to_text(self.maze(x), None if prediction is None else self._path(prediction))

    def png(self, x: np.ndarray, prediction: np.ndarray) -> bytes:
        from PIL import Image

        cells = _PALETTE[self.answer(x, prediction)]
        scale = max(1, 600 // max(cells.shape))
        buffer = io.BytesIO()
        Image.fromarray(cells.repeat(scale, 0).repeat(scale, 1)).save(buffer, "PNG")
        return buffer.getvalue()

    def maze(self, x: np.ndarray) -> Maze:
        return from_tokens(self._unpadded(x) if x.ndim == 1 else tokens_of_colours(cells_of(x)))

    def _path(self, prediction: np.ndarray) -> np.ndarray:
        return self._unpadded(prediction) >= START if prediction.ndim == 1 else cells_of(prediction)

    def _unpadded(self, tokens: np.ndarray) -> np.ndarray:
        return tokens.reshape(math.isqrt(len(tokens)), -1)[: self.shape[0], : self.shape[1]]


def _checked(entry: Entry, *, needs_path: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return a maze's tokens without its path, and with it."""
    with naming(entry.where):
        check_count("a maze's side", max(entry.tokens.shape), 1, MAX_SIZE + 2)
        plain = with_ends_at_gaps(_unsolved(entry.tokens))
        maze = from_tokens(plain)
        path = ((entry.tokens == PATH) & maze.open) | (plain >= START)
        if needs_path and distances(path, maze.start)[maze.goal] < 0:
            raise InputError(
                "the maze has no path drawn from its start to its goal, to train on or to score by"
            )
    return to_tokens(maze), to_tokens(maze, path)


def read(
    entries_of: Callable[[Document], Iterator[Entry]], documents: list[Document], request: Request
) -> DataSet:
    """Read the mazes of some files as (N, rows, columns) tokens, which no model takes yet."""
    entries = itertools.chain.from_iterable(map(entries_of, documents))
    wanted = itertools.islice(entries, request.enough)
    parts = []
    for shape, run in itertools.groupby(wanted, lambda entry: entry.tokens.shape):
        pairs = np.array([_checked(entry, needs_path=request.needs_labels) for entry in run])
        labels = pairs[:, 1] if request.needs_labels else unlabelled(len(pairs))
        parts.append(Part(pairs[:, 0], labels, form=MazeForm(shape)))
    if not parts:
        raise InputError(f"{documents[0].name}: holds no maze")
    return DataSet(documents[0].name, MazeTokens.name, TOKENS, parts)


def as_images(data: DataSet, *, has_labels: bool) -> DataSet:
    """Draw the mazes that `read` found as Deep Thinking's images, when they are needed."""

    def images(grids: np.ndarray) -> np.ndarray:
        return np.stack([to_image(from_tokens(grid)) for grid in grids])

    parts = []
    for part in data.parts:
        labels = cast(Rows, part.labels)
        if has_labels:
            labels = Converted(labels, lambda grids: to_pixels(grids >= START))
        size = max(1, part.inputs.shape[1] - 2)
        parts.append(Part(Converted(part.inputs, images), labels, size, form=part.form))
    return dataclasses.replace(data, task=MazeImages.name, classes=2, parts=parts)


def as_squares(data: DataSet, cells: int | None, *, has_labels: bool) -> DataSet:
    """Pad the mazes that `read` found with walls to squares, of `cells` if the model needs that."""

    def flat(grids: Any, side: int) -> np.ndarray:
        margins = [(0, 0), (0, side - grids.shape[1]), (0, side - grids.shape[2])]
        return np.pad(grids, margins, constant_values=WALL).reshape(len(grids), -1)

    sides = [max(*part.inputs.shape[1:], math.isqrt(cells or 0)) for part in data.parts]
    if has_labels:  # in one part, which training needs
        side = max(sides)
        inputs = np.concatenate([flat(part.inputs, side) for part in data.parts])
        labels = np.concatenate([flat(part.labels, side) for part in data.parts])
        return data.with_parts(Part(inputs, labels, side, ignored=0))
    parts = [
        Part(flat(part.inputs, side), part.labels, side, form=part.form)
        for part, side in zip(data.parts, sides, strict=True)
    ]
    return data.with_parts(*parts)


def is_unfinished(data: DataSet) -> bool:
    """Tell whether this is what `read` returns."""
    return isinstance(data.parts[0].form, MazeForm) and data.parts[0].size is None


# The image folders of easy-to-hard


def is_image_folder(document: Document) -> bool:
    return any((document.path / name).is_file() for name in ("inputs.npy", "solutions.npy"))


def image_folders(root: Path, split: str) -> list[Path]:
    """Return the folders of one split, smallest mazes first."""
    sizes = {}
    for path in root.glob(f"maze_data_{split}_*/"):
        size = path.name.rpartition("_")[2]
        if size.isdecimal() and path.name == f"maze_data_{split}_{size}":
            sizes[path] = int(size)
    return sorted(sizes, key=sizes.__getitem__)


def _read_images(folder: Path, limit: int | None) -> Part:
    inputs = ArrayFile(folder / "inputs.npy", axes=(4,))
    labels = ArrayFile(folder / "solutions.npy", axes=(3,))
    count, channels, height, width = inputs.shape
    if channels != 3:
        raise InputError(f"{inputs.path}: has shape {inputs.shape}; expected (N, 3, H, W)")
    check_count(f"{inputs.path}: the image's side", max(height, width), 1, MAX_IMAGE_SIDE)
    if labels.shape != (count, height, width):
        raise InputError(f"{labels.path}: has shape {labels.shape}, but the inputs {inputs.shape}")
    part = Part(inputs, labels, max(1, (height - 6) // 2)).first(limit)
    check_values(part.inputs, inputs.path, lambda v: (v >= 0) & (v <= 1), "values from 0 to 1")
    check_values(cast(Rows, part.labels), labels.path, lambda v: (v == 0) | (v == 1), "0 or 1")
    return part


def read_images(folders: list[Document], request: Request) -> DataSet:
    """Read a folder for each size. Without labels, inputs.npy may hold any model's inputs."""
    if request.needs_labels:
        parts = [_read_images(folder.path, request.enough) for folder in folders]
        return DataSet(folders[0].name, None, 2, parts)
    arrays = [ArrayFile(folder.path / "inputs.npy") for folder in folders]
    parts = [Part(array, unlabelled(array.shape[0])) for array in arrays]
    return DataSet(folders[0].name, None, None, parts)


def write_images(data: DataSet, root: Path, split: str) -> None:
    for part in data.parts:
        folder = root / f"maze_data_{split}_{part.size}"
        write_array(folder / "inputs.npy", part.inputs, np.float32)
        write_array(folder / "solutions.npy", cast(Rows, part.labels), np.float32)
