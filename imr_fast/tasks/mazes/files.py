"""Mazes as people store them in text and in .npy arrays."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from imr_fast.data.arrays import ArrayFile
from imr_fast.errors import InputError, check_count, naming
from imr_fast.tasks.mazes import grids as mazes
from imr_fast.tasks.mazes import pictures

SYMBOLS = "## SGo"  # by token
_TOKENS = {"#": mazes.WALL, "█": mazes.WALL, "S": mazes.START, "G": mazes.GOAL, "E": mazes.GOAL}
_TOKENS |= dict.fromkeys(" .O_*", mazes.OPEN)
_POSTS = re.compile(r"\s*([+o])((-+| +)\1)+\s*")  # as in +--+--+


def has_end(line: str) -> bool:
    """Whether this is a maze's line with its start or its goal."""
    return bool(re.fullmatch(r"[#█ .o|SGE]*", line) and re.search("[SGE]", line))


def _from_grid(tokens: np.ndarray) -> mazes.Maze:
    check_count("a maze's side", max(tokens.shape), 1, mazes.MAX_SIZE + 2)
    return mazes.from_tokens(mazes.with_ends_at_gaps(tokens))


def _without_posts(block: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """A drawing of posts and walls, with one character for each of them and for each room."""
    top = block[0][1].rstrip()
    if not _POSTS.fullmatch(top) or "-" not in top:
        return block
    posts = [at for at, mark in enumerate(top) if mark == top[-1]]
    cuts = [cut for post in posts for cut in (post, post + 1)]

    def cell(text: str) -> str:
        marks = set(text) - set(" .*")
        return "#" if marks & {*"-|+"} else "".join(sorted(marks))[:1] or " "

    lines = []
    for place, (number, line) in enumerate(block):
        line = line.rstrip()
        cells = [cell(line[first:end]) for first, end in itertools.pairwise(cuts)]
        if place % 2 == 0:
            cells[::2] = "#" * len(posts)
        lines.append((number, "".join(cells).replace(" ", ".") + line[cuts[-1] :]))
    return lines


def _is_comment(line: str) -> bool:
    """A wall is a # too, but no maze holds other letters than its own."""
    return line.startswith("# ") and any(c.isalnum() and c.upper() not in _TOKENS for c in line)


def from_text(lines: Iterable[tuple[int, str]], name: str) -> Iterator[mazes.Maze]:
    """Mazes with empty lines between them: # is a wall, a space or . is open, S and G the ends."""
    content = ((number, line) for number, line in lines if not _is_comment(line))
    for filled, group in itertools.groupby(content, lambda pair: bool(pair[1].strip())):
        if not filled:
            continue
        block = _without_posts(list(itertools.islice(group, mazes.MAX_SIZE + 3)))
        width = max(len(line.rstrip()) for _, line in block)
        # An editor may have trimmed open cells from the end of a line, but not a wall.
        walled = all(line.rstrip()[-1] in "#█" for _, line in block)
        rows = []
        for number, line in block:
            row = line.rstrip().upper()
            if stray := next((c for c in row if c not in _TOKENS), None):
                raise InputError(
                    f"{name}, line {number}: {stray!r} is none of #, space, ., S, G, E"
                )
            if walled and len(line) < width:
                raise InputError(
                    f"{name}, line {number}: wrong length: {len(row)} cells, not {width}"
                )
            rows.append(bytes(_TOKENS[c] for c in row.ljust(width)))
        with naming(f"{name}, line {block[0][0]}"):
            yield _from_grid(np.frombuffer(b"".join(rows), np.uint8).reshape(-1, width))


def to_text(maze: mazes.Maze, path: np.ndarray | None = None) -> str:
    return "\n".join(
        "".join(SYMBOLS[token] for token in row) for row in mazes.to_tokens(maze, path)
    )


def from_array(path: Path) -> Iterator[mazes.Maze]:
    """Images, channels first or last, or tokens as grids or as flat rows; one maze or many."""
    file = ArrayFile(path, 1, 2, 3, 4)
    shape = file.shape
    images = len(shape) == 4 or (len(shape) == 3 and 3 in (shape[0], shape[2]) and _is_image(file))
    flat = len(shape) <= 2 and math.isqrt(shape[-1]) ** 2 == shape[-1]
    flat = flat and (len(shape) == 1 or all(mazes.START in file[row] for row in (0, -1)))
    many = len(shape) > (3 if images else 1 if flat else 2)
    check_count(f"{path}: values in a maze", math.prod(shape[many:]), 1, 3 * pictures.MAX_SIDE**2)
    for index in range(shape[0] if many else 1):
        array = file[index if many else slice(None)]
        with naming(f"{path}, maze {index + 1}"):
            if not images:
                if not np.isin(array, range(len(SYMBOLS))).all():
                    raise InputError("tokens must be 1 (wall), 2 (open), 3 (start) or 4 (goal)")
                yield _from_grid(array.reshape(math.isqrt(array.size), -1) if flat else array)
            elif 3 not in (array.shape[0], array.shape[2]):
                raise InputError(f"an image needs 3 channels, and this has shape {array.shape}")
            else:
                colours = array.transpose(1, 2, 0) if array.shape[0] == 3 else array
                lit = colours > (127 if array.max() > 1 else 0.5)
                yield pictures.from_pixels(lit * np.uint8(255))


def _is_image(file: ArrayFile) -> bool:
    """Tokens have an open cell's 2; pixels are 0 and 1, or 0 and 255."""
    return not 2 <= file[0].max() < len(SYMBOLS)
