"""What a rollout must do to live inside torch.compile and DistributedDataParallel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from imr_fast.engine.output import Output

Compiler = Callable[[Any], Any]


def outside_graph(run: Callable[..., Output], *arguments: Any) -> Output:
    """run(compiler, *arguments) in Python, where `compiler` is the caller's own torch.compile.

    So the step and the head are compiled once each, whatever the depth.
    """
    # Wrapped at each call, since wrapping imports the compiler, which takes seconds.
    return torch.compiler.disable(_leave_graph, recursive=False)(run, arguments)


def _leave_graph(run: Callable[..., Output], arguments: tuple[Any, ...]) -> Output:
    # torch has no public way to ask which compiler is at work. Without one, the steps run eagerly.
    frames: Any = torch._dynamo.eval_frame
    callback = frames.set_eval_frame(None)
    try:
        unwrap = getattr(frames, "innermost_backend", None) or getattr(frames, "innermost_fn", None)
        return run(frames.optimize(unwrap(callback)) if callback and unwrap else None, *arguments)
    finally:
        frames.set_eval_frame(callback)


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
