"""softmax(q k) v for all heads, without gradient. A variant builds its launch from `Heads`."""

from torch import Tensor

from imr_fast.kernels.attention import reference, tiles
from imr_fast.kernels.attention.buffers import Heads
from imr_fast.kernels.check.scratch import Scratch, Trial
from imr_fast.kernels.swiglu import has_tensor_cores
from imr_fast.kernels.variants import Case, Choice, Lazy, Operation, Variant


def _small_heads(case: Case) -> bool:
    """With larger ones the products set the pace, not the exponentials."""
    return has_tensor_cores(case) and case.sizes.width // case.sizes.heads <= 32


def _trial(choice: Choice, scratch: Scratch) -> Trial:
    sizes = scratch.sizes
    size = sizes.width // sizes.heads
    drawn = scratch.batch(3, sizes.heads, sizes.positions, size)
    heads = Heads(drawn.new_empty(1).expand(len(drawn), sizes.positions, sizes.width), sizes.heads)
    heads.qkv.zero_()[..., :size] = drawn
    heads.qkv[:, 0] /= 4
    attend = choice.build(heads)

    def results() -> list[Tensor]:
        attend()
        usual = heads.outputs.clone()
        heads.qkv[:, 0] *= 128  # scores whose exponentials overflow float32
        attend()
        return [usual, heads.outputs]

    return Trial(attend, results)


ATTENTION = Operation(
    "attention",
    (
        Variant("unshifted", "triton", Lazy("attention.unshifted:build"), _small_heads),
        Variant("online", "triton", Lazy("attention.online:build"), ran_on=(90,)),
        Variant("reference", "reference", reference.build),
    ),
    _trial,
    tiles.ATTENTION,
)
