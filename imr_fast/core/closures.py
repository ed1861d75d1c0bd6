"""Finding what a model's code uses, and making a module own it.

A step is often a function that closes over layers and tensors, which nn.Module would not see.
`walk` finds them: through closures, the globals that the code names, default arguments, partials,
bound methods, attributes and containers. `adopt` registers them, `find_caches` tries those that
appear later, and `CodeCopier` copies the functions together with them.
"""

import argparse
import collections
import contextlib
import copy
import dataclasses
import dis
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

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
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_METHOD_WRAPPERS = (staticmethod, classmethod, property, functools.cached_property)
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
HOOKS = "forward_hooks"  # in the paths that lead through a module's hooks

# The methods that we call, the names by which code can reach any attribute, the attributes that
# tell nothing of a tensor's values, and the methods that only build or describe an object.
_CALLED_BY_US = {"bind", "predict", "confidence"}
_REFLECTION = {"getattr", "attrgetter", "vars", "__dict__", "asdict", "astuple", "eval"}
_METADATA = {"shape", "size", "ndim", "dtype", "device"}
_NEVER_IN_A_CALL = {
    *("__init__", "__post_init__", "__repr__", "__eq__", "__hash__"),
    "__annotate_func__",  # Python 3.14's annotations, which close over the whole class
}
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_DEREF", "LOAD_GLOBAL")
_STORES = ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL")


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
    needs_mention: bool = False  # whether it is unused unless some code has its name


@dataclasses.dataclass
class Names:
    """The names that occur in some code."""

    globals: set[str] = dataclasses.field(default_factory=set)
    mentioned: set[str] = dataclasses.field(default_factory=set)  # of variables and attributes
    read: set[str] = dataclasses.field(default_factory=set)  # for more than a shape or the like
    updated: set[str] = dataclasses.field(default_factory=set)  # by += or after a test of it

    def add(self, other: "Names") -> None:
        """Take in the names of other code."""
        for kind, names in vars(other).items():
            vars(self)[kind] |= names

    def may_use(self, link: _Link) -> bool:
        """Tell whether the code may use what the link leads to."""
        if not link.needs_mention or self.mentioned & _REFLECTION:
            return True
        if isinstance(link.thing, Tensor | np.ndarray):
            return link.name in self.read
        values = link.thing if isinstance(link.thing, tuple) else [link.thing]
        is_setting = all(isinstance(value, int | float | str) for value in values)
        return is_setting or link.name in self.mentioned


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
    """Yield everything that the roots can reach and may use, the nearest first.

    An attribute or a method that none of the code names is left out, as is a tensor of which only
    the shape is read. So a data set that lies beside a model is no part of it.

    A thing with several paths is yielded for each, and entered once. The modules in `skip` are
    not entered, and without `enter_modules` none is.
    """
    entered = {id(thing): thing for thing in skip}  # it keeps them alive, so no id is used twice
    names = Names(mentioned=set(_CALLED_BY_US))
    unused: list[tuple[Found, _Link]] = []  # by the code so far
    waiting = collections.deque(Found(name, root, None, False, 0) for name, root in roots.items())

    def follow(holder: Found, link: _Link) -> None:
        if not names.may_use(link):
            return unused.append((holder, link))
        path = "_".join(filter(None, (holder.name, link.name)))
        is_global = holder.is_global or link.is_global
        level = holder.level + 1
        waiting.append(Found(path, link.thing, holder.thing, is_global, level))
        for place, item in enumerate(_items(link.thing)):
            waiting.append(Found(f"{path}_{place}", item, link.thing, is_global, level))

    while waiting:
        found = waiting.popleft()
        yield found
        thing = found.thing
        is_leaf = isinstance(thing, (Tensor, str, int, float, type(None)))
        is_closed = id(thing) in entered or (isinstance(thing, nn.Module) and not enter_modules)
        if not (is_leaf or is_closed):
            entered[id(thing)] = thing
            if isinstance(thing, types.FunctionType):
                names.add(names_in(thing))
            for link in _links(thing, is_root=found.holder is None):
                follow(found, link)
        if not waiting:
            for _ in range(len(unused)):
                follow(*unused.pop(0))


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
    if isinstance(thing, staticmethod | classmethod):
        return [_Link("", thing.__func__)]
    if isinstance(thing, property):
        return [_Link("", thing.fget)]
    if isinstance(thing, functools.cached_property):
        return [_Link("", thing.func)]
    if isinstance(thing, type):
        return _member_links(thing, _class_members(thing), is_global=True)
    if isinstance(thing, nn.Module):
        return [*(_Link(*pair) for pair in _attributes(thing).items()), _Link("", type(thing))]
    if _may_hold_weights(thing):
        return [*_member_links(type(thing), _attributes(thing)), _Link("", type(thing))]
    is_wrapper = callable(thing) and "__wrapped__" in getattr(thing, "__dict__", ())
    return [_Link("", thing.__wrapped__)] if is_wrapper else []


def _member_links(kind: type, members: dict[str, Any], *, is_global: bool = False) -> list[_Link]:
    """Link to a class's or an object's members. Python or a library may use some by itself."""
    library_bases = [base for base in kind.__mro__ if is_library(base)]
    is_librarys = is_library(kind) and kind not in _NAMESPACES
    links = []
    for name, member in members.items():
        is_known = name.startswith("__") or any(hasattr(base, name) for base in library_bases)
        links.append(_Link(name, member, is_global, needs_mention=not (is_librarys or is_known)))
    return links


def _may_hold_weights(thing: Any) -> bool:
    if isinstance(thing, (*_NAMESPACES, torch.distributions.Distribution)):
        return True
    if not is_library(type(thing)):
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
    links = [_Link(*pair) for pair in (function.__kwdefaults__ or {}).items()]
    links.append(_Link("defaults", function.__defaults__))
    for name, thing in (_globals(function) | cells).items():
        is_global = name not in cells
        links.append(_Link(name, thing, is_global, not isinstance(thing, nn.Parameter)))
        if isinstance(thing, types.ModuleType) and not is_library(thing):
            for member in names_in(function).mentioned & vars(thing).keys():
                links.append(_Link(f"{name}_{member}", vars(thing)[member], is_global=True))
        elif isinstance(thing, type) and not (is_library(thing) or issubclass(thing, nn.Module)):
            links.append(_Link(name, thing.__init__, is_global))  # type: ignore[misc]
    return sorted(links, key=lambda link: link.name)


def _globals(function: types.FunctionType) -> dict[str, Any]:
    names = set() if is_library(function) else names_in(function).globals
    return {name: function.__globals__[name] for name in names & function.__globals__.keys()}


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


def names_in(thing: Any) -> Names:
    """Return the names in a function's code. Anything else has none."""
    if not isinstance(thing, types.FunctionType) or _package_of(thing) in _FRAMEWORKS:
        return Names()
    if is_library(thing):  # we do not see what it calls, so it may use anything
        return Names(mentioned=set(_REFLECTION))
    return _names_in(thing.__code__)


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> Names:
    names = Names(mentioned={*code.co_names, *code.co_freevars})
    steps = [step for step in dis.get_instructions(code) if step.opname != "SWAP"]
    loaded: set[str] = set()
    tested: set[str] = set()  # loaded before a branch, as in `if self.size < length`
    for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
        name = step.argval
        if isinstance(name, types.CodeType):
            names.add(_names_in(name))
        elif step.opname.endswith(("IF_TRUE", "IF_FALSE")):
            tested |= loaded
        elif step.opname in _STORES and name not in code.co_cellvars:
            if (before.argrepr == "+=" or name in tested) and code.co_name != "__init__":
                names.updated.add(name)
        elif step.opname in _LOADS:
            loaded.add(name)
            is_metadata = after.opname in _LOADS[:2] and after.argval in _METADATA
            if not (is_metadata or (before.argval == "len" and "CALL" in after.opname)):
                names.read.add(name)
        if step.opname == "LOAD_GLOBAL":
            names.globals.add(name)
    return names


def _class_members(kind: type) -> dict[str, Any]:
    """Return the members that the user's classes define, without those that only build it."""
    members: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        if not is_library(base):
            members |= vars(base)
    return {
        name: member
        for name, member in members.items()
        if name not in _NEVER_IN_A_CALL and (callable(member) or not name.startswith("__"))
    }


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
    hooks = torch_compat.forward_hooks(thing)
    return plain | weights | children | ({HOOKS: hooks} if hooks else {})


def find(kind: type[T], *roots: Any, skip: Iterable[Any] = ()) -> list[T]:
    """Return each thing of that kind that the roots are or reach, whether registered or not."""
    reached = walk({"": roots}, skip=skip)
    return list({id(f.thing): f.thing for f in reached if isinstance(f.thing, kind)}.values())


# Owning

_COMPUTED = "a tensor that was computed from weights; compute it within the part, or detach it"


@dataclasses.dataclass
class Owned:
    """What `adopt` has found for one module. Each collection goes by the name that a thing got."""

    is_adopting: bool = False  # a rollout alone adds no key to a Reasoner's state dict
    adopted: dict[str, Any] = dataclasses.field(default_factory=dict)
    named_directly: set[str] = dataclasses.field(default_factory=set)  # by one of its functions
    global_weights: set[str] = dataclasses.field(default_factory=set)  # reached through a global
    unsaveable: dict[str, str] = dataclasses.field(default_factory=dict)  # what each one is
    # The plain tensors at its first call, by their paths. Any later one has to be a cache.
    at_first_call: dict[str, Any] | None = None
    is_cache: dict[str, bool] = dataclasses.field(default_factory=dict)  # of those that were tried
    first_variables: list[tuple[Any, dict[str, Any]]] | None = None  # each holder's, at that call
    last_call: tuple[Any, Any] | None = None  # its input and its state

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"first_variables": None, "last_call": None}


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
    owned = vars(module).setdefault(OWNED, Owned())
    members = members_of(module)
    unregistered = list(_unregistered(module))
    before = owned.adopted
    owned.is_adopting = True
    owned.adopted = {}
    owned.unsaveable = {}
    owned.global_weights = set()
    for found in unregistered:
        thing = found.thing
        is_plain = not isinstance(thing, nn.Module | nn.Parameter)
        if is_plain and _is_late(found, owned):
            thing = (owned.at_first_call or {}).get(found.name)  # a placeholder keeps its key
            if thing is None:
                continue
        problem = _why_unowned(thing, module)
        if problem:
            owned.unsaveable[found.name] = problem
            continue
        if is_plain and thing.layout == torch.strided and 0 in thing.stride():
            thing.data = thing.data.contiguous()  # nothing can be loaded into an expanded tensor
        name = found.name
        while name in members or name in owned.adopted or hasattr(type(module), name):
            name += "_"
        owned.adopted[name] = thing
        if found.is_global and not is_plain:
            owned.global_weights.add(name)
        is_functions = isinstance(members.get(name.split("_")[0]), _FUNCTIONS)
        if is_functions and found.level == 1 and not is_plain:
            owned.named_directly.add(name)
    _register(module, before, owned.adopted)


def _reached(module: nn.Module, skip: Iterable[Any] = ()) -> list[Found]:
    return list(walk(members_of(module) | {"": type(module)}, skip=[module, *skip]))


def _unregistered(module: nn.Module) -> Iterator[Found]:
    """Yield each module, tensor and array that the members reach, and that none has registered."""
    known = {id(module)}
    tensors = _own_tensors(module)
    for name, member in members_of(module).items():
        known |= {id(member)} if name in tensors else _registered(member).keys()
    reached = _reached(module)
    # A part may be a method of a module that contains this one, and what that holds is its own.
    others = [found.thing for found in reached if id(found.thing) not in known]
    outer = [thing for thing in others if id(module) in _registered(thing)]
    for found in _reached(module, skip=outer) if outer else reached:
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


def catch_up(module: nn.Module) -> None:
    """Adopt again if the module has not run yet, or has become a child of one that it adopted."""
    owned = owned_by(module)
    is_inside = any(id(module) in _registered(thing) for thing in owned.adopted.values())
    if owned.at_first_call is None or is_inside:
        adopt(module)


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


# Tensors that appear while a module runs

# The path to each tensor that has proved a cache. A later module with that code must not adopt it.
_known_caches = WeakIdKeyDictionary()


def _plain_tensors(module: nn.Module) -> list[Found]:
    """Return the tensors and arrays that the module reaches, but for the usual registered ones."""
    reached = _reached(module)
    modules = [module, *(found.thing for found in reached if isinstance(found.thing, nn.Module))]
    registered = {id(tensor) for each in modules for tensor in _own_tensors(each).values()}
    registered -= {id(thing) for thing in owned_by(module).adopted.values()}
    plain = [found for found in reached if isinstance(found.thing, Tensor | np.ndarray)]
    return [f for f in plain if id(f.thing) not in registered and type(f.thing) is not nn.Parameter]


def note_call(module: nn.Module, call: tuple[Any, Any] | None) -> None:
    """Remember what a module held before it first ran, and a call that `find_caches` can repeat."""
    owned = vars(module).setdefault(OWNED, Owned())
    if owned.at_first_call is None:
        if owned.is_adopting:
            adopt(module)
        early = [found for found in _plain_tensors(module) if not _is_late(found, owned)]
        owned.at_first_call = {found.name: found.thing for found in early}
        owned.first_variables = None
    if owned.first_variables is None:
        # None stands for the module, which a cycle would keep from being freed at once.
        holders = {id(f.holder): f.holder for f in _reached(module) if f.holder is not None}
        owned.first_variables = [(each, _copied(_variables(each))) for each in holders.values()]
        owned.first_variables.append((None, _copied(_variables(module))))
    owned.last_call = call or owned.last_call


def _is_late(found: Found, owned: Owned) -> bool:
    """Tell whether a plain tensor or an array is not of those that the module was built with."""
    if _known_caches.get(found.thing) == found.name:
        return True
    if owned.at_first_call is None:
        return False
    first = owned.at_first_call.get(found.name)
    if first is None or first is found.thing:
        return first is None
    return first.shape != found.thing.shape or getattr(found.thing, "grad_fn", None) is not None


def late_tensors(model: object) -> list[Found]:
    """Return the plain tensors that a model has gained since its first call began."""
    if not isinstance(model, nn.Module):
        return []
    return [found for found in _plain_tensors(model) if _is_late(found, owned_by(model))]


def _is_cached_function(thing: Any) -> bool:
    return isinstance(thing, type(functools.cache(id))) and not is_library(thing)


def find_caches(module: nn.Module, gives_the_same: Callable[..., bool]) -> dict[str, bool]:
    """Tell, by name, whether each late tensor is a cache, which a checkpoint can do without.

    They are caches if the module's last call has the same results when it must make them again.

    Args:
        gives_the_same: Takes that call's input and state, and two contexts to repeat it in.
    """
    owned = owned_by(module)
    reached = _reached(module)
    late = late_tensors(module) + [found for found in reached if _is_cached_function(found.thing)]
    untried = [found.name for found in late if found.name not in owned.is_cache]
    if untried and owned.last_call and owned.first_variables:
        leading = _leading_to(reached, [module, *(found.thing for found in late)])
        present, first = [], []
        for holder, variables in owned.first_variables:
            holder = module if holder is None else holder
            if id(holder) in leading:
                present.append((holder, _variables(holder)))
                first.append((holder, variables | _settings(holder, leading)))
        verdict = gives_the_same(*owned.last_call, _holding(present), _holding(first))
        owned.is_cache |= dict.fromkeys(untried, verdict)
    _known_caches.update({f.thing: f.name for f in late if owned.is_cache.get(f.name)})
    return {found.name: owned.is_cache.get(found.name, True) for found in late}


def _settings(holder: Any, late: dict[int, Any]) -> dict[str, Any]:
    """Return the variables that are no part of a cache. A cached function loses its store."""
    settings = {}
    for name, value in _variables(holder).items():
        if _is_cached_function(value):
            settings[name] = value.__wrapped__
        elif callable(value) or (isinstance(value, float | str | Tensor) and id(value) not in late):
            settings[name] = value
    return settings


def _variables(holder: Any) -> dict[str, Any]:
    """Return the variables of a function, a class or an object."""
    if isinstance(holder, types.FunctionType):
        defaults = {"__defaults__": holder.__defaults__, "__kwdefaults__": holder.__kwdefaults__}
        return _globals(holder) | _cells(holder) | defaults
    if isinstance(holder, type):
        return _class_members(holder)
    if isinstance(holder, nn.Module):
        attributes = torch_compat.plain_attributes(holder)
        return {name: value for name, value in attributes.items() if name not in _RECORDS}
    return dict(getattr(holder, "__dict__", {}))


def _assign(holder: Any, variables: dict[str, Any]) -> None:
    """Give a function, a class or an object these variables in place of its own."""
    present = _variables(holder)
    for name, value in variables.items():
        if name in present and present[name] is value:
            continue
        if isinstance(holder, type) or name.endswith("defaults__"):
            setattr(holder, name, value)
        elif not isinstance(holder, types.FunctionType):
            vars(holder)[name] = value
        elif holder.__closure__ and name in holder.__code__.co_freevars:
            holder.__closure__[holder.__code__.co_freevars.index(name)].cell_contents = value
        else:
            holder.__globals__[name] = value
    for name in present.keys() - variables.keys():
        with contextlib.suppress(AttributeError):
            delattr(holder, name)


@contextlib.contextmanager
def _holding(variables: list[tuple[Any, dict[str, Any]]]) -> Iterator[None]:
    """Lend each holder a copy of those variables, and then give it back its own."""
    own = [(holder, _variables(holder)) for holder, _ in variables]
    try:
        for holder, lent in variables:
            _assign(holder, _copied(lent))
        yield
    finally:
        for holder, kept in own:
            _assign(holder, kept)


def _copied(value: Any, levels: int = 4) -> Any:
    """Copy nested containers, but nothing that they hold."""
    if type(value) in (list, tuple, set) and levels:
        return type(value)(_copied(item, levels - 1) for item in value)
    if isinstance(value, dict) and levels:
        value = copy.copy(value)
        value.update({key: _copied(item, levels - 1) for key, item in value.items()})
    return value


# Copying


class CodeCopier:
    """Makes copy.deepcopy copy the functions and classes through which `root` reaches weights.

    deepcopy shares code, so a copy's closure would still use the original's layers. This puts
    copies of such code into deepcopy's `memo`. Call `fill`, then deepcopy, and then `finish`.
    """

    def __init__(self, root: Any, memo: dict[int, Any]) -> None:
        self._memo = memo
        self._copied_before = set(memo)
        shared = [thing for key, thing in memo.items() if key == id(thing)]
        reached = list(walk({"": root}, skip=shared))
        self._weights = {id(f.thing): f.thing for f in reached if isinstance(f.thing, Tensor)}
        for found in reached:
            if isinstance(found.thing, Tensor) and not found.thing.is_leaf:
                raise InputError(f"cannot copy {found.name}, {_COMPUTED}")
        weights = [f.thing for f in reached if isinstance(f.thing, nn.Module | Tensor)]
        self._leading = _leading_to(reached, weights)
        self._cells: dict[int, types.CellType] = {}  # by the id of the original
        self._code = [thing for key, thing in self._leading.items() if key not in memo]
        for thing in self._code:
            if isinstance(thing, types.FunctionType):
                memo[id(thing)] = self._empty_copy(thing)
            elif isinstance(thing, type):
                names = {"__module__": thing.__module__, "__qualname__": thing.__qualname__}
                memo[id(thing)] = type(thing)(thing.__name__, (thing,), names)

    def _empty_copy(self, function: types.FunctionType) -> types.FunctionType:
        """Return the function with cells and globals of its own, where those lead to weights."""
        leading = {name for name, held in _variables(function).items() if id(held) in self._leading}
        cells = tuple(
            self._cells.setdefault(id(cell), types.CellType()) if name in leading else cell
            for name, cell in zip(
                function.__code__.co_freevars, function.__closure__ or (), strict=True
            )
        )
        scope = function.__globals__
        if leading & _globals(function).keys():
            scope = dict(scope)
        twin = types.FunctionType(function.__code__, scope, function.__name__, None, cells)
        twin.__qualname__ = function.__qualname__
        return twin

    def _copied(self, thing: Any) -> Any:
        is_wrapped = isinstance(thing, _METHOD_WRAPPERS)
        is_copied = id(thing) in self._leading and not is_wrapped
        return self._with_copied_code(copy.deepcopy(thing, self._memo)) if is_copied else thing

    def _with_copied_code(self, thing: Any) -> Any:
        """Return the copy of a function or a class, or a tuple with those of its items."""
        if type(thing) is tuple:
            items = tuple(map(self._with_copied_code, thing))
            return thing if all(map(operator.is_, items, thing)) else items
        is_code = isinstance(thing, types.FunctionType | types.BuiltinFunctionType | type)
        return self._memo.get(id(thing), thing) if is_code else thing

    def _copies(self, variables: dict[str, Any]) -> dict[str, Any]:
        return {name: self._copied(thing) for name, thing in variables.items()}

    def fill(self) -> None:
        """Copy what the copied code refers to."""
        memo = self._memo
        for thing in self._code:
            if isinstance(thing, types.MethodType):
                parts = map(self._copied, (thing.__func__, thing.__self__))
                memo[id(thing)] = types.MethodType(*parts)
            elif isinstance(thing, types.BuiltinMethodType):
                memo[id(thing)] = getattr(self._copied(thing.__self__), thing.__name__)
        for thing in self._code:
            if isinstance(thing, types.FunctionType | type):
                _assign(memo[id(thing)], self._copies(_variables(thing)))
            if isinstance(thing, types.FunctionType):
                memo[id(thing)].__kwdefaults__ = self._copies(thing.__kwdefaults__ or {})
                vars(memo[id(thing)]).update(self._copies(vars(thing)))

    def _give_copied_code(self, holder: Any) -> None:
        """Put the copied code into one object that deepcopy has made."""
        if id(type(holder)) in self._memo:
            object.__setattr__(holder, "__class__", self._memo[id(type(holder))])
        if isinstance(holder, functools.partial):
            parts = (holder.func, holder.args, holder.keywords, vars(holder))
            holder.__setstate__(self._with_copied_code(parts))  # type: ignore[attr-defined]
        is_container = isinstance(holder, list | collections.deque | dict)
        table: Any = holder if is_container else getattr(holder, "__dict__", {})
        for key, item in list(table.items() if isinstance(table, Mapping) else enumerate(table)):
            copied = self._with_copied_code(item)
            if copied is not item and not isinstance(holder, type):
                table[key] = copied

    def finish(self, twin: T) -> T:
        """Complete deepcopy's result, and refuse it if it still uses a weight of the original."""
        shared = [thing for key, thing in self._memo.items() if key == id(thing)]
        # From Python 3.14 on, deepcopy no longer looks for functions and classes in its memo.
        for key, holder in list(self._memo.items()):
            if key not in self._copied_before and key not in (id(holder), id(self._memo)):
                self._give_copied_code(holder)
        twin = self._with_copied_code(twin)
        for found in walk({"": twin}, skip=shared):
            if id(found.thing) in self._weights and all(found.thing is not s for s in shared):
                raise InputError(
                    f"cannot copy the model, since the copy would share {found.name}; make that "
                    "an attribute of a module, or a variable that a plain function closes over"
                )
        return twin


def _leading_to(reached: list[Found], ends: list[Any]) -> dict[int, Any]:
    """Return, by id, the `ends` and all among `reached` that leads to them."""
    holders = collections.defaultdict(list)
    for found in reached:
        if found.holder is not None:
            holders[id(found.thing)].append(found.holder)
    leading: dict[int, Any] = {}
    waiting = list(ends)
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
    return copier.finish(copy.deepcopy(part, memo))
