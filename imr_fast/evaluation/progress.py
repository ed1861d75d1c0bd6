from imr_fast.evaluation.resume import stored_dtype  # noqa: F401  # TEMPORARY
