"""Reading, fetching and writing files. An interruption or a full disk loses nothing."""

import contextlib
import json
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from imr_fast.errors import InputError

PARTIAL = ".partial"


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


def download(address: str, repo_type: str = "model") -> Path:
    """The cached copy of hf://owner/repo/file."""
    import huggingface_hub

    parts = address.removeprefix("hf://").split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InputError(f"{address}: expected hf://owner/repo/file")
    try:
        return Path(
            huggingface_hub.hf_hub_download("/".join(parts[:2]), parts[2], repo_type=repo_type)
        )
    except Exception as error:  # the client's errors differ from release to release
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(f"{address}: could not be downloaded ({cause})") from error
