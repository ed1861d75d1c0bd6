"""From a name, a folder or an address to a checkpoint's file, and to the files beside it."""

import contextlib
import os
import re
from pathlib import Path

from imr_fast.errors import InputError
from imr_fast.files import download, list_beside, path_of

Source = str | os.PathLike[str]

BUNDLED = {path.stem: path for path in sorted(Path(__file__).parent.glob("bundled/*.safetensors"))}
HUB = "hf://"
IN_OUR_RUN = ("best.safetensors", "last.safetensors")

_SUFFIX = re.compile(r"\.(pth|pt|ckpt|bin|safetensors)(\.tar|\.ema)?$")
# TRM and HRM save theirs with no suffix.
_BARE_NAME = re.compile(r"(ema.)?(checkpoint|step_\d+)(.ema)?", re.IGNORECASE)
_USUAL_STEMS = ("model_best", "best", "last", "model", "pytorch_model")  # by preference

# How trainers mark an average, and the raw weights that they keep beside one.
_MARKS = re.compile(
    r"\b(?:(?P<raw>raw|online|backup|collected|original|non? ema|current model)"
    r"|(?P<averaged>ema|emamodel|shadow|swa|polyak|averaged|(moving|model) (average|avg)"
    r"|(average|avg) (model|state|weights|params)))\b"
)
# Words that do not tell one checkpoint of a folder from another.
_PLAIN_WORDS = {"model", "step", "checkpoint", "ckpt", "weights", "state", "dict", "pytorch"}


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
    if str(source).startswith(HUB):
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
    files = [path for path in files if not (is_averaged(path.name) and partner(path.name, names))]
    steps = [path for path in files if re.fullmatch(r"step_\d+", _stem(path.name))]
    if steps:
        return max(steps, key=lambda path: int(words(path.name)[1]))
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
    if str(source).startswith(HUB):
        with contextlib.suppress(InputError):  # the Hub has no such file
            download(f"{str(source).rpartition('/')[0]}/{name}")
    folders = path.absolute().parents[: 2 if path.parent.name == "checkpoints" else 1]
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def checkpoints_beside(source: Source, path: Path) -> list[str]:
    """Return the names of the checkpoints beside `path`, and of its namesake in an EMA's folder."""
    names = {each.name for each in path.parent.glob("*") if each.is_file()}
    if str(source).startswith(HUB):
        with contextlib.suppress(InputError):  # offline, only what was fetched before is known
            names |= set(list_beside(str(source)))
    namesakes = (f"ema/{path.name}", f"../{path.absolute().parent.name}_ema/{path.name}")
    found = sorted({path.name, *filter(_may_be_checkpoint, names)})
    return found + [name for name in namesakes if (path.parent / name).is_file()]


def partner(name: str, names: list[str]) -> str | None:
    """Return the other file of a pair, such as step_10 and step_10_ema, or ema.pt and model.pt."""
    for other in names:
        if is_averaged(other) == is_averaged(name):
            continue
        averaged = name if is_averaged(name) else other
        is_the_only_pair = len(names) == 2 and not _telling(averaged)  # last.ckpt and ema.pt
        if is_the_only_pair or _telling(other) == _telling(name):
            return other
    return None


def _telling(name: str) -> list[str]:
    """Return the words that say which checkpoint a file is, so neither "ema" nor its decay."""
    stem = re.sub(r"\b0\.9\d*", "", _stem(Path(name).name).replace("_", " "))
    return [word for word in words(stem) if word not in _PLAIN_WORDS and not mark_of(word)]


def _may_be_checkpoint(name: str) -> bool:
    return bool(_SUFFIX.search(name) or _BARE_NAME.fullmatch(name))


def _stem(name: str) -> str:
    return _SUFFIX.sub("", name)


def words(label: str) -> list[str]:
    """Split at punctuation and capitals: "EMACallback/state_2" is ema, callback, state and 2."""
    return [word.lower() for word in re.findall(r"EMA|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", label)]


def mark_of(label: str) -> str | None:
    """Return "averaged" or "raw" if a file's name or a key says so. Its last mark decides."""
    marks = [match.lastgroup for match in _MARKS.finditer(" ".join(words(label)))]
    return marks[-1] if marks else None


def is_averaged(label: str) -> bool:
    """Tell whether a file's name or a key says that it holds averaged weights."""
    return mark_of(label) == "averaged"
