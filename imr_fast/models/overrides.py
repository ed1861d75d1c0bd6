from imr_fast.checkpoints.load import is_inline, overrides_of  # noqa: F401  # TEMPORARY
