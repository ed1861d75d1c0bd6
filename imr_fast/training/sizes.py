"""The settings that describe a model, where the run did not build it from them."""

import dataclasses
from typing import Any

from imr_fast.core.reasoner import Trainable, roles_of
from imr_fast.models import FAMILIES, kind_of
from imr_fast.training.muon import matrices_of
from imr_fast.training.presets import PRESETS
from imr_fast.training.settings import SIZES, Settings


def as_the_model_has(
    settings: Settings, model: Trainable, is_supplied: bool
) -> tuple[Settings, list[str]]:
    """The settings with the model's real sizes, and a sentence for those that have no effect."""
    usual = dataclasses.asdict(Settings()) | PRESETS.get(settings.preset, {})
    is_built = not (is_supplied or settings.init)
    real: dict[str, Any] = {}
    if kind := settings.model if is_built else kind_of(model):
        real = FAMILIES[kind].sizes(model) | ({} if is_supplied else {"model": kind})
    sizes = {name: getattr(settings, name) for name in SIZES}
    idle = [
        name
        for name, value in sizes.items()
        if value != usual[name] and (name not in real or not (is_built or value == real[name]))
    ]
    if settings.block_lr_scale != 1 and not roles_of(model).get("block"):
        idle.append("block_lr_scale")
    if settings.optimizer == "muon" and not any(w.requires_grad for w in matrices_of(model)):
        idle.append("optimizer muon")
    flags = ", ".join(f"--{name.replace('_', '-')}" for name in idle)
    notes = [f"{flags}: no effect, since the model does not take {'them' if idle[1:] else 'it'}"]
    notes = notes if idle else []
    changed = any(getattr(settings, name) != usual[name] for name in ("muon_lr", "muon_decay"))
    if settings.method == "finetune" and settings.optimizer == "muon":
        notes.append("--optimizer muon: fine-tuning trains no matrix of the block, so it is adamw")
    elif changed and settings.optimizer != "muon":
        notes.append("--muon-lr, --muon-decay: no effect without --optimizer muon")
    return settings if is_built else dataclasses.replace(settings, **real), notes
