"""Counts launches and bytes for one internal update of EqR, fused and plain. It needs no GPU.

The fused path is an H100's first choice. A tensor counts once for each launch that uses it.

python -m benchmarks.traffic
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import imr_fast
from benchmarks.plain import PlainEqR
from imr_fast.core.noise import Noise
from imr_fast.kernels import registry, select, triton_utils
from imr_fast.kernels.eqr.ops import Epilogue

BATCH = 768
counted = []


def count(arguments):
    tensors = {id(t): t for t in tree_leaves(arguments) if torch.is_tensor(t)}
    counted.append(sum(tensor.nbytes for tensor in tensors.values()))


def used(argument):
    if isinstance(argument, Epilogue):
        switched = (argument.injected, argument.injects), (argument.total, argument.sums)
        return [argument.h, argument.other, *(tensor for tensor, on in switched if on)]
    return argument if torch.is_tensor(argument) else getattr(argument, "base", argument)


class CountOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        if not operator.is_view and "_unsafe_view" not in str(operator):
            count((arguments, result))
        return result


def each_update(model, run):
    """The difference between two depths leaves out the set-up."""
    totals = []
    for depth in (1, 2):
        counted.clear()
        with CountOperators():
            run(depth)
        totals.append((len(counted), sum(counted)))
    return [(b - a) / (model.config.low_updates + 1) for a, b in zip(*totals, strict=True)]


@torch.no_grad()
def report(task, cells):
    model = imr_fast.EqR(task).compute_in(torch.bfloat16)
    x = torch.ones(BATCH, cells, dtype=torch.long)
    state = tuple(torch.zeros(2, BATCH, cells + 16, model.config.width, dtype=torch.bfloat16))

    def fused(depth):
        model.bind(x, Noise(0.0), "triton").loop(state).advance(depth)

    def plain(depth):
        PlainEqR(model, torch.bfloat16)(x, state, depth)

    for name, run in (("fused", fused), ("plain eager", plain)):
        launches, size = each_update(model, run)
        print(f"{task}, {name}: {launches:.1f} launches, {size / 1e9:.2f} GB")


if __name__ == "__main__":
    triton_utils.start = lambda kernel, programs, arguments, constants: count(
        [*map(used, arguments)]
    )
    registry.gpu_of = lambda _: registry.Gpu("H100", 90)
    select.obstacle = lambda *_: None
    select._checked = lambda entries, *_, **__: {c.operation.name: v[0] for c, v in entries}
    torch.is_autocast_enabled = lambda _: False  # it does not know the meta device
    # Shapes alone are wanted. A GPU runs these two as one kernel each, so they count as one.
    torch.nn.functional.rms_norm = lambda h, *_, **__: h.clone()
    torch.nn.functional.scaled_dot_product_attention = torch.addcmul
    with torch.device("meta"):
        report("sudoku", 81)
        report("maze", 900)
