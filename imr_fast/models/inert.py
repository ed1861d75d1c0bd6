"""What takes the place of the objects that a pickled checkpoint names."""

from typing import Any


class Inert:
    """Stands in for any class or function. It keeps its pickled state and does nothing."""

    state: Any = None

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _ignore(self, *_: Any) -> None:
        pass

    __setitem__ = __call__ = append = extend = add = _ignore


def unwrap(value: Any) -> Any:
    """The content of one OmegaConf node; any other value as it is."""
    if isinstance(value, Inert) and isinstance(value.state, dict):
        return value.state.get("_content", value.state.get("_val", value))
    return value
