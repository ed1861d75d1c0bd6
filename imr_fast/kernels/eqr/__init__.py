"""The kernels of EqR, TRM and HRM. The model itself is in models/eqr.py.

`ops` has what they share, and `loops` puts them together into whole updates. Every other module
holds one operation, with its variants and their Triton kernels, and is imported only where Triton
is used.
"""

from imr_fast.kernels.eqr.loops import (
    FusedSteps,
    ScoringLoop,
    fused_steps,
    loop,
    operations,
    scoring_operations,
)
from imr_fast.kernels.eqr.ops import LayerWeights, Network, Pair, ScoringSizes, Sizes

__all__ = [
    "FusedSteps",
    "LayerWeights",
    "Network",
    "Pair",
    "ScoringLoop",
    "ScoringSizes",
    "Sizes",
    "fused_steps",
    "loop",
    "operations",
    "scoring_operations",
]
