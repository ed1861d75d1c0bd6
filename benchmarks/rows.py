"""The results files of GPU runs: a line of JSON for each measurement, with where it came from."""

import importlib.metadata
import json
import os
import re
import subprocess
import time
from pathlib import Path

import torch

FORMAT = 1
ROOT = Path(__file__).resolve().parents[1]
COMMIT = "IMR_FAST_COMMIT"  # HASH or HASH-dirty, for a copy of the tree that has no .git


def card():
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"


def default_path():
    return ROOT / "benchmarks" / "results" / (re.sub(r"\W+", "-", card()).lower() + ".jsonl")


def revision():
    """The commit, and whether the tree differs from it. Both are None if nothing tells."""
    if given := os.environ.get(COMMIT):
        return given.removesuffix("-dirty"), given.endswith("-dirty")
    if not (ROOT / ".git").exists():
        return None, None

    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()

    try:
        changes = git("status", "--porcelain", "--", ".", ":(exclude)benchmarks/results")
        return git("rev-parse", "--short", "HEAD"), bool(changes)
    except (OSError, subprocess.CalledProcessError):
        return None, None


def _versions():
    triton = next(iter(importlib.metadata.distributions(name="triton")), None)
    return {
        "torch": torch.__version__,
        "triton": triton and triton.version,
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version() if torch.cuda.is_available() else None,
    }


def append(file, case, path, **figures):
    """Add a row. `spread_ms` stays null where there was only one measurement."""
    commit, dirty = revision()
    row = {"format": FORMAT, "case": case, "path": path, "ms": None, "spread_ms": None, **figures}
    row |= {"card": card(), "versions": _versions(), "commit": commit, "dirty": dirty}
    row["time"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("ab", buffering=0) as lines:  # one write, since processes share the file
        lines.write(json.dumps(row).encode() + b"\n")


def of_this_commit(file):
    """Return the file's rows that this card gave at this commit."""
    commit = revision()[0]
    return [row for row in read(file) if row["commit"] == commit and row["card"] == card()]


def read(file):
    """Return the file's rows, but for a last one that another process is still writing."""
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [json.loads(line) for line in lines]
