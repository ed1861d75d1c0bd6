"""The few collectives that training and evaluation need. With one process they do nothing."""

import atexit
import contextlib
import datetime
import importlib
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from imr_fast.errors import BackendError, InputError

T = TypeVar("T")
_is_ours = False  # whether `joined` made the process group
_failed = False  # whether an error has left `joined`
# For a caller's own group, where that has only NCCL.
_of_hosts: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def is_active() -> bool:
    """Tell whether there is a process group, even one of a single process."""
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if is_active() else 0


def world_size() -> int:
    return dist.get_world_size() if is_active() else 1


def _is_launched() -> bool:
    """Tell whether torchrun started several processes, and the caller has made no group."""
    has_peers = "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    return has_peers and (_is_ours or not is_active())


def own_device(name: str | torch.device) -> str | torch.device:
    """Return the device that this process must use where the user asked for `name`.

    Under torchrun, process N of a node takes cuda:N. Call this before anything touches a GPU, or
    every process makes a context on cuda:0. Any other name is returned as it is.
    """
    kind, _, index = str(name).partition(":")
    wants_gpu = kind == "cuda" or (kind == "auto" and torch.cuda.is_available())
    if not (wants_gpu and _is_launched()) or os.environ.get("LOCAL_WORLD_SIZE") == "1":
        return name
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    if device.index >= torch.cuda.device_count():
        raise InputError(f"process {device.index} has no GPU of its own; lower --nproc-per-node")
    if device.index == 0 and index not in ("", "0"):
        warnings.warn(
            f"under torchrun, process N takes cuda:N and not {name}; choose the cards with "
            "CUDA_VISIBLE_DEVICES",
            stacklevel=2,
        )
    torch.cuda.set_device(device)
    return device


def _leave() -> None:
    """End the group at exit; but not after an error, when NCCL would wait for the others."""
    if is_active() and not _failed and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


def has_failed() -> bool:
    """Tell whether this process has left work that the others may still be waiting in."""
    return _failed and is_active()


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """Under torchrun, join its process group, until the process ends. Yields `device`.

    A caller's own group is used as it is. Choose the device with `own_device` first.
    """
    global _failed, _is_ours
    if not _is_launched():
        yield device
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not is_active():
        # Optimizers import this module, whose default arguments would keep the group alive. Its
        # threads would then outlive the interpreter, and now and then abort a finished run.
        importlib.import_module("torch.distributed.nn")
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        # Ranks finish a deep evaluation hours apart.
        timeout = datetime.timedelta(days=7)
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=timeout)
        _is_ours = True
        atexit.register(_leave)
    try:
        yield device
    except BaseException:
        _failed = True
        raise
    _failed = False


def check_same(what: str, value: object) -> None:
    """Refuse to go on unless all processes have the same value."""
    if any(other != value for other in gather(value)):
        raise InputError(f"the processes differ in their {what}, so their results cannot be joined")


def add_up(tensor: Tensor) -> Tensor:
    """Sum a tensor over the processes, in place."""
    if is_active():
        dist.all_reduce(tensor)
    return tensor


def anyone(wish: bool) -> bool:
    """Tell whether any process has the wish. The hosts agree without waiting for a GPU."""
    if not is_active():
        return wish
    votes = np.array([wish], np.int64)
    world = dist.group.WORLD
    if "gloo" not in dist.get_backend_config() and world not in _of_hosts:
        _of_hosts[world] = dist.new_group(backend="gloo")
    dist.all_reduce(torch.from_numpy(votes), group=_of_hosts.get(world))
    return bool(votes[0])


def share(tensors: Iterable[Tensor]) -> None:
    """Give every process the first one's values, in place."""
    if not is_active():
        return
    for tensor in tensors:
        shared = tensor.detach().contiguous()
        dist.broadcast(shared, 0)
        tensor.detach().copy_(shared)


def gather(value: T) -> list[T]:
    """Return every process's value, in every process."""
    if not is_active():
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def on_first(action: Callable[[], T]) -> T:
    """Do `action` in the first process only. All get its result, or its error."""
    if not is_active():
        return action()
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome = [action(), None]
        except (InputError, BackendError, OSError) as error:
            outcome = [None, error]
    dist.broadcast_object_list(outcome)
    result, failure = outcome
    if failure is not None:
        raise failure
    return result
