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
_is_ours = _failed = False  # of the process group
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
    """After an error the others may never come, and NCCL would wait for them."""
    if is_active() and not _failed and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


def has_failed() -> bool:
    """Whether this process has left work that the others may still be waiting in."""
    return _failed and is_active()


@contextlib.contextmanager
def joined(device: torch.device, *, keep_device: bool = False) -> Iterator[torch.device]:
    """Under torchrun, join its process group, until the process ends. Yields `device`.

    A caller's own group is used as it is. Choose the device with `own_device` first.
    """
    global _failed, _is_ours
    if not _is_launched():
        yield device
        return
    if not keep_device:  # TEMPORARY
        device = torch.device(own_device(device))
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
    if any(other != value for other in gather(value)):
        raise InputError(f"the processes differ in their {what}, so their results cannot be joined")


def add_up(tensor: Tensor) -> Tensor:
    """Sum over the processes, in place."""
    if is_active():
        dist.all_reduce(tensor)
    return tensor


def anyone(wish: bool) -> bool:
    """Whether any process has the wish. The hosts agree among themselves, and wait for no GPU."""
    if not is_active():
        return wish
    votes, world = np.array([wish], np.int64), dist.group.WORLD
    if "gloo" not in dist.get_backend_config() and world not in _of_hosts:
        _of_hosts[world] = dist.new_group(backend="gloo")
    dist.all_reduce(torch.from_numpy(votes), group=_of_hosts.get(world))
    return bool(votes[0])


def share(tensors: Iterable[Tensor]) -> None:
    """Give every process the first one's values, in place."""
    for tensor in tensors if is_active() else ():
        shared = tensor.detach().contiguous()
        dist.broadcast(shared, 0)
        tensor.detach().copy_(shared)


def gather(value: T) -> list[T]:
    """Every process's value, in every process."""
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
            outcome[0] = action()
        except (InputError, BackendError, OSError) as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]
