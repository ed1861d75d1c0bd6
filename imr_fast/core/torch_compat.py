"""Every private name of torch that the package uses.

A new torch may rename any of them. tests/core/test_torch_compat.py has a test for each, which says
what depends on it.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

F = TypeVar("F", bound=Callable[..., Any])
Compiler = Callable[[Any], Any]

# What torch.save writes into a pickle for a tensor, and for a parameter, as (module, name).
REBUILD_TENSOR = ("torch._utils", "_rebuild_tensor_v2")
REBUILD_PARAMETER = (
    ("torch._utils", "_rebuild_parameter"),
    ("torch._utils", "_rebuild_parameter_with_state"),
)
COMPILED_CHILD = "_orig_mod"  # the module within torch.compile's wrapper, as state dicts name it


# Modes


def is_transformed() -> bool:
    """Tell whether torch.func's grad, vmap or the like is at work."""
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def is_exporting() -> bool:
    """Tell whether torch.export is tracing.

    Before torch 2.12, torch.compiler.is_exporting() is true under torch.compile too.
    """
    return torch.compiler._is_exporting_flag


def operators_are_observed() -> bool:
    """Tell whether autograd, torch.func or a dispatch mode must see every operator that runs."""
    is_dual = forward_ad._current_level >= 0 or is_transformed()
    return torch.is_grad_enabled() or is_dual or torch._C._len_torch_dispatch_stack() > 0


def bytes_of(tensor: Tensor) -> bytes:
    """Return the bytes of a contiguous CPU tensor, also while torch.func is at work."""
    with torch._C._DisableFuncTorch():
        return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def untransformed(tensor: Tensor) -> Tensor:
    """Return a tensor's values without any wrapper of torch.func's, which no dispatch mode sees."""
    if not is_transformed():
        return tensor
    values = tensor.tolist()
    with torch._C._DisableFuncTorch():
        return torch.tensor(values, dtype=tensor.dtype, device=tensor.device)


class DispatchMode(TorchDispatchMode):
    """A context whose `__torch_dispatch__` runs in place of every operator. Use it with `eager`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # true would import the compiler, which takes seconds


def named_arguments(operator: Any, arguments: Sequence[Any]) -> dict[str, Any]:
    """Return an operator's positional arguments by name, and the defaults of all others."""
    declared = operator._schema.arguments
    defaults = {each.name: each.default_value for each in declared}
    return defaults | dict(zip(defaults, arguments, strict=False))


# Autograd


def tensor_version(tensor: Tensor) -> int:
    """Return the count of a tensor's writes in place. Lazy and inference tensors have none."""
    return 0 if nn.parameter.is_lazy(tensor) or tensor.is_inference() else tensor._version


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` at the end of the backward pass that is running."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# One launch for many tensors


def foreach_add_(targets: Sequence[Tensor], terms: Sequence[Tensor] | float) -> None:
    """Add each term, or one number, to its target in place."""
    torch._foreach_add_(targets, terms)  # type: ignore[call-overload]


def foreach_copy_(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target."""
    torch._foreach_copy_(targets, sources)  # type: ignore[arg-type]


def foreach_zero_(targets: Sequence[Tensor]) -> None:
    """Fill each target with zeros."""
    torch._foreach_zero_(targets)  # type: ignore[arg-type]


# CUDA graphs


def end_allocating_to_pool(device_index: int, pool: Any) -> None:
    """Stop the allocator from serving a capture that has failed."""
    torch._C._cuda_endAllocateToPool(device_index, pool)


def release_pool(device_index: int, pool: Any) -> None:
    """Give up a failed capture's claim on its memory pool."""
    torch._C._cuda_releasePool(device_index, pool)


def clear_cublas_workspaces() -> None:
    """Make cuBLAS allocate a new workspace at its next call on each stream."""
    torch._C._cuda_clearCublasWorkspaces()


# The compiler


def mark_constant(function: F) -> F:
    """Do what torch.compiler.assume_constant_result does, without its import of seconds."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def uncompiled(module: Any) -> Any:
    """Return the module within torch.compile's wrapper. Anything else is returned as it is."""
    if not isinstance(module, nn.Module):
        return module
    children = child_table(module)
    return children[COMPILED_CHILD] if COMPILED_CHILD in children else module  # noqa: SIM401


@contextlib.contextmanager
def eager() -> Iterator[None]:
    """Run compiled code as plain Python, without importing the compiler, which takes seconds."""
    is_imported = "_dynamo" in vars(torch)
    with torch.compiler.set_stance("force_eager") if is_imported else contextlib.nullcontext():
        yield


def outside_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    """Break the graph that is being compiled, and return function(compiler, *arguments).

    `compiler` is the caller's own torch.compile, or None if torch does not say which that is.
    """
    # Wrapped at each call, since wrapping imports the compiler.
    return torch.compiler.disable(_leave_graph, recursive=False)(function, arguments)


def _leave_graph(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    frames: Any = torch._dynamo.eval_frame
    callback = frames.set_eval_frame(None)
    try:
        unwrap = getattr(frames, "innermost_backend", None) or getattr(frames, "innermost_fn", None)
        compiler = frames.optimize(unwrap(callback)) if callback and unwrap else None
        return function(compiler, *arguments)
    finally:
        frames.set_eval_frame(callback)


# Pytrees


def open_node(node: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """Return a pytree node's children and a function that builds it from others; or None."""
    # Not tree_flatten, which leaves the children in a cycle that only the garbage collector frees.
    kind = _pytree.SUPPORTED_NODES.get(_pytree._get_node_type(node))
    if kind is None:
        return None
    children, context = kind.flatten_fn(node)
    return list(children), lambda others: kind.unflatten_fn(others, context)


def register_node(
    kind: type, flatten: Callable[..., Any], unflatten: Callable[..., Any], name: str
) -> None:
    """Make a class a pytree node, which exported programs know by `name`."""
    _pytree.register_pytree_node(kind, flatten, unflatten, serialized_type_name=name)


# The inside of a module. Its dictionaries are missing while it is being copied or unpickled.

_BOOKKEEPING = {*vars(nn.Module()), "_compiled_call_impl", "_is_torch_compile"}


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Return the module's own dictionary of parameters, in which functional_call lends others."""
    return vars(module).get("_parameters", {})


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """Return the module's own dictionary of buffers."""
    return vars(module).get("_buffers", {})


def child_table(module: nn.Module) -> dict[str, Any]:
    """Return the module's own dictionary of children."""
    return vars(module).get("_modules", {})


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the attributes that are neither registered nor nn.Module's own bookkeeping."""
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def forward_hooks(module: nn.Module) -> list[Any]:
    """Return the functions that run before and after the module's `forward`."""
    tables = ("_forward_pre_hooks", "_forward_hooks")
    return [hook for table in tables for hook in vars(module).get(table, {}).values()]


class ConvertibleModule(nn.Module):
    """A module that hears of `to`, `cuda`, `double` and their like, which have no public hook."""

    def convert(self, convert_tensors: Callable[[], object]) -> None:
        """Call `convert_tensors`, which converts every parameter and buffer."""
        convert_tensors()

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self.convert(lambda: nn.Module._apply(self, fn, recurse))
        return self
