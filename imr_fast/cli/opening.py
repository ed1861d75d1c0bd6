from imr_fast.cli.loading import find_code_here, overrides_in  # noqa: F401  # TEMPORARY
