"""Every puzzle of a file, whichever format it has."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from imr_fast.data.text import numbered_lines
from imr_fast.errors import InputError
from imr_fast.tasks.sudoku import structured
from imr_fast.tasks.sudoku.entry import Entry
from imr_fast.tasks.sudoku.text import read_entries

_JSON = re.compile(r'\s*(\{|\[\s*([\["{]|(\d+|null)\s*[,\]]|$))')
_XML = re.compile(r"\s*<([?!]|opensudoku|game|html|svg|\w+>\s*$)", re.IGNORECASE)
_COMMENT = re.compile(r"\s*(#|//)")


def is_parquet(start: bytes) -> bool:
    return start.startswith(b"PAR1")


def _with_answers(entries: Iterable[Entry]) -> Iterator[Entry]:
    """A full grid that solves the puzzle just before it is that one's answer."""
    waiting = None
    for entry in entries:
        if waiting is not None and entry.answer is None and waiting.is_solved_by(entry.puzzle):
            entry = dataclasses.replace(waiting, answer=entry.puzzle)
        elif waiting is not None:
            yield waiting
        waiting = entry if entry.answer is None else None
        if waiting is None:
            yield entry
    if waiting is not None:
        yield waiting


def _entries(file: BinaryIO, name: str) -> Iterator[Entry]:
    start = file.read(4)
    file.seek(0)
    if is_parquet(start):
        return structured.from_parquet(file, name)
    lines = numbered_lines(file, name, any_length=_JSON.match)
    head, first = [], (1, "")
    for first in lines:
        head.append(first)
        if first[1].strip() and not _COMMENT.match(first[1]):
            break
    every = itertools.chain(head, lines)
    if _XML.match(first[1]):
        return structured.from_xml(list(every), name)
    if not _JSON.match(first[1]):
        return read_entries(every, name)
    kept = [(number, line) for number, line in every if not _COMMENT.match(line)]
    try:
        return iter(list(structured.from_json(kept, name)))
    except InputError:
        # Lists as Python or NumPy print them are read as rows of text.
        if any(mark in line for _, line in kept for mark in '{:"'):
            raise
        return read_entries(kept, name)


def entries_of(file: BinaryIO, name: str) -> Iterator[Entry]:
    return _with_answers(_entries(file, name))
