# TEMPORARY
from imr_fast.evaluation.preflight import Compatible as Fit  # noqa: F401
from imr_fast.evaluation.preflight import check_compatible as fit  # noqa: F401
from imr_fast.evaluation.preflight import (  # noqa: F401
    check_values,
    evaluating,
    try_out,
    with_prediction,
)
