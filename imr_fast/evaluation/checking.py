# TEMPORARY
from typing import Any

from imr_fast.evaluation.preflight import (  # noqa: F401
    Compatible,
    check_targets,
    overlap_note,
    unused_identifiers,
)


def unscored_examples(data: Any, task: Any) -> set[int]:
    is_scored = check_targets(Compatible(data, task, [], None, True)).is_scored
    return set((~is_scored).nonzero()[0].tolist())
