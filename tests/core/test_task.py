import pytest
import torch

import imr_fast
from imr_fast.core.task import targets_are_classes


def with_own_loss(predict=None):
    methods = {"loss": lambda self, logits, target, x: logits}
    if predict is not None:
        methods["predict"] = lambda self, logits, x: predict(logits)
    return type("Own", (imr_fast.Task,), methods)()


@pytest.mark.parametrize(
    ("task", "width", "expected"),
    [
        (imr_fast.Task(), 3, True),
        (with_own_loss(), 3, True),  # such as a focal loss
        (with_own_loss(lambda logits: (logits[:, 0] > 0).long()), 1, True),
        (with_own_loss(), 1, False),
        (with_own_loss(lambda logits: logits[:, 0]), 3, False),
        (with_own_loss(lambda logits: logits[:, 0].sign().long()), 1, False),
        (with_own_loss(lambda logits: (logits[:, 0] / 10).round().long()), 1, False),
    ],
)
def test_only_classes_use_negative_as_not_scored(task, width, expected):
    assert targets_are_classes(task, torch.rand(2, width), None) == expected
