"""The kernels of Deep Thinking. The model itself is in models/deep_thinking.py.

`ops` lists the variants. `library` runs on PyTorch's and cuDNN's convolutions, and `scored` adds a
Triton kernel to those. `native` and `hopper` call the C++ and CUDA kernels of csrc/.
"""

from imr_fast.kernels.dt.library import Kernels
from imr_fast.kernels.dt.ops import OpaqueLoop, Sizes, build, operations

__all__ = ["Kernels", "OpaqueLoop", "Sizes", "build", "operations"]
