"""Deep Thinking on the library's convolutions, with our running sum and scoring after them."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from imr_fast.core.loop import Head, Loop, Scores
from imr_fast.kernels import graphs
from imr_fast.kernels.dt.heads import HeadsLoop
from imr_fast.kernels.dt.reference import Kernels
from imr_fast.kernels.variants import Lazy


class CudnnKernels(Kernels):
    """Without gradient, cuDNN adds the residual and applies the ReLU within the convolution."""

    def _filter(self, index: int) -> Tensor:
        if index not in self._filters:
            weight = self.weights[index].detach().to(self.x.dtype)
            self._filters[index] = weight.contiguous(memory_format=torch.channels_last)
        return self._filters[index]

    def conv(self, index: int, h: Tensor, add: Tensor | None = None, relu: bool = True) -> Tensor:
        if torch.is_grad_enabled() or not relu:
            return super().conv(index, h, add, relu)
        geometry = ((1, 1), (1, 1), (1, 1), 1)  # stride, padding, dilation, groups
        if add is None:
            return torch.cudnn_convolution_relu(h, self._filter(index), None, *geometry)
        return torch.cudnn_convolution_add_relu(h, self._filter(index), add, 1.0, None, *geometry)


class ScoredKernels(Kernels):
    def loop(self, state: Tensor) -> Loop:
        # Noise depends on the depth, which a replayed graph does not know.
        return super().loop(state) if self.noise.scale else _ScoredLoop(self, state)


class ScoredCudnnKernels(ScoredKernels, CudnnKernels):
    pass


class _ScoredLoop(HeadsLoop):
    def __init__(self, kernels: Kernels, state: Tensor) -> None:
        self._kernels = kernels
        self.state = state.detach().clone(memory_format=torch.channels_last)
        self._open = (kernels.x != 0).any(1).to(torch.uint8).contiguous()
        self._target = torch.zeros_like(self._open)
        self._terms = state.new_ones(len(state), dtype=torch.int64)
        self.add_heads(())
        self.resume(None, None)

    def add_heads(self, heads: Sequence[Head]) -> None:
        super().add_heads(heads)
        kernels = self._kernels
        thirds = (kernels.weights[places[2]].detach() for places in kernels.heads)
        self._taps = [weight.float().permute(0, 2, 3, 1).contiguous() for weight in thirds]
        self._newest = Scores.zeros(self.state, len(kernels.heads) * len(self.state))

    def resume(self, total: Tensor | None, last: Tensor | None) -> None:
        self.total, self.last = (t if t is None else t.float().contiguous() for t in (total, last))
        self._graphs = {average: graphs.Replayed(self.state) for average in (False, True)}

    def advance(self, steps: int, *, average: bool = True) -> None:
        if average and steps and self.total is None:
            self.total, self.last = self._new_sums()
        self._graphs[average].run(functools.partial(self._step, average), steps)

    def score(self, steps: int, target: Tensor, terms: Tensor) -> Scores:
        self._target.copy_(target)
        self._terms.copy_(terms)
        scores = Scores.zeros(target, steps, len(self._newest.flags))
        for rows in zip(*scores, strict=True):
            self.advance(1)
            for row, newest in zip(rows, self._newest, strict=True):
                row.copy_(newest)
        self._terms.fill_(1)  # `advance` knows no burn-in
        return scores

    def _step(self, average: bool) -> None:
        kernels = self._kernels
        state = kernels.step(self.state, 0)
        # A graph needs the state in one place. A large one is not worth the copy.
        self.state = self.state.copy_(state) if graphs.pays(state) else state
        if not average:
            return
        known = self._open, self._target, self._terms
        newest = [values.zero_().split(len(state)) for values in self._newest]
        for head, (first, second, _) in enumerate(kernels.heads):
            hidden = kernels.conv(second, kernels.conv(first, state))
            sums = *self.sums(head), *known, *(values[head] for values in newest)
            Lazy("dt.readout:read_out")(hidden, self._taps[head], sums)
        self._terms += 1
