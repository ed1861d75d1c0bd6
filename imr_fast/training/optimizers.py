from imr_fast.training.optim import AdamATan2  # noqa: F401  # TEMPORARY
