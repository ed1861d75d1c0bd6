"""Pictures of one example: its trajectory (Figures 1a, 5 and 6) and its predictions."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from imr_fast.data import mazes, sudoku
from imr_fast.data.dataset import Kind
from imr_fast.evaluation.plots import png
from imr_fast.evaluation.portrait import Plane, Portrait

WRONG, RIGHT = "#f6cfcf", "#cfebd2"
VERDICTS = ListedColormap([WRONG, RIGHT])
PATH_COLOUR, STRAY_COLOUR = (0.2, 0.45, 0.95), (1.0, 0.6, 0.1)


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


def trajectory_picture(portrait: Portrait, title: str) -> bytes:
    figure = Figure(figsize=(9, 4.9), layout="constrained")
    figure.suptitle(f"{title}: the head is right on green, and wrong on red")
    grid = figure.add_gridspec(2, 2, height_ratios=(7, 1))
    for column, plane in enumerate(portrait.planes):
        _draw_plane(figure, figure.add_subplot(grid[0, column]), plane)

    strip, rows = figure.add_subplot(grid[1, :]), np.array(list(portrait.correct.values()), float)
    extent = (0.5, rows.shape[1] + 0.5, 1.5, -0.5)
    strip.imshow(
        rows, cmap=VERDICTS, vmin=0, vmax=1, aspect="auto", extent=extent, interpolation="none"
    )
    strip.axhline(0.5, color="w", lw=3)
    strip.set_yticks([0, 1], list(portrait.correct))
    strip.set_xlabel("the real predictions, by recurrent depth")
    return png(figure)


def _draw_sudoku(axes: Axes, x: np.ndarray, answer: np.ndarray, target: np.ndarray) -> None:
    side = math.isqrt(len(x))
    wrong = (answer != target).reshape(side, side)
    axes.imshow(wrong, cmap=ListedColormap(["w", WRONG]), vmin=0, vmax=1)
    for cell, (given, token) in enumerate(zip(x > 1, answer, strict=True)):
        style = {"color": "k", "weight": "bold"} if given else {"color": PATH_COLOUR}
        digit = str(token - 1) if token > 1 else "·"
        axes.text(cell % side, cell // side, digit, style, ha="center", va="center", size=8)
    for rule, step in zip((axes.axhline, axes.axvline), sudoku.BOXES[side], strict=True):
        for line in range(step, side, step):
            rule(line - 0.5, color="k", lw=0.8)


def maze_colours(kind: Kind, x: np.ndarray, answer: np.ndarray, target: np.ndarray) -> np.ndarray:
    """(rows, columns, 3): the path in blue, and in orange where it is not the target's."""
    if kind == "image":
        colours, marked = x.transpose(1, 2, 0).astype(float), answer == 1
    else:
        palette = np.array(
            [(0, 0, 0), (0, 0, 0), (1, 1, 1), (0, 1, 0), (1, 0, 0), (1, 1, 1)], float
        )
        colours, marked = palette[x], answer == mazes.PATH
    marked = marked & (colours.min(-1) > 0.5)
    colours[marked] = PATH_COLOUR
    colours[marked & (answer != target)] = STRAY_COLOUR
    return colours if kind == "image" else colours.reshape(math.isqrt(len(x)), -1, 3)


def predictions_picture(portrait: Portrait, kind: Kind) -> bytes:
    depths = sorted(portrait.predictions)
    figure = Figure(figsize=(0.4 + 2.1 * len(depths), 4.7), layout="constrained")
    grid = figure.subplots(2, len(depths), squeeze=False)
    for line, readout in zip(grid, portrait.correct, strict=True):
        line[0].set_ylabel(f"{readout} readout")
        for axes, depth in zip(line, depths, strict=True):
            answer = portrait.predictions[depth][readout]
            if kind == "sudoku":
                _draw_sudoku(axes, portrait.x, answer, portrait.target)
            else:
                axes.imshow(maze_colours(kind, portrait.x, answer, portrait.target).clip(0, 1))
            verdict = "right" if portrait.correct[readout][depth - 1] else "wrong"
            axes.set(xticks=[], yticks=[])
            axes.set_title(f"depth {depth:,}: {verdict}", size=10)
    return png(figure)
