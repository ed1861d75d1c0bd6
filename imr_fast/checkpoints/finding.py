"""From a name, a folder or an address to a checkpoint's file."""

import contextlib
import os
import re
from pathlib import Path

from imr_fast.errors import InputError
from imr_fast.files import download, path_of

Source = str | os.PathLike[str]
BUNDLED = {path.stem: path for path in sorted(Path(__file__).parent.glob("bundled/*.safetensors"))}
IN_OUR_RUN = ("best.safetensors", "last.safetensors")
_SUFFIX = r"\.(pth|pt|safetensors)"
_STEP = re.compile(rf"step_(\d+)({_SUFFIX})?")
_ANY = re.compile(rf"checkpoint|.*{_SUFFIX}")


def _in_folder(folder: Path) -> Path:
    """Our best, an upstream run's latest step, Deep Thinking's best, or the only one."""
    for name in IN_OUR_RUN:
        if (folder / name).is_file():
            return folder / name
    files = [p for p in sorted([*folder.glob("*"), *folder.glob("checkpoints/*")]) if p.is_file()]
    if steps := [(int(step[1]), path) for path in files if (step := _STEP.fullmatch(path.name))]:
        return max(steps, key=lambda step: step[0])[1]
    found = [path for path in files if path.name == "model_best.pth"]
    found = found or [path for path in files if _ANY.fullmatch(path.name)]
    if found[1:]:
        names = ", ".join(path.name for path in found[:5])
        raise InputError(f"{folder}: holds several checkpoints ({names}); name one")
    if not found:
        raise InputError(
            f"{folder}: is a folder with no best.safetensors or last.safetensors, no step_N, "
            "and no other checkpoint"
        )
    return found[0]


def locate(source: Source) -> Path:
    """The file behind a path, a run folder, hf://owner/repo/file or a bundled model's name."""
    if isinstance(source, str) and (name := source.removesuffix(":")) in BUNDLED:
        if Path(source).is_file() or any(Path(source, each).is_file() for each in IN_OUR_RUN):
            raise InputError(
                f"{source}: is both a bundled model and a path here; write ./{name} for the path, "
                f"or {name}: for the bundled model"
            )
        return BUNDLED[name]
    if str(source).startswith("hf://"):
        return download(str(source))
    path = path_of(source)
    if path.is_dir():
        return _in_folder(path)
    if not path.is_file():
        raise InputError(f"{path}: no such checkpoint (bundled: {', '.join(BUNDLED)})")
    return path


def beside(source: Source, path: Path, name: str) -> Path | None:
    """A file of the run whose checkpoint lies at `path`."""
    if str(source).startswith("hf://"):
        with contextlib.suppress(InputError):  # the Hub has no such file
            download(f"{str(source).rpartition('/')[0]}/{name}")
    folders = path.absolute().parents[: 2 if path.parent.name == "checkpoints" else 1]
    return next((folder / name for folder in folders if (folder / name).is_file()), None)
