"""Variants of Deep Thinking's operations with a planted fault. A child process can import them."""

import dataclasses
import os
import time

from imr_fast.kernels import registry
from imr_fast.kernels.dt import Kernels, ops
from imr_fast.kernels.registry import TileRow, Tiles, Variant


class Right(Kernels):
    pass


class AlsoRight(Kernels):
    pass


class Wrong(Kernels):
    def head(self, state):
        return super().head(state) * 1.01


class WrongInLargeBatches(Kernels):
    def head(self, state):
        logits = super().head(state)
        return logits if len(logits) < 4 else logits.roll(1, 0)


class WrongGradient(Kernels):
    def step(self, state, depth):
        state = super().step(state, depth)
        return 2 * state - state.detach()


class HidesNan(Kernels):
    def step(self, state, depth):
        return super().step(state.nan_to_num(0), depth)


class Failing(Kernels):
    def step(self, state, depth):
        raise RuntimeError("out of shared memory")


class Crashing(Kernels):
    def step(self, state, depth):
        os.abort()


class Hanging(Kernels):
    def step(self, state, depth):
        time.sleep(1000)


@dataclasses.dataclass(frozen=True)
class Build:
    kind: type

    def __call__(self, tiles, *arguments):
        return (Wrong if tiles.lines == WRONG_LINES else self.kind)("reference", *arguments)


WRONG_LINES = 13
WRONG_WHEN_FEW = [
    TileRow(None, 32, None, Tiles(lines=1)),
    TileRow(None, 32, "few", Tiles(WRONG_LINES)),
]


def plant(monkeypatch, *kinds, rows=()):
    """These come before the reference, in both operations, under their classes' names."""
    variants = [Variant(kind.__name__, "native", Build(kind)) for kind in kinds]
    for name in ("DT_LOOP", "DT_STEP"):
        operation = getattr(ops, name)
        planted = dataclasses.replace(operation, variants=(*variants, operation.reference.variant))
        monkeypatch.setattr(ops, name, planted)
        monkeypatch.setitem(registry.TILES, f"{operation.name}={kinds[0].__name__}", rows)
