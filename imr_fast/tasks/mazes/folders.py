"""The image folders of easy-to-hard."""

import re
from pathlib import Path

from imr_fast.data.arrays import ArrayFile, check_values, write_array
from imr_fast.data.dataset import DataSet, Part
from imr_fast.errors import InputError, check_count

MAX_IMAGE_SIDE = 4100


def read_images(folder: Path, limit: int | None) -> Part:
    inputs, labels = ArrayFile(folder / "inputs.npy", 4), ArrayFile(folder / "solutions.npy", 3)
    count, channels, height, width = inputs.shape
    if channels != 3:
        raise InputError(f"{inputs.path}: has shape {inputs.shape}; expected (N, 3, H, W)")
    check_count(f"{inputs.path}: the image's side", max(height, width), 1, MAX_IMAGE_SIDE)
    if labels.shape != (count, height, width):
        raise InputError(f"{labels.path}: has shape {labels.shape}, but the inputs {inputs.shape}")
    part = Part(inputs, labels, max(1, (height - 6) // 2)).first(limit)
    check_values(part.inputs, inputs.path, lambda v: (v >= 0) & (v <= 1), "values from 0 to 1")
    assert part.labels is not None
    check_values(part.labels, labels.path, lambda v: (v == 0) | (v == 1), "0 or 1")
    return part


def image_folders(root: Path, split: str) -> list[Path]:
    """The folders of one split, smallest mazes first."""
    pattern = re.compile(rf"maze_data_{split}_(\d+)")
    found = [(m, path) for path in root.iterdir() if (m := pattern.fullmatch(path.name))]
    return [path for _, path in sorted(found, key=lambda pair: int(pair[0][1])) if path.is_dir()]


def write_images(data: DataSet, root: Path, split: str) -> None:
    for part in data.parts:
        folder, (inputs, labels) = root / f"maze_data_{split}_{part.size}", part.read(slice(None))
        write_array(folder / "inputs.npy", inputs.float().numpy())
        write_array(folder / "solutions.npy", labels.float().numpy())
