"""Sudoku as people store it: lines, grids, tables, JSON, Parquet and XML.

A reader of text yields `Entry`s, and `read` checks them by the rules, many at a time. What might be
a damaged puzzle is an error that names its line, and is never skipped.
"""

import contextlib
import html
import itertools
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from imr_fast.data.dataset import DataSet, Part, unlabelled
from imr_fast.data.readers import (
    Document,
    Line,
    Request,
    is_answer_name,
    is_input_name,
    split_fields,
)
from imr_fast.errors import InputError, naming
from imr_fast.tasks.arc import is_arc
from imr_fast.tasks.sudoku.task import (
    BOXES,
    LENGTHS,
    Sudoku,
    SudokuForm,
    are_consistent,
    are_solutions,
    check_rules,
)

LARGER_SIDES = (12, 16, 25)  # which are refused by name

_CELLS = re.compile(r"[0-9._]+")
_DIGITS = bytes(0 if byte in b"._" else b"0123456789".find(byte) % 256 for byte in range(256))


class Entry(NamedTuple):
    """A puzzle as it is written, with its answer if the file has one."""

    where: str  # the file and the line
    puzzle: str
    answer: str | None = None
    solutions: int | None = None  # as a puzzle:count:solution line states


# Telling a grid from other text


def _resembles_grid(text: str) -> bool:
    """Tell whether a field is a whole grid, sound or damaged, and no date, hash or number."""
    others = _CELLS.sub("", text)
    if _is_long_grid(text):
        return True
    if len(text) in LENGTHS:  # perhaps with another mark for its blanks
        return len(set(others)) <= 1 and len(text) - len(others) >= 4
    return len(text) > 16 and not others and text.count(".") != 1


def _is_long_grid(text: str) -> bool:
    return len(text) >= 60 and len(_CELLS.sub("", text)) <= len(text) // 5


def _is_grid(text: str) -> bool:
    """Tell whether a field has the length and the digits of a grid."""
    side = math.isqrt(len(text))
    return len(text) in LENGTHS and bool(re.fullmatch(f"[0-{side}._]+", text))


def _speaks_for_sudoku(text: str) -> bool:
    """Tell a Sudoku, even a damaged 9×9 one, from the digits of any other grid."""
    return _resembles_grid(text) and (_is_grid(text) or 60 <= len(text) <= 100)


def _solves(answer: str, puzzle: str) -> bool:
    """Tell whether `answer` is a full grid that keeps the givens of a puzzle with blanks."""
    if len(answer) != len(puzzle) or answer == puzzle or not re.fullmatch("[1-9]+", answer):
        return False
    return all(
        given in "0._" or given == digit for given, digit in zip(puzzle, answer, strict=True)
    )


def _pick_columns(texts: Sequence[str], names: Sequence[str]) -> tuple[int | None, int | None]:
    """Return the places of a record's puzzle and answer. Content outweighs the fields' names."""
    grids = [place for place, text in enumerate(texts) if _resembles_grid(text)]
    named = [place for place, name in enumerate(names) if is_input_name(name)]

    def rank(place: int) -> tuple[int, ...]:
        text = texts[place]
        has_blank = any(blank in text for blank in "0._")
        is_named = place in named
        digits = min(len(set(text)), 3)  # a mask of the givens has only two
        may_be_puzzle = place in grids and (has_blank or is_named or not named)
        return may_be_puzzle, is_named, has_blank, _is_long_grid(text), _is_grid(text), digits

    puzzle = max([*named, *grids], key=rank, default=None)
    if puzzle is None:
        return None, None
    others = [place for place in grids if place != puzzle]
    solving = [place for place in others if _solves(texts[place], texts[puzzle])]
    if names:
        expected = [n for n, name in enumerate(names) if n in others and is_answer_name(name)]
    else:
        expected = [place for place in others if 2 * len(texts[place]) > len(texts[puzzle])]
    both = [place for place in expected if place in solving]
    return puzzle, next(iter(both + expected + solving), None)


def refuse_larger(cells: int, where: str) -> None:
    side = math.isqrt(cells)
    if side in LARGER_SIDES and side * side == cells:
        raise InputError(f"{where}: is a {side}×{side} Sudoku; the sizes 4×4, 6×6 and 9×9 are read")


def _larger_grid(document: Document) -> int:
    """Return the cells of a Sudoku with digits beyond 9 at the start of text or records, or 0."""
    if document.kind == "text":
        lines = [line for _, line in document.head]
    else:  # each list and each string counts as a line
        lines = re.split(r"[][']", str(document.first_record)[:20_000].replace("None", "."))
    rows = []
    for line in lines:
        words = re.findall(r"[0-9A-Za-z._]+", line)
        longest = max(words, key=len, default="")
        if len(longest) > 100 or sum(map(len, words)) in LARGER_SIDES:
            words = list(longest if len(longest) > 100 else "".join(words))
        if words and max(map(len, words)) <= 2:
            rows.append(words)
    for side, (place, cells) in itertools.product(LARGER_SIDES, enumerate(rows)):
        block = rows[place : place + side]
        if all(len(row) == side for row in block):
            cells = list(itertools.chain(*block))
        if len(cells) == side * side and 11 < len(set(cells)) <= side + 1:
            givens = [cell for cell in cells[:side] if cell not in "0._"]
            if len(givens) == len(set(givens)):  # unlike a list of hashes
                return len(cells)
    return 0


# Text

_SPACING = re.compile(r"\n[-+=| ]*(?=\n)|[\s|!\u2500-\u257f]")
_RULE = re.compile(r"[-=+*|!:.,;'\"\]\[)\s\u2500-\u257f]*")
_SCIENTIFIC = re.compile(r"\d([.,]\d+)?E\+?(1[0-5]|[2-7]\d|80)", re.IGNORECASE)
_SECTION = re.compile(r"\s*\[([A-Za-z ]+)\]\s*")
_NOT_PUZZLES = {"state", "pencilmarks", "colours", "colors"}  # an .sdk file's further sections
_COMMENT = re.compile(r'^\s*(#(?![,;\t])|//)|\s#[^"]*$')
_WHOLE_GRID = r"(?<![0-9._])([0-9._]{81}|[0-9._]{36}|[0-9._]{16})(?![0-9._])"
# A row whose name has a # in it, and so no comment: "#2 ...", "Daily #2,...".
_NAMED_ROW = re.compile(
    rf"#(\d{{1,9}}:?\s+|\s?(?![^,;\t]*[0-9._]{{16}})[^,;\t]{{0,15}}[,;\t].*?){_WHOLE_GRID}"
)


def _without_brackets(line: str) -> str:
    """Turn a list of cells or of rows, as a language prints it, into its cells alone."""

    def cells(found: re.Match[str]) -> str:
        text = re.sub(r"""None|null|nan|'\s?'|"\s?"(?=\s*[,\]])""", ".", found[0])
        if not re.fullmatch(r"""[][\s,'"0-9._]+""", text) or len(re.findall("[0-9._]", text)) < 4:
            return found[0]
        return re.sub(r"""[][\s,'"]""", "", text)

    bare = re.sub(r"\[(?:[^][]|\](?=[\s,]*[][])|\[)*\]+", cells, line)
    return line if bare == line else re.sub(r"^\s*\w+\s*=\s*(np\.array\()?|[,;)]+\s*$", "", bare)


def _fields(line: str) -> tuple[list[str], str]:
    """Return a line's fields, without spacing or a spreadsheet's marks for text, and delimiter."""
    fields, delimiter = split_fields(_without_brackets(line) if "[" in line else line)
    words = re.split(r"[\s|]+", "".join(fields).strip())
    if sum(map(bool, fields)) == 1 and any(len(word) >= 16 for word in words):
        fields, delimiter = words, " "
    return [_SPACING.sub("", field).removeprefix("=").strip("\"'") for field in fields], delimiter


def _is_rule(line: str) -> bool:
    """Tell a line between boxes, or an empty one, from a row of blanks."""
    return bool(_RULE.fullmatch(line) and ("." not in line or re.search("[-=─═]{2}", line)))


def _is_header(fields: list[str]) -> bool:
    """Tell whether these name a table's columns. A lone word may as well be a title."""
    words = [field for field in fields if re.search("[a-zA-Z]", field)]
    has_grid = any(map(_resembles_grid, fields))
    return len(words) > 1 and any(map(is_input_name, words)) and not has_grid


def _cell_by_cell(fields: list[str], lengths: Iterable[int]) -> str | None:
    """Return the cells of a spreadsheet's row that has one in each column, and blanks empty."""
    if len(fields) - 1 in lengths and not fields[-1]:  # a delimiter ends the line
        fields = fields[:-1]
    if len(fields) in lengths and all(re.fullmatch(r".?|\d\.0", field) for field in fields):
        return "".join(field[:1] or "." for field in fields)  # pandas writes 5 as 5.0
    return None


def _grid_row(fields: list[str]) -> str | None:
    row = _cell_by_cell(fields, BOXES) or "".join(fields)
    is_damaged_row = len(row) == 9 and len(_CELLS.sub("", row)) <= 3
    return row if _CELLS.fullmatch(row) or is_damaged_row else None


def _content(document: Document) -> Iterator[Line]:
    """Yield the lines without comments, a leading count or date, and an .sdk's other parts."""
    lines = document.table_lines()
    if re.match(rf"[\d.]{{1,10}}\n{_WHOLE_GRID}", "\n".join(line for _, line in document.head[:2])):
        next(lines)
    is_sdk = is_other_part = False
    for number, line in lines:
        section = _SECTION.fullmatch(line)
        comment = _COMMENT.search(line) if "#" in line or "//" in line else None
        if section:
            title = section[1].replace(" ", "").lower()
            is_sdk |= title == "puzzle"
            is_other_part = is_sdk and title in _NOT_PUZZLES
        elif not is_other_part:
            if comment and not _NAMED_ROW.search(line, comment.start()):
                line = line[: comment.start()]
            yield number, line


def _whole_puzzle(where: str, fields: list[str], header: list[str]) -> Entry | None:
    """Return the puzzle that a line's fields hold, if they hold all of one."""
    if cells := _cell_by_cell(fields, LENGTHS):
        return Entry(where, cells)
    names = header if len(fields) > 1 else []
    texts = fields + [""] * (len(names) - len(fields))
    puzzle, answer = _pick_columns(texts, names)
    lost = next(filter(_SCIENTIFIC.fullmatch, fields), None)
    if lost and (answer is None or lost in (texts[puzzle or 0], texts[answer])):
        raise InputError(
            f"{where}: a spreadsheet turned the digits into the number {lost}, and they are "
            "lost; import the column as text, and export it again"
        )
    if puzzle is None:
        return None
    if answer is not None:
        return Entry(where, texts[puzzle], texts[answer])
    has_count = not names and puzzle == 0 and len(fields) > 1 and fields[1].isdecimal()
    return Entry(where, texts[puzzle], solutions=int(fields[1]) if has_count else None)


def _places(entry: Entry, fields: list[Any]) -> list[int]:
    """Return the places of a row's puzzle and of any answer, or none if there is any doubt."""
    texts = [entry.puzzle, entry.answer] if entry.answer else [entry.puzzle]
    return list(map(fields.index, texts)) if all(fields.count(text) == 1 for text in texts) else []


def _rows_like(entry: Entry, fields: list[str], delimiter: str) -> re.Pattern[str] | None:
    """Return a pattern for the rows that are laid out as this one, of which millions may follow."""
    places = _places(entry, fields)
    if not places or entry.solutions is not None:
        return None
    cells = len(entry.puzzle)
    longest = "" if entry.answer else cells // 2  # a longer field may be an answer
    patterns = [f"[^{delimiter}]{{0,{longest}}}"] * len(fields)
    for role, place in zip(("puzzle", "answer"), places, strict=False):
        patterns[place] = f' ?"?(?P<{role}>[0-9._]{{{cells}}})"?'
    return re.compile(delimiter.join(patterns))


def _cut_short(rows: list[Entry], cause: str) -> InputError:
    side = len(rows[0].puzzle)
    return InputError(f"{rows[0].where}: this grid has {len(rows)} rows, not {side}: {cause}")


def is_text(document: Document) -> bool:
    """Tell whether the first lines hold a whole puzzle, or some rows of one."""
    if document.kind != "text":
        return False
    rows = []
    for _, line in document.head:
        with contextlib.suppress(InputError):
            fields, _ = _fields(line[:1000])
            for field in (_cell_by_cell(fields, LENGTHS) or "", *fields):
                if _speaks_for_sudoku(field) or _SCIENTIFIC.fullmatch(field):
                    return True
            row = _grid_row(fields) or ""
            if len(row) in BOXES and re.search("[1-9]", row):
                rows.append(row)
    has_digits = re.search("[2-9]", "".join(rows))  # a maze may be drawn with 0 and 1
    return bool((len(rows) >= 3 and has_digits) or _larger_grid(document))


def from_text(document: Document) -> Iterator[Entry]:
    """Read a puzzle a line, tables, grids and .sdk files, which one file may mix."""
    header: list[str] = []
    rows: list[Entry] = []  # of the grid that is being read
    usual_row = None
    for number, line in _content(document):
        where = f"{document.name}, line {number}"
        if usual_row and (found := usual_row.fullmatch(line)):
            yield Entry(where, found["puzzle"], found.groupdict().get("answer"))
            continue
        with naming(where):
            fields, delimiter = _fields(line)
        is_empty_row = rows and len(fields) == len(rows[0].puzzle) and not any(fields)
        if _is_rule(line) and not is_empty_row:
            continue
        if _is_header(fields):
            header, usual_row = fields, None
            continue
        entry = _whole_puzzle(where, fields, header)
        usual_row = entry and _rows_like(entry, fields, delimiter)
        row = None if entry else _grid_row(fields)
        if row is None and rows:
            raise _cut_short(rows, f"line {number} is no row of it")
        if entry:
            yield entry
        elif row:  # or else the line is a title
            if len(row) not in ([len(rows[0].puzzle)] if rows else BOXES):
                wanted = len(rows[0].puzzle) if rows else "81 (or 9, in a row of a grid)"
                raise InputError(f"{where}: wrong length: {len(row)} cells, not {wanted}")
            rows.append(Entry(where, row))
            if len(rows) == len(row):
                yield Entry(rows[0].where, "".join(each.puzzle for each in rows))
                rows = []
    if rows:
        raise _cut_short(rows, "the file ends")


# JSON, Parquet and XML


def _grid_text(value: Any) -> str | None:
    """Return a grid's text, from a string, a number, its cells, or its rows. Or else None."""
    if isinstance(value, str | int):
        text = re.sub(r"[\s|,\[\]]", "", str(value))
        return text if _resembles_grid(text) else None
    if not isinstance(value, list) or not value:
        return None
    if len(value) in BOXES and all(isinstance(row, list) and len(row) < 16 for row in value):
        value = list(itertools.chain(*value))
    if any(isinstance(cell, list | dict) or len(str(cell)) >= 16 for cell in value):
        return None
    cells = ["." if cell in (None, "", " ") else str(cell).removesuffix(".0") for cell in value]
    text = "".join(cells)
    widths = list(map(len, cells))
    are_rows = widths[0] in BOXES and abs(len(cells) - widths[0]) <= 1
    if not (_resembles_grid(text) and (are_rows or 2 * widths.count(1) > len(cells))):
        return None
    return text if len(set(widths)) == 1 else ",".join(cells)


def _grids(value: Any, where: str) -> Iterator[tuple[str, str]]:
    """Yield the place and the text of all in a field that must hold one grid or many."""
    text = _grid_text(value)
    if text is not None or not isinstance(value, list | dict):
        yield where, text or str("" if value is None else value)
        return
    for key, part in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _grids(part, f"{where}[{key!r}]")


def _entries_in(value: Any, where: str) -> Iterator[Entry]:
    """Yield every grid within a value. A field that is named as a puzzle must be one."""
    text = _grid_text(value)
    if text is not None:
        yield Entry(where, text)
    elif isinstance(value, dict):
        yield from _entries_of_record(value, where)
    elif isinstance(value, list):
        found = [list(_entries_in(part, f"{where}[{n}]")) for n, part in enumerate(value)]
        if len(value) > 3 and 2 * sum(map(bool, found)) > len(value) and not all(found):
            raise InputError(f"{where}[{found.index([])}]: is no puzzle, as those beside it are")
        yield from itertools.chain(*found)


def _holds_records(value: Any) -> bool:
    """Tell records from one grid or many, which pandas keeps in a dict by row number."""
    parts = value if isinstance(value, list) else [value]
    return any(isinstance(part, dict) and not "".join(part).isdigit() for part in parts)


def _entries_of_record(record: dict[str, Any], where: str) -> Iterator[Entry]:
    fields = {
        name: list(_grids(value, f"{where}[{name!r}]"))
        for name, value in record.items()
        if not _holds_records(value)
    }
    names = list(fields)
    texts = [grids[0][1] if grids else "" for grids in fields.values()]
    puzzle, answer = _pick_columns(texts, names)
    is_answered = answer is not None and is_answer_name(names[answer])
    if puzzle is not None and not (is_answered or is_input_name(names[puzzle])):
        puzzle = None
    elsewhere = [
        entry
        for name, value in record.items()
        if puzzle is None or name not in fields
        for entry in _entries_in(value, f"{where}[{name!r}]")
        if name not in fields or len(entry.puzzle) >= 60 or _is_grid(entry.puzzle)  # or it is an id
    ]
    if puzzle is not None and (_resembles_grid(texts[puzzle]) or not elsewhere):
        puzzles = fields[names[puzzle]]
        answers = [""] * len(puzzles)
        if answer is not None:
            answers = [text for _, text in fields[names[answer]]]
        if len(answers) != len(puzzles):
            raise InputError(f"{where}: has {len(puzzles)} puzzles, and {len(answers)} answers")
        for (place, text), solution in zip(puzzles, answers, strict=True):
            yield Entry(place, text, solution or None)
    yield from elsewhere


def is_records(document: Document) -> bool:
    """Tell whether JSON or Parquet begins with a Sudoku, sound or damaged."""
    if document.kind not in ("json", "parquet"):
        return False
    for place, text in _grids(document.first_record, ""):
        is_named = re.search(r"(sudoku|puzzle)s?'\](\[\d+\])*$", place)
        is_cell = text.isdigit() and place[-2:-1].isdigit()  # of a list that makes no grid
        is_damaged = is_named and (is_cell or _grid_text(text))
        if is_damaged or _speaks_for_sudoku(text.replace(",", "")):
            # ARC's grids are digits too, so in its layout only the rules can speak for Sudoku.
            is_sound = len(text) == 81 and len(set(text)) > 8 and are_consistent(_digits([text]))[0]
            return bool(is_sound) or not is_arc(document)
    return bool(_larger_grid(document))


def from_records(document: Document) -> Iterator[Entry]:
    """Yield the puzzles of each record. Millions may have them in the same two fields."""
    names: list[str] = []  # of the puzzle and the answer in the record before
    for where, record in document.records():
        fields = record if isinstance(record, dict) else {}
        texts: list[Any] = [fields.get(name) for name in names]
        if len(texts) == 2 and all(isinstance(text, str) and _is_grid(text) for text in texts):
            yield Entry(where, *texts)
            continue
        entries = list(_entries_in(record, where))
        if not entries:
            raise InputError(f"{where}: holds no Sudoku puzzle")
        yield from entries
        places = _places(entries[0], list(fields.values())) if len(entries) == 1 else []
        names = [list(fields)[place] for place in places]


_GAME = re.compile(r"<!--.*?-->|<game\b([^>]*)>", re.DOTALL)
_GAME_DATA = re.compile(r"""\bdata\s*=\s*(["'])(.*?)\1""", re.DOTALL)


def is_opensudoku(document: Document) -> bool:
    return document.kind == "xml" and any("<game" in line for _, line in document.head)


def from_opensudoku(document: Document) -> Iterator[Entry]:
    """Yield each game. One attribute needs no XML parser, so none gets to expand entities."""
    for number, game in enumerate(filter(None, _GAME.findall(document.text())), 1):
        data = _GAME_DATA.search(game)
        puzzle = html.unescape(data[2]).strip() if data else ""
        yield Entry(f"{document.name}, game {number}", puzzle)


# From entries to a data set


def _with_answers(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Take a full grid that solves the puzzle just before it for that one's answer."""
    waiting = None
    for entry in entries:
        if waiting and entry.answer is None and _solves(entry.puzzle, waiting.puzzle):
            entry = waiting._replace(answer=entry.puzzle)
        elif waiting:
            yield waiting
        waiting = entry if entry.answer is None else None
        if waiting is None:
            yield entry
    if waiting:
        yield waiting


def _digits(texts: list[str]) -> np.ndarray:
    """Return (N, cells) digits, with 255 for a character that is no cell."""
    joined = "".join(texts).encode("ascii", "replace").translate(_DIGITS)
    return np.frombuffer(joined, np.uint8).reshape(len(texts), -1)


def _check_text(text: str, role: str, where: str) -> None:
    strays = _CELLS.sub("", text)
    side = math.isqrt(len(text))
    if not text:
        cause = f"the {role} is empty"
    elif strays and not strays.strip(",") and re.search(r"\d\d", text):
        cause = f"the {role} holds {max(text.split(','), key=len)!r} in one cell"
    elif strays:
        cause = f"the {role} holds {strays[0]!r}; use digits, and ., 0 or _ for a blank"
    elif len(text) not in LENGTHS:
        cause = f"wrong length: the {role} has {len(text)} cells, not 81 (or 16 or 36)"
        if text.isdigit() and len(text) < 81:
            cause += "; did a spreadsheet drop leading zeros?"
    elif not _is_grid(text):
        cause = f"a {side}×{side} {role} cannot hold digit {max(text.replace('_', ''))}"
    else:
        return
    raise InputError(f"{where}: {cause}")


def _check_entry(entry: Entry, cells: int, *, needs_answer: bool) -> None:
    """Raise the error that says what is wrong with an entry, if anything is."""
    _check_text(entry.puzzle, "puzzle", entry.where)
    answer = None
    if entry.answer is not None:
        _check_text(entry.answer, "answer", entry.where)
        answer = _digits([entry.answer])[0]
    check_rules(_digits([entry.puzzle])[0], answer, entry.where)
    if needs_answer and answer is None:
        raise InputError(f"{entry.where}: the puzzle has no answer to train on or to score by")
    if len(entry.puzzle) != cells:
        raise InputError(
            f"{entry.where}: has {len(entry.puzzle)} cells, and earlier puzzles {cells}"
        )


def _checked(entries: list[Entry], cells: int, *, needs_answers: bool) -> tuple[np.ndarray, ...]:
    """Return the digits of the puzzles, and of the answers that there are."""
    answered = [entry for entry in entries if entry.answer is not None]
    texts = [entry.puzzle for entry in entries] + [entry.answer or "" for entry in answered]
    is_complete = len(answered) == len(entries) or not needs_answers
    if is_complete and cells in LENGTHS and set(map(len, texts)) == {cells}:
        puzzles, answers = np.split(_digits(texts), [len(entries)])
        asked = puzzles[[entry.answer is not None for entry in entries]]
        if are_consistent(puzzles).all() and are_solutions(asked, answers).all():
            return puzzles, answers
    for entry in entries:
        _check_entry(entry, cells, needs_answer=needs_answers)
    raise AssertionError("one of the entries is wrong")


def read(
    entries_of: Callable[[Document], Iterator[Entry]], documents: list[Document], request: Request
) -> DataSet:
    """Read the puzzles of some files as tokens.

    A training file, such as Sudoku-Extreme's, is a pool: a limit takes a seeded sample of it.
    """
    name = documents[0].name
    refuse_larger(_larger_grid(documents[0]), name)
    left_out: set[str] = set()

    def usable() -> Iterator[Entry]:
        for entry in _with_answers(itertools.chain.from_iterable(map(entries_of, documents))):
            if entry.solutions in (None, 1) or entry.answer or not request.needs_labels:
                yield entry
            else:
                left_out.add(entry.where)

    entries: Iterator[Entry] = itertools.islice(usable(), request.limit)
    total = 0
    if request.limit and (request.samples or (request.split == "train" and request.needs_labels)):
        total = sum(1 for _ in usable())
        chosen = set(np.random.default_rng(0).permutation(total)[: request.limit].tolist())
        entries = (entry for number, entry in enumerate(usable()) if number in chosen)
    pieces: list[tuple[np.ndarray, ...]] = []
    while some := list(itertools.islice(entries, 4096)):
        cells = pieces[0][0].shape[1] if pieces else len(some[0].puzzle)
        pieces.append(_checked(some, cells, needs_answers=request.needs_labels))
    if not pieces:
        raise InputError(f"{name}: holds no Sudoku puzzle{' with one solution' * bool(left_out)}")
    inputs, labels = (np.concatenate(each) + Sudoku.blank for each in zip(*pieces, strict=True))
    side = math.isqrt(inputs.shape[1])
    labels = labels if request.needs_labels else unlabelled(len(inputs))
    part = Part(inputs, labels, side, ignored=0, form=SudokuForm())
    data = DataSet(name, Sudoku.name, side + 2, [part])
    if len(data) < total:
        data = data.as_sample_of(total)
    if not left_out:
        return data
    sentence = (
        f"{min(left_out, key=lambda where: (len(where), where))}: is left out, with every other "
        f"puzzle that has no solution or several by the file's own count: {len(left_out):,} in all."
    )
    warnings.warn(sentence, stacklevel=2)
    return data.assuming(sentence)
