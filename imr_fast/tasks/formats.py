"""The table of formats. A file is first recognised by a cheap test, and only then read.

To add a format, write its test and its reader beside its task, and add a line to `FORMATS`.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from imr_fast.data.dataset import DataSet
from imr_fast.data.readers import Document, Request, read_npy, read_npz
from imr_fast.errors import InputError
from imr_fast.tasks import arc, tokens
from imr_fast.tasks import prefix_sums as sums
from imr_fast.tasks.mazes import io as mazes
from imr_fast.tasks.sudoku import io as sudoku

Reader = Callable[[list[Document], Request], DataSet]  # of a file, or of the shards of one set

# What a format holds, and what a model is for.
SUDOKU, MAZES, ARC, PREFIX_SUMS, ANY = "Sudoku", "mazes", "ARC", "prefix sums", "any task"


@dataclass(frozen=True)
class Format:
    title: str  # completes "this file is ..."
    subject: str
    claims: Callable[[Document], bool]
    read: Reader


def _single(read: Callable[[Document, Request], DataSet]) -> Reader:
    def read_one(documents: list[Document], request: Request) -> DataSet:
        if len(documents) > 1:
            raise InputError(f"{documents[0].name}: is one of several; join them, or name one")
        return read(documents[0], request)

    return read_one


def _is(kind: str) -> Callable[[Document], bool]:
    return lambda document: document.kind == kind


def _is_maze_table(document: Document) -> bool:
    return mazes.is_table(document) and not arc.is_arc(document)  # whose grids may be of 0 and 1


def _sudoku(title: str, claims: Callable[[Document], bool], entries: Callable) -> Format:
    return Format(title, SUDOKU, claims, partial(sudoku.read, entries))


def _mazes(title: str, claims: Callable[[Document], bool], entries: Callable) -> Format:
    return Format(title, MAZES, claims, partial(mazes.read, entries))


ARC_JSON = Format("ARC's JSON", ARC, arc.is_arc, _single(arc.read_arc))
NPY = Format("a NumPy array", ANY, _is("npy"), _single(read_npy))
FORMATS = (
    _sudoku("Sudoku as text or CSV", sudoku.is_text, sudoku.from_text),
    _sudoku("Sudoku in JSON or Parquet", sudoku.is_records, sudoku.from_records),
    _sudoku("Sudoku in OpenSudoku's XML", sudoku.is_opensudoku, sudoku.from_opensudoku),
    _mazes("a maze drawn in text", mazes.is_drawing, mazes.from_drawings),
    _mazes("a table of mazes", _is_maze_table, mazes.from_table),
    _mazes("a picture of a maze", _is("picture"), mazes.from_picture),
    Format("a folder of maze images", ANY, mazes.is_image_folder, mazes.read_images),
    ARC_JSON,
    Format("easy-to-hard's prefix sums", PREFIX_SUMS, sums.has_files, _single(sums.read_files)),
    Format("a token folder", ANY, tokens.is_token_folder, _single(tokens.read_tokens)),
    Format("a .npz of arrays", ANY, _is("npz"), _single(read_npz)),
    NPY,
)
# For `solve`, once the model has told what a bare array must be.
MAZE_ARRAY = _mazes("a NumPy array of mazes", _is("npy"), mazes.from_array)


def claims_of(document: Document) -> list[Format]:
    try:
        return [each for each in FORMATS if each.claims(document)]
    except RecursionError as error:
        raise InputError(f"{document.name}: this JSON is nested too deeply") from error


def recognise(document: Document, subject: str | None = None) -> Format:
    """Return the one format that claims a document. The model's `subject` settles a dispute.

    Raises:
        InputError: None claims it, or several do. The message says what was seen and what is read.
    """
    found = claims_of(document)
    if len(found) > 1:
        found = [each for each in found if each.subject == subject] or found
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(
            f"{document.name}: could be {' or '.join(each.title for each in found)}; keep one kind "
            "in it, or give it to a model of the task that you mean"
        )
    if document.kind in (None, "zip"):
        raise InputError(f"{document.name}: this is {document.description}")
    wanted = [each for each in FORMATS if subject is None or each.subject in (subject, ANY)]
    titles = "; ".join(each.title for each in wanted)
    raise InputError(
        f"{document.name}: is {_what_is_seen(document)}, which is in none of the formats that are "
        f"read{f' for {subject}' if subject else ''}: {titles}"
    )


def _what_is_seen(document: Document) -> str:
    if document.kind == "folder":
        names = sorted(path.name for path in document.path.iterdir())
        return f"a folder with {', '.join(names[:5])}" if names else "an empty folder"
    if document.kind in ("text", "xml"):
        first = next((line for _, line in document.head if line.strip()), None)
        if first is None:
            return "an empty file"
        return f"{document.description} that begins {first[:40]!r}"
    record = document.first_record
    record = record[0] if isinstance(record, list) and record else record
    if isinstance(record, dict):
        return f"{document.description} with the fields {', '.join(map(repr, list(record)[:6]))}"
    return document.description


def read(found: Format, documents: list[Document], request: Request) -> DataSet:
    """Read a file, or the shards of one set, and note its format for later messages."""
    try:
        return dataclasses.replace(found.read(documents, request), format=found.title)
    except RecursionError as error:
        raise InputError(f"{documents[0].name}: this JSON is nested too deeply") from error
