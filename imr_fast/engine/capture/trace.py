"""Following the operators of some work, to tell whether a graph could stand for it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_PLAIN = (bool, int, float, complex, str, type(None), torch.dtype, torch.device)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Trace(TorchDispatchMode):
    """Two runs that a graph could stand for have equal `calls`.

    A tensor that the work makes, or one of `inputs`, counts by its shape. Any other counts by its
    address too, since a graph keeps that.
    """

    supports_higher_order_operators = True

    def __init__(self, device: torch.device, inputs: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []
        self.obstacle: str | None = None
        self.written: dict[int, Tensor] = {}  # the older tensors that the work writes to
        self._device, self._made = device, {_address(tensor) for tensor in inputs}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """So that a compiled step runs as it always does."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if self.obstacle is None:
            try:
                self._note(func, args, kwargs or {}, out)
            except RuntimeError:  # a sparse tensor or a subclass has no storage
                self.obstacle = f"has an operator that cannot be followed ({func})"
        return out

    def _note(self, func: Any, args: Any, kwargs: dict[str, Any], out: Any) -> None:
        given = tree_leaves((args, kwargs))
        inputs, outputs = (
            [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            for leaves in (given, tree_leaves(out))
        )
        if not any(tensor.device == self._device for tensor in inputs + outputs):
            return
        self.obstacle = self._obstacle(func, args, inputs, outputs)
        if func is aten.lift_fresh.default and self.obstacle is None:
            self._made.add(_address(out))
            given = [out.item()]
        self.calls.append((func, *map(self._described, given)))
        for place, formal in enumerate(func._schema.arguments if hasattr(func, "_schema") else ()):
            if formal.alias_info is not None and formal.alias_info.is_write:
                for tensor in tree_leaves(kwargs.get(formal.name, args[place : place + 1])):
                    if isinstance(tensor, Tensor) and _address(tensor) not in self._made:
                        self.written[_address(tensor)] = tensor.data
        self._made |= set(map(_address, outputs)) - set(map(_address, inputs))

    def _obstacle(
        self, func: Any, args: Any, inputs: list[Tensor], outputs: list[Tensor]
    ) -> str | None:
        tags = getattr(func, "tags", ())
        if torch.Tag.data_dependent_output in tags:
            return f"reads a tensor's value ({func})"
        by_values = torch.Tag.dynamic_output_shape in tags
        if func is aten.index.Tensor:
            by_values = any(index is not None and index.dtype == torch.bool for index in args[1])
        if by_values:
            return f"has a shape that depends on values ({func})"
        # An operator takes a lone number from the host as an argument, unless it is a copy.
        copies = func in (aten.copy_.default, aten._to_copy.default)
        others = [t for t in inputs + outputs if t.device != self._device and t.numel()]
        moves = any(tensor.dim() or copies for tensor in others)
        if moves or (func is aten.lift_fresh.default and (args[0].dim() or not args[0].is_cpu)):
            return f"copies between the host and the device ({func})"
        return None

    def _described(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            # As text, since NaN equals nothing.
            return repr(value) if isinstance(value, _PLAIN) else type(value)
        if value.device != self._device:
            # Eager attention leaves its seed on the host, and a captured one does not.
            return None if value.dim() or _address(value) in self._made else repr(value.item())
        is_older = _address(value) not in self._made and value.numel()
        return value.shape, value.stride(), value.dtype, value.data_ptr() if is_older else None

    def difference(self, earlier: "Trace") -> str | None:
        if self.calls == earlier.calls:
            return None
        pairs = zip(self.calls, earlier.calls, strict=False)
        where = next((f" (at {now[0]})" for now, before in pairs if now != before), "")
        return f"does not run the same operators and numbers each time{where}"
