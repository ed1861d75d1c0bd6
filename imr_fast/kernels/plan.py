"""TEMPORARY."""


# ruff: noqa
# type: ignore
def backend_of(plan):
    return str(plan).partition(" ")[0]
