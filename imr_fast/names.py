"""Names of the form package.module:name, for the user's own code."""

import pkgutil
from typing import Any

from imr_fast.errors import InputError


def name_of(thing: object) -> str:
    """Return the name of the thing's class, as package.module:name."""
    return f"{type(thing).__module__}:{type(thing).__qualname__}"


def is_code(name: object) -> bool:
    """Tell whether a setting names code, and not a built-in model or task."""
    return isinstance(name, str) and ":" in name


def build(name: str, kind: type) -> Any:
    """Return the `kind` that is named, or else what the named class or function returns.

    This imports code, so the name must come from the call or the command line, never from a file.
    """
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{name}: cannot be imported as package.module:name ({error})") from error
    if not isinstance(found, kind) and callable(found):
        try:
            found = found()
        except TypeError as error:
            raise InputError(f"{name}: cannot be called without arguments ({error})") from error
    if not isinstance(found, kind):
        raise InputError(f"{name}: gives a {type(found).__name__}, and not a {kind.__name__}")
    return found
