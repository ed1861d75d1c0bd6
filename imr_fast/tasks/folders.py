"""Finding each split in a folder, under the names that people and the Hub give them."""

import re
from pathlib import Path

from imr_fast.errors import InputError
from imr_fast.tasks.mazes.folders import image_folders

_NAMES = {"train": "train", "validation": "validation|valid|val|dev", "test": "test"}
_SUFFIXES = (".csv", ".npz", ".parquet", ".jsonl", ".json", ".tsv", ".txt")
_SHARD = re.compile(r"-\d{5}-of-\d{5}.*")


def _files(root: Path, split: str) -> list[Path]:
    """Such as test.csv, test_hard.csv or data/test-00000-of-00002.parquet."""
    places = [*root.glob("*"), *root.glob("data/*")]
    pattern = re.compile(rf"({_NAMES[split]})([-_.].*)?", re.IGNORECASE)
    found = [p for p in places if p.suffix.lower() in _SUFFIXES and pattern.fullmatch(p.stem)]
    return sorted(path for path in found if path.is_file())


def candidates(root: Path, split: str, exact: bool = False) -> list[Path]:
    """Files, a token folder or image folders. `exact` takes only the names that release 1 did."""
    own = [path for suffix in _SUFFIXES[:2] if (path := root / f"{split}{suffix}").is_file()]
    names = [split] if exact else _NAMES[split].split("|")
    own += [root / name for name in names if (root / name / "dataset.json").is_file()]
    found = own[:1] or image_folders(root, split)
    # Beside upstream's folders, a test_log.txt is no data.
    is_upstream = any(root.glob("*/dataset.json")) or any(root.glob("maze_data_*"))
    return found or ([] if exact or is_upstream else _files(root, split))


def split_in(root: Path, split: str, exact: bool = False) -> list[Path]:
    """Several are the shards of one set, or the sizes of an image set."""
    found = candidates(root, split, exact)
    files = [path for path in found if path.is_file()]
    if len({(_SHARD.sub("", path.stem), path.suffix) for path in files}) > 1:
        raise InputError(
            f"{root}: has several {split} files ({', '.join(path.name for path in files)}); "
            "name the one to read"
        )
    return found


def files_of(root: Path) -> list[Path]:
    """All that reading the folder could open."""
    found = [path for split in _NAMES for path in candidates(root, split)]
    arrays = ("inputs.npy", "solutions.npy", "*__*.npy", "identifiers.json")
    return found + [p for folder in (root, *found) for name in arrays for p in folder.glob(name)]
