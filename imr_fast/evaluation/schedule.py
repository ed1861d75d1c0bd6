# TEMPORARY
from imr_fast.evaluation.loop import batch_size  # noqa: F401
from imr_fast.evaluation.loop import even_batches as evened  # noqa: F401
