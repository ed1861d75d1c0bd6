from imr_fast.checkpoints.locate import locate  # noqa: F401  # TEMPORARY
