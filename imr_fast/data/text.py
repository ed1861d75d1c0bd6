"""Reading text files in the encodings that people's editors and spreadsheets write."""

import codecs
import io
import unicodedata
from collections.abc import Callable, Iterator
from typing import BinaryIO

from imr_fast.data.formats import other_than_text
from imr_fast.errors import InputError

MAX_LINE = 65_536


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if len(start) >= 4 and not any(start[1:4:2]):
        return "utf-16-le"
    if len(start) >= 4 and not any(start[0:4:2]):
        return "utf-16-be"
    return "utf-8"


def numbered_lines(
    file: BinaryIO, name: str, any_length: Callable[[str], object] | None = None
) -> Iterator[tuple[int, str]]:
    """(line number, line) with no line ending. `file` must be seekable.

    A line may pass the limit if its beginning satisfies `any_length`.
    """
    start = file.read(32)
    if what := other_than_text(start):
        raise InputError(f"{name}: this is {what}")
    file.seek(0)
    # Puzzles are ASCII, so a title or a comment in another code page can do no harm.
    reader = io.TextIOWrapper(file, _encoding(start), errors="replace")
    for number, line in enumerate(iter(lambda: reader.readline(MAX_LINE + 2), ""), 1):
        if len(line.rstrip("\n")) > MAX_LINE:
            if not (any_length and any_length(line.lstrip("\ufeff"))):
                raise InputError(f"{name}, line {number}: is longer than {MAX_LINE:,} characters")
            line += "" if line.endswith("\n") else reader.readline()
        line = line.rstrip("\n").lstrip("\ufeff").rstrip("\x1a")
        if "\0" in line:
            raise InputError(f"{name}, line {number}: this is not a text file")
        if not line.startswith("```"):  # the fence around text that was pasted from Markdown
            yield number, unicodedata.normalize("NFKC", line)
