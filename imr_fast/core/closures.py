"""Finding what a model's code uses, and making a module own it.

A step is often a function that closes over layers and tensors, which nn.Module would not see.
`walk` finds them: through closures, the globals that the code names, default arguments, partials,
bound methods, attributes and containers. `adopt` registers them, and `deep_copy` copies the
functions together with them.
"""

import argparse
import collections
import dataclasses
import dis
import functools
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from imr_fast.core import torch_compat

M = TypeVar("M", bound=nn.Module)

# Our records on a model, which are no part of what it computes.
OWNED = "imr_owned"
PROVENANCE = "imr_provenance"
_RECORDS = (OWNED, PROVENANCE, "model_info", "_trained_on")  # TEMPORARY: the last

# The code of these packages holds no weights of a user's, so it is not searched.
_LIBRARIES = {"torch", "numpy", "triton", "transformers", "imr_fast", *sys.stdlib_module_names}
_CONTAINERS = (list, tuple, collections.deque, dict, set, frozenset)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)


class Found(NamedTuple):
    """One thing that `walk` has reached."""

    name: str  # the path to it, such as "step_layers_0"
    thing: Any
    holder: Any  # the function, object or class that names it; None for a root
    is_global: bool  # whether the path leads through a global variable or a class


class _Link(NamedTuple):
    name: str
    thing: Any
    is_global: bool = False


def is_library(thing: Any) -> bool:
    """Tell whether a function or a class is a known library's, and not the user's."""
    package = str(getattr(thing, "__module__", "")).partition(".")[0]
    return package in _LIBRARIES and package != "__main__"


def walk(
    roots: Mapping[str, Any], *, enter_modules: bool = True, skip: Iterable[Any] = ()
) -> Iterator[Found]:
    """Yield everything that the roots can reach, the nearest first.

    A thing with several paths is yielded for each, and entered once. The modules in `skip` are
    not entered, and without `enter_modules` none is.
    """
    entered = {id(thing): thing for thing in skip}  # it keeps them alive, so no id is used twice
    waiting = collections.deque(Found(name, root, None, False) for name, root in roots.items())
    while waiting:
        found = waiting.popleft()
        yield found
        thing = found.thing
        if id(thing) in entered or (isinstance(thing, nn.Module) and not enter_modules):
            continue
        entered[id(thing)] = thing
        links = _links(thing, is_root=found.holder is None)
        for link in links:
            path = "_".join(filter(None, (found.name, link.name)))
            is_global = found.is_global or link.is_global
            waiting.append(Found(path, link.thing, thing, is_global))
            for place, item in enumerate(_items(link.thing)):
                waiting.append(Found(f"{path}_{place}", item, link.thing, is_global))


def _items(container: Any, enclosing: tuple[int, ...] = ()) -> Iterator[Any]:
    """Yield the leaves of nested containers. Anything else has none."""
    if not isinstance(container, _CONTAINERS) or id(container) in enclosing:
        return
    items: Iterable[Any] = container
    if isinstance(container, dict):
        items = container.values()
    elif isinstance(container, set | frozenset):
        items = sorted(container, key=repr)
    for item in items:
        if isinstance(item, _CONTAINERS):
            yield from _items(item, (*enclosing, id(container)))
        else:
            yield item


def _links(thing: Any, *, is_root: bool = False) -> list[_Link]:
    """Return what `thing` refers to. Stored checkpoints have these names in their keys."""
    if isinstance(thing, (Tensor, str, int, float, type(None))):
        return []
    if isinstance(thing, _CONTAINERS):
        return [_Link("", thing)] if is_root else []
    if isinstance(thing, types.FunctionType):
        return _function_links(thing)
    if isinstance(thing, types.MethodType):
        return [_Link("self", thing.__self__), _Link("", thing.__func__, is_global=True)]
    if isinstance(thing, types.BuiltinMethodType):
        return [_Link("self", thing.__self__)] if isinstance(thing.__self__, Tensor) else []
    if isinstance(thing, functools.partial):
        return _partial_links(thing)
    if isinstance(thing, type):
        return [_Link(*member, is_global=True) for member in _class_members(thing).items()]
    if isinstance(thing, staticmethod | classmethod):
        return [_Link("", thing.__func__)]
    if isinstance(thing, property):
        return [_Link("", thing.fget)]
    if isinstance(thing, (nn.Module, *_NAMESPACES)) or not is_library(type(thing)):
        return [*(_Link(*pair) for pair in _attributes(thing).items()), _Link("", type(thing))]
    is_wrapper = callable(thing) and "__wrapped__" in getattr(thing, "__dict__", ())
    return [_Link("", thing.__wrapped__)] if is_wrapper else []


def _partial_links(partial: functools.partial[Any]) -> list[_Link]:
    function = partial.func
    if isinstance(function, types.FunctionType | types.MethodType):
        links = [*_links(function), _Link("", function)]
    else:
        links = [_Link("self", function)]
    links += [_Link("args", partial.args), *(_Link(*pair) for pair in partial.keywords.items())]
    return sorted(links, key=lambda link: link.name)


def _function_links(function: types.FunctionType) -> list[_Link]:
    cells = _cells(function)
    if function.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES - {"__main__"}:
        # A decorator's wrapper. It leaves no mark in the names.
        return [_Link("", content) for content in cells.values() if callable(content)]
    links = [_Link(*cell) for cell in cells.items()]
    links += [_Link(*pair) for pair in (function.__kwdefaults__ or {}).items()]
    links.append(_Link("defaults", function.__defaults__))
    global_names, attribute_names = _names_in(function.__code__)
    for name in global_names & function.__globals__.keys():
        links.append(_Link(name, function.__globals__[name], is_global=True))
    for link in [link for link in links if _is_users_package(link.thing)]:
        members = vars(link.thing)
        for name in attribute_names & members.keys():
            links.append(_Link(f"{link.name}_{name}", members[name], is_global=True))
    return sorted(links, key=lambda link: link.name)


def _is_users_package(thing: Any) -> bool:
    return isinstance(thing, types.ModuleType) and thing.__name__.split(".")[0] not in _LIBRARIES


def _cells(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    found = {}
    for name, cell in cells:
        try:
            found[name] = cell.cell_contents
        except ValueError:  # a variable that is assigned later
            continue
    found.pop("__class__", None)  # which super() needs
    return found


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Return the globals that the code reads, and all names in it, with those of inner code."""
    steps = dis.get_instructions(code)
    global_names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    all_names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner_globals, inner_names = _names_in(constant)
            global_names |= inner_globals
            all_names |= inner_names
    return frozenset(global_names), frozenset(all_names)


def _class_members(kind: type) -> dict[str, Any]:
    """Return the members that the user's classes define, without those that only build it."""
    members: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        if not is_library(base):
            members |= vars(base)
    return {k: v for k, v in members.items() if not k.startswith("__") or k == "__call__"}


def _attributes(thing: Any) -> dict[str, Any]:
    if isinstance(thing, types.ModuleType):
        return {}
    if not isinstance(thing, nn.Module):
        slots = {name: getattr(thing, name, None) for name in getattr(type(thing), "__slots__", ())}
        return slots | getattr(thing, "__dict__", {})
    weights = torch_compat.parameter_table(thing)
    # Pruning and weight normalisation compute a plain `weight` from parameters such as `weight_g`.
    derived = {name.rpartition("_")[0] for name in weights} if is_library(type(thing)) else set()
    plain = torch_compat.plain_attributes(thing)
    plain = {k: v for k, v in plain.items() if k not in derived and k not in _RECORDS}
    return plain | weights | torch_compat.buffer_table(thing) | torch_compat.child_table(thing)


def find_modules(*roots: Any, enter_modules: bool = True) -> list[nn.Module]:
    """Return each module that the roots are or reach, whether or not another has registered it."""
    return _find(nn.Module, roots, enter_modules=enter_modules)


def find_tensors(*roots: Any, enter_modules: bool = True) -> list[Tensor]:
    """Return each tensor that the roots reach, parameters and buffers included."""
    return _find(Tensor, roots, enter_modules=enter_modules)


def find_parameters(*roots: Any) -> list[nn.Parameter]:
    """Return each parameter that the roots reach."""
    return _find(nn.Parameter, roots, enter_modules=True)


def _find(kind: type, roots: tuple[Any, ...], *, enter_modules: bool) -> list[Any]:
    reached = walk({"": roots}, enter_modules=enter_modules)
    return list({id(f.thing): f.thing for f in reached if isinstance(f.thing, kind)}.values())


# Owning


@dataclasses.dataclass
class Owned:
    """What `adopt` has found for one module."""

    adopted: dict[str, Any] = dataclasses.field(default_factory=dict)  # by the name that it got
    unsaveable: dict[str, str] = dataclasses.field(default_factory=dict)  # what each one is
    is_sealed: bool = False  # once it has run, a new plain tensor is a cache of its own making


def owned_by(module: nn.Module) -> Owned:
    """Return the module's record, which is empty before `adopt`."""
    return vars(module).setdefault(OWNED, Owned())


def members_of(model: object) -> dict[str, Any]:
    """Return a model's attributes, weights and children, without those that it has adopted."""
    adopted = vars(model).get(OWNED, Owned()).adopted if isinstance(model, nn.Module) else {}
    members = {k: v for k, v in _attributes(model).items() if k not in adopted and k != PROVENANCE}
    order = {"encode": 0, "start": 1, "step": 2, "head": 3, "halt": 4}  # the first gives the name
    return dict(sorted(members.items(), key=lambda member: order.get(member[0], len(order))))


def caches_of(model: object) -> list[Tensor]:
    """Return the tensors that a module has made for itself while it ran."""
    if not (isinstance(model, nn.Module) and vars(model).get(OWNED, Owned()).is_sealed):
        return []
    kept = {id(tensor) for module in find_modules(model) for tensor in _own_tensors(module)}
    unsaveable = owned_by(model).unsaveable
    return [
        found.thing
        for found in walk(members_of(model), skip=[model])
        if isinstance(found.thing, Tensor)
        and not (id(found.thing) in kept or found.name in unsaveable)
        and not isinstance(found.thing, nn.Parameter)
    ]


def _own_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]
