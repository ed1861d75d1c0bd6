"""The errors that a user can put right. Commands print them without a traceback."""

import contextlib
import difflib
import numbers
from collections.abc import Iterable, Iterator


class InputError(ValueError):
    """An argument, a setting or a file is wrong."""


class BackendError(RuntimeError):
    """The backend that was asked for cannot run here."""


class DivergedError(RuntimeError):
    """Training reached a NaN or an infinity."""


@contextlib.contextmanager
def naming(place: object) -> Iterator[None]:
    """Put a file's name, or a place in it, in front of the errors about its content."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error


def check_known(given: Iterable[object], known: Iterable[str], complaint: str) -> None:
    """Refuse a name that is not known, and suggest the nearest."""
    names = list(known)
    for name in given:
        if name not in names:
            close = difflib.get_close_matches(str(name), names, 1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise InputError(f"{complaint} {name!r}{hint}")


def check_count(name: str, value: object, least: int, most: int | None = None) -> None:
    """Refuse anything but a whole number from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"{name} must be a whole number, not {value!r}")
    if int(value) < least or (most is not None and int(value) > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most:,}"
        raise InputError(f"{name} must be {bounds}, not {value}")


def check_number(name: str, value: object, least: float = 0, most: float = 1e30) -> None:
    """Refuse anything but a finite number from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputError(f"{name} must be a number, not {value!r}")
    if not least <= float(value) <= most:
        bounds = f"finite and at least {least}" if most == 1e30 else f"from {least} to {most}"
        raise InputError(f"{name} must be {bounds}, not {value}")
