"""How much memory a run may count on."""

import os
from pathlib import Path

import torch

from imr_fast.errors import InputError

_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_of(device: torch.device) -> int:
    """The bytes that this process may count on."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    limits = [path.read_text().strip() for path in map(Path, _LIMITS) if path.exists()]
    whole = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    whole = min([whole, *(int(limit) for limit in limits if limit.isdigit())])
    return whole // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def check_room(what: str, needed: int, device: torch.device, flag: str) -> None:
    """Before the memory is taken, since a CPU that runs out of it kills the process."""
    if needed > (room := memory_of(device)):
        raise InputError(
            f"{what} needs at least {needed / 1e9:,.1f} GB, and {device} has {room / 1e9:,.1f}; "
            f"lower {flag}"
        )
