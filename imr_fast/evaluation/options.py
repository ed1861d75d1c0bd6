from imr_fast.evaluation.job import Options  # noqa: F401  # TEMPORARY
