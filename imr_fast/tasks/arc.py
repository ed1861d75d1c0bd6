"""ARC: its own JSON, the augmentations of TRM and HRM, and a submission by their vote.

A grid lies on a canvas of 30×30 tokens: 0 pads, 1 ends a row or a column, and colour c is c + 2.
Each augmentation of a task is a puzzle with an identifier. TRM names it NAME|||t3|||0291837465, and
HRM NAME_t3_0291837465: a turn or a flip, then each colour's new colour.
"""

import collections
import itertools
import json
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from imr_fast.data.dataset import Converted, DataSet, Part, Puzzles, chunks
from imr_fast.data.readers import Document, Request
from imr_fast.errors import InputError, check_count, naming
from imr_fast.files import write_text

SIDE = 30
END, FIRST_COLOUR, TOKENS = 1, 2, 12
AUGMENTATIONS = 7  # by default: with the task itself, each turn and flip once
MAX_AUGMENTATIONS = 100_000

_AUGMENTED = re.compile(r"(.*?)(?:\|\|\||_)t([0-7])(?:\|\|\||_)(\d{10})", re.DOTALL)
_TURNS = (
    np.asarray,
    np.rot90,
    lambda grid: np.rot90(grid, 2),
    lambda grid: np.rot90(grid, 3),
    np.fliplr,
    np.flipud,
    np.transpose,
    lambda grid: np.rot90(grid, 2).T,
)
_INVERSE_TURNS = (0, 3, 2, 1, 4, 5, 6, 7)
_TASK = re.compile(r'"(train|test)"\s*:\s*\[\s*\{[^][]*"(input|output)"\s*:\s*\[\s*\[')


@dataclass(frozen=True)
class Augmentation:
    """A turn or a flip of a task's grids, and a permutation of their colours."""

    puzzle: str  # the task's own name
    turn: int = 0
    colours: str = "0123456789"

    @classmethod
    def named(cls, name: str) -> "Augmentation":
        parts = _AUGMENTED.fullmatch(name)
        return cls(parts[1], int(parts[2]), parts[3]) if parts else cls(name)

    @property
    def name(self) -> str:
        if self == Augmentation(self.puzzle):
            return self.puzzle
        return f"{self.puzzle}|||t{self.turn}|||{self.colours}"

    def applied(self, grid: np.ndarray) -> np.ndarray:
        return (np.frombuffer(self.colours.encode(), np.uint8) - ord("0"))[_TURNS[self.turn](grid)]

    def undone(self, tokens: np.ndarray, question: np.ndarray) -> np.ndarray:
        """Return the task's own grid of colours, from a canvas that is laid out as `question`."""
        side = math.isqrt(len(tokens))
        top, left = divmod(int((question >= FIRST_COLOUR).argmax()), side)
        grid = tokens.reshape(side, side)[top:, left:].astype(np.int64) - FIRST_COLOUR
        # The largest rectangle of colours at that corner.
        widths = np.minimum.accumulate(((grid >= 0) & (grid <= 9)).cumprod(1).sum(1))
        height = int((widths * np.arange(1, len(widths) + 1)).argmax()) + 1
        grid = grid[: height * bool(widths[0]), : widths[height - 1]]
        return np.argsort(list(self.colours))[_TURNS[_INVERSE_TURNS[self.turn]](grid)]


def _augmentations(name: str, count: int, seed: int) -> list[Augmentation]:
    """Return the task itself and `count` variants. Colour 0 is the background, and stays."""
    rng = np.random.default_rng([seed, zlib.crc32(name.encode(errors="replace"))])
    found = {Augmentation(name): None}
    while len(found) <= count:
        colours = "0" + "".join(map(str, rng.permutation(9) + 1))
        found.setdefault(Augmentation(name, len(found) % len(_TURNS), colours))
    return list(found)


# Reading the JSON


Pair = dict[str, np.ndarray]  # as in ARC's JSON: "input", and "output" where it is known


@dataclass(frozen=True)
class ArcTask:
    name: str
    subset: str  # such as "training" or "evaluation"
    demonstrations: list[Pair]
    questions: list[Pair]


def _is_task_file(document: Document) -> bool:
    lines = document.head if document.kind == "json" else []
    return bool(_TASK.search("".join(line for _, line in lines)))


def _candidates(document: Document) -> Iterator[Document]:
    """Yield the document itself, or the JSON files in a folder of any usual layout."""
    if document.kind != "folder":
        yield document
    elif not any(document.path.glob("*/dataset.json")):  # a token folder keeps its questions too
        for folder in ("", "*/", "data/*/"):
            paths = sorted(document.path.glob(f"{folder}[!.]*.[jJ][sS][oO][nN]"))
            yield from map(Document.open, paths)


def task_files(document: Document) -> Iterator[Document]:
    return filter(_is_task_file, _candidates(document))


def is_arc(document: Document) -> bool:
    return any(task_files(document))


def _grid(rows: Any) -> np.ndarray:
    is_grid = isinstance(rows, list) and rows and all(isinstance(row, list) for row in rows)
    if not is_grid or len(set(map(len, rows))) > 1 or not rows[0]:
        raise InputError("a grid must be a list of rows of one length")
    check_count("a grid's side", max(len(rows), len(rows[0])), 1, SIDE)
    for cell in itertools.chain(*rows):
        if cell not in range(10):
            raise InputError(f"a grid holds {cell!r}; colours are 0 to 9")
    return np.array(rows, np.uint8)


def _pairs(task: Any, kind: str, solutions: Any = None) -> list[Pair]:
    given = task.get(kind) if isinstance(task, dict) else None
    if not (isinstance(given, list) and given and all(isinstance(p, dict) for p in given)):
        raise InputError(f'"{kind}" must be a list of pairs, each with its "input" and "output"')
    outputs = [pair.get("output") for pair in given] if solutions is None else solutions
    if not isinstance(outputs, list) or len(outputs) != len(given):
        raise InputError(f"has {len(given)} questions, and another number of solutions")
    pairs = []
    for number, (pair, output) in enumerate(zip(given, outputs, strict=True)):
        with naming(f"{kind}[{number}]"):
            pairs.append({"input": _grid(pair.get("input"))})
            if output is not None or kind == "train":
                pairs[-1]["output"] = _grid(output)
    return pairs


def solutions_file(path: Path) -> Path | None:
    """Return the file that lies beside Kaggle's NAME_challenges.json, if there is one."""
    beside = path.with_name(path.name.replace("challenges", "solutions"))
    return beside if beside != path and beside.is_file() else None


def _named_tasks(document: Document) -> Iterator[tuple[str, str, Any]]:
    """Yield each task's name, subset and JSON: from a file of one, a dict of many, or a list."""
    records = [value for _, value in document.records()]
    content = records[0] if len(records) == 1 else records
    stem = document.path.stem
    if isinstance(content, list):
        for number, task in enumerate(content):
            names = [task.get(key) for key in ("id", "name", "task_id") if isinstance(task, dict)]
            yield str(next(filter(None, names), f"{stem}-{number}")), stem, task
    elif "test" in content or "train" in content:
        yield stem, document.path.absolute().parent.name, content
    else:
        yield from ((name, stem, task) for name, task in content.items())


def _tasks_of(document: Document) -> Iterator[ArcTask]:
    beside = solutions_file(document.path)
    solutions = Document.open(beside).first_record if beside else {}
    if not isinstance(solutions, dict):
        raise InputError(f"{beside}: must map each task's name to its solutions")
    for name, subset, task in _named_tasks(document):
        with naming(f"{document.name}, ARC task {name}"):
            demonstrations = _pairs(task, "train")
            yield ArcTask(name, subset, demonstrations, _pairs(task, "test", solutions.get(name)))


@dataclass(frozen=True)
class Collection:
    """Tasks, of which those in `tested` keep their questions for the test split."""

    name: str
    tasks: list[ArcTask]
    tested: set[str]  # subsets
    notes: tuple[str, ...]  # on what was left out

    @classmethod
    def read(cls, document: Document) -> "Collection":
        files = list(task_files(document))
        tasks = [task for file in files for task in _tasks_of(file)]
        subsets = {task.subset for task in tasks}
        evaluation = {subset for subset in subsets if "eval" in subset.lower()}
        test = {subset for subset in subsets if "test" in subset.lower()} - evaluation
        used = {path for file in files for path in (file.path, solutions_file(file.path))}
        notes = [
            f"{file.name}: holds no ARC task, and is left out."
            for file in _candidates(document)
            if file.path not in used
        ]
        if evaluation:  # Kaggle's test file is then a stand-in, with copies of training tasks
            tasks = [task for task in tasks if task.subset not in test]
            notes += [f"{name}: is left out, beside an evaluation set." for name in sorted(test)]
        if len(notes) > 5:
            notes[4:] = [f"{document.name}: {len(notes) - 4:,} more files are left out."]
        (name, count), *_ = collections.Counter(task.name for task in tasks).most_common(1)
        if count > 1:
            raise InputError(f"{document.name}: holds the ARC task {name} more than once")
        tasks.sort(key=lambda task: task.name)
        return cls(document.name, tasks, evaluation or test or subsets, tuple(notes))

    def first(self, limit: int | None) -> "Collection":
        """Keep the first `limit` tasks of each subset."""
        seen: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
        tasks = [task for task in self.tasks if limit is None or next(seen[task.subset]) < limit]
        return Collection(self.name, tasks, self.tested, self.notes)

    def _pairs(self, task: ArcTask, split: str) -> list[Pair]:
        if task.subset in self.tested:
            return task.demonstrations if split == "train" else task.questions
        solved = [pair for pair in task.questions if "output" in pair]
        return task.demonstrations + solved if split == "train" else []

    def split(self, split: str, augmentations: int = AUGMENTATIONS, seed: int = 0) -> DataSet:
        """Return the examples of "train" or "test". Both number the puzzles alike."""
        check_count("augmentations", augmentations, 0, MAX_AUGMENTATIONS)
        check_count("seed", seed, 0)
        variants = [Augmentation("<blank>")]
        pairs = [self._pairs(task, split) for task in self.tasks]
        for task in self.tasks:
            variants += _augmentations(task.name, augmentations, seed)
        # Each variant of a task has an example for each of the task's pairs.
        sizes = np.array([len(own) for own in pairs])
        examples = sizes.repeat(augmentations + 1)
        identifiers = np.arange(1, len(variants)).repeat(examples)
        places = np.concatenate(list(map(np.arange, examples)))
        # As upstream does, training moves all but one of a puzzle's examples about the canvas.
        corners = np.random.default_rng(seed).random((len(places), 2))
        corners[(places == 0) | (split != "train")] = 0

        def draw(role: str, rows: np.ndarray) -> np.ndarray:
            """Draw examples only when they are read, since all of ARC would take 7 GB."""
            canvases = np.zeros((len(rows), SIDE, SIDE), np.uint8)
            for canvas, row in zip(canvases, rows, strict=True):
                pair = pairs[(identifiers[row] - 1) // (augmentations + 1)][places[row]]
                _draw(canvas, pair, role, variants[identifiers[row]], corners[row])
            return canvases.reshape(-1, SIDE * SIDE)

        names = [variant.name for variant in variants]
        part = Part(
            Converted(np.arange(len(places)), partial(draw, "input")),
            Converted(np.arange(len(places)), partial(draw, "output")),
            groups=np.cumsum([0, *sizes[sizes > 0]]) * (augmentations + 1),
            ignored=0,
            puzzles=Puzzles(identifiers, places, None, len(names), names),
        )
        return DataSet(self.name, None, TOKENS, [part], assumptions=self.notes)

    def write_questions(self, root: Path) -> None:
        """Write test_puzzles.json, from which TRM's evaluator scores a token folder."""
        tested = {
            task.name: {"train": task.demonstrations, "test": task.questions}
            for task in self.tasks
            if task.subset in self.tested
        }
        write_text(root / "test_puzzles.json", json.dumps(tested, default=np.ndarray.tolist))


def _draw(canvas: np.ndarray, pair: Pair, role: str, variant: Augmentation, corner: Any) -> None:
    """Draw a pair's input or output. `corner` is a share of the room that both leave, by axis."""
    grids = {name: variant.applied(grid) for name, grid in pair.items()}
    if role in grids:
        room = SIDE + 1 - np.max([grid.shape for grid in grids.values()], 0)
        top, left = (corner * room).astype(int)
        bottom, right = np.add((top, left), grids[role].shape)
        canvas[top : bottom + 1, left:right] = END
        canvas[top:bottom, left : right + 1] = END
        canvas[top:bottom, left:right] = grids[role] + FIRST_COLOUR


def read_arc(document: Document, request: Request) -> DataSet:
    """Read ARC's JSON as the token folder that `data export` would make of it."""
    collection = Collection.read(document)
    if request.needs_labels and request.split != "train":
        for task in collection.tasks:
            if task.subset in collection.tested and any("output" not in q for q in task.questions):
                raise InputError(
                    f"{document.name}: the ARC task {task.name} has no solution to score by; put "
                    "the file of solutions beside its challenges, or else train with --no-evaluate "
                    "and use `predict`"
                )
    data = collection.split("train" if request.split == "train" else "test")
    return data.assuming(
        f"{document.name}: each ARC task has {AUGMENTATIONS} augmentations. TRM and HRM use 1,000; "
        "for those, run `imr-fast data export` with --augmentations 1000."
    )


# Answers


def submission(
    data: DataSet, predictions: Sequence[np.ndarray | None]
) -> dict[str, list[dict[str, list[list[int]]]]]:
    """Vote on each question over its augmentations, and return Kaggle's submission.json.

    Args:
        data: ARC's JSON or its token folder, whose puzzles have names.
        predictions: Each example's tokens, or None where it has no answer.

    Returns:
        For each task and each of its questions, the two grids with the most votes.
    """
    part = data.parts[0]
    check_submission(data)
    assert part.puzzles is not None
    votes: dict[tuple[str, int], collections.Counter[str]] = {}  # by task and question
    for first, inputs in chunks(part.inputs):
        for row, x in enumerate(inputs, first):
            variant = Augmentation.named(part.puzzles.names[part.puzzles.identifiers[row]])
            question = variant.puzzle, int(part.puzzles.places[row])
            counter = votes.setdefault(question, collections.Counter())
            prediction = predictions[row]
            grid = [] if prediction is None else variant.undone(np.asarray(prediction), x).tolist()
            if grid and grid[0]:
                counter[json.dumps(grid)] += 1
    attempts: dict[str, list[dict[str, list[list[int]]]]] = {}
    for (name, _), counter in sorted(votes.items()):
        best = [json.loads(grid) for grid, _ in counter.most_common(2)] or [[[0]]]
        attempts.setdefault(name, []).append({"attempt_1": best[0], "attempt_2": best[-1]})
    return attempts


def check_submission(data: DataSet) -> None:
    """Refuse data that no submission can be made of, before any work is spent on it."""
    puzzles = data.parts[0].puzzles
    is_named = puzzles is not None and puzzles.identifiers.max() < len(puzzles.names)
    if not is_named or data.classes != TOKENS:
        raise InputError(
            f"{data.name}: a submission needs ARC's JSON, or its token folder with identifiers.json"
        )
