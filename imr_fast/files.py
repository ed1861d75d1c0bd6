"""Reading, fetching and writing files. An interruption or a full disk loses nothing."""

import contextlib
import errno
import json
import os
import re
import secrets
import time
import urllib.parse
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from imr_fast.errors import InputError

PARTIAL = ".partial"
LOCK = ".imr_fast.lock"
_HUB = re.compile(
    r"hf://(?:(model|dataset|space)s/)?([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?"
)


def path_of(name: str | os.PathLike[str]) -> Path:
    """With ~ as the home folder, also where no shell has seen it."""
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path raises for an unknown user)


def begins_with(path: Path, mark: bytes, within: int = 1024) -> bool:
    """Whether `mark` is among a file's first bytes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return mark in file.read(within)


def refuse_to_replace(paths: Iterable[Path], is_ours: Callable[[Path], bool]) -> None:
    for path in paths:
        if path.exists() and not is_ours(path):
            raise InputError(
                f"{path}: would be replaced, and imr_fast did not write it; move it, or choose "
                "another output folder"
            )


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Be the only command that writes to a folder. If it is new and stays empty, it goes again."""
    import filelock

    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"{folder}: is in use by another command that is still running") from None
    try:
        yield
    except OSError as error:
        made = [] if error.errno == errno.ENOSPC else made  # a full disk is no refusal
        raise
    finally:
        (folder / LOCK).unlink(missing_ok=True)
        lock.release()
        with contextlib.suppress(OSError):
            for path in made:
                path.rmdir()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once it is wholly on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"could not write {path}: {error.strerror or error}") from error
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="replace"))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: cannot be read as JSON ({error})") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected a JSON object")
    return content


def check_format(found: object, newest: int, path: Path) -> None:
    """Refuse a stored file whose format version this release does not know."""
    if str(found) not in [str(version) for version in range(1, newest + 1)]:
        raise InputError(
            f"{path}: has format {found!r}, and this release reads formats up to {newest}; "
            "if a newer imr_fast wrote it, upgrade"
        )


def unused_folder(label: str) -> Path:
    """A new name under runs/. The random part keeps apart jobs that start in the same second."""
    return Path("runs", f"{label}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def download(address: str, *, folders: bool = False) -> Path:
    """The cached copy of hf://[datasets/]owner/repo[@revision]/file.

    With `folders`, an address whose last part has no suffix stands for all that is in it.
    """
    import huggingface_hub

    if not (parts := _HUB.fullmatch(address)) or not (parts[4] or folders):
        raise InputError(
            f"{address}: expected hf://owner/repo/file, or hf://datasets/owner/repo@revision/file"
        )
    kind, repo, revision, name = parts.groups("")
    options: dict[str, Any] = {"repo_type": kind or "model"}
    options |= {"revision": urllib.parse.unquote(revision)} if revision else {}
    try:
        if folders and not Path(name).suffix:
            wanted = [f"{name.rstrip('/')}/*"] if name else None
            return Path(
                huggingface_hub.snapshot_download(repo, allow_patterns=wanted, **options), name
            )
        return Path(huggingface_hub.hf_hub_download(repo, name, **options))
    except Exception as error:  # the client's errors differ from release to release
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(f"{address}: could not be downloaded ({cause})") from error
