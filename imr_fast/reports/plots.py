"""Accuracy over depth, as in the paper's Figures 2, 3 and 7."""

import io
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from imr_fast.reports.ownership import PICTURE_MARK
from imr_fast.reports.report import Figures, further_curves, groups_of, scale_of
from imr_fast.reports.tables import Entry, further_labels

TAIL = 25
MOST_PANELS = 24
_MARKERS = "os^Dv<>ph*"


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.set_dpi(110)
    if engine := figure.get_layout_engine():  # `savefig` would draw it all twice
        engine.execute(figure)
        figure.set_layout_engine(None)
    figure.savefig(buffer, format="png", dpi=figure.dpi, metadata={"Software": PICTURE_MARK})
    return buffer.getvalue()


def literal(text: str) -> str:
    """Keep matplotlib from reading a name as a formula."""
    return text.replace("$", r"\$")


def _style(place: int, count: int) -> dict[str, Any]:
    """Equal curves all show: each is narrower than those below it, with marks at its own depths."""
    return {
        "color": f"C{place}",
        "linewidth": 1.2 + min(1.5, 4 / count) * (count - 1 - place),
        "marker": _MARKERS[place % len(_MARKERS)],
        "markersize": 6,
        "markeredgecolor": "white",
        "markeredgewidth": 0.5,
    }


def _marked(across: np.ndarray, place: int, count: int) -> np.ndarray:
    """Where a curve has its marks: evenly across the panel, however much it swings."""
    marks = max(3, 12 // count)
    wanted = across[0] + (np.arange(marks) + place / count) / marks * (across[-1] - across[0])
    return np.isin(np.arange(len(across)), np.searchsorted(across, wanted))


def _curves(
    axes: Axes,
    entries: list[Entry],
    curve: Callable[[Figures], Figures | None],
    first: int,
    scale: int = 100,
) -> None:
    for colour, entry in enumerate(entries):
        found = [both[entry.readout] for report in entry.reports if (both := curve(report))]
        if len(found) < len(entry.reports):
            continue
        curves = np.array(found, float) * scale
        depths, curves = np.arange(first, curves.shape[1]) + 1, curves[:, first:]
        mean, colour_name = curves.mean(0), f"C{colour}"
        cuts = [r["extrapolated"]["after_depth"] for r in entry.reports if r["extrapolated"]]
        computed = depths <= min(cuts, default=depths[-1])
        style = _style(colour, len(entries))
        label = literal(entry.marked)  # its line has no marks, but its sample in the legend has
        axes.plot(depths[computed], mean[computed], label=label, markevery=[], **style)
        if cuts:
            later = depths >= min(cuts)
            axes.plot(depths[later], mean[later], "--", markevery=[], **style)
        marked = _marked(axes.xaxis.get_transform().transform(depths), colour, len(entries))
        axes.plot(depths[marked], mean[marked], linestyle="", zorder=3, **style)  # over all lines
        if len(curves) > 1:
            spread = curves.std(0, ddof=1)
            axes.fill_between(
                depths, mean - spread, mean + spread, color=colour_name, alpha=0.2, lw=0
            )
    axes.set_xlabel("recurrent depth")
    axes.grid(alpha=0.3)


def _whole(
    axes: Axes,
    entries: list[Entry],
    curve: Callable[[Figures], Figures | None],
    title: str,
    scale: int = 100,
) -> None:
    axes.set(xscale="log", title=literal(title))
    _curves(axes, entries, curve, 0, scale)
    if scale == 100:
        axes.set_ylim(-2, 102)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.minorticks_off()  # they would take most of the drawing's time


def _legend(figure: Figure, entries: list[Entry]) -> None:
    dashed = any(entry.marked != entry.label for entry in entries)
    longest = max(len(entry.marked) for entry in entries)
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=max(1, min(4, len(entries), 90 // (longest + 6))),
        frameon=False,
        title="* dashed where extrapolated" if dashed else None,
    )
    figure.axes[0].set_ylabel("whole-grid accuracy (%)")


def accuracy_plot(entries: list[Entry]) -> bytes:
    labels = further_labels(entries)
    columns = min(3, len(labels)) or 1
    lines = -(-len(labels) // columns)
    figure = Figure(figsize=(9, 3.8 + 2.4 * lines), layout="constrained")
    grid = figure.add_gridspec(1 + lines, 6, height_ratios=[4, *[3] * lines])
    whole, tail = figure.add_subplot(grid[0, :4]), figure.add_subplot(grid[0, 4:])
    depth = entries[0].reports[0]["depth"]
    _whole(whole, entries, lambda report: report["accuracy"], "Accuracy over depth")
    _curves(tail, entries, lambda report: report["accuracy"], max(0, depth - TAIL))
    for place, label in enumerate(labels):
        line, left = 1 + place // columns, place % columns * (6 // columns)
        axes = figure.add_subplot(grid[line, left : left + 6 // columns])
        _whole(axes, entries, lambda r, k=label: further_curves(r).get(k), label, scale_of(label))  # type: ignore[misc]
    tail.set_title(f"The last {min(depth, TAIL)} depths")
    tail.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    tail.ticklabel_format(useOffset=False)
    _legend(figure, entries)
    return png(figure)


def accuracy_plots(entries: list[Entry]) -> dict[str, bytes]:
    """By file name: the main plot, and for each group a panel for each of its values."""
    pictures = {"accuracy.png": accuracy_plot(entries)}
    for name in groups_of([report for entry in entries for report in entry.reports]):
        key, trait = f"by_{name}", name.replace("_", " ")
        if len(sections := entries[0].reports[0][key]) > MOST_PANELS:
            continue
        columns = min(4, len(sections))
        lines = -(-len(sections) // columns)
        figure = Figure(figsize=(9, 0.6 + 2.3 * lines), layout="constrained")
        for place, (value, section) in enumerate(sections.items(), 1):
            axes = figure.add_subplot(lines, columns, place)
            title = f"{trait} {value} (n = {section['examples']})"
            _whole(axes, entries, lambda r, k=key, v=value: r[k][v]["accuracy"], title)  # type: ignore[misc]
            axes.title.set_fontsize(10)
        _legend(figure, entries)
        stem = re.sub(r"[\W_]+", "-", key)[:100]
        pictures[f"accuracy-{stem}.png"] = png(figure)
    return pictures
