"""From a name, a folder or an address to a checkpoint's file, and to the files beside it."""

import contextlib
import os
import re
from pathlib import Path

from imr_fast.errors import InputError
from imr_fast.files import download, list_beside, path_of

Source = str | os.PathLike[str]

BUNDLED = {path.stem: path for path in sorted(Path(__file__).parent.glob("bundled/*.safetensors"))}
IN_OUR_RUN = ("best.safetensors", "last.safetensors")
SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors")

_STEP = re.compile(r"step_(\d+)")
_USUAL_STEMS = ("model_best", "best", "last", "model", "pytorch_model")  # by preference
# Words that do not tell one checkpoint of a folder from another.
_PLAIN_WORDS = {"ema", "model", "step", "checkpoint", "ckpt", "weights", "pytorch"}


def locate(source: Source) -> Path:
    """Return the file behind a path, a run's folder, hf://owner/repo/file or a bundled name."""
    name = source.removesuffix(":") if isinstance(source, str) else ""
    if name in BUNDLED:
        if Path(source).is_file() or any(Path(source, each).is_file() for each in IN_OUR_RUN):
            raise InputError(
                f"{source}: is both a bundled model and a path here; write ./{name} for the path, "
                f"or {name}: for the bundled model"
            )
        return BUNDLED[name]
    if _is_on_hub(source):
        return download(str(source))
    path = path_of(source)
    if path.is_dir():
        return _in_folder(path)
    if not path.is_file():
        raise InputError(f"{path}: no such checkpoint (bundled: {', '.join(BUNDLED)})")
    return path


def _in_folder(folder: Path) -> Path:
    """Return our best, else another trainer's latest step, its best or last, or the only one."""
    for name in IN_OUR_RUN:
        if (folder / name).is_file():
            return folder / name
    files = sorted([*folder.glob("*"), *folder.glob("checkpoints/*")])
    files = [path for path in files if path.is_file() and _may_be_checkpoint(path.name)]
    names = [path.name for path in files]
    files = [path for path in files if not is_paired_ema(path.name, names)]
    steps = [path for path in files if _STEP.fullmatch(_stem(path.name))]
    if steps:
        return max(steps, key=lambda path: int(_words(path.name)[-1]))
    for stem in _USUAL_STEMS:
        named = [path for path in files if _stem(path.name) == stem]
        if named:
            files = named
            break
    if len(files) > 1:
        listed = ", ".join(path.name for path in files[:5])
        raise InputError(f"{folder}: holds several checkpoints ({listed}); name one")
    if not files:
        raise InputError(
            f"{folder}: is a folder with no best.safetensors or last.safetensors, no step_N, "
            "and no other checkpoint"
        )
    return files[0]


def beside(source: Source, path: Path, name: str) -> Path | None:
    """Return the file of that name in the run whose checkpoint lies at `path`, if there is one."""
    if _is_on_hub(source):
        with contextlib.suppress(InputError):  # the Hub has no such file
            download(f"{str(source).rpartition('/')[0]}/{name}")
    folders = path.absolute().parents[: 2 if path.parent.name == "checkpoints" else 1]
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def checkpoints_beside(source: Source, path: Path) -> list[str]:
    """Return the names of the checkpoints in the folder of `path`, its own included."""
    names = {each.name for each in path.parent.glob("*") if each.is_file()}
    if _is_on_hub(source):
        with contextlib.suppress(InputError):  # offline, only what was fetched before is known
            names |= set(list_beside(str(source)))
    return sorted({path.name, *filter(_may_be_checkpoint, names)})


def is_ema_file(name: str) -> bool:
    """Tell whether a file's name says that it holds averaged weights."""
    return "ema" in _words(name)


def is_ema_of(averaged: str, raw: str) -> bool:
    """Tell whether two names are a pair, as step_10_ema and step_10, or ema.pt and model.pt."""
    first, second = ([w for w in _words(name) if w not in _PLAIN_WORDS] for name in (averaged, raw))
    return first == second and is_ema_file(averaged) and not is_ema_file(raw)


def is_paired_ema(name: str, names: list[str]) -> bool:
    """Tell whether a file is the EMA of one of these."""
    return is_ema_file(name) and any(is_ema_of(name, other) for other in names)


def _is_on_hub(source: Source) -> bool:
    return str(source).startswith("hf://")


def _may_be_checkpoint(name: str) -> bool:
    """TRM and HRM save theirs with no suffix."""
    return name.endswith(SUFFIXES) or bool(
        re.fullmatch(r"(ema_)?(checkpoint|step_\d+)(.ema)?", name)
    )


def _stem(name: str) -> str:
    return Path(name).stem if name.endswith(SUFFIXES) else name


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", _stem(name).lower())
