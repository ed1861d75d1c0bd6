"""The settings of torch that change which library kernels run, or how they round."""

import operator
from typing import Any

import torch

_FLAGS = (
    "cuda.matmul.fp32_precision",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "cudnn.conv.fp32_precision",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
)
_ATTENTION = ("flash", "mem_efficient", "cudnn", "math")


def read() -> dict[str, Any]:
    settings = {flag: operator.attrgetter(flag)(torch.backends) for flag in _FLAGS}
    for kind in _ATTENTION:
        settings[kind] = getattr(torch.backends.cuda, f"{kind}_sdp_enabled")()
    return settings | {"deterministic": torch.are_deterministic_algorithms_enabled()}


def apply(settings: dict[str, Any]) -> None:
    for name, value in settings.items() - read().items():
        if name in _ATTENTION:
            getattr(torch.backends.cuda, f"enable_{name}_sdp")(value)
        elif name == "deterministic":
            torch.use_deterministic_algorithms(value, warn_only=True)
        else:
            owner, _, flag = name.rpartition(".")
            setattr(operator.attrgetter(owner)(torch.backends), flag, value)
