"""Finding a maze's cells in a picture that may be scaled, blurred, compressed or framed."""

import contextlib
import io
import itertools
import math
import warnings
from collections.abc import Iterator

import numpy as np

from imr_fast.errors import InputError, check_count, naming
from imr_fast.tasks.mazes import task as mazes

MAX_SIDE = 8192
LEAD = 48  # of 255: the least by which a marker's red or green exceeds the other two channels
Cuts = tuple[np.ndarray, np.ndarray]  # the pixels at which rows and columns of cells begin, and end


def _pixels(data: bytes) -> np.ndarray:
    """Decode (H, W, 3) uint8. What is transparent is open, unless nothing else could be a wall."""
    from PIL import Image, ImageOps

    try:
        formats = ["PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP"]
        with Image.open(io.BytesIO(data), formats=formats) as image:
            if max(image.size) > MAX_SIDE:
                raise ValueError(f"a side is longer than {MAX_SIDE} pixels")
            upright = ImageOps.exif_transpose(image).convert("RGBA")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"the picture cannot be read: {error}") from error
    for background in ("white", "black"):
        pixels = np.asarray(
            Image.alpha_composite(Image.new("RGBA", upright.size, background), upright)
        )
        if (pixels[..., :3].max(2) < 128).any():
            break
    return pixels[..., :3]


def _box(mask: np.ndarray) -> tuple[slice, ...]:
    used = [np.flatnonzero(mask.any(axis)) for axis in (1, 0)]
    return tuple(slice(each[0], each[-1] + 1) if len(each) else slice(None) for each in used)


def _rim(mask: np.ndarray) -> np.ndarray:
    return np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]])


def _tokens(pixels: np.ndarray) -> np.ndarray:
    """Return each pixel's token, without a light margin around the outer wall."""
    red, green, blue = pixels.astype(np.int16).transpose(2, 0, 1)
    tokens = np.where(pixels.max(2) > 127, np.uint8(mazes.OPEN), np.uint8(mazes.WALL))
    for marker, own, other in ((mazes.START, green, red), (mazes.GOAL, red, green)):
        lead = own - np.maximum(other, blue)
        # From half its peak, so that a blurred marker ends where its cell does.
        tokens[lead > max(LEAD, lead.max() // 2)] = marker
    walls = tokens == mazes.WALL
    box = _box(walls)
    is_framed = (tokens[box] > mazes.OPEN).sum() == (tokens > mazes.OPEN).sum()
    # A blurred wall has round corners, so its box is tried a little further in too.
    rims = [walls[box][n : -n or None, n : -n or None] for n in (0, 1, 2, 4)]
    has_outer_wall = any(rim.size and _rim(rim).mean() > 0.6 for rim in rims)
    return tokens[box] if is_framed and has_outer_wall else tokens


def _straight(borders: np.ndarray) -> np.ndarray:
    """Weigh how much of each row is a border, less the round corners that blurring makes."""
    long = borders[:, 2:] & borders[:, 1:-1] & borders[:, :-2]
    return (long.sum(1) if long.any() else borders.sum(1)) ** 2


def _even_cuts(tokens: np.ndarray) -> Iterator[Cuts]:
    """Yield square cells of one size whose borders are the walls', the largest first."""
    shape = tokens.shape
    walls = tokens == mazes.WALL
    # A border every length / n pixels is the nth term of a Fourier series.
    edges = [_straight(np.diff(each, axis=0)) for each in (walls, walls.T)]
    terms = [np.fft.fft(np.append(0, each)).real for each in edges]
    for columns in range(1, min(shape[1], mazes.MAX_SIZE) + 1):
        counts = max(1, round(shape[0] * columns / shape[1])), columns
        fits = [t[n % len(t)] >= 0.6 * t[0] for t, n in zip(terms, counts, strict=True)]
        if all(fits) and abs(shape[0] / counts[0] * columns / shape[1] - 1) < 0.1:
            rows, across = (np.linspace(0, s, n + 1) for s, n in zip(shape, counts, strict=True))
            yield rows, across


def _thickness(walls: np.ndarray) -> float:
    """Return the usual length of a run of wall down a column."""
    turns = np.flatnonzero(np.diff(np.pad(walls.T, ((0, 0), (1, 1))).ravel()))
    runs = turns[1::2] - turns[::2]
    return float(runs[abs(runs - np.bincount(runs).argmax()) <= 1].mean())


def _lattice_cuts(tokens: np.ndarray) -> Cuts | None:
    """Cut into rooms and walls in turn. The outermost cuts may lie off the picture."""
    walls = tokens[_box(tokens > mazes.WALL)] == mazes.WALL
    if walls.all() or not walls.any():
        return None
    wall = min(_thickness(walls), _thickness(walls.T))
    cuts = []
    for is_open in (tokens > mazes.WALL, tokens.T > mazes.WALL):
        # A line through the rooms is mostly open, unlike the outer wall with its gaps.
        shares = is_open.mean(1)
        first, last = np.flatnonzero(shares > shares.max() / 2)[[0, -1]]
        inner = is_open[first : last + 1]
        begins = _straight(inner[1:] & ~inner[:-1])
        turns = (np.flatnonzero(begins) + 1) / (len(inner) + wall)
        counts = np.arange(2, min(mazes.MAX_SIZE, len(inner) // 3) + 1)
        fits = np.cos(math.tau * np.outer(counts, turns)) @ begins[begins > 0] > 0.7 * begins.sum()
        if not fits.any():
            return None
        rooms = counts[fits.argmax()]
        starts = first + np.arange(rooms + 1) * (len(inner) + wall) / rooms
        bands = np.stack([starts - wall, starts], 1).round().astype(int)
        # Rounding can miss a thin wall, so each goes to the darkest place within a pixel.
        near = [[band + shift for shift in (0, -1, 1)] for band in bands]
        darkest = [
            min(shifted, key=lambda b: shares[max(0, b[0]) : max(0, b[1])].sum())
            for shifted in near[1:-1]
        ]
        cuts.append(np.concatenate([bands[0], *darkest, bands[-1]]))
    return cuts[0], cuts[1]


def _cells(tokens: np.ndarray, cuts: Cuts) -> np.ndarray | None:
    """Call each cell wall or open. Return None unless that explains the picture, but for rims."""
    lines = [cut.round().astype(int) for cut in cuts]
    margin = max(
        0,
        *(-line[0] for line in lines),
        *(c[-1] - s for c, s in zip(lines, tokens.shape, strict=True)),
    )
    walls = np.pad(tokens == mazes.WALL, margin, constant_values=True)
    walls = walls[tuple(slice(line[0] + margin, line[-1] + margin) for line in lines)]
    sizes = [np.diff(line) for line in lines]
    if min(size.min() for size in sizes) < 1:
        return None
    dark = np.add.reduceat(walls, lines[0][:-1] - lines[0][0], 0, int)
    is_wall = np.add.reduceat(dark, lines[1][:-1] - lines[1][0], 1) > 0.4 * np.outer(*sizes)
    drawn = is_wall.repeat(sizes[0], 0).repeat(sizes[1], 1)
    wrong = drawn != walls
    wrong = wrong[1:, 1:] & wrong[:-1, :-1] & wrong[1:, :-1] & wrong[:-1, 1:]
    if wrong.sum() > 0.1 * min(walls.sum(), (~walls).sum()):
        return None
    return np.where(is_wall, np.uint8(mazes.WALL), np.uint8(mazes.OPEN))


def _marked(tokens: np.ndarray, cuts: Cuts, cells: np.ndarray) -> np.ndarray:
    """Add each marker that lies mostly in one open cell."""
    for marker in (mazes.START, mazes.GOAL):
        places = np.nonzero(tokens == marker)
        owners = [
            np.searchsorted(cut[1:-1], at + 0.5) for cut, at in zip(cuts, places, strict=True)
        ]
        counts = np.bincount(np.ravel_multi_index(owners, cells.shape), minlength=1)
        if counts.any() and (
            counts.max() < 0.6 * counts.sum() or cells.flat[counts.argmax()] != mazes.OPEN
        ):
            raise InputError("a marker is not within one open cell")
        if counts.any():
            cells.flat[counts.argmax()] = marker
    return cells


def _walled(cells: np.ndarray) -> mazes.Maze:
    """Return the maze with an outer wall one cell thick."""
    if (cells > mazes.OPEN).sum() < 2:
        cells = mazes.with_ends_at_gaps(cells)
    inner = cells[_box(cells > mazes.WALL)]
    check_count("a maze's side", max(inner.shape), 1, mazes.MAX_SIZE)
    return mazes.from_tokens(np.pad(inner, 1, constant_values=mazes.WALL))


def _exact_cells(tokens: np.ndarray) -> np.ndarray:
    """Read a picture whose every border is sharp, and on one lattice."""
    lines = [np.flatnonzero(np.diff(tokens, axis=axis).any(1 - axis)) + 1 for axis in (0, 1)]
    size = math.gcd(*np.concatenate(lines).tolist(), *tokens.shape)
    return tokens[::size, ::size]


def _has_thin_walls(cuts: Cuts) -> bool:
    sizes = np.diff(cuts[0])
    return len(sizes) > 1 and sizes[::2].mean() < 0.75 * sizes[1::2].mean()


def _fits(framed: np.ndarray, tokens: np.ndarray) -> Iterator[tuple[np.ndarray, Cuts]]:
    """Yield the cuts to try. Fine even cells fit thin walls too, so their lattice comes first."""
    cuts = _lattice_cuts(framed)
    if cuts is not None and _has_thin_walls(cuts):
        yield framed, cuts
    yield from ((tokens, even) for even in itertools.islice(_even_cuts(tokens), 32))
    if cuts is not None:
        yield framed, cuts


def from_pixels(pixels: np.ndarray) -> mazes.Maze:
    """Read (H, W, 3) uint8: walls dark, open cells light, the start green and the goal red.

    Without markers, two gaps in the outer wall are the ends.
    """
    framed = _tokens(pixels)
    has_ends = all((framed == marker).any() for marker in (mazes.START, mazes.GOAL))
    tokens = framed[_box(framed > mazes.WALL)] if has_ends else framed
    with contextlib.suppress(InputError):
        return _walled(_exact_cells(tokens))
    with contextlib.suppress(InputError):
        for part, cuts in _fits(framed, tokens):
            cells = _cells(part, cuts)
            if cells is None:
                continue
            if _has_thin_walls(cuts):
                if (cells[1::2, 1::2] == mazes.WALL).mean() > 0.1:  # they were no rooms
                    continue
                cells[::2, ::2] = mazes.WALL  # a post of a few pixels may have faded
            return _walled(_marked(part, cuts, cells))
    raise InputError(
        "no maze was found in the picture; it needs dark walls, light corridors, and either one "
        "green start and one red goal, or two gaps in its outer wall"
    )


def from_file(data: bytes, name: str) -> mazes.Maze:
    """Read the maze in the bytes of a picture file."""
    with naming(name), warnings.catch_warnings(action="ignore"):
        return from_pixels(_pixels(data))
