"""All that the commands print: lines, tables, progress bars, and errors without a traceback."""

import contextlib
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import rich.box
import rich.progress
import rich.table
import rich.text
import torch
from rich.console import Console

from imr_fast import startup
from imr_fast.errors import BackendError, DivergedError, InputError
from imr_fast.reports.compare import Comparison
from imr_fast.reports.report import Figures
from imr_fast.reports.tables import Table, printable, remarks, report_tables
from imr_fast.signals import StopRequest

SECONDS_BETWEEN_LINES = 15
COLUMNS = 80  # of a table, unless the terminal has fewer
WIDEST_CELL = 24  # longer ones are folded
_BESIDE_A_BAR = {
    "task_loss": "loss {:.3f}",
    "validation_accuracy": "validation {:.1%}",
    "validation_cell_accuracy": "cells {:.1%}",
    "validation_perplexity": "perplexity {:.4g}",
}
_WRONG_PATH = (
    FileNotFoundError,
    FileExistsError,
    NotADirectoryError,
    IsADirectoryError,
    PermissionError,
)


def _is_first() -> bool:
    """Tell whether this process speaks. Under torchrun, the others print only their errors."""
    return os.environ.get("RANK", "0") == "0"


def _console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, quiet=not _is_first(), highlight=False)
    if not console.is_terminal:
        console.width = 120
    return console


def _text(text: str) -> rich.text.Text:
    return rich.text.Text(printable(text))


def say(*lines: str, stderr: bool = False) -> None:
    """Print lines as they are, but with their control characters spelled out."""
    for line in lines:
        _console(stderr=stderr).print(_text(line), soft_wrap=True)


def _width(table: Table, place: int) -> int:
    """Return the least width of a column. Its header may wrap between words."""
    texts = [*table.header[place].split(), *(row[place] for row in table.rows)]
    return min(WIDEST_CELL, max((_text(text).cell_len for text in texts), default=1))


def _column_sets(table: Table, room: int) -> list[list[int]]:
    """Split the columns into as many tables as they need. Each begins with the key columns."""
    keys = list(range(table.keys))
    sets = [keys]
    for place in range(table.keys, len(table.header)):
        if sets[-1] != keys and sum(2 + _width(table, n) for n in [*sets[-1], place]) > room:
            sets.append(keys)
        sets[-1] = [*sets[-1], place]
    return sets


def _widths(table: Table, places: list[int], room: int) -> dict[int, int]:
    """Choose the columns' widths. Only as many headers wrap as must, the longest first."""
    widths = {n: min(WIDEST_CELL, _text(table.header[n]).cell_len) for n in places}
    widths = {n: max(width, _width(table, n)) for n, width in widths.items()}
    for place in sorted(places, key=lambda n: -widths[n]):
        excess = max(0, sum(2 + width for width in widths.values()) - room)
        widths[place] = max(_width(table, place), widths[place] - excess)
    return widths


def show(table: Table) -> None:
    """Print a table, in several parts if it is too wide."""
    console = _console()
    console.width = min(console.width, COLUMNS)
    console.print(_text(table.title))
    for places in _column_sets(table, console.width):
        drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, padding=(0, 0, 0, 1), pad_edge=False)
        for place, width in _widths(table, places, console.width).items():
            name = _text(table.header[place])
            drawn.add_column(
                name, justify="right" if place else "left", overflow="fold", width=width
            )
        for row in table.rows:
            drawn.add_row(*(_text(row[place]) for place in places))
        console.print(drawn)


def show_report(report: Figures, *, brief: bool = False) -> None:
    """Print a report's tables, or if `brief` only the main ones, and then its remarks."""
    tables = report_tables(report)
    for table in tables.headline if brief else tables.all:
        show(table)
    say(*remarks(report))


def show_comparison(comparison: Comparison, folder: Path) -> None:
    """Print a comparison that was written to `folder`."""
    for table in comparison.tables:
        show(table)
    say(*comparison.remarks, f"Page: {folder / 'comparison.html'}")


@contextlib.contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int, dict[str, Any]], None]]:
    """Show a bar for each stage on a terminal; in a log file, write a line now and then.

    Yields a function of (stage, done, total, figures). Of the figures, a "note" is printed, and
    those in `_BESIDE_A_BAR` are shown beside the bar.
    """
    console = _console(stderr=True)
    columns = rich.progress.Progress.get_default_columns()
    notes = rich.progress.TextColumn("{task.fields[notes]}")
    bars = rich.progress.Progress(*columns, notes, console=console, disable=not console.is_terminal)
    tasks: dict[str, rich.progress.TaskID] = {}
    latest: dict[str, Any] = {}
    next_line = 0.0

    def update(stage: str, done: int, total: int, figures: dict[str, Any]) -> None:
        nonlocal next_line
        if "note" in figures:
            console.print(_text(figures["note"]), soft_wrap=True)
        if stage not in tasks:
            tasks[stage] = bars.add_task(stage, total=total, completed=done, notes="")
            latest.clear()
        latest.update(figures)
        shown = [form.format(latest[key]) for key, form in _BESIDE_A_BAR.items() if key in latest]
        text = "  ".join(shown)
        bars.update(tasks[stage], completed=done, total=total, notes=text)
        if not console.is_terminal and time.monotonic() >= next_line:
            left = bars.tasks[tasks[stage]].time_remaining
            wait = "" if left is None else f", {left:.0f} s left"
            console.print(_text(f"{stage}: {done / max(1, total):.0%}{wait}  {text}".rstrip()))
            next_line = time.monotonic() + SECONDS_BETWEEN_LINES

    def starting(what: str, done: int, total: int) -> None:
        if console.is_terminal:
            if what not in tasks:
                tasks[what] = bars.add_task(what, notes="")
            bars.update(tasks[what], completed=done, total=total, visible=done < total)
        else:
            console.print(_text(f"{what}: {done} of {total}"))

    with bars if console.is_terminal else contextlib.nullcontext(), startup.heard_by(starting):
        yield update


def run_command(command: Callable[[], int | None]) -> int:
    """Run a command, and print what goes wrong as one line.

    Returns:
        The exit status: 2 for bad input, 1 for a run that failed, and 128 + N for signal N.
    """

    def warn(message: object, *_: object, **__: object) -> None:
        if _is_first():
            complain(f"warning: {message}")

    def complain(message: object) -> None:
        print(printable(f"imr-fast: {message}"), file=sys.stderr)

    try:
        with warnings.catch_warnings(), StopRequest() as stop, stop.at_once():
            warnings.showwarning = warn
            return command() or 0
    except (InputError, BackendError, *_WRONG_PATH) as error:
        complain(f"error: {error}")
        return 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, DivergedError) as error:
        complain(f"error: {error}")
        return 1
    except (RuntimeError, MemoryError) as error:
        is_full = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (is_full or "can't allocate memory" in str(error)):
            raise
        complain("error: out of memory; lower --batch, or the size of the model or of the data")
        return 1
    except KeyboardInterrupt as interruption:
        advice = getattr(interruption, "advice", None)
        with contextlib.suppress(OSError):  # after SIGHUP there may be no terminal
            complain(f"stopped; {advice}" if advice else "stopped")
        return getattr(interruption, "status", 130)
