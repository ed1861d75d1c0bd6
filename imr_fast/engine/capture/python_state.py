"""What some code can reach in Python. A graph would neither change it nor see it change."""

import collections
import dis
import functools
import numbers
import random
import sys
import types
import zlib
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

ITEMS = 1024  # of each container
LEVELS = 24
_LIBRARIES = {"torch", "numpy", "triton", "imr_fast", *sys.stdlib_module_names} - {"__main__"}
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)
_OPEN = (nn.Module, types.SimpleNamespace)  # the libraries' objects that hold the user's own

Facts = dict[str, Any]  # by the path to each


def _is_library(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _globals_of(code: types.CodeType) -> list[str]:
    names = [step.argval for step in dis.get_instructions(code) if "GLOBAL" in step.opname]
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return names + [name for each in inner for name in _globals_of(each)]


def _of_function(function: Any) -> Iterable[tuple[Any, Any]]:
    yield from vars(function).items() if not _is_library(function) else ()
    yield "wrapped", getattr(function, "__wrapped__", None)
    if _is_library(function):
        return
    yield "defaults", (function.__defaults__, function.__kwdefaults__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield name, cell.cell_contents if cell != types.CellType() else None
    for name in _globals_of(function.__code__):
        yield name, function.__globals__.get(name)


def _parts(thing: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(thing, dict | types.MappingProxyType):
        return islice(thing.items(), ITEMS)
    if isinstance(thing, _CONTAINERS):
        return enumerate(islice(thing, ITEMS))
    if isinstance(thing, types.FunctionType):
        return _of_function(thing)
    if isinstance(thing, types.MethodType):
        return ("self", thing.__self__), ("function", thing.__func__)
    if isinstance(thing, functools.partial):
        return enumerate((thing.func, thing.args, thing.keywords))
    if isinstance(thing, type):
        own = [kind for kind in thing.__mro__ if not _is_library(kind)]
        return [pair for kind in own for pair in vars(kind).items()]
    if isinstance(thing, _OPEN) or not _is_library(type(thing)):
        slots = [
            (name, getattr(thing, name, None)) for name in getattr(type(thing), "__slots__", ())
        ]
        return [*getattr(thing, "__dict__", {}).items(), *slots, ("class", type(thing))]
    return ()


def _fact(thing: Any, device: torch.device) -> Any:
    if isinstance(thing, Tensor):
        # A graph sees what is written on its own device.
        is_seen = thing.device == device or thing.is_inference()
        address = thing.data_ptr() if thing.layout == torch.strided else id(thing)
        return address, thing.shape, thing.requires_grad, is_seen or thing._version
    if isinstance(thing, (dict, *_CONTAINERS)):
        return len(thing)
    if isinstance(thing, np.ndarray):
        return zlib.crc32(thing.flat[:ITEMS].tobytes())
    if isinstance(thing, random.Random):
        return hash(thing.getstate())
    if isinstance(thing, np.random.Generator):
        return repr(thing.bit_generator.state)
    if isinstance(thing, numbers.Number | str) or type(thing).__module__ == "itertools":
        return repr(thing)
    return type(thing)


def reachable(roots: Mapping[str, Any], device: torch.device) -> Facts:
    """Through attributes, containers, closures and the globals that functions name."""
    facts: Facts = {}
    seen: dict[int, Any] = {}  # it keeps them alive, so that no id is used twice

    def visit(path: str, thing: Any, level: int) -> None:
        if thing is None or (isinstance(thing, dict | set) and not thing):
            return
        facts[path] = _fact(thing, device)
        if level < LEVELS and id(thing) not in seen and not isinstance(thing, Tensor | str):
            seen[id(thing)] = thing
            for name, part in _parts(thing):
                is_silent = name in ("_modules", "_buffers", "_parameters")
                visit(path + "." * is_silent + f".{name}" * (not is_silent), part, level + 1)

    for name, root in roots.items():
        visit(name, root, 0)
    return facts


def random_streams(device: torch.device) -> Facts:
    """Those of the host."""
    numpy: Any = np.random.get_state()
    _, words, *place = numpy
    streams = {"random": hash(random.getstate()), "numpy.random": (zlib.crc32(words), *place)}
    if device.type != "cpu":
        streams["torch's CPU generator"] = zlib.crc32(torch.get_rng_state().numpy().data)
    return streams


def change(before: Facts, after: Facts) -> str | None:
    if before == after:
        return None
    path = next(path for path in before | after if before.get(path) != after.get(path))
    return f"changes state in Python ({'.'.join(filter(None, path.split('.')))})"
