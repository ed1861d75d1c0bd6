"""Every operation, and plans that name particular variants."""

import torch

from imr_fast.kernels import backends, cards, distances, dt, eqr, plan, scoring
from imr_fast.kernels.variants import Case, Choice
from imr_fast.kernels.workspace import Sizes
from tests.helpers import DEVICE

H100 = cards.Card("stand-in H100", 90)
MIXER, ATTENTION = Sizes(9, 16, 1, 0, 8, 8, False), Sizes(9, 16, 1, 1, 16, 8, True)
OPERATIONS = {
    operation.name: operation
    for family, sizes in (
        (eqr, MIXER),
        (eqr, ATTENTION),
        (dt, None),
        (scoring, None),
        (distances, None),
    )
    for gradient in (False, True)
    for operation in family.operations(sizes, gradient)
}


def case_for(operation, sizes, dtype, size="many", card=None):
    device = torch.device(DEVICE)
    return Case(OPERATIONS[operation], sizes, size, dtype, device, cards.card_of(device) or card)


def choice_for(case, name):
    variant = case.operation.variant(name)
    return Choice(variant, case.operation.tiles(variant, case))


def force(monkeypatch, backend, **choices):
    """Run these variants whatever is asked for, with no check. A name takes its table's tiles."""
    for name, choice in choices.items():
        if isinstance(choice, str):
            choices[name] = choice_for(case_for(name, None, torch.bfloat16), choice)
    text, real = plan.write(backend, choices), backends.choose

    def choose(family, asked, *arguments):
        return real(family, asked, *arguments) if asked == "reference" else text

    monkeypatch.setattr(backends, "choose", choose)
