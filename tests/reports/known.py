"""Reports whose results are known beforehand."""

import torch

import imr_fast

EXAMPLES = 100


def evaluation(solved, last=None, **options):
    """Evaluate a model whose mean solves these of 100 examples, and its last state those."""
    logits = torch.zeros(EXAMPLES, 2, 2)  # by example, depth and class. Class 1 is right
    logits[:, :, 0] = 1
    logits[list(solved), 0, 1] = 9
    logits[list(solved if last is None else last), 1, 1] = 1.5
    table = torch.nn.Embedding.from_pretrained(logits.flatten(1))
    model = imr_fast.ImR(
        lambda state, x: state.roll(2, -1),
        lambda state: state[:, 2:],
        encode=lambda x: table(x[:, 0]),
        start=lambda x: x,
        depth=2,
        grad_steps=2,
    )
    data = torch.arange(EXAMPLES)[:, None], torch.ones(EXAMPLES, dtype=torch.int64)
    return imr_fast.run_evaluation(model, data, **{"depth": 2, "pictures": False, **options})


def rows_of(comparison, title):
    (table,) = [table for table in comparison.tables if table.title.startswith(title)]
    return table.rows
