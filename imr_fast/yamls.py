from imr_fast.files import parse_yaml as parse  # noqa: F401  # TEMPORARY
