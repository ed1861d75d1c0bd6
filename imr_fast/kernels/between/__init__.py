"""From one attention to the next, in place: the output product, the swiglu, and the next qkv.

A variant builds a `Between` from (workspace, heads, weights).
"""

from torch import Tensor

from imr_fast.kernels import swiglu
from imr_fast.kernels.attention.buffers import Heads
from imr_fast.kernels.attention.padding import padded_output, padded_qkv, padded_rotation
from imr_fast.kernels.attention.reference import rotation_table
from imr_fast.kernels.between import reference, tiles
from imr_fast.kernels.check.scratch import Scratch, Trial
from imr_fast.kernels.variants import Case, Choice, Lazy, Operation, Variant
from imr_fast.kernels.workspace import NARROW, Workspace, cover


def _all_narrow(case: Case) -> bool:
    heads = case.sizes.heads
    return swiglu.narrow(case) and heads * cover(case.sizes.width // heads) <= NARROW


def trial_weights(scratch: Scratch, like: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """qkv, the output matrix, and RoPE's table."""
    positions, width, _, heads, *_ = scratch.sizes
    table = rotation_table(positions, width // heads, 1e4, like) if scratch.sizes.rope else None
    return scratch.weight(3 * width, width), scratch.weight(width, width), table


def _trial(choice: Choice, scratch: Scratch) -> Trial:
    sizes, work = scratch.sizes, Workspace(scratch.states(), 1e-5)
    heads, ending = Heads(work.x, sizes.heads), scratch.ending()
    heads.outputs.copy_(scratch.batch(*heads.outputs.shape[1:]))
    qkv, output, rotation = trial_weights(scratch, work.x)
    matrices = (
        padded_output(output, sizes.heads),
        *swiglu.trial_weights(scratch, across=False),
        padded_qkv(qkv, sizes.heads, sizes.rope),
    )
    cast = [matrix.detach().to(scratch.dtype) for matrix in matrices]
    between = choice.build(work, heads, reference.Weights(*cast, padded_rotation(rotation)))  # type: ignore[call-arg]

    def results() -> list[Tensor]:
        between.project()
        first = heads.qkv.clone()
        if sizes.layers > 1:
            between.run(None)
        between.run(ending)
        return [work.x, ending.h, ending.total, first, heads.qkv]

    return Trial(lambda: between.run(ending), results)


BETWEEN = Operation(
    "between",
    (
        Variant("one_kernel", "triton", Lazy("between.one_kernel:build"), _all_narrow),
        Variant("cublas_down", "triton", Lazy("between.split:build_with_cublas"), swiglu.wide),
        Variant("split", "triton", Lazy("between.split:build"), ran_on=(90,)),
        Variant("reference", "reference", reference.build),
    ),
    _trial,
    tiles.BETWEEN,
)
