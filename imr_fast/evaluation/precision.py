# TEMPORARY
from imr_fast.evaluation.job import RERUN_BACKEND, can_rerun, compute_in, in_float32  # noqa: F401
