"""All that lies between two attentions, in plain PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from imr_fast.core.state import wide
from imr_fast.kernels.attention.buffers import Heads
from imr_fast.kernels.swiglu.reference import norm, sublayer
from imr_fast.kernels.variants import Tiles
from imr_fast.kernels.workspace import Ending, SubLayer, Workspace


class Weights(NamedTuple):
    """Attention's are padded, as attention/padding.py gives them."""

    output: Tensor
    gate_up: Tensor
    down: Tensor
    next_qkv: Tensor
    rotation: Tensor | None


class Between(NamedTuple):
    run: SubLayer
    project: Callable[[], None]  # only its last part, from x to qkv: how a rollout begins


def build(_: Tiles, work: Workspace, heads: Heads, weights: Weights) -> Between:
    def project() -> None:
        rows = F.linear(work.x, weights.next_qkv).unflatten(-1, (3, heads.qkv.shape[2], -1))
        rows = rows.permute(0, 2, 3, 1, 4)
        turned = rows[:, :2].to(wide(rows.dtype))
        if weights.rotation is not None:
            (cos, sin), a, b = weights.rotation, turned[..., 0::2], turned[..., 1::2]
            turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)
        heads.qkv[:, 0] = turned[:, 0] * heads.scale
        heads.qkv[:, 1] = turned[:, 1]
        heads.qkv[:, 2] = rows[:, 2]

    def run(ending: Ending | None) -> None:
        h = norm(work.x + F.linear(heads.outputs.flatten(2), weights.output), work.eps)
        work.finish(sublayer(h, weights.gate_up, weights.down, False, work.eps), ending)
        project()

    return Between(run, project)
