from imr_fast.checkpoints.weights import fill  # noqa: F401  # TEMPORARY
