"""Muon (Jordan et al., 2024): which weights it trains, and the direction of its step."""

import torch
from torch import Tensor, nn

from imr_fast.core.reasoner import Trainable, roles_of

QUINTIC = 3.4445, -4.775, 2.0315  # its iterates take singular values to between about 0.7 and 1.2
ITERATIONS = 5


def matrices_of(model: Trainable) -> set[Tensor]:
    """The block's weights that map features to features. A convolution's has a row per output."""
    roles = roles_of(model)
    block = roles.get("block") or set(getattr(model, "_layer_weights", list)())
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    return {
        weight
        for weight in block - tables - roles.get("head", set()) - roles.get("sign", set())
        if weight.dim() > 1 and 1 < len(weight) < weight.numel() and not weight.is_complex()
    }


def orthogonalized(step: Tensor) -> Tensor:
    """`step` with its singular values near 1, by Newton–Schulz, and scaled up if it is tall."""
    rows, columns = len(step), step.numel() // len(step)
    x = step.reshape(rows, columns)
    x = x.T if rows > columns else x
    x = x / x.norm().clamp(min=1e-7)
    if x.is_cuda and x.dtype == torch.float32:  # on many CPUs bfloat16 is the slower
        x = x.bfloat16()
    linear, cubic, quintic = QUINTIC
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    x = x.T if rows > columns else x
    return x.to(step.dtype).reshape(step.shape) * max(1, rows / columns) ** 0.5
