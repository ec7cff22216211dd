"""How the rest of rank 0 hears that the job is lost."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_listeners: list[Callable[[str], None]] = []


@contextmanager
def on_rank_lost(listener: Callable[[str], None]) -> Iterator[None]:
    """`listener` gets the message, on another thread, even while the ranks are idle. It must not block."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def sound(message: str) -> None:
    for listener in list(_listeners):
        with suppress(Exception):  # the job must end all the same
            listener(message)
