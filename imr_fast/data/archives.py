"""The .npz files of any task: `inputs`, and `targets` where there are labels."""

from pathlib import Path

import numpy as np

from imr_fast.data.dataset import Part
from imr_fast.data.memory import from_arrays
from imr_fast.errors import InputError, naming


def unlabelled(count: int) -> np.ndarray:
    return np.zeros(count, np.int8)


def read_npz(path: Path, needs_targets: bool = True) -> Part:
    """Arrays called inputs.NAME make a dict of inputs. `x` and `y` serve as the names too."""
    try:
        with np.load(path) as file:
            arrays = dict(file)
    except Exception as error:  # a damaged archive can raise nearly anything
        raise InputError(f"{path}: cannot be read as a .npz of numbers ({error})") from error
    several = {name[7:]: array for name, array in arrays.items() if name.startswith("inputs.")}
    inputs, targets = arrays.get("inputs", arrays.get("x")), arrays.get("targets", arrays.get("y"))
    if (inputs is None and not several) or (needs_targets and targets is None):
        wanted = "`inputs` and `targets`" if needs_targets else "`inputs`"
        raise InputError(f"{path}: needs {wanted}, and holds {', '.join(arrays) or 'nothing'}")
    if not needs_targets:
        first = np.asarray([*several.values(), inputs][0])
        targets = unlabelled(len(first) if first.ndim else 0)
    with naming(path):
        return from_arrays(several or inputs, targets)
