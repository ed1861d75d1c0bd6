"""The kernels of one rollout, as text: operators take it, and checkpoints store it.

A plan is a backend's name, and then `operation=variant/tiles` for any number of operations.
"""

from collections.abc import Mapping

from imr_fast.errors import BackendError
from imr_fast.kernels.variants import Choice, Operation, Tiles


def write(backend: str, choices: Mapping[str, Choice]) -> str:
    return " ".join([backend, *(f"{name}={choice}" for name, choice in choices.items())])


def backend_of(plan: str) -> str:
    return plan.partition(" ")[0]


def named(plan: str, operation: Operation) -> Choice | None:
    for word in plan.split()[1:]:
        name, _, choice = word.partition("=")
        if name == operation.name:
            variant, _, tiles = choice.partition("/")
            numbers = tiles.split(".") if tiles else []
            if len(numbers) > len(Tiles._fields) or not all([n.isdigit() for n in numbers]):  # noqa: C419
                raise BackendError(f"backend: the tiles in {word!r} cannot be read")
            return Choice(operation.variant(variant), Tiles(*[int(n) for n in numbers]))
    return None


def choice(plan: str, operation: Operation) -> Choice:
    found = named(plan, operation)
    return operation.reference if found is None else found
