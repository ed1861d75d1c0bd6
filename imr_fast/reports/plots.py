"""The pictures of a report, as PNG files' bytes.

Curves over depth follow the paper's Figures 2, 3 and 7, and one example's trajectory its Figures
1a, 5 and 6. matplotlib is slow to import, so other modules import this one only when they draw.
"""

import io
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from imr_fast.core.task import Task
from imr_fast.reports.report import Plane, Portrait
from imr_fast.reports.tables import PERPLEXITY, Curve, Entry, curves_of, groups_of

TAIL = 25  # the last depths, which get a panel of their own
MOST_PANELS = 24  # a grouping with more values is not drawn
MOST_POINTS = 10_000  # of one line
_MARKERS = "os^Dv<>ph*"
_WRONG_AND_RIGHT = ListedColormap(["#f6cfcf", "#cfebd2"])


def _png(figure: Figure) -> bytes:
    figure.set_dpi(110)
    engine = figure.get_layout_engine()
    if engine:  # `savefig` would draw it all twice
        engine.execute(figure)
        figure.set_layout_engine(None)
    buffer = io.BytesIO()
    # By this mark `write.is_ours` knows a picture that may be replaced.
    figure.savefig(buffer, format="png", dpi=figure.dpi, metadata={"Software": "imr_fast"})
    return buffer.getvalue()


def _literal(text: str) -> str:
    """Keep matplotlib from reading a name as a formula."""
    return text.replace("$", r"\$")


def _style(place: int, count: int) -> dict[str, Any]:
    """Style one of `count` lines. Each is narrower than those below it, so equal ones all show."""
    return {
        "color": f"C{place}",
        "linewidth": 1.2 + min(1.5, 4 / count) * (count - 1 - place),
        "marker": _MARKERS[place % len(_MARKERS)],
        "markersize": 6,
        "markeredgecolor": "white",
        "markeredgewidth": 0.5,
    }


def _mark_places(across: np.ndarray, place: int, count: int) -> np.ndarray:
    """Pick the points of a line that get a mark: evenly across the panel, and not the others'."""
    marks = max(3, 12 // count)
    wanted = across[0] + (np.arange(marks) + place / count) / marks * (across[-1] - across[0])
    return np.isin(np.arange(len(across)), np.searchsorted(across, wanted))


def _extremes(line: np.ndarray) -> np.ndarray:
    """Pick the points that draw a very long line as it looks: each short span's low and high."""
    edges = np.unique(np.geomspace(1, len(line), MOST_POINTS // 2).astype(int))
    points = {0, len(line) - 1}
    for start, end in itertools.pairwise(edges.tolist()):
        points |= {start + line[start:end].argmin(), start + line[start:end].argmax()}
    return np.array(sorted(points))


def _draw_lines(
    axes: Axes, entries: Sequence[Entry], curve: Curve, group: tuple[str, ...] = (), first: int = 1
) -> None:
    """Draw each entry's mean over seeds from depth `first` on, within a band of one sd."""
    for place, entry in enumerate(entries):
        by_seed = entry.figures(*group, *curve.keys, entry.readout)
        if None in by_seed:
            continue
        values = np.array(by_seed, float) * (100 if curve.is_share else 1)
        depths = 1 + np.flatnonzero(np.isfinite(values).all(0))  # some may not be scored
        depths = depths[depths >= first]
        if len(depths) > MOST_POINTS:
            depths = depths[_extremes(values[:, depths - 1].mean(0))]
        if not len(depths):
            continue
        values = values[:, depths - 1]
        mean = values.mean(0)
        style = _style(place, len(entries))

        stops = [depth for depth in entry.figures("extrapolated", "after_depth") if depth]
        stop = min(stops, default=depths[-1])
        solid = depths <= stop
        # The line itself has no marks, but its sample in the legend has.
        axes.plot(depths[solid], mean[solid], label=_literal(entry.marked), markevery=[], **style)
        if stops:
            axes.plot(depths[depths >= stop], mean[depths >= stop], "--", markevery=[], **style)
        marked = _mark_places(axes.xaxis.get_transform().transform(depths), place, len(entries))
        axes.plot(depths[marked], mean[marked], linestyle="", zorder=3, **style)  # over all lines
        if len(values) > 1:
            sd = values.std(0, ddof=1)
            axes.fill_between(depths, mean - sd, mean + sd, color=style["color"], alpha=0.2, lw=0)
    axes.set_xlabel("recurrent depth")
    axes.grid(alpha=0.3)


def draw_panel(
    axes: Axes, entries: Sequence[Entry], curve: Curve, title: str, group: tuple[str, ...] = ()
) -> None:
    """Draw a curve over all depths, for all examples or for the group under these keys."""
    axes.set(xscale="log", title=_literal(title))
    _draw_lines(axes, entries, curve, group)
    if curve.is_share:
        axes.set_ylim(-2, 102)
    low, high = axes.dataLim.intervaly
    if curve is PERPLEXITY and high > 100 * low:
        axes.set_yscale("log")
    if axes.dataLim.x1 <= 64:
        axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.minorticks_off()  # they would take most of the drawing's time


def _add_legend(figure: Figure, entries: Sequence[Entry], lead: Curve) -> None:
    is_dashed = any(entry.is_extrapolated for entry in entries)
    longest = max(len(entry.marked) for entry in entries)
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=max(1, min(4, len(entries), 90 // (longest + 6))),
        frameon=False,
        title="* dashed where extrapolated" if is_dashed else None,
    )
    figure.axes[0].set_ylabel(lead.label)


def _main_plot(entries: Sequence[Entry]) -> bytes:
    """Draw the leading curve and its last depths, and below them the further curves."""
    lead, *further = curves_of(entries)
    columns = max(1, min(3, len(further)))
    lines = math.ceil(len(further) / columns)
    figure = Figure(figsize=(9, 3.8 + 2.4 * lines), layout="constrained")
    grid = figure.add_gridspec(1 + lines, 6, height_ratios=[4, *[3] * lines])
    title = f"{lead.keys[0].capitalize()} over depth"
    draw_panel(figure.add_subplot(grid[0, :4]), entries, lead, title)

    depth = entries[0].reports[0]["depth"]
    tail = figure.add_subplot(grid[0, 4:])
    _draw_lines(tail, entries, lead, first=depth - TAIL + 1)
    tail.set_title(f"The last {min(depth, TAIL)} depths")
    tail.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    tail.ticklabel_format(useOffset=False)

    width = 6 // columns
    for place, curve in enumerate(further):
        line, column = divmod(place, columns)
        axes = figure.add_subplot(grid[1 + line, column * width : (column + 1) * width])
        draw_panel(axes, entries, curve, curve.label)
    _add_legend(figure, entries, lead)
    return _png(figure)


def _group_plot(entries: Sequence[Entry], name: str) -> bytes:
    """Draw the leading curve in a panel for each value of a grouping."""
    lead = curves_of(entries)[0]
    sections = entries[0].reports[0][f"by_{name}"]
    columns = min(4, len(sections))
    lines = math.ceil(len(sections) / columns)
    figure = Figure(figsize=(9, 0.6 + 2.3 * lines), layout="constrained")
    for place, (value, section) in enumerate(sections.items(), 1):
        axes = figure.add_subplot(lines, columns, place)
        title = f"{name.replace('_', ' ')} {value} (n = {section['examples']})"
        draw_panel(axes, entries, lead, title, (f"by_{name}", value))
        axes.title.set_fontsize(10)
    _add_legend(figure, entries, lead)
    return _png(figure)


def accuracy_plots(entries: Sequence[Entry]) -> dict[str, bytes]:
    """Draw the main plot, and one for each grouping. Returns them by file name."""
    pictures = {"accuracy.png": _main_plot(entries)}
    for name in groups_of(entries):
        if len(entries[0].reports[0][f"by_{name}"]) <= MOST_PANELS:
            stem = re.sub(r"[\W_]+", "-", f"by {name}")[:100]
            pictures[f"accuracy-{stem}.png"] = _group_plot(entries, name)
    return pictures


def _draw_plane(figure: Figure, axes: Axes, plane: Plane) -> None:
    if plane.regions is not None:
        axes.contourf(*plane.axes, plane.regions.astype(float), [-1, 0.5, 2], cmap=_WRONG_AND_RIGHT)
    depths = plane.first + np.arange(len(plane.path))
    x, y = plane.path.T
    axes.plot(x, y, color="0.45", lw=0.5, zorder=1)
    dots = axes.scatter(x, y, c=depths, s=12, zorder=2)
    axes.scatter(x[0], y[0], s=90, facecolors="none", edgecolors="k")
    axes.scatter(x[-1], y[-1], s=110, marker="*", color="k", zorder=3)
    axes.set_xlabel(f"PC1 ({plane.explained[0]:.0%} of the variance)")
    axes.set_ylabel(f"PC2 ({plane.explained[1]:.0%})")
    axes.set_title(f"Depths {depths[0]} (circle) to {depths[-1]} (star)", size=10)
    figure.colorbar(dots, ax=axes)


def trajectory_picture(portrait: Portrait) -> bytes:
    """Draw an example's principal components, over a strip of where each readout is right."""
    figure = Figure(figsize=(9, 4.9 if portrait.planes else 1.4), layout="constrained")
    figure.suptitle(f"{portrait.title}: the head is right on green, and wrong on red")
    heights = (7, 1) if portrait.planes else (1,)
    grid = figure.add_gridspec(len(heights), 2, height_ratios=heights)
    for column, plane in enumerate(portrait.planes):
        _draw_plane(figure, figure.add_subplot(grid[0, column]), plane)

    strip = figure.add_subplot(grid[-1, :])
    correct = np.array(list(portrait.correct.values()), float)
    strip.imshow(
        correct,
        cmap=_WRONG_AND_RIGHT,
        vmin=0,
        vmax=1,
        aspect="auto",
        extent=(0.5, correct.shape[1] + 0.5, 1.5, -0.5),
        interpolation="none",
    )
    strip.axhline(0.5, color="w", lw=3)
    strip.set_yticks([0, 1], list(portrait.correct))
    strip.set_xlabel("the real predictions, by recurrent depth")
    return _png(figure)


def predictions_picture(portrait: Portrait, task: Task) -> bytes:
    """Let the task draw an example's predictions, for each readout and each chosen depth."""
    depths = sorted(portrait.predictions)
    figure = Figure(figsize=(0.4 + 2.1 * len(depths), 4.7), layout="constrained")
    grid = figure.subplots(2, len(depths), squeeze=False)
    for line, readout in zip(grid, portrait.correct, strict=True):
        line[0].set_ylabel(f"{readout} readout")
        for axes, depth in zip(line, depths, strict=True):
            task.draw(axes, portrait.x, portrait.predictions[depth][readout], portrait.target)
            verdict = "right" if portrait.correct[readout][depth - 1] else "wrong"
            axes.set(xticks=[], yticks=[])
            axes.set_title(f"depth {depth:,}: {verdict}", size=10)
    return _png(figure)
