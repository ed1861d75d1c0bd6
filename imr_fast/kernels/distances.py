"""How far a state has moved, in the relative L∞ norm of eq. 23."""

import torch
from torch import Tensor

from imr_fast.core.state import wide
from imr_fast.kernels import native


def largest(rows: Tensor) -> Tensor:
    return torch.maximum(rows.amax(1), -rows.amin(1))


def relative_distances(now: Tensor, before: Tensor, anchor: Tensor, backend: str) -> Tensor:
    """(batch, 2): from `now` to `before`, and to `anchor`. `before` then takes the values of `now`.

    All three are contiguous (batch, size) tensors.
    """
    if backend == "native" and now.device.type == "cpu" and now.dtype == torch.float32:
        pieces = torch.get_num_threads()
        norms = now.new_empty(len(now), pieces, 3)
        build = native.cpu_build()[1]
        build.measure_distances(now, before, anchor, norms, (*now.shape, pieces), pieces)
        norms = norms.amax(1)
    else:
        norms = torch.stack([largest(now), largest(now - before), largest(now - anchor)], 1)
        norms = norms.to(wide(now.dtype))
        before.copy_(now)
    return norms[:, 1:] / (norms[:, :1] + 1e-8)
