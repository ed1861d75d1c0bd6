"""Counts launches and bytes for one internal update of EqR, fused and plain. It needs no GPU.

A tensor counts once for each launch that reads it, and once for each that writes it.

python -m benchmarks.traffic
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import imr_fast
from benchmarks.plain import PlainEqR
from imr_fast.kernels import backends
from imr_fast.kernels.noise import Noise
from imr_fast.kernels.triton import launch

BATCH = 768
READ_AND_WRITTEN = {"narrow_swiglu": ("x", "h", "total"), "project_norm": ("x", "h", "total")}
counted = []


def count_launch(kernel, programs, *arguments, **constants):
    tensors = {
        n: a for n, a in zip(kernel.arg_names, arguments, strict=False) if torch.is_tensor(a)
    }
    twice = READ_AND_WRITTEN.get(kernel.__name__, ())
    counted.append(sum(tensor.nbytes * (1 + (name in twice)) for name, tensor in tensors.items()))


class CountOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        if not operator.is_view and "_unsafe_view" not in str(operator):
            counted.append(
                sum(t.nbytes for t in tree_leaves((arguments, result)) if torch.is_tensor(t))
            )
        return result


def each_update(model, run):
    """The difference between two depths leaves out the set-up."""
    totals = []
    for depth in (1, 2):
        counted.clear()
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
        with CountOperators():
            PlainEqR(model, torch.bfloat16)(x, state, depth)

    for name, run in (("Triton", fused), ("plain eager", plain)):
        launches, size = each_update(model, run)
        print(f"{task}, {name}: {launches:.1f} launches, {size / 1e9:.2f} GB")


if __name__ == "__main__":
    launch.launch, backends.obstacle = count_launch, lambda *_: None
    torch.is_autocast_enabled = lambda _: False  # it does not know the meta device
    # Shapes alone are wanted. A GPU runs these two as one kernel each, so they count as one.
    torch.nn.functional.rms_norm = lambda h, *_, **__: h.clone()
    torch.nn.functional.scaled_dot_product_attention = torch.addcmul
    with torch.device("meta"):
        report("sudoku", 81)
        report("maze", 900)
