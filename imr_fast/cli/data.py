"""imr-fast data export: write a data set in upstream's layout."""

from pathlib import Path

from imr_fast.cli import console
from imr_fast.files import path_of, unused_folder
from imr_fast.tasks import sources


def export(
    source: str,
    /,
    out: Path | None = None,
    limit: int | None = None,
    augmentations: int | None = None,
    seed: int = 0,
) -> None:
    """Write a data set as the token folder or the image folders that upstream's trainers read.

    Args:
        source: A path, or a name such as maze-unique:count=1000,seed=0.
        out: An empty or new folder; by default a new one under runs/.
        limit: At most this many examples of each split and size. For ARC it counts tasks.
        augmentations: The variants of each ARC task; by default 7. TRM and HRM use 1,000.
        seed: Seeds the augmentations of ARC.
    """
    out = path_of(out or unused_folder("data"))
    sources.check_unambiguous(source)
    splits = sources.export(source, out, limit, augmentations=augmentations, seed=seed)
    console.say(*dict.fromkeys(note for data in splits.values() for note in data.assumptions))
    written = ", ".join(f"{len(data):,} {split}" for split, data in splits.items())
    console.say(f"Wrote {written} examples to {out}")
