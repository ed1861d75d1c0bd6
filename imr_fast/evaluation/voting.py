"""pass@k: a puzzle's augmentations vote on each of its answers, as for ARC."""

import collections
import hashlib
import math
import statistics
from typing import Any, cast

import numpy as np
from torch import Tensor

from imr_fast.data.dataset import DataSet, Puzzles, Rows, chunks
from imr_fast.errors import InputError
from imr_fast.reports.report import ATTEMPTS, READOUTS, Row
from imr_fast.tasks.tokens.arc import Augmentation


def _digest(grid: np.ndarray) -> str:
    """The letter keeps a spreadsheet from reading it as a number."""
    return "h" + hashlib.sha256(repr(grid.shape).encode() + grid.tobytes()).hexdigest()[:15]


class Election:
    def __init__(self, data: DataSet) -> None:
        (self._part,) = data.parts
        self._puzzles = cast(Puzzles, self._part.puzzles)

    @classmethod
    def of(cls, data: DataSet, insists: bool) -> "Election | None":
        """By default there is one if the puzzles' names record augmentations."""
        part = data.parts[0]
        known, cells = part.puzzles, part.inputs.shape[-1]
        names: list[str] = []
        if known and math.isqrt(cells) ** 2 == cells and known.identifiers.max() < len(known.names):
            names = [known.names[number] for number in np.unique(known.identifiers)]
        if insists and not names:
            raise InputError(
                f"{data.name}: voting needs a token folder of square grids, with each puzzle's "
                "name in identifiers.json, as HRM's and TRM's builders write it for ARC"
            )
        is_augmented = any(Augmentation.named(name).puzzle != name for name in names)
        return cls(data) if insists or is_augmented else None

    def _augmentation(self, example: int) -> Augmentation:
        return Augmentation.named(self._puzzles.names[self._puzzles.identifiers[example]])

    def mark(self, row: Row, x: Any, predictions: dict[str, Tensor]) -> None:
        """Note what each readout votes for."""
        question = (x if isinstance(x, Tensor) else x[0]).numpy()
        for name in READOUTS if row.finite else ():
            grid = self._augmentation(row.example).undone(predictions[name][0].numpy(), question)
            setattr(row, f"{name}_ballot", _digest(grid))

    def _questions(self) -> dict[str, dict[tuple[str, str], list[int]]]:
        """By puzzle, and then by the original input and answer: the examples."""
        found: dict[str, Any] = collections.defaultdict(lambda: collections.defaultdict(list))
        both = zip(chunks(self._part.inputs), chunks(cast(Rows, self._part.labels)), strict=True)
        for (first, inputs), (_, labels) in both:
            for example, (x, label) in enumerate(zip(inputs, labels, strict=True), first):
                change = self._augmentation(example)
                question = tuple(_digest(change.undone(grid, x)) for grid in (x, label))
                found[change.puzzle][question].append(example)
        return found

    def count(self, rows: list[Row]) -> dict[str, Any]:
        """Each puzzle counts alike. Of answers with as many votes, the earlier comes first."""
        by_number, puzzles = {row.example: row for row in rows}, self._questions().values()

        def passes(answer: str, examples: list[int], readout: str, attempts: int) -> bool:
            ballots = [
                getattr(by_number[n], f"{readout}_ballot") for n in examples if n in by_number
            ]
            return answer in dict(collections.Counter(filter(None, ballots)).most_common(attempts))

        def share(readout: str, attempts: int) -> float:
            return statistics.fmean(
                statistics.fmean(passes(q[1], ex, readout, attempts) for q, ex in puzzle.items())
                for puzzle in puzzles
            )

        figures = {f"pass@{k}": {name: share(name, k) for name in READOUTS} for k in ATTEMPTS}
        return figures | {"voted_puzzles": len(puzzles)}
