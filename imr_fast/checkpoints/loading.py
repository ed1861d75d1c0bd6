"""Finding a checkpoint, and telling its format by its content."""

import os
from pathlib import Path

import torch

from imr_fast.checkpoints import own
from imr_fast.checkpoints.archive import read_archive
from imr_fast.checkpoints.upstream_dt import import_dt, import_head_moments
from imr_fast.checkpoints.upstream_eqr import import_eqr, import_trm
from imr_fast.errors import InputError, naming
from imr_fast.files import download
from imr_fast.models.base import Model, check_device

Source = str | os.PathLike[str]
BUNDLED = {path.stem: path for path in sorted(Path(__file__).parent.glob("bundled/*.safetensors"))}


def locate(source: Source) -> Path:
    """The file behind a path, a run folder, hf://owner/repo/file or a bundled model's name."""
    if source in BUNDLED:  # write ./NAME for a file that is called the same
        return BUNDLED[str(source)]
    if str(source).startswith("hf://"):
        return download(str(source))
    path = Path(source).expanduser()
    if path.is_dir():
        for name in ("best.safetensors", "last.safetensors"):
            if (path / name).is_file():
                return path / name
        raise InputError(f"{path}: is a folder with no best.safetensors or last.safetensors")
    if not path.is_file():
        raise InputError(f"{path}: no such checkpoint (bundled: {', '.join(BUNDLED)})")
    return path


def is_upstream(path: Path) -> bool:
    """Whether the file is torch's zip archive, or else ours. Anything else is refused."""
    with path.open("rb") as file:
        start = file.read(512)
    if start.startswith(b"PK\x03\x04"):
        return True
    if start[8:9] == b"{":
        return False
    if not start:
        cause = "the file is empty"
    elif start.startswith(b"version https://git-lfs"):
        cause = "this is a Git LFS pointer, not the checkpoint; run `git lfs pull`"
    elif b"<html" in start.lower() or b"<!doctype" in start.lower():
        cause = "this is a web page, not a checkpoint; download the raw file"
    elif start.startswith(b"\x80"):
        cause = "this is a bare pickle or a checkpoint from before torch 1.6; save it again"
    else:
        cause = "this is not a checkpoint, or it is damaged"
    raise InputError(f"{path}: {cause}")


def _import_upstream(path: Path, source: Source, ema: bool) -> Model:
    content = read_archive(path)
    if isinstance(content, dict) and "net" in content:
        return import_dt(content)
    if isinstance(content, dict) and "model" in content:
        return import_eqr(content, ema)
    if isinstance(content, dict) and any(str(key).endswith("H_init") for key in content):
        if str(source).startswith("hf://"):
            download(f"{str(source).rpartition('/')[0]}/all_config.yaml")
        return import_trm(content, path)
    raise InputError("this is not a checkpoint of EqR, TRM or Deep Thinking")


def load(
    source: Source,
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    ema: bool = True,
) -> Model:
    """Read our checkpoint or an upstream one, and return its model in eval mode.

    `dtype` is that of the arithmetic: parameters stay float32 under a 16-bit one. `ema` picks the
    averaged weights where the file has them. Nothing named in the file is imported or called.
    """
    device, path = check_device(device), locate(source)
    stored = None if is_upstream(path) else own.read(path)
    with naming(path):
        model = own.restore(*stored, ema) if stored else _import_upstream(path, source, ema)
    return model.compute_in(dtype).to(device).eval()


def head_moments(source: Source) -> dict[str, torch.Tensor]:
    """The Adam state of a Deep Thinking head, where the checkpoint has one."""
    path = locate(source)
    if not is_upstream(path):
        sections, header = own.read(path)
        from_adam = header.get("run", {}).get("settings", {}).get("optimizer") == "adam"
        moments = sections.get("optimizer", {}) if from_adam else {}
        return {key: value for key, value in moments.items() if key.startswith("head.")}
    with naming(path):
        content = read_archive(path)
        return import_head_moments(content) if "net" in content else {}
