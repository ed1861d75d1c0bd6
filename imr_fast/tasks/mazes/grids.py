"""Mazes: generators, a solver, and the token and image forms."""

import random
from dataclasses import dataclass

import numpy as np

from imr_fast.errors import InputError, check_count

Cell = tuple[int, int]
WALL, OPEN, START, GOAL, PATH = 1, 2, 3, 4, 5  # tokens
MAX_SIZE = 2047


@dataclass(frozen=True)
class Maze:
    open: np.ndarray  # (rows, columns) bool
    start: Cell
    goal: Cell

    def path(self) -> np.ndarray | None:
        """The mask of one shortest path with both its ends, or None if there is none."""
        steps = distances(self.open, self.start)
        if steps[self.goal] < 0:
            return None
        mask, cell = np.zeros_like(self.open), self.goal
        while cell != self.start:
            mask[cell] = True
            cell = next(near for near in self.neighbours(cell) if steps[near] == steps[cell] - 1)
        mask[cell] = True
        return mask

    def neighbours(self, cell: Cell) -> list[Cell]:
        (row, column), (rows, columns) = cell, self.open.shape
        near = [(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)]
        return [(r, c) for r, c in near if 0 <= r < rows and 0 <= c < columns and self.open[r, c]]

    def is_shortest_path(self, mask: np.ndarray) -> bool:
        """Whether the marked cells are a shortest path from start to goal, and nothing else."""
        if (mask & ~self.open).any() or not mask[self.start]:
            return False
        length = distances(self.open, self.start)[self.goal]
        return bool(0 <= length == distances(mask, self.start)[self.goal] == mask.sum() - 1)


def distances(passable: np.ndarray, start: Cell) -> np.ndarray:
    """The moves from `start` to each cell; negative where there is no way."""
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


def _spanning_tree(side: int, rng: random.Random) -> np.ndarray:
    """A depth-first spanning tree on the odd coordinates of a walled side × side grid."""
    lattice = range(1, side - 1, 2)
    unseen = {(row, column) for row in lattice for column in lattice}
    grid = np.zeros((side, side), bool)
    stack = [(rng.choice(lattice), rng.choice(lattice))]
    unseen.remove(stack[0])
    grid[stack[0]] = True
    while unseen:
        r, c = stack[-1]
        if options := [p for p in ((r - 2, c), (r + 2, c), (r, c - 2), (r, c + 2)) if p in unseen]:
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
    """A Maze-Unique maze. Its path length is drawn first, so that the lengths are uniform."""
    check_count("size", size, 5, MAX_SIZE)
    check_count("shortest", shortest, 1)
    check_count("longest", longest, shortest)
    rng = random.Random(seed)
    length = rng.randint(shortest, longest)
    for _ in range(1000):
        grid = _spanning_tree(size, rng)
        for _ in range(4):
            start = _pick(grid, rng)
            if (goals := distances(grid, start) == length).any():
                return Maze(grid, start, _pick(goals, rng))
    raise InputError(f"mazes of size {size} hardly ever have a path of {length} moves")


def lattice_maze(size: int, dead_end: bool, seed: str) -> Maze:
    """A Deep Thinking maze: size × size inside its wall, with both ends on the lattice."""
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


def to_tokens(maze: Maze, path: np.ndarray | None = None) -> np.ndarray:
    tokens = np.where(maze.open, OPEN, WALL).astype(np.uint8)
    if path is not None:
        tokens[path] = PATH
    tokens[maze.start], tokens[maze.goal] = START, GOAL
    return tokens


def to_pixels(mask: np.ndarray) -> np.ndarray:
    """Each cell as 2 × 2 pixels, and one more black pixel all round."""
    pixels = np.zeros((*mask.shape[:-2], 2 * mask.shape[-2] + 2, 2 * mask.shape[-1] + 2), np.uint8)
    pixels[..., 1:-1, 1:-1] = mask.repeat(2, -1).repeat(2, -2)
    return pixels


def to_image(maze: Maze) -> np.ndarray:
    """(3, H, W) of 0 and 1: walls black, open cells white, the start green, the goal red."""
    colours = np.stack([maze.open] * 3)
    colours[:, *maze.start], colours[:, *maze.goal] = (0, 1, 0), (1, 0, 0)
    return to_pixels(colours)


def _with_ends(passable: np.ndarray, starts: np.ndarray, goals: np.ndarray) -> Maze:
    ends = []
    for name, mask in (("start", starts), ("goal", goals)):
        if mask.sum() != 1:
            raise InputError(f"a maze needs exactly one {name}, and this has {mask.sum()}")
        ends.append(divmod(int(mask.argmax()), mask.shape[1]))
    return Maze(passable, ends[0], ends[1])


def with_ends_at_gaps(tokens: np.ndarray) -> np.ndarray:
    """Each end that has no marker is the cell behind a gap in the outer wall, the start first.

    Nothing changes unless there are just as many gaps.
    """
    missing, rim = [end for end in (START, GOAL) if end not in tokens], np.ones_like(tokens, bool)
    rim[1:-1, 1:-1] = False
    if len(gaps := np.argwhere(rim & (tokens == OPEN))) != len(missing) or min(tokens.shape) < 3:
        return tokens
    tokens = tokens.copy()
    for end, gap in zip(missing, gaps, strict=True):
        behind = tuple(np.clip(gap, 1, np.array(tokens.shape) - 2))
        if tokens[behind] == OPEN:
            tokens[tuple(gap)], tokens[behind] = WALL, end
    return tokens


def from_tokens(tokens: np.ndarray) -> Maze:
    return _with_ends(tokens > WALL, tokens == START, tokens == GOAL)


def from_colours(colours: np.ndarray) -> Maze:
    """From (3, rows, columns) bool, one pixel a cell."""
    red, green, blue = colours
    return _with_ends(red | green | blue, green & ~red & ~blue, red & ~green & ~blue)


def cells_of(pixels: np.ndarray) -> np.ndarray:
    """The inverse of `to_pixels`."""
    return pixels[..., 1:-1:2, 1:-1:2] > 0.5
