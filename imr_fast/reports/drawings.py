"""Pictures of one example: its trajectory (Figures 1a, 5 and 6) and its predictions."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from imr_fast.core.task import Task
from imr_fast.reports.plots import png
from imr_fast.reports.portrait import Plane, Portrait

WRONG, RIGHT = "#f6cfcf", "#cfebd2"
VERDICTS = ListedColormap([WRONG, RIGHT])


def _draw_plane(figure: Figure, axes: Axes, plane: Plane) -> None:
    axes.contourf(*plane.axes, plane.regions.astype(float), [-1, 0.5, 2], cmap=VERDICTS)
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
    height, ratios = (4.9, (7, 1)) if portrait.planes else (1.4, (1,))
    figure = Figure(figsize=(9, height), layout="constrained")
    figure.suptitle(f"{portrait.title}: the head is right on green, and wrong on red")
    grid = figure.add_gridspec(len(ratios), 2, height_ratios=ratios)
    for column, plane in enumerate(portrait.planes):
        _draw_plane(figure, figure.add_subplot(grid[0, column]), plane)

    strip, rows = figure.add_subplot(grid[-1, :]), np.array(list(portrait.correct.values()), float)
    extent = (0.5, rows.shape[1] + 0.5, 1.5, -0.5)
    strip.imshow(
        rows, cmap=VERDICTS, vmin=0, vmax=1, aspect="auto", extent=extent, interpolation="none"
    )
    strip.axhline(0.5, color="w", lw=3)
    strip.set_yticks([0, 1], list(portrait.correct))
    strip.set_xlabel("the real predictions, by recurrent depth")
    return png(figure)


def predictions_picture(portrait: Portrait, task: Task) -> bytes:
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
    return png(figure)
