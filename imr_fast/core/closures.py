"""Finding what a model's code uses, and making a module own it.

A step is often a function that closes over layers and tensors, which nn.Module would not see.
`walk` finds them: through closures, the globals that the code names, default arguments, partials,
bound methods, attributes and containers. `adopt` registers them, and `CodeCopier` copies the
functions together with them.
"""

import argparse
import collections
import copy
import dataclasses
import dis
import functools
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from imr_fast.core import torch_compat
from imr_fast.errors import InputError

T = TypeVar("T")

PARTS = ("encode", "start", "step", "head", "halt", "padding_mask")  # of an ImR

# Our records on a model, which are no part of what it computes.
OWNED = "imr_owned"
PROVENANCE = "imr_provenance"
_RECORDS = (OWNED, PROVENANCE, "model_info")

# Of these packages' objects, only modules and decorators hold anything of a user's.
_FRAMEWORKS = {"torch", "numpy", "triton", "transformers", "imr_fast", *sys.stdlib_module_names}
_DEFINED_IN_PYTHON = 1 << 9  # among a class's flags
_CONTAINERS = (list, tuple, collections.deque, dict, set, frozenset)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, torch.distributions.Distribution)


class Found(NamedTuple):
    """One thing that `walk` has reached."""

    name: str  # the path to it, such as "step_layers_0"
    thing: Any
    holder: Any  # the function, object or class that names it; None for a root
    is_global: bool  # whether the path leads through a global variable or a class
    level: int  # the references from the root to it, not counting containers


class _Link(NamedTuple):
    name: str
    thing: Any
    is_global: bool = False


def is_library(thing: Any) -> bool:
    """Tell whether a function, a class or a Python module is an installed library's.

    Such code's global variables and class members are not the user's, and are not searched.
    """
    package = _package_of(thing)
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in _FRAMEWORKS or "site-packages" in file or "dist-packages" in file


def _package_of(thing: Any) -> str:
    if isinstance(thing, types.ModuleType):
        name = thing.__name__
    elif isinstance(thing, types.FunctionType):  # whose __module__ a decorator may have set
        name = thing.__globals__.get("__name__", "")
    else:
        name = thing.__module__
        if name == "builtins" and thing.__flags__ & _DEFINED_IN_PYTHON:  # by exec, in no module
            name = ""
    return str(name).partition(".")[0]


def walk(
    roots: Mapping[str, Any], *, enter_modules: bool = True, skip: Iterable[Any] = ()
) -> Iterator[Found]:
    """Yield everything that the roots can reach, the nearest first.

    A thing with several paths is yielded for each, and entered once. The modules in `skip` are
    not entered, and without `enter_modules` none is.
    """
    entered = {id(thing): thing for thing in skip}  # it keeps them alive, so no id is used twice
    waiting = collections.deque(Found(name, root, None, False, 0) for name, root in roots.items())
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
            level = found.level + 1
            waiting.append(Found(path, link.thing, thing, is_global, level))
            for place, item in enumerate(_items(link.thing)):
                waiting.append(Found(f"{path}_{place}", item, link.thing, is_global, level))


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
        return [_Link("self", thing.__self__), _Link("", thing.__func__)]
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
    if _may_hold_weights(thing):
        return [*(_Link(*pair) for pair in _attributes(thing).items()), _Link("", type(thing))]
    is_wrapper = callable(thing) and "__wrapped__" in getattr(thing, "__dict__", ())
    return [_Link("", thing.__wrapped__)] if is_wrapper else []


def _may_hold_weights(thing: Any) -> bool:
    if isinstance(thing, (nn.Module, *_NAMESPACES)) or not is_library(type(thing)):
        return True
    # An installed package may define a step or its settings, but its loggers are not searched.
    is_part = callable(thing) or dataclasses.is_dataclass(thing)
    return is_part and _package_of(type(thing)) not in _FRAMEWORKS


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
    if _package_of(function) in _FRAMEWORKS:
        # A decorator's wrapper. It leaves no mark in the names.
        return [_Link("", content) for content in cells.values() if callable(content)]
    links = [_Link(*cell) for cell in cells.items()]
    links += [_Link(*pair) for pair in (function.__kwdefaults__ or {}).items()]
    links.append(_Link("defaults", function.__defaults__))
    if is_library(function):
        return sorted(links, key=lambda link: link.name)
    global_names, attribute_names = _names_in(function.__code__)
    for name in global_names & function.__globals__.keys():
        links.append(_Link(name, function.__globals__[name], is_global=True))
    for link in [link for link in links if _is_users_package(link.thing)]:
        members = vars(link.thing)
        for name in attribute_names & members.keys():
            links.append(_Link(f"{link.name}_{name}", members[name], is_global=True))
    return sorted(links, key=lambda link: link.name)


def _is_users_package(thing: Any) -> bool:
    return isinstance(thing, types.ModuleType) and not is_library(thing)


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
    children = dict(torch_compat.child_table(thing).items())
    weights = _own_tensors(thing)
    if isinstance(thing, torch.jit.ScriptModule) or torch_compat.uncompiled(thing) is not thing:
        return weights | children  # the rest is the compiler's
    # Pruning and weight normalisation compute a plain `weight` from parameters such as `weight_g`.
    derived = {name.rpartition("_")[0] for name in weights if name.endswith(("_g", "_orig"))}
    plain = {
        name: value
        for name, value in torch_compat.plain_attributes(thing).items()
        if name not in _RECORDS and not (name in derived and isinstance(value, Tensor))
    }
    return plain | weights | children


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

_COMPUTED = "a tensor that was computed from weights; compute it within the part, or detach it"


@dataclasses.dataclass
class Owned:
    """What `adopt` has found for one module. Each collection goes by the name that a thing got."""

    adopted: dict[str, Any] = dataclasses.field(default_factory=dict)
    named_directly: set[str] = dataclasses.field(default_factory=set)  # by one of its functions
    through_globals: set[str] = dataclasses.field(default_factory=set)
    unsaveable: dict[str, str] = dataclasses.field(default_factory=dict)  # what each one is
    is_sealed: bool = False  # once the module has run, a new plain tensor is a cache of its own


def owned_by(model: object) -> Owned:
    """Return the model's record, which is empty before `adopt`."""
    record = vars(model).get(OWNED) if isinstance(model, nn.Module) else None
    return record or Owned()


def members_of(model: object) -> dict[str, Any]:
    """Return a model's attributes, weights and children, without those that it has adopted.

    They come in the order in which they name what they share.
    """
    left_out = {*owned_by(model).adopted, *_RECORDS}
    members = {name: thing for name, thing in _attributes(model).items() if name not in left_out}
    return {name: members[name] for name in PARTS if name in members} | members


def adopt(module: nn.Module) -> None:
    """Register all modules, parameters and plain tensors that the module's members can reach.

    Each is named after the path to it, such as `step_layer` for the variable `layer` of the
    function `step`. Plain tensors become buffers. A later call follows what has changed since.
    """
    before = owned_by(module)
    now = Owned(is_sealed=before.is_sealed)
    members = members_of(module)
    for found in _unregistered(module, members):
        thing = found.thing
        name = found.name
        while name in members or name in now.adopted or hasattr(type(module), name):
            name += "_"
        is_plain = not isinstance(thing, nn.Module | nn.Parameter)
        is_new = name not in before.adopted and found.name not in before.unsaveable
        if is_plain and is_new and before.is_sealed:
            continue
        problem = _why_unowned(thing, module)
        if problem:
            now.unsaveable[found.name] = problem
            continue
        if is_plain and thing.layout == torch.strided and 0 in thing.stride():
            thing.data = thing.data.contiguous()  # nothing can be loaded into an expanded tensor
        now.adopted[name] = thing
        if found.is_global:
            now.through_globals.add(name)
        if found.level == 1 and not is_plain and _is_function(members.get(name.split("_")[0])):
            now.named_directly.add(name)
    _register(module, before.adopted, now.adopted)
    vars(module)[OWNED] = now


def _unregistered(module: nn.Module, members: dict[str, Any]) -> Iterator[Found]:
    """Yield each module, tensor and array that the members reach, and that none has registered."""
    roots = members | {"": type(module)}
    known = {id(module)}
    for member in members.values():
        known |= _registered(member).keys()
    known |= {id(tensor) for name, tensor in _own_tensors(module).items() if name in members}
    # A part may be a method of a module that contains this one, and what that holds is its own.
    outer = [f.thing for f in walk(roots, skip=[module]) if id(module) in _registered(f.thing)]
    for found in walk(roots, skip=[module, *outer]):
        thing = found.thing
        if id(thing) in known or not isinstance(thing, nn.Module | Tensor | np.ndarray):
            continue
        known.add(id(thing))
        inside = _registered(thing)
        if id(module) not in inside:
            known |= inside.keys()
            yield found
        elif any(isinstance(part, Tensor) and key not in known for key, part in inside.items()):
            yield found


def _is_function(thing: Any) -> bool:
    return isinstance(thing, types.FunctionType | types.MethodType | functools.partial)


def _why_unowned(thing: Any, module: nn.Module) -> str | None:
    if id(module) in _registered(thing):
        return "the module that contains it; use that module's layers"
    if isinstance(thing, np.ndarray):
        return "a NumPy array; make it a tensor"
    if isinstance(thing, Tensor) and not thing.is_leaf:
        return _COMPUTED
    return None


def _own_tensors(module: nn.Module) -> dict[str, Any]:
    tables = (torch_compat.parameter_table(module), torch_compat.buffer_table(module))
    return {name: tensor for table in tables for name, tensor in table.items()}


def _registered(root: Any) -> dict[int, Any]:
    """Return a module and all that is registered within it, by id. Cycles do no harm."""
    found: dict[int, Any] = {}
    waiting = [root] if isinstance(root, nn.Module) else []
    while waiting:
        module = waiting.pop()
        if module is not None and id(module) not in found:
            found[id(module)] = module
            found |= {id(t): t for t in _own_tensors(module).values() if t is not None}
            waiting += torch_compat.child_table(module).values()
    return found


def _table_for(module: nn.Module, thing: Any) -> dict[str, Any]:
    if isinstance(thing, nn.Module):
        return torch_compat.child_table(module)
    if isinstance(thing, nn.Parameter):
        return torch_compat.parameter_table(module)
    return torch_compat.buffer_table(module)


def _register(module: nn.Module, before: dict[str, Any], now: dict[str, Any]) -> None:
    """Change only what differs, since a caller may be iterating over the module."""
    for name, thing in before.items():
        if now.get(name) is not thing:
            _table_for(module, thing).pop(name, None)
    for name, thing in now.items():
        if before.get(name) is not thing:
            _table_for(module, thing)[name] = thing


def needs_adopting(module: nn.Module) -> bool:
    """Tell whether the module has not run yet, or has become a child of one that it adopted."""
    owned = owned_by(module)
    if not owned.is_sealed:
        return True
    return any(id(module) in _registered(thing) for thing in owned.adopted.values())


def rejoin(module: nn.Module) -> None:
    """Give the code's tensors the values of any that have replaced them in the module.

    `to` and `load_state_dict(assign=True)` register new tensors, which no closure would see.
    """
    for name, used in owned_by(module).adopted.items():
        table = _table_for(module, used)
        if isinstance(used, Tensor) and table[name] is not used:
            if table[name].is_meta == used.is_meta:
                used.data = table[name].data
            else:
                torch.utils.swap_tensors(used, table[name])
            table[name] = used


def check_joined(module: nn.Module) -> None:
    """Refuse a module in which something adopted has been replaced: its code would not see that."""
    for name, used in owned_by(module).adopted.items():
        registered = _table_for(module, used).get(name)
        if registered is used:
            continue
        is_buffer = isinstance(registered, Tensor) and not isinstance(used, nn.Parameter)
        if is_buffer and (torch_compat.is_transformed() or used.is_set_to(registered)):
            continue  # as functional_call lends it back from a state dict
        raise InputError(
            f"{name} was replaced in the module, but the function that closes over it still "
            "uses the old one; change it in place, or make that part an nn.Module"
        )


def caches_of(model: object) -> list[Tensor]:
    """Return the plain tensors that a module has made for itself while it ran."""
    owned = owned_by(model)
    if not owned.is_sealed:
        return []
    kept = {*_registered(model), *map(id, owned.adopted.values())}
    return [
        found.thing
        for found in walk(members_of(model) | {"": type(model)}, skip=[model])
        if isinstance(found.thing, Tensor)
        and not isinstance(found.thing, nn.Parameter)
        and id(found.thing) not in kept
        and found.name not in owned.unsaveable
    ]


# Copying


class CodeCopier:
    """Makes copy.deepcopy copy the functions and classes through which `root` reaches weights.

    deepcopy shares code, so a copy's closure would still use the original's layers. This puts
    copies of such code into deepcopy's `memo`. Call `fill`, then deepcopy, and then `check`.
    """

    def __init__(self, root: Any, memo: dict[int, Any]) -> None:
        self._memo = memo
        shared = [thing for key, thing in memo.items() if key == id(thing)]
        reached = list(walk({"": root}, skip=shared))
        self._weights = {id(f.thing): f.thing for f in reached if isinstance(f.thing, Tensor)}
        for found in reached:
            if isinstance(found.thing, Tensor) and not found.thing.is_leaf:
                raise InputError(f"cannot copy {found.name}, {_COMPUTED}")
        self._leading = _leading_to_weights(reached)
        self._cells: dict[int, tuple[types.CellType, types.CellType]] = {}  # old and new
        self._code = [thing for key, thing in self._leading.items() if key not in memo]
        for thing in self._code:
            if isinstance(thing, types.FunctionType):
                memo[id(thing)] = self._empty_copy(thing)
            elif isinstance(thing, type):
                names = {"__module__": thing.__module__, "__qualname__": thing.__qualname__}
                memo[id(thing)] = type(thing)(thing.__name__, (thing,), names)

    def _empty_copy(self, function: types.FunctionType) -> types.FunctionType:
        cells = []
        leading = {name for name, thing in _cells(function).items() if id(thing) in self._leading}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if name in leading:
                cell = self._cells.setdefault(id(cell), (cell, types.CellType()))[1]
            cells.append(cell)
        scope = function.__globals__
        if self._leading_globals(function):
            scope = dict(scope)
        twin = types.FunctionType(function.__code__, scope, function.__name__, None, tuple(cells))
        twin.__qualname__ = function.__qualname__
        return twin

    def _leading_globals(self, function: types.FunctionType) -> list[str]:
        names = () if is_library(function) else _names_in(function.__code__)[0]
        return [name for name in names if id(function.__globals__.get(name)) in self._leading]

    def _copied(self, thing: Any) -> Any:
        return copy.deepcopy(thing, self._memo) if id(thing) in self._leading else thing

    def fill(self) -> None:
        """Copy what the copied code refers to."""
        memo = self._memo
        for thing in self._code:
            if isinstance(thing, types.MethodType):
                parts = map(self._copied, (thing.__func__, thing.__self__))
                memo[id(thing)] = types.MethodType(*parts)
            elif isinstance(thing, types.BuiltinMethodType):
                memo[id(thing)] = getattr(self._copied(thing.__self__), thing.__name__)
        for old, new in self._cells.values():
            new.cell_contents = self._copied(old.cell_contents)
        for thing in self._code:
            if isinstance(thing, types.FunctionType):
                self._fill_function(thing, memo[id(thing)])
            elif isinstance(thing, type):
                for name, member in _class_members(thing).items():
                    is_wrapped = isinstance(member, staticmethod | classmethod | property)
                    if id(member) in self._leading and not is_wrapped:
                        setattr(memo[id(thing)], name, self._copied(member))

    def _fill_function(self, function: types.FunctionType, twin: types.FunctionType) -> None:
        for name in self._leading_globals(function):
            twin.__globals__[name] = self._copied(function.__globals__[name])
        twin.__defaults__ = self._copied(function.__defaults__)
        keywords = function.__kwdefaults__ or {}
        twin.__kwdefaults__ = {name: self._copied(thing) for name, thing in keywords.items()}
        vars(twin).update({name: self._copied(thing) for name, thing in vars(function).items()})

    def check(self, twin: Any) -> None:
        """Refuse a copy that still uses a weight of the original."""
        shared = [thing for key, thing in self._memo.items() if key == id(thing)]
        for found in walk({"": twin}, skip=shared):
            if id(found.thing) in self._weights and all(found.thing is not s for s in shared):
                raise InputError(
                    f"cannot copy the model, since the copy would share {found.name}; make that "
                    "an attribute of a module, or a variable that a plain function closes over"
                )


def _leading_to_weights(reached: list[Found]) -> dict[int, Any]:
    """Return, by id, the modules and tensors among `reached`, and all that leads to them."""
    holders = collections.defaultdict(list)
    for found in reached:
        if found.holder is not None:
            holders[id(found.thing)].append(found.holder)
    leading: dict[int, Any] = {}
    waiting = [found.thing for found in reached if isinstance(found.thing, nn.Module | Tensor)]
    while waiting:
        thing = waiting.pop()
        if id(thing) not in leading:
            leading[id(thing)] = thing
            waiting += holders[id(thing)]
    return leading


def deep_copy(part: T, *, shared: Iterable[Any] = ()) -> T:
    """Copy a module or a function with all the weights that it uses, except those `shared`."""
    memo = {id(thing): thing for thing in shared}
    copier = CodeCopier(part, memo)
    copier.fill()
    twin = copy.deepcopy(part, memo)
    copier.check(twin)
    return twin
