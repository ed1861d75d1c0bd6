"""Sudoku as people store it: a puzzle a line, grids, .sdk files and CSV."""

import csv
import re
from collections.abc import Iterable, Iterator

from imr_fast.errors import InputError
from imr_fast.tasks.sudoku import grids as sudoku
from imr_fast.tasks.sudoku.entry import CELLS, LENGTHS, Entry

PUZZLE_COLUMNS = {
    "puzzle",
    "question",
    "quiz",
    "quizze",
    "problem",
    "sudoku",
    "grid",
    "input",
    "board",
}
ANSWER_COLUMNS = {"solution", "answer", "solved", "label", "target", "output"}

_SPACING = re.compile(r"[\s|!\u2500-\u257f]")
_RULE = re.compile(r"[-=+*|!:.,;'\"\]\[)\s\u2500-\u257f]*")
_SCIENTIFIC = re.compile(r"\d([.,]\d+)?E\+?\d\d", re.IGNORECASE)
_WHOLE_GRID = r"""(?<![0-9._])([0-9._]{81}|[0-9._]{36}|[0-9._]{16})(?![0-9._])"""
# A row whose name has a # in it, and so no comment: "#2 ...", "Daily #2,...".
_NAMED_ROW = re.compile(
    rf"#(\d{{1,9}}:?\s+|\s?(?![^,;\t]*[0-9._]{{16}})[^,;\t]{{0,15}}[,;\t].*?){_WHOLE_GRID}"
)
_NOT_PUZZLES = {"state", "pencilmarks", "colours", "colors"}  # an .sdk file's further sections


def _fields(line: str) -> list[str]:
    """A line cut at its delimiter, without quotes or a spreadsheet's marks for text."""
    bare = re.sub(r'"[^"]*"', "", line) if '"' in line else line
    delimiter = next((mark for mark in "\t;," if mark in bare), ":" if ":" in bare else ",")
    if delimiter in "\t;" and bare.count(",") > bare.count(delimiter) and "E+" not in bare:
        delimiter = ","
    fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [field.strip().removeprefix("=").strip("\"'").strip() for field in fields]


def columns_in(fields: list[str]) -> tuple[int | None, int | None]:
    """Which of these names are the puzzle's and the answer's."""
    names = [re.sub(r"[^a-z]", "", field.lower()).removesuffix("s") for field in fields]
    puzzle = next((i for i, name in enumerate(names) if name in PUZZLE_COLUMNS), None)
    return puzzle, next((i for i, name in enumerate(names) if name in ANSWER_COLUMNS), None)


def _header(fields: list[str]) -> tuple[int, int | None] | None:
    """A lone word may as well be a title, and its column needs no header anyway."""
    words = sum(bool(re.search("[a-zA-Z]", field)) for field in fields)
    if words < 2 or any(looks_like_puzzle(_SPACING.sub("", field)) for field in fields):
        return None
    puzzle, answer = columns_in(fields)
    return None if puzzle is None else (puzzle, answer)


def _without_brackets(line: str) -> str:
    """A list of cells or of rows, as a language prints it, becomes its cells alone."""

    def cells(found: re.Match[str]) -> str:
        text = re.sub(r"""None|null|nan|'\s?'|"\s?"(?=\s*[,\]])""", ".", found[0])
        if not re.fullmatch(r"""[][\s,'"0-9._]+""", text) or len(re.findall("[0-9._]", text)) < 4:
            return found[0]
        return re.sub(r"""[][\s,'"]""", "", text)

    bare = re.sub(r"\[(?:[^][]|\](?=[\s,]*[][])|\[)*\]+", cells, line)
    return line if bare == line else re.sub(r"^\s*\w+\s*=\s*(np\.array\()?|[,;)]+\s*$", "", bare)


def looks_like_puzzle(text: str) -> bool:
    cells = sum(map(len, CELLS.findall(text)))
    unknown_blanks = cells >= 16 and len(text) == 81 and len(set(text)) <= 11
    return unknown_blanks or (len(text) >= 16 and 2 * cells > len(text) + 8)


def _one_line(
    where: str, fields: list[str], columns: tuple[int, int | None] | None
) -> Entry | None:
    """The puzzle of a line that holds a whole one."""
    if columns is not None:
        puzzle, answer = (
            "" if at is None or at >= len(fields) else _SPACING.sub("", fields[at])
            for at in columns
        )
        return Entry(where, puzzle, answer or None)
    if sum(map(bool, fields)) == 1:
        words = re.split(r"[\s|]+", "".join(fields))
        if any(len(word) >= 16 for word in words):
            fields = words
    cells = [field for field in fields if field]
    if len(cells) in LENGTHS and all(len(cell) == 1 for cell in cells):
        return Entry(where, "".join(cells))
    grids = [grid for field in fields if looks_like_puzzle(grid := _SPACING.sub("", field))]
    if not grids:
        return None
    counted = len(fields) > 1 and fields[0] == grids[0] and re.fullmatch("[0-9]{1,15}", fields[1])
    return Entry(where, grids[0], next(iter(grids[1:]), None), int(fields[1]) if counted else None)


def _grid_row(fields: list[str]) -> str | None:
    if len(fields) in sudoku.BOXES and all(len(field) <= 1 for field in fields):
        fields = [field or "." for field in fields]  # a spreadsheet, with its blanks left empty
    row = _SPACING.sub("", "".join(fields))
    mostly_cells = 3 * sum(map(len, CELLS.findall(row))) >= 2 * len(row) and len(row) > 6
    return row if CELLS.fullmatch(row) or (mostly_cells and len(row) == 9) else None


def _content(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """The lines without comments, and without the notes of an .sdk file."""
    wanted, is_sdk = True, False
    for number, line in lines:
        if section := re.fullmatch(r"\s*\[([A-Za-z ]+)\]\s*", line):
            name = section[1].replace(" ", "").lower()
            is_sdk |= name == "puzzle"
            wanted = not (is_sdk and name in _NOT_PUZZLES)
        elif wanted and not re.match(r"\s*(//|sep=)", line):
            comment = re.search(r'^\s*#(?![,;\t])|\s#[^"]*$', line) if "#" in line else None
            if comment and not _NAMED_ROW.search(line, comment.start()):
                line = line[: comment.start()]
            if line.strip() or not comment:
                yield number, _without_brackets(line) if "[" in line else line


def read_entries(lines: Iterable[tuple[int, str]], name: str) -> Iterator[Entry]:
    """Every puzzle of a file. A line that might be a damaged puzzle is an error, never skipped."""
    columns, found = None, False
    rows: list[str] = []
    first_row = ""

    def check_no_grid_is_open() -> None:
        if rows:
            raise InputError(f"{first_row}: this grid has {len(rows)} rows, not {len(rows[0])}")

    for number, line in _content(lines):
        where = f"{name}, line {number}"
        fields = _fields(line)
        inside_sheet = bool(rows) and len(fields) == len(rows[0]) and not any(fields)
        is_rule = _RULE.fullmatch(line) and (re.search("[-=─═]{2}", line) or "." not in line)
        if is_rule and not inside_sheet:
            continue
        if header := _header(fields):
            columns = header
            continue
        entry = _one_line(where, fields, columns)
        for field in fields if entry is None else (entry.puzzle, entry.answer or "", *fields[:2]):
            if _SCIENTIFIC.fullmatch(field):
                raise InputError(
                    f"{where}: a spreadsheet turned the digits into the number {field}, and they "
                    "are lost; import the column as text, and export it again"
                )
        if entry is not None:
            check_no_grid_is_open()
            found = True
            yield entry
        elif (row := _grid_row(fields)) is not None:
            if len(row) not in ((len(rows[0]),) if rows else sudoku.BOXES):
                wanted = len(rows[0]) if rows else "81 (or 9, in a row of a grid)"
                raise InputError(f"{where}: wrong length: {len(row)} cells, not {wanted}")
            first_row = first_row if rows else where
            rows.append(row)
            if len(rows) == len(row):
                found = True
                yield Entry(first_row, "".join(rows))
                rows.clear()
        else:
            check_no_grid_is_open()  # anything else is a title
    check_no_grid_is_open()
    if not found:
        raise InputError(f"{name}: holds no Sudoku puzzle")
