"""What the commands that run a model share: their flags, and opening the model that they name."""

import contextlib
import itertools
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import tyro
from torch import nn

from imr_fast import names
from imr_fast.checkpoints.load import load, overrides_of
from imr_fast.checkpoints.weights import locate
from imr_fast.core.model import Trainable, device_of, info_of, provenance_of, trainable
from imr_fast.core.noise import seeded
from imr_fast.errors import InputError
from imr_fast.files import path_of
from imr_fast.kernels import registry
from imr_fast.models.base import title_of

# Flags that several commands take, each with its help.
Checkpoint = Annotated[
    str,
    tyro.conf.arg(
        metavar="MODEL",
        help="A checkpoint, a run folder, hf://owner/repo/file, or a bundled model: "
        "sudoku-expert, sudoku-small or dt-maze-small.",
    ),
]
Factory = Annotated[
    str | None,
    tyro.conf.arg(
        metavar="MODULE:NAME",
        help="For a checkpoint of your own model: the function or class that builds it, as in "
        "my_package.models:build. It is called without arguments.",
    ),
]
TaskName = Annotated[
    str | None,
    tyro.conf.arg(
        metavar="NAME",
        help="What the logits mean: a built-in task's name, package.module:MyTask, or auto to "
        "tell it from the data. By default, the task that the model was trained on.",
    ),
]
Config = Annotated[
    tuple[tuple[str, ...], ...],
    tyro.conf.UseAppendAction,
    tyro.conf.arg(
        metavar="NAME=VALUE...",
        help="Settings that override the checkpoint's, such as L_cycles=4 or group_norm=true, or "
        "a YAML file of them.",
        help_behavior_hint="",
    ),
]
Device = Annotated[
    str,
    tyro.conf.arg(help="Where to compute: cpu, cuda, cuda:N, or auto for a GPU if there is one."),
]
Precision = Annotated[
    Literal["auto", "float32", "bfloat16", "float16", "float64"],
    tyro.conf.arg(
        help="The dtype of the arithmetic. On a CPU, auto is float32. On a GPU it is bfloat16 for "
        "a checkpoint that was trained in it, and otherwise float16; examples that overflow run "
        "again in float32. Under auto, your own model keeps its dtype."
    ),
]
Ema = Annotated[
    bool,
    tyro.conf.arg(help="Use the moving average of the weights, where the checkpoint has one."),
]
CudaGraph = Annotated[
    bool,
    tyro.conf.arg(
        help="On a GPU, replay your own model's step as a CUDA graph. That is faster for small "
        "models, but a replay skips the step's Python code, such as print. Built-in models use "
        "graphs anyway."
    ),
]


def find_code_here(*given: object) -> None:
    """Let flags that name code import from the working folder, as `python -m` does."""
    if any(map(names.is_code, given)) and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def overrides_in(config: Config) -> dict[str, Any]:
    """Merge all that --config was given. A later value replaces an earlier one."""
    overrides: dict[str, Any] = {}
    for given in itertools.chain(*config):
        overrides |= overrides_of(given)
    return overrides


def open_model(
    checkpoint: str,
    factory: str | None,
    device: torch.device | str,
    dtype: torch.dtype | None,
    config: Config,
    *,
    ema: bool = True,
    cuda_graph: bool = False,
) -> Trainable:
    """Load the model that a command names. The caller sets the precision of its arithmetic.

    Args:
        checkpoint: What `imr_fast.load` takes.
        factory: package.module:name, which builds the user's own model; or None.
        device: Where the model goes.
        dtype: The precision that was asked for. Only float64 changes how the weights are held.
        config: The values of --config.
        ema: Whether to take the averaged weights.
        cuda_graph: Whether the user's own step may be replayed as a graph.
    """
    weights = torch.float64 if dtype == torch.float64 else None
    options: dict[str, Any] = {"device": device, "ema": ema, "config": overrides_in(config)}
    if factory is None:
        return load(checkpoint, dtype=weights, **options)
    find_code_here(factory)
    with seeded(0):
        module = trainable(names.build(factory, nn.Module))
    if cuda_graph:
        module.cuda_graph = True  # type: ignore[assignment]
    return load(checkpoint, model=module.to(weights), **options)


def introduction(checkpoint: str, model: Trainable) -> str:
    """Say which file was opened, and what model it holds."""
    name = checkpoint
    if path_of(checkpoint).is_dir():
        with contextlib.suppress(InputError):  # a language model may lie in several files
            name = str(Path(checkpoint, locate(checkpoint).name))
    line = f"{name}: {title_of(model)}."
    depths = info_of(model).upstream_depths
    if depths:
        line += (
            f" Upstream's outer step is depth {depths[0]}, and it evaluates at depth {depths[1]}."
        )
    return line


def named_dtype(precision: Precision) -> torch.dtype | None:
    """Return the dtype that --precision names, or None for auto."""
    return None if precision == "auto" else getattr(torch, precision)


def default_dtype(model: Trainable) -> torch.dtype | None:
    """Return what --precision auto means for a model; None leaves the user's own as it is.

    bfloat16 rounds so coarsely that a state which has settled still seems to move. So it serves
    only a model that was trained in it.
    """
    if not info_of(model).built_in:
        return None
    gpu = registry.gpu_of(device_of(model))
    if gpu is None:
        return torch.float32
    if provenance_of(model).dtype == "bfloat16" and gpu.capability >= 80:
        return torch.bfloat16
    return torch.float16
