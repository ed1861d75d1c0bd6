"""norm(h + swiglu(h)) in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from imr_fast.core.state import wide
from imr_fast.kernels.variants import Tiles
from imr_fast.kernels.workspace import SubLayer, Workspace


def norm(h: Tensor, eps: float) -> Tensor:
    return F.rms_norm(h.to(wide(h.dtype)), h.shape[-1:], eps=eps).to(h.dtype)


def sublayer(h: Tensor, gate_up: Tensor, down: Tensor, across: bool, eps: float) -> Tensor:
    """Along the channels of a (batch, positions, width) tensor, or `across` its positions."""
    if across:
        return sublayer(h.mT.contiguous(), gate_up, down, False, eps).mT.contiguous()
    gate, up = F.linear(h, gate_up.to(h.dtype)).chunk(2, -1)
    return norm(h + F.linear(F.silu(gate) * up, down.to(h.dtype)), eps)


def build(_: Tiles, work: Workspace, gate_up: Tensor, down: Tensor, across: bool) -> SubLayer:
    return lambda ending: work.finish(sublayer(work.x, gate_up, down, across, work.eps), ending)
