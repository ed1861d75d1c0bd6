"""Every operation, and plans that name particular variants."""

import importlib.util

import torch

from imr_fast.kernels import common, dt, eqr, registry, select
from imr_fast.kernels.registry import Case, Choice, Gpu, KernelPlan
from tests.helpers import DEVICE

H100 = Gpu("stand-in H100", 90)
_FAMILIES = [(dt.operations, None), (common.distance_operations, None)]
if importlib.util.find_spec("triton"):
    _FAMILIES += [
        (eqr.operations, eqr.Sizes(9, 16, 1, 0, 8, 8, False)),
        (eqr.operations, eqr.Sizes(9, 16, 1, 1, 16, 8, True)),
        (eqr.scoring_operations, None),
    ]
OPERATIONS = {
    operation.name: operation
    for operations, sizes in _FAMILIES
    for gradient in (False, True)
    for operation in operations(sizes, gradient=gradient)
}


def case_for(operation, sizes, dtype, size="many", gpu=None):
    device = torch.device(DEVICE)
    return Case(OPERATIONS[operation], sizes, size, dtype, device, registry.gpu_of(device) or gpu)


def choice_for(case, name):
    variant = case.operation.variant(name)
    return Choice(variant, case.operation.tiles(variant, case))


def force(monkeypatch, backend, **choices):
    """Run these variants whatever is asked for, with no check. A name takes its table's tiles."""
    for name, choice in choices.items():
        if isinstance(choice, str):
            choices[name] = choice_for(case_for(name, None, torch.bfloat16), choice)
    plan = KernelPlan.of(backend, choices)
    real = select.choose

    def choose(family, asked, *arguments, **options):
        return real(family, asked, *arguments, **options) if asked == "reference" else plan

    monkeypatch.setattr(select, "choose", choose)
