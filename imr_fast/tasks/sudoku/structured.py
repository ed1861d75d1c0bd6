"""Sudoku in JSON, JSON Lines, Parquet and OpenSudoku's XML."""

import html
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from imr_fast.errors import InputError
from imr_fast.tasks.sudoku.entry import LENGTHS, Entry
from imr_fast.tasks.sudoku.text import columns_in, looks_like_puzzle

_GAME = re.compile(r"<!--.*?-->|<game\b([^>]*)>", re.DOTALL)
_DATA = re.compile(r"""\bdata\s*=\s*(["'])(.*?)\1""", re.DOTALL)


def _cells(value: Any) -> str | None:
    """A grid's text, from a string, its cells, or its rows as either. None for anything else."""
    if isinstance(value, str):
        text = re.sub(r"[\s|,\[\]]", "", value)
        return text if looks_like_puzzle(text) else None
    if not isinstance(value, list) or not value:
        return None
    if all(isinstance(row, list) for row in value) and len(value) ** 2 in LENGTHS:
        value = [cell for row in value for cell in row] if len(value[0]) < 16 else value
    if any(isinstance(cell, list | dict) or len(str(cell)) >= 16 for cell in value):
        return None
    cells = ["." if cell in (None, "", " ") else str(cell).removesuffix(".0") for cell in value]
    text = "".join(cells)
    is_even = len(set(map(len, cells))) == 1
    return (text if is_even else "?".join(cells)) if looks_like_puzzle(text) else None


def _grids(value: Any, where: str) -> Iterator[tuple[str, str]]:
    """Of a field that must hold one grid or many: each with its place."""
    if (text := _cells(value)) is not None or not isinstance(value, list | dict):
        yield where, "" if value is None else text or str(value)
        return
    for name, part in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _grids(part, f"{where}[{name!r}]")


def entries_in(value: Any, where: str) -> Iterator[Entry]:
    """Every grid within a value. A field that is named as a puzzle must be one."""
    if (text := _cells(value)) is not None:
        yield Entry(where, text)
    elif isinstance(value, list):
        found = [list(entries_in(part, f"{where}[{n}]")) for n, part in enumerate(value)]
        if len(value) > 3 and 2 * sum(map(bool, found)) > len(value) and not all(found):
            raise InputError(f"{where}[{found.index([])}]: is no puzzle, as those beside it are")
        yield from (entry for entries in found for entry in entries)
    elif isinstance(value, dict):
        yield from _of_record(value, where)


def _holds_records(value: Any) -> bool:
    parts = [value, *value] if isinstance(value, list) else [value]
    return any(isinstance(part, dict) and not "".join(part).isdigit() for part in parts)


def _of_record(record: dict[str, Any], where: str) -> Iterator[Entry]:
    fields = {name: value for name, value in record.items() if not _holds_records(value)}
    # "sudoku": "easy" may stand beside the real one.
    names = sorted(fields, key=lambda name: not any(entries_in(fields[name], where)))
    puzzle, answer = (None if at is None else names[at] for at in columns_in(names))
    if puzzle is not None:
        puzzles = list(_grids(fields[puzzle], f"{where}[{puzzle!r}]"))
        answers = (
            [text for _, text in _grids(fields[answer], where)] if answer else [""] * len(puzzles)
        )
        if len(answers) != len(puzzles):
            raise InputError(f"{where}: has {len(puzzles)} puzzles, and {len(answers)} answers")
        for (place, text), solution in zip(puzzles, answers, strict=True):
            yield Entry(place, text, solution or None)
    for name, value in record.items():
        if puzzle is None or name not in fields:
            yield from entries_in(value, f"{where}[{name!r}]")


def from_json(lines: list[tuple[int, str]], name: str) -> Iterator[Entry]:
    """One value, or any number of them in a row, as in JSON Lines."""
    # Whole numbers stay text, so that a grid written as one keeps its digits.
    decoder, text = json.JSONDecoder(parse_int=str), "\n".join(line for _, line in lines)
    at, line, spaces = 0, 0, re.compile(r"\s*").match
    while (start := spaces(text, at).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
            where = f"{name}, line {lines[line][0]}"
            found = list(entries_in(value, f"{where}, JSON"))
        except json.JSONDecodeError as error:
            place = f"{name}, line {lines[error.lineno - 1][0]}"
            raise InputError(f"{place}: this is not valid JSON ({error.msg})") from error
        except RecursionError as error:
            raise InputError(f"{name}: this JSON is nested too deeply") from error
        if not found:
            raise InputError(f"{where}: this JSON holds no Sudoku puzzle")
        yield from found
        line += text.count("\n", start, at)


def from_xml(lines: list[tuple[int, str]], name: str) -> Iterator[Entry]:
    """No XML parser is needed for one attribute, and none gets to expand entities."""
    games = [game for game in _GAME.findall("\n".join(line for _, line in lines)) if game]
    if not games:
        raise InputError(f"{name}: is XML or HTML, of which only OpenSudoku's games are read")
    for number, game in enumerate(games, 1):
        data = _DATA.search(game)
        yield Entry(f"{name}, game {number}", html.unescape(data[2]).strip() if data else "")


def from_parquet(file: BinaryIO, name: str) -> Iterator[Entry]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(f"{name}: is a Parquet file; to read it, pip install pyarrow") from error
    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(4096)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            if not (found := list(entries_in(row, f"{name}, row {number}"))):
                raise InputError(f"{name}, row {number}: holds no Sudoku puzzle")
            yield from found
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{name}: this Parquet file cannot be read ({error})") from error
