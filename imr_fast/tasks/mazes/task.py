"""Finding a maze's shortest path, on tokens or on pixels: the rules, the tasks, and generators."""

import abc
import math
import random
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np
from torch import Tensor

from imr_fast.core.tensors import metric_dtype
from imr_fast.data.dataset import MAX_COUNT, DataSet, Part, draw
from imr_fast.errors import InputError, check_count
from imr_fast.tasks.builtin import BuiltinTask, RuledTask

Cell = tuple[int, int]
WALL, OPEN, START, GOAL, PATH = 1, 2, 3, 4, 5  # tokens
TOKENS = 6
MAX_SIZE = 2047
OOD_SIZES = range(9, 100, 10)

_PATH = (0.2, 0.45, 0.95)
_STRAY = (1.0, 0.6, 0.1)
_PALETTE = np.array([(0, 0, 0), (0, 0, 0), (1, 1, 1), (0, 1, 0), (1, 0, 0), (1, 1, 1)], float)

# A maze, as cells, as tokens and as an image


@dataclass(frozen=True)
class Maze:
    open: np.ndarray  # (rows, columns) bool
    start: Cell
    goal: Cell

    def path(self) -> np.ndarray | None:
        """Return the mask of one shortest path with both its ends, or None if there is none."""
        steps = distances(self.open, self.start)
        if steps[self.goal] < 0:
            return None
        mask = np.zeros_like(self.open)
        cell = self.goal
        while cell != self.start:
            mask[cell] = True
            cell = next(near for near in self.neighbours(cell) if steps[near] == steps[cell] - 1)
        mask[cell] = True
        return mask

    def neighbours(self, cell: Cell) -> list[Cell]:
        row, column = cell
        rows, columns = self.open.shape
        near = [(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)]
        return [(r, c) for r, c in near if 0 <= r < rows and 0 <= c < columns and self.open[r, c]]

    def is_shortest_path(self, mask: np.ndarray) -> bool:
        """Tell whether the marked cells are a shortest path from start to goal, and no more."""
        if (mask & ~self.open).any() or not mask[self.start]:
            return False
        length = distances(self.open, self.start)[self.goal]
        return bool(0 <= length == distances(mask, self.start)[self.goal] == mask.sum() - 1)


def distances(passable: np.ndarray, start: Cell) -> np.ndarray:
    """Return the moves from `start` to each cell; negative where there is no way."""
    rows, columns = passable.shape
    stride = columns + 1  # one wall between the rows, and a row of them at the end
    grid = np.full((rows + 1, stride), -2)
    grid[:rows, :columns] += passable
    steps = grid.ravel().tolist()
    queue = [start[0] * stride + start[1]]
    steps[queue[0]] = 0
    for cell in queue:
        for near in (cell - stride, cell + stride, cell - 1, cell + 1):
            if steps[near] == -1:
                steps[near] = steps[cell] + 1
                queue.append(near)
    return np.array(steps).reshape(rows + 1, stride)[:rows, :columns]


def to_tokens(maze: Maze, path: np.ndarray | None = None) -> np.ndarray:
    tokens = np.where(maze.open, OPEN, WALL).astype(np.uint8)
    if path is not None:
        tokens[path] = PATH
    tokens[maze.start], tokens[maze.goal] = START, GOAL
    return tokens


def to_pixels(mask: np.ndarray) -> np.ndarray:
    """Draw each cell as 2 × 2 pixels, and one more black pixel all round."""
    pixels = np.zeros((*mask.shape[:-2], 2 * mask.shape[-2] + 2, 2 * mask.shape[-1] + 2), np.uint8)
    pixels[..., 1:-1, 1:-1] = mask.repeat(2, -1).repeat(2, -2)
    return pixels


def to_image(maze: Maze) -> np.ndarray:
    """Return (3, H, W) of 0 and 1: walls black, open cells white, start green, goal red."""
    colours = np.stack([maze.open] * 3)
    colours[:, *maze.start], colours[:, *maze.goal] = (0, 1, 0), (1, 0, 0)
    return to_pixels(colours)


def cells_of(pixels: np.ndarray) -> np.ndarray:
    """Undo `to_pixels`."""
    return pixels[..., 1:-1:2, 1:-1:2] > 0.5


def tokens_of_colours(colours: np.ndarray) -> np.ndarray:
    """Return the tokens of (..., 3, rows, columns) bool, which has one pixel for each cell."""
    red, green, blue = np.moveaxis(colours, -3, 0)
    tokens = np.where(red | green | blue, np.uint8(OPEN), np.uint8(WALL))
    tokens[green & ~red & ~blue] = START
    tokens[red & ~green & ~blue] = GOAL
    return tokens


def from_tokens(tokens: np.ndarray) -> Maze:
    ends = []
    for name, token in (("start", START), ("goal", GOAL)):
        places = np.argwhere(tokens == token).tolist()
        if len(places) != 1:
            raise InputError(f"a maze needs exactly one {name}, and this has {len(places)}")
        ends.append((places[0][0], places[0][1]))
    return Maze(tokens > WALL, ends[0], ends[1])


def with_ends_at_gaps(tokens: np.ndarray) -> np.ndarray:
    """Put each end that has no marker behind a gap in the outer wall, the start first.

    Nothing changes unless there are just as many gaps.
    """
    missing = [end for end in (START, GOAL) if end not in tokens]
    rim = np.ones_like(tokens, bool)
    rim[1:-1, 1:-1] = False
    gaps = np.argwhere(rim & (tokens == OPEN))
    if len(gaps) != len(missing) or min(tokens.shape) < 3:
        return tokens
    tokens = tokens.copy()
    for end, gap in zip(missing, gaps, strict=True):
        behind = tuple(np.clip(gap, 1, np.array(tokens.shape) - 2))
        if tokens[behind] == OPEN:
            tokens[tuple(gap)] = WALL
            tokens[behind] = end
    return tokens


def _count_neighbours(masks: np.ndarray) -> np.ndarray:
    """Count the marked cells beside each cell of (N, rows, columns)."""
    padded = np.pad(masks.astype(np.uint8), ((0, 0), (1, 1), (1, 1)))
    return padded[:, :-2, 1:-1] + padded[:, 2:, 1:-1] + padded[:, 1:-1, :-2] + padded[:, 1:-1, 2:]


def _are_mazes(tokens: np.ndarray) -> np.ndarray:
    return ((tokens == START).sum((1, 2)) == 1) & ((tokens == GOAL).sum((1, 2)) == 1)


# The tasks


def _show(axes: Any, colours: np.ndarray, marked: Tensor, wrong: Tensor) -> None:
    """Show the path in blue, and in orange where it is not the target's."""
    on_path = marked.numpy().reshape(colours.shape[:2]) & (colours.min(-1) > 0.5)
    colours[on_path] = _PATH
    colours[on_path & wrong.numpy().reshape(on_path.shape)] = _STRAY
    axes.imshow(colours.clip(0, 1))


class Pixels(BuiltinTask):
    """Deep Thinking's reading of an image: black pixels are walls, and others may be the path."""

    name = "pixels"
    title = "images"
    scoring_rule = "pixels"
    class_axis = 1
    stability_window = 101

    def predict(self, logits: Tensor, x: Tensor) -> Tensor:
        return ((logits[:, 1] > logits[:, 0]) & (x != 0).any(1)).long()

    def weights(self, target: Tensor, x: Tensor) -> Tensor:
        """Count every open pixel alike."""
        return ((x != 0).any(1) & self.scored(target)).to(metric_dtype(x))

    def draw(self, axes: Any, x: Tensor, prediction: Tensor, target: Tensor) -> None:
        colours = x.permute(1, 2, 0).numpy().astype(float)
        _show(axes, colours, prediction == 1, prediction != target)


class _MazeTask(RuledTask):
    @abc.abstractmethod
    def _tokens(self, x: np.ndarray) -> np.ndarray:
        """Return the mazes of a batch as (N, rows, columns) tokens."""

    @abc.abstractmethod
    def _paths(self, tokens: np.ndarray, predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the cells that predictions mark, and the predictions that mark just those."""

    def are_valid(self, x: Tensor, predictions: Tensor) -> list[bool | None]:
        tokens = self._tokens(x.numpy())
        paths, drawn = self._paths(tokens, predictions.numpy())
        is_clean = (drawn == predictions.numpy()).reshape(len(x), -1).all(1)
        # A shortest path never touches itself, which rules most answers out without a search.
        wanted = np.where((tokens == START) | (tokens == GOAL), np.uint8(1), np.uint8(2))
        is_chain = (~paths | (_count_neighbours(paths) == wanted)).all((1, 2))
        verdicts: list[bool | None] = [None] * len(x)
        for row in np.flatnonzero(_are_mazes(tokens)):
            may_be = bool(is_clean[row] and is_chain[row])
            verdicts[row] = may_be and from_tokens(tokens[row]).is_shortest_path(paths[row])
        return verdicts

    def traits(self, x: Tensor) -> dict[str, list[Any]]:
        tokens = self._tokens(x.numpy())
        degrees = (_count_neighbours(tokens > WALL) * (tokens == START)).sum((1, 2))
        pairs = zip(degrees.tolist(), _are_mazes(tokens), strict=True)
        return {"start_degree": [degree if is_maze else None for degree, is_maze in pairs]}


class MazeTokens(_MazeTask):
    """x and the target are (batch, side * side) tokens."""

    name = "maze"
    title = "mazes"

    def has_shape(self, x: Tensor, target: Tensor) -> bool:
        is_square = x.shape[1:] == target.shape[1:] == (math.isqrt(x.shape[-1]) ** 2,)
        return is_square and not x.is_floating_point() and bool(0 <= x.min() <= x.max() <= PATH)

    def _tokens(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(len(x), math.isqrt(x.shape[1]), -1)

    def _paths(self, tokens: np.ndarray, predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        paths = predictions.reshape(tokens.shape) >= START
        plain = np.where(tokens == PATH, OPEN, np.maximum(tokens, WALL))
        return paths, np.where(paths & (plain == OPEN), PATH, plain).reshape(predictions.shape)

    def traits(self, x: Tensor) -> dict[str, list[Any]]:
        return {"size": [math.isqrt(x.shape[1])] * len(x), **super().traits(x)}

    def draw(self, axes: Any, x: Tensor, prediction: Tensor, target: Tensor) -> None:
        colours = _PALETTE[x.view(math.isqrt(len(x)), -1).numpy()]
        _show(axes, colours, prediction == PATH, prediction != target)


class MazeImages(_MazeTask, Pixels):
    """x is (batch, 3, H, W) as `to_image` draws it, and the target the path's (batch, H, W)."""

    name = "maze-image"
    title = "maze images"
    solving_depth = 5000

    def has_shape(self, x: Tensor, target: Tensor) -> bool:
        return x.dim() == 4 and x.shape[1:] == (3, *target.shape[1:]) and min(x.shape[2:]) > 2

    def _tokens(self, x: np.ndarray) -> np.ndarray:
        return tokens_of_colours(cells_of(x))

    def _paths(self, tokens: np.ndarray, predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        paths = cells_of(predictions)
        drawn = to_pixels(paths)
        if drawn.shape != predictions.shape:  # an odd side: no drawing of cells looks like this
            drawn = np.full_like(predictions, -1)
        return paths, drawn


# The generators


def _spanning_tree(side: int, rng: random.Random) -> np.ndarray:
    """Draw a depth-first spanning tree on the odd coordinates of a walled side × side grid."""
    lattice = range(1, side - 1, 2)
    unseen = {(row, column) for row in lattice for column in lattice}
    grid = np.zeros((side, side), bool)
    stack = [(rng.choice(lattice), rng.choice(lattice))]
    unseen.remove(stack[0])
    grid[stack[0]] = True
    while unseen:
        r, c = stack[-1]
        options = [p for p in ((r - 2, c), (r + 2, c), (r, c - 2), (r, c + 2)) if p in unseen]
        if options:
            row, column = step = rng.choice(options)
            grid[step] = grid[(r + row) // 2, (c + column) // 2] = True
            unseen.remove(step)
            stack.append(step)
        else:
            stack.pop()
    return grid


def _pick(mask: np.ndarray, rng: random.Random) -> Cell:
    cells = np.flatnonzero(mask)
    return divmod(int(cells[rng.randrange(len(cells))]), mask.shape[1])


def unique_maze(size: int, shortest: int, longest: int, seed: str) -> Maze:
    """Draw a Maze-Unique maze. Its path length comes first, so that the lengths are uniform."""
    check_count("size", size, 5, MAX_SIZE)
    check_count("shortest", shortest, 1)
    check_count("longest", longest, shortest)
    rng = random.Random(seed)
    length = rng.randint(shortest, longest)
    for _ in range(1000):
        grid = _spanning_tree(size, rng)
        for _ in range(4):
            start = _pick(grid, rng)
            goals = distances(grid, start) == length
            if goals.any():
                return Maze(grid, start, _pick(goals, rng))
    raise InputError(f"mazes of size {size} hardly ever have a path of {length} moves")


def lattice_maze(size: int, dead_end: bool, seed: str) -> Maze:
    """Draw a Deep Thinking maze: size × size inside its wall, with both ends on the lattice."""
    check_count("size", size, 3, MAX_SIZE)
    if size % 2 == 0:
        raise InputError(f"a maze's size must be odd, not {size}")
    rng = random.Random(seed)
    grid = _spanning_tree(size + 2, rng)
    lattice = grid[1::2, 1::2].copy()
    degree = grid[:-1:2, 1::2].astype(int) + grid[2::2, 1::2] + grid[1::2, :-1:2] + grid[1::2, 2::2]
    start = _pick(degree == 1 if dead_end else lattice, rng)
    lattice[start] = False
    goal = _pick(lattice, rng)
    return Maze(grid, (2 * start[0] + 1, 2 * start[1] + 1), (2 * goal[0] + 1, 2 * goal[1] + 1))


def maze_unique_set(
    split: str, count: int, *, size: int = 30, shortest: int = 0, longest: int = 0, seed: int = 0
) -> DataSet:
    """Generate `count` mazes as tokens, whose paths have `shortest` to `longest` moves."""
    # Other sizes keep the paper's 100 to 140 moves in proportion to the open area.
    area = ((size - 1) // 2 / 14) ** 2
    shortest = shortest or min(max(1, round(100 * area)), longest or MAX_COUNT)
    longest = longest or max(shortest, round(140 * area))

    def make(number: int) -> Maze:
        return unique_maze(size, shortest, longest, f"{seed}/{number}")

    drawn = [make(i) for i in draw(split, count, lambda i: to_tokens(make(i)))]
    inputs = np.stack([to_tokens(maze).ravel() for maze in drawn])
    labels = np.stack([to_tokens(maze, maze.path()).ravel() for maze in drawn])
    return DataSet("maze-unique", MazeTokens.name, TOKENS, [Part(inputs, labels, size, ignored=0)])


def _image_part(drawn: list[Maze], size: int) -> Part:
    paths = np.array([maze.path() for maze in drawn])
    return Part(np.stack([to_image(maze) for maze in drawn]), to_pixels(paths), size)


def dt_maze_set(
    split: str, count: int, *, size: int = 9, dead_end: int = 1, seed: int = 0
) -> DataSet:
    """Generate `count` mazes as images. With `dead_end`, each starts at one."""

    def make(number: int) -> Maze:
        return lattice_maze(size, bool(dead_end), f"{seed}/{number}")

    drawn = [make(i) for i in draw(split, count, lambda i: to_tokens(make(i)))]
    return DataSet("dt-mazes", MazeImages.name, 2, [_image_part(drawn, size)])


def ood_mazes(sizes: list[int], limit: int | None) -> DataSet:
    """Return the paper's test set for Deep Thinking, made as by Knutson et al. (2026)."""
    parts = []
    with resources.files(__package__).joinpath("ood-mazes.npz").open("rb") as file:
        stored = np.load(file)
        for size in sizes:
            if size not in OOD_SIZES:
                raise InputError(f"its sizes are 9, 19, ..., 99, not {size}")
            side = size + 2
            grids = np.unpackbits(stored[f"open_{size}"], axis=1)[:limit, : side * side]
            ends = zip(
                stored[f"start_{size}"].tolist(), stored[f"goal_{size}"].tolist(), strict=True
            )
            drawn = [
                Maze(grid.reshape(side, side).astype(bool), tuple(start), tuple(goal))
                for grid, (start, goal) in zip(grids, ends, strict=False)
            ]
            parts.append(_image_part(drawn, size))
    return DataSet("ood-mazes", MazeImages.name, 2, parts)
