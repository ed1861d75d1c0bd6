"""Finding the modules and parameters that a callable uses."""

import functools
import inspect

from torch import nn
from torch.utils._pytree import tree_leaves

Held = dict[str, nn.Module | nn.Parameter]


def held_by(function: object) -> Held:
    """Those that a callable is, is a method of, or names; by the names that it has for them."""
    held: dict[str, object] = {}
    if isinstance(function, nn.Module):
        held = {"self": function}
    elif isinstance(function, functools.partial):
        held = {**held_by(function.func), "args": function.args, **function.keywords}
    elif inspect.ismethod(function):
        held = {"self": function.__self__}
    elif inspect.isfunction(function):
        names = inspect.getclosurevars(function)
        held = {**names.globals, **names.nonlocals, "defaults": function.__defaults__}
    return {
        name if item is held[name] else f"{name}_{place}": item
        for name in sorted(held)
        for place, item in enumerate(tree_leaves(held[name]))
        if isinstance(item, nn.Module | nn.Parameter)
    }


def modules_behind(*functions: object) -> list[nn.Module]:
    held = [item for function in functions for item in held_by(function).values()]
    return [item for item in held if isinstance(item, nn.Module)]


def parameters_behind(function: object) -> list[nn.Parameter]:
    return [
        weight
        for item in held_by(function).values()
        for weight in (item.parameters() if isinstance(item, nn.Module) else [item])
    ]
