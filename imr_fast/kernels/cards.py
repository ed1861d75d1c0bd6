"""What the choice of kernels knows about a device."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Card:
    name: str
    capability: int  # 90 for sm_90


def card_of(device: torch.device) -> Card | None:
    """None for all but a GPU. Tests put a stand-in here, so call it as `cards.card_of`."""
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    # AMD's numbers are not NVIDIA's. Its cards have bfloat16, and nothing of Hopper's.
    return Card(torch.cuda.get_device_name(device), 80 if torch.version.hip else 10 * major + minor)


def cudnn_version() -> int | str | None:
    try:
        return torch.backends.cudnn.version()
    except RuntimeError:  # another cuDNN on the library path, or a card too old for it
        return "not usable"


def uses_tf32(operation: str) -> bool:
    """Whether a GPU rounds the float32 inputs of a "matmul" or a "conv" to TF32."""
    flags = torch.backends.cuda.matmul if operation == "matmul" else torch.backends.cudnn.conv  # type: ignore[attr-defined]
    return flags.fp32_precision == "tf32"
