"""Running updates without waiting for them: as CUDA graphs, and in less memory where they must."""

import contextlib
from collections.abc import Callable

import torch

from imr_fast import distributed
from imr_fast.core.devices import unread
from imr_fast.engine.capture import python_state
from imr_fast.engine.capture.checked import Graphs, Work
from imr_fast.kernels import graphs
from imr_fast.kernels.backends import warn_once
from imr_fast.training.methods import METHODS, Segment, Update


class Stepper:
    """`totals` adds up the updates' figures, until the trainer reads them."""

    def __init__(self, update: Update, say: Callable[[str], None]) -> None:
        self.update, self._say, model = update, say, update.setup.model
        self.totals = torch.zeros_like(update.sums)
        self._device, self._is_applying, self._is_first = update.sums.device, False, True
        self._roots = {"model": model, "task": update.setup.train.task}
        self._facts: python_state.Facts = {}
        self._may_replay = update.settings.cuda_graph and getattr(model, "cuda_graph", True)
        self.graphs = Graphs(self._device, "the update", large=True)

    def notice_changes(self) -> None:
        """A caller may set an attribute of its model between two stretches of updates."""
        if self._may_replay and graphs.allowed(self._device) and not self.graphs.obstacle:
            facts = python_state.reachable(self._roots, self._device)
            if facts != self._facts:
                self.graphs.clear()
            self._facts = facts

    def take(self, step: int) -> None:
        # The first update's recomputation is compared with its forward pass, which needs a read.
        update, is_first, self._is_first = self.update, self._is_first, False
        weigh, apply = ("weigh", update.weigh), ("apply", self._apply)
        first, *rest = METHODS[update.settings.method](update, step)
        gradient = [[("clear", update.clear), first], *([segment] for segment in rest)]
        with (
            torch.enable_grad(),
            contextlib.nullcontext() if is_first else unread(),
            update.updater.others_frozen(),
            contextlib.nullcontext() if self._may_replay else graphs.enclosed(),
        ):
            if distributed.world_size() == 1 and not rest:
                return self._fitting([[weigh, *gradient[0], apply]])
            self._run([weigh])
            distributed.add_up(update.all_weights)
            self._fitting(gradient)
            distributed.add_up(update.updater.flat)
            self._run([apply])

    def _apply(self) -> None:
        self._is_applying = True
        self.update.updater.step(self.update.slots.numbers.take_rate_factor())
        self.totals += self.update.sums

    def _fitting(self, pieces: list[list[Segment]]) -> None:
        """Until the weights change, an update that runs out of memory can begin again."""
        update = self.update
        while True:
            self._is_applying = False
            try:
                for segments in pieces:
                    self._run(segments)
                return
            except torch.OutOfMemoryError:
                smaller = update.footprint.smaller(update.settings)
                if smaller is None or self._is_applying:
                    raise
            self.graphs.clear()
            self._say(f"out of memory with {update.footprint}; going on with {smaller}")
            update.footprint = smaller

    def _run(self, segments: list[Segment]) -> None:
        def run() -> None:
            for _, segment in segments:
                segment()

        key = tuple(name for name, _ in segments)
        self.graphs.run(key, Work(run, self._roots, [self.update.setup.model]))
        if self.graphs.obstacle:
            warn_once(
                f"training without a CUDA graph, since the update {self.graphs.obstacle}; "
                "--no-cuda-graph turns graphs and this warning off"
            )
