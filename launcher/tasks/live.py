"""What the tasks that stay up and wait for their input share."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from launcher.settings import Config
from models.errors import UserError


def refuse_keys(config: Config, *keys: str) -> None:
    for key in keys:
        if getattr(config, key) is not None:
            raise UserError(f"task={config.task} takes no {key}=. Leave it out, or use task=generate.")


@contextmanager
def on_signal(number: signal.Signals, action: Callable[[], None]) -> Iterator[None]:
    """`action` should only set a flag: a step that is cut short leaves the ranks out of step."""
    before = signal.signal(number, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(number, before)


@contextmanager
def held_interrupt() -> Iterator[Callable[[], bool]]:
    """Gives a way to ask whether Ctrl-C was pressed. A second one does not wait to be asked for."""
    pressed = False

    def press() -> None:
        nonlocal pressed
        if pressed:
            raise KeyboardInterrupt
        pressed = True

    with on_signal(signal.SIGINT, press):
        yield lambda: pressed
