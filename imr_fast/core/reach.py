"""What other people's code can reach: attributes, containers, closures and the globals it names."""

import collections
import dis
import functools
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from torch import Tensor, nn

ITEMS = 1024  # of each container
LEVELS = 24
CONTAINERS = (list, tuple, set, frozenset, collections.deque)
_LIBRARIES = {"torch", "numpy", "triton", "imr_fast", *sys.stdlib_module_names} - {"__main__"}
_OPEN = (nn.Module, types.SimpleNamespace)  # the libraries' objects that hold the user's own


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
    if isinstance(thing, CONTAINERS):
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


def walk(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each thing with its path, which has two dots in a row within a module's own tables."""
    seen: dict[int, Any] = {}  # it keeps them alive, so that no id is used twice

    def visit(path: str, thing: Any, level: int) -> Iterator[tuple[str, Any]]:
        yield path, thing
        if level < LEVELS and id(thing) not in seen and not isinstance(thing, Tensor | str):
            seen[id(thing)] = thing
            for name, part in _parts(thing):
                if part is not None and not (isinstance(part, dict | set) and not part):
                    name = "" if name in ("_modules", "_buffers", "_parameters") else name
                    yield from visit(f"{path}.{name}", part, level + 1)

    for name, root in roots.items():
        yield from visit(name, root, 0)


def within(root: object, kind: type) -> list[Any]:
    """Each one once, whether or not a module has registered it."""
    return list({id(t): t for _, t in walk({"": root}) if isinstance(t, kind)}.values())
