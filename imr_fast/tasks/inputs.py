# TEMPORARY
# ruff: noqa
from imr_fast.tasks import sources


def is_puzzle_file(source):
    path = None if sources.as_name(source) else sources.place_of(source)
    return bool(path) and path.is_file() and path.suffix.lower() not in (".npy", ".npz")


def load_inputs(source, split, limit, tokens):
    return sources.read_inputs(source, object(), split, limit).data
