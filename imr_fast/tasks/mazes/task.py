"""Finding a maze's shortest path, on tokens or on pixels."""

import abc
import math
from typing import Any

import numpy as np
from torch import Tensor

from imr_fast.core.devices import precise
from imr_fast.core.task import Task
from imr_fast.errors import InputError
from imr_fast.tasks.builtin import RuledTask
from imr_fast.tasks.mazes import grids

_PATH, _STRAY = (0.2, 0.45, 0.95), (1.0, 0.6, 0.1)
_PALETTE = np.array([(0, 0, 0), (0, 0, 0), (1, 1, 1), (0, 1, 0), (1, 0, 0), (1, 1, 1)], float)


def _show(axes: Any, colours: np.ndarray, marked: Tensor, wrong: Tensor) -> None:
    """The path in blue, and in orange where it is not the target's."""
    on_path = marked.numpy().reshape(colours.shape[:2]) & (colours.min(-1) > 0.5)
    colours[on_path] = _PATH
    colours[on_path & wrong.numpy().reshape(on_path.shape)] = _STRAY
    axes.imshow(colours.clip(0, 1))


class Pixels(Task):
    """Deep Thinking's reading of an image: black pixels are walls, and others may be the path."""

    _name, _fused = "pixels", True
    class_axis, stability_window = 1, 101

    def predict(self, logits: Tensor, x: Tensor) -> Tensor:
        return ((logits[:, 1] > logits[:, 0]) & (x != 0).any(1)).long()

    def weights(self, target: Tensor, x: Tensor) -> Tensor:
        """Every open pixel counts alike."""
        return ((x != 0).any(1) & self.scored(target)).to(precise(x))

    def draw(self, axes: Any, x: Tensor, prediction: Tensor, target: Tensor) -> None:
        colours = x.permute(1, 2, 0).numpy().astype(float)
        _show(axes, colours, prediction == 1, prediction != target)


class _Maze(RuledTask):
    @abc.abstractmethod
    def _parse(self, x: np.ndarray) -> grids.Maze: ...

    @abc.abstractmethod
    def _path(self, maze: grids.Maze, prediction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cells that a prediction marks, and the prediction that marks just those."""

    def _maze(self, x: Tensor) -> grids.Maze | None:
        try:
            return self._parse(x.numpy())
        except InputError:
            return None

    def is_valid(self, x: Tensor, prediction: Tensor) -> bool | None:
        if (maze := self._maze(x)) is None:
            return None
        path, drawn = self._path(maze, prediction.numpy())
        return np.array_equal(drawn, prediction) and maze.is_shortest_path(path)

    def groups(self, x: Tensor, target: Tensor) -> dict[str, Any]:
        maze = self._maze(x)
        return {} if maze is None else {"start_degree": len(maze.neighbours(maze.start))}


class MazeTokens(_Maze):
    _name, title = "maze", "mazes"

    def has_shape(self, x: Tensor, target: Tensor) -> bool:
        square = x.shape == target.shape == (math.isqrt(x.numel()) ** 2,)
        return square and not x.is_floating_point() and bool(0 <= x.min() <= x.max() <= grids.PATH)

    def _parse(self, x: np.ndarray) -> grids.Maze:
        return grids.from_tokens(x.reshape(math.isqrt(len(x)), -1))

    def _path(self, maze: grids.Maze, prediction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        path = prediction.reshape(maze.open.shape) >= grids.START
        return path, grids.to_tokens(maze, path & maze.open).ravel()

    def groups(self, x: Tensor, target: Tensor) -> dict[str, Any]:
        return {"size": math.isqrt(len(x)), **super().groups(x, target)}

    def draw(self, axes: Any, x: Tensor, prediction: Tensor, target: Tensor) -> None:
        colours = _PALETTE[x.view(math.isqrt(len(x)), -1).numpy()]
        _show(axes, colours, prediction == grids.PATH, prediction != target)


class MazeImages(_Maze, Pixels):
    _name, title = "maze-image", "maze images"
    solving_depth = 5000

    def has_shape(self, x: Tensor, target: Tensor) -> bool:
        return x.dim() == 3 and x.shape == (3, *target.shape) and min(target.shape) > 2

    def _parse(self, x: np.ndarray) -> grids.Maze:
        return grids.from_colours(grids.cells_of(x))

    def _path(self, maze: grids.Maze, prediction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        path = grids.cells_of(prediction)
        return path, grids.to_pixels(path)
