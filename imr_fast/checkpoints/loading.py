from imr_fast.checkpoints.load import adam_moments, load, training_record  # noqa: F401  # TEMPORARY
