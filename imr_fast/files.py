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
from typing import TYPE_CHECKING, Any

import safetensors
import yaml

from imr_fast.errors import InputError

if TYPE_CHECKING:
    import filelock

PARTIAL = ".partial"
LOCK = ".imr_fast.lock"
MARKER = ".imr_fast.busy"  # takes the lock's place on a file system that has no flock
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_HUB = re.compile(
    r"hf://(?:(model|dataset|space)s/)?([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?"
)


def path_of(name: str | os.PathLike[str]) -> Path:
    """Return the path, with ~ as the home folder even where no shell has expanded it."""
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path raises for an unknown user)


def begins_with(path: Path, mark: bytes, within: int = 1024) -> bool:
    """Tell whether `mark` is among a file's first `within` bytes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return mark in file.read(within)


def mentions(path: Path, pattern: bytes) -> bool:
    """Tell whether a text file matches an ASCII pattern anywhere, be it in UTF-8 or UTF-16."""
    return path.is_file() and bool(re.search(pattern, path.read_bytes().replace(b"\0", b"")))


def refuse_to_replace(paths: Iterable[Path], is_ours: Callable[[Path], bool]) -> None:
    """Raise InputError if any of the paths exists and is somebody else's file."""
    for path in paths:
        if path.exists() and not is_ours(path):
            raise InputError(
                f"{path}: would be replaced, and imr_fast did not write it; move it, or choose "
                "another output folder"
            )


def _lock(folder: Path) -> "filelock.BaseFileLock":
    """Take the folder's lock, or refuse if another command has it."""
    import filelock

    lock: filelock.BaseFileLock = filelock.FileLock(folder / LOCK)
    try:
        try:
            lock.acquire(blocking=False)
        except (OSError, NotImplementedError) as error:  # older filelocks raise the second
            if isinstance(error, OSError) and error.errno not in _NO_FLOCK:
                raise
            (folder / LOCK).unlink(missing_ok=True)
            lock = filelock.SoftFileLock(folder / MARKER)
            lock.acquire(blocking=False)
    except filelock.Timeout:
        # Without flock, nothing releases the lock of a command that was killed on another machine.
        raise InputError(
            f"{folder}: is in use by another command that is still running. If you know that "
            f"none is, delete {lock.lock_file}"
        ) from None
    return lock


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Be the only command that writes to a folder. A new folder that stays empty is removed."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = _lock(folder)
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENOSPC:  # the command was not refused, and can be resumed here
            made = []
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
    """Write a file atomically."""
    with replacing(path) as scratch:
        scratch.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    """Write a file atomically, as UTF-8."""
    write_bytes(path, text.encode(errors="replace"))


def read_json(path: Path) -> dict[str, Any]:
    """Return the object that a JSON file holds."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: cannot be read as JSON ({error})") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected a JSON object")
    return content


def checkpoint_header(path: Path) -> dict[str, Any] | None:
    """Return the header of one of our checkpoints as stored, or None for other safetensors."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("imr_fast")
        return None if text is None else dict(json.loads(text))
    except (safetensors.SafetensorError, OSError, TypeError, ValueError) as error:
        raise InputError(f"{path}: the checkpoint is damaged or incomplete ({error})") from error


def stored_identity(path: Path) -> str | None:
    """Return the identity of the model that a checkpoint loads as, if the file states it."""
    return (checkpoint_header(path) or {}).get("model_sha256")


class _YamlLoader(yaml.SafeLoader):
    """Refuses a key that stands twice, where PyYAML would silently take the last."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        keys = [str(key.value).replace("-", "_") for key, _ in node.value]
        for key in keys:
            if keys.count(key) > 1:
                problem = f"{key} is set twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return super().construct_mapping(node, deep)


# In YAML 1.2, 1e-4 is a number. PyYAML follows 1.1, where it is text.
_YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None
)


def parse_yaml(text: str | Path, where: object) -> dict[str, Any]:
    """Return the mapping that a YAML text or file holds. `where` names it in an error."""
    try:
        content = yaml.load(text.read_bytes() if isinstance(text, Path) else text, _YamlLoader)
    except (OSError, yaml.YAMLError, RecursionError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{where}: cannot be read as YAML: {cause}") from error
    if not isinstance(content, dict):
        raise InputError(f"{where}: expected lines of the form `name: value`")
    return {str(name): value for name, value in content.items()}


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping that a YAML file holds."""
    return parse_yaml(path, path)


def check_format(found: object, newest: int, path: Path) -> None:
    """Refuse a stored file whose format version this release does not know."""
    if str(found) not in [str(version) for version in range(1, newest + 1)]:
        raise InputError(
            f"{path}: has format {found!r}, and this release reads formats up to {newest}; "
            "if a newer imr_fast wrote it, upgrade"
        )


def unused_folder(label: str) -> Path:
    """Return a new name under runs/. Its random part separates jobs of the same second."""
    return Path("runs", f"{label}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def download(address: str, *, folders: bool = False) -> Path:
    """Return the cached copy of hf://[datasets/]owner/repo[@revision]/file.

    With `folders`, an address whose last part has no suffix stands for all that is in it.
    """
    import huggingface_hub

    with _on_the_hub(address, needs_file=not folders) as (repo, name, options):
        if folders and not Path(name).suffix:
            wanted = [f"{name.rstrip('/')}/*"] if name else None
            snapshot = huggingface_hub.snapshot_download(repo, allow_patterns=wanted, **options)
            return Path(snapshot, name)
        return Path(huggingface_hub.hf_hub_download(repo, name, **options))


def list_beside(address: str) -> list[str]:
    """Return the names of the files in the Hub's folder that holds the file at `address`."""
    import huggingface_hub

    with _on_the_hub(address, needs_file=True) as (repo, name, options):
        paths = [Path(path) for path in huggingface_hub.list_repo_files(repo, **options)]
    return [path.name for path in paths if path.parent == Path(name).parent]


@contextlib.contextmanager
def _on_the_hub(address: str, *, needs_file: bool) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield the repository, the path in it and the client's keywords. A failure names them."""
    parts = _HUB.fullmatch(address)
    if not parts or (needs_file and not parts[4]):
        raise InputError(
            f"{address}: expected hf://owner/repo/file, or hf://datasets/owner/repo@revision/file"
        )
    kind, repo, revision, name = parts.groups("")
    options = {"repo_type": kind or "model"}
    if revision:
        options["revision"] = urllib.parse.unquote(revision)
    try:
        yield repo, name, options
    except Exception as error:  # the client's errors differ from release to release
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(f"{address}: could not be downloaded ({cause})") from error
