"""EqR's whole update as one operation, which is how the CPU kernels run it."""

from torch import Tensor

from imr_fast.core.loop import Loop
from imr_fast.core.noise import Noise
from imr_fast.kernels import between, swiglu
from imr_fast.kernels.check.scratch import Scratch, Trial
from imr_fast.kernels.eqr.cpu import CpuLoop
from imr_fast.kernels.eqr.loops import ReferenceLoop
from imr_fast.kernels.eqr.reference import Network, Pair
from imr_fast.kernels.variants import Choice, Operation, Tiles, Variant


def _native(_: Tiles, network: Network, state: Pair) -> Loop:
    return CpuLoop(network, state)


def _reference(_: Tiles, network: Network, state: Pair) -> Loop:
    return ReferenceLoop(network, state)


def _trial(choice: Choice, scratch: Scratch) -> Trial:
    sizes, (high, low, injected) = scratch.sizes, (scratch.states() for _ in range(3))
    weights, rotation = [], None
    for _ in range(sizes.layers):
        if sizes.heads:
            qkv, output, rotation = between.trial_weights(scratch, high)
            weights += [qkv, output]
        else:
            weights += swiglu.trial_weights(scratch, across=True)
        weights += swiglu.trial_weights(scratch, across=False)

    def started(noise: Noise) -> Loop:
        network = Network(weights, injected, rotation, sizes.heads, 1, 0.95, 1e-5, noise)
        return choice.build(network, (high, low))

    def results() -> list[Tensor]:
        noisy = started(Noise(0.25, seeds=scratch.seeds()))
        noisy.advance(1)
        assert noisy.total is not None
        return [*noisy.state, noisy.total]

    quiet = started(Noise(0.0))
    return Trial(lambda: quiet.advance(1), results)


UPDATE = Operation(
    "update",
    (Variant("native", "native", _native), Variant("reference", "reference", _reference)),
    _trial,
)
