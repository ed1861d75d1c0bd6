"""Accuracy over depth, as in the paper's Figures 2, 3 and 7."""

import io
from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from imr_fast.evaluation.tables import Entry, Figures

TAIL = 25


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def literal(text: str) -> str:
    """Keep matplotlib from reading a name as a formula."""
    return text.replace("$", r"\$")


def _curves(
    axes: Axes, entries: list[Entry], section: Callable[[Figures], Figures], first: int
) -> None:
    for colour, entry in enumerate(entries):
        curves = np.array([section(r)["accuracy"][entry.readout] for r in entry.reports]) * 100
        depths, curves = np.arange(first, curves.shape[1]) + 1, curves[:, first:]
        mean, colour_name = curves.mean(0), f"C{colour}"
        cuts = [r["extrapolated"]["after_depth"] for r in entry.reports if r["extrapolated"]]
        computed = depths <= min(cuts, default=depths[-1])
        marker = "." if len(depths) <= TAIL else ""
        axes.plot(
            depths[computed],
            mean[computed],
            marker=marker,
            color=colour_name,
            label=literal(entry.marked),
        )
        if cuts:
            later = depths >= min(cuts)
            axes.plot(depths[later], mean[later], "--", color=colour_name)
        if len(curves) > 1:
            spread = curves.std(0, ddof=1)
            axes.fill_between(
                depths, mean - spread, mean + spread, color=colour_name, alpha=0.2, lw=0
            )
    axes.set_xlabel("recurrent depth")
    axes.grid(alpha=0.3)


def _whole(
    axes: Axes, entries: list[Entry], section: Callable[[Figures], Figures], title: str
) -> None:
    _curves(axes, entries, section, 0)
    axes.set(xscale="log", ylim=(-2, 102), title=title)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_formatter("")


def _legend(figure: Figure, entries: list[Entry]) -> None:
    dashed = any(entry.marked != entry.label for entry in entries)
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=min(4, len(entries)),
        frameon=False,
        title="* dashed where extrapolated" if dashed else None,
    )
    figure.axes[0].set_ylabel("whole-grid accuracy (%)")


def accuracy_plot(entries: list[Entry]) -> bytes:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    whole, tail = figure.subplots(1, 2, width_ratios=(2, 1))
    depth = entries[0].reports[0]["depth"]
    _whole(whole, entries, lambda report: report, "Accuracy over depth")
    _curves(tail, entries, lambda report: report, max(0, depth - TAIL))
    tail.set_title(f"The last {min(depth, TAIL)} depths")
    tail.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    tail.ticklabel_format(useOffset=False)
    _legend(figure, entries)
    return png(figure)


def accuracy_plots(entries: list[Entry]) -> dict[str, bytes]:
    """By file name: the main plot, and a panel for each size and start degree."""
    pictures = {"accuracy.png": accuracy_plot(entries)}
    for key, trait in (("by_start_degree", "start degree"), ("by_size", "size")):
        sections = entries[0].reports[0][key]
        if len(sections) < 2:
            continue
        columns = min(4, len(sections))
        lines = -(-len(sections) // columns)
        figure = Figure(figsize=(9, 0.6 + 2.3 * lines), layout="constrained")
        for place, (value, section) in enumerate(sections.items(), 1):
            axes = figure.add_subplot(lines, columns, place)
            title = f"{trait} {value} (n = {section['examples']})"
            _whole(axes, entries, lambda r, k=key, v=value: r[k][v], title)  # type: ignore[misc]
            axes.title.set_fontsize(10)
        _legend(figure, entries)
        pictures[f"accuracy-{key.replace('_', '-')}.png"] = png(figure)
    return pictures
