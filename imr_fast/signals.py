"""Ctrl-C, SIGTERM and their relatives, as a request to stop at the next safe moment."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

# Schedulers warn with the first, and a lost terminal sends the second.
_FURTHER = [
    getattr(signal, name) for name in ("SIGUSR1", "SIGHUP", "SIGQUIT") if hasattr(signal, name)
]


def _is_free(number: int) -> bool:
    """Tell whether we may handle a signal: not if nohup ignores it, or the caller handles it."""
    handler = signal.getsignal(number)
    return handler == signal.SIG_DFL or isinstance(getattr(handler, "__self__", None), StopRequest)


class Interrupted(KeyboardInterrupt):
    """A stop by a signal, with the exit status that it calls for and advice on going on."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.status = 128 + number
        self.advice: str | None = None


class StopRequest:
    """Within this context a signal only sets `requested`. A second Ctrl-C raises."""

    def __init__(self) -> None:
        self._number: int | None = None
        self._at_once = False

    @property
    def requested(self) -> bool:
        return self._number is not None

    def interruption(self) -> Interrupted:
        return Interrupted(self._number or signal.SIGTERM)

    def _handle(self, number: int, _: Any) -> None:
        # torchrun passes on a signal that its workers have already had.
        insists = self.requested and number == signal.SIGINT and "LOCAL_RANK" not in os.environ
        self._number = number
        if self._at_once or insists:
            self._at_once = False  # so that the clean-up is not interrupted in turn
            raise self.interruption()

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """Let a signal raise at once, for work that can be dropped anywhere."""
        self._at_once = True
        try:
            if self.requested:
                raise self.interruption()
            yield
        finally:
            self._at_once = False

    def __enter__(self) -> Self:
        numbers = [signal.SIGINT, signal.SIGTERM, *filter(_is_free, _FURTHER)]
        if threading.current_thread() is not threading.main_thread():
            numbers = []  # only the main thread may set a handler
        self._handlers = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def advising(advice: str, folder: object) -> Iterator[None]:
    """Say how to go on after an interruption."""
    try:
        yield
    except Interrupted as interruption:
        interruption.advice = f"{advice} {folder}"
        raise
