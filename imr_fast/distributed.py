"""The few collectives that training and evaluation need. With one process they do nothing."""

import contextlib
import datetime
import importlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from imr_fast.errors import BackendError, InputError

T = TypeVar("T")
# For a caller's own group, where that has only NCCL.
_of_hosts: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _active() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if _active() else 0


def world_size() -> int:
    return dist.get_world_size() if _active() else 1


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """Under torchrun, join its process group. Yields this process's device."""
    if "LOCAL_RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1 or _active():
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    # Optimizers import this module, whose default arguments would keep the group alive. Its
    # threads would then outlive the interpreter, and now and then abort a finished run.
    importlib.import_module("torch.distributed.nn")
    # Ranks finish a deep evaluation hours apart.
    timeout = datetime.timedelta(days=7)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=timeout
    )
    try:
        yield device
    finally:
        dist.destroy_process_group()


def add_up(tensor: Tensor) -> Tensor:
    """Sum over the processes, in place."""
    if _active():
        dist.all_reduce(tensor)
    return tensor


def anyone(wish: bool) -> bool:
    """Whether any process has the wish. The hosts agree among themselves, and wait for no GPU."""
    if not _active():
        return wish
    votes, world = np.array([wish], np.int64), dist.group.WORLD
    if "gloo" not in dist.get_backend_config() and world not in _of_hosts:
        _of_hosts[world] = dist.new_group(backend="gloo")
    dist.all_reduce(torch.from_numpy(votes), group=_of_hosts.get(world))
    return bool(votes[0])


def share(tensors: Iterable[Tensor]) -> None:
    """Give every process the first one's values, in place."""
    for tensor in tensors if _active() else ():
        shared = tensor.detach().contiguous()
        dist.broadcast(shared, 0)
        tensor.detach().copy_(shared)


def gather(value: T) -> list[T]:
    """Every process's value, in every process."""
    if not _active():
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def on_first(action: Callable[[], T]) -> T:
    """Do `action` in the first process only. All get its result, or its error."""
    if not _active():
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
