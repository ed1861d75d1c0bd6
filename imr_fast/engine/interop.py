"""What a rollout must do to live inside torch.compile and DistributedDataParallel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from imr_fast.engine.output import Output
from imr_fast.engine.reasoner import Dynamics


@torch.compiler.disable(recursive=False)
def outside_graph(run: Callable[..., Output], dynamics: Dynamics, *arguments: Any) -> Output:
    """Keep the loop over depth in Python, where a compiler would unroll it.

    The step and the head are still compiled, once each, by the caller's own compiler.
    """
    return _uncompiled(
        torch._C._dynamo.eval_frame.get_eval_frame_callback(), run, dynamics, arguments
    )


@torch.compiler.disable
def _uncompiled(
    compiler: Any, run: Callable[..., Output], dynamics: Dynamics, arguments: tuple[Any, ...]
) -> Output:
    # torch has no public way to ask which compiler is at work. Without one, the steps run eagerly.
    find_backend = getattr(torch._dynamo.eval_frame, "innermost_backend", None)
    find_backend = find_backend or getattr(torch._dynamo.eval_frame, "innermost_fn", None)
    if callable(compiler) and find_backend is not None:
        dynamics.compile_with(torch._dynamo.optimize(find_backend(compiler)))
    return run(dynamics, *arguments)


class _Involve(torch.autograd.Function):
    """Puts parameters in the graph of some outputs, and gives them no gradient."""

    @staticmethod
    def forward(ctx: Any, outputs: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.parameters = len(tensors) - outputs
        ctx.set_materialize_grads(False)
        return tuple(tensor.clone() for tensor in tensors[:outputs])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *grads, *[None] * ctx.parameters


def involve_parameters(model: object, out: Output) -> None:
    """With K < L some parameters take no part in the loss, and DDP would wait for them forever."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not (distributed and isinstance(model, nn.Module)):
        return
    names = ("mean_logits", "last_logits", "halt_logit")
    outputs = {name: getattr(out, name) for name in names if getattr(out, name) is not None}
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    involved = _Involve.apply(len(outputs), *outputs.values(), *parameters)
    for name, tensor in zip(outputs, involved, strict=True):
        setattr(out, name, tensor)
