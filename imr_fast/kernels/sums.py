"""Adding a term to a running sum, in place."""

from collections.abc import Callable

from torch import Tensor

from imr_fast.kernels.variants import Lazy


def adder(backend: str) -> Callable[[Tensor, Tensor], object]:
    return Lazy("triton.running_sum:add_into") if backend == "triton" else Tensor.add_
