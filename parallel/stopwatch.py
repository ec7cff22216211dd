"""Time spent computing. A card runs behind the host, so there it is read from events, without waiting for them."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_SPANS_KEPT = 1024


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.spans: deque[tuple[float, float]] = deque(maxlen=_SPANS_KEPT)  # the host's clock around the latest steps
        self._on_card = device.type == "cuda"
        self._events: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()
        self._seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        start, first = time.time(), _event() if self._on_card else None
        yield
        self.spans.append((start, time.time()))
        if first is None:
            self._seconds += self.spans[-1][1] - start
        else:
            self._events.append((first, _event()))
            self._add_finished()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Around a collective. On a card it only joins the queue, and its time stays part of the step's."""
        start = time.time()
        yield
        if not self._on_card:
            self._seconds -= time.time() - start

    def seconds(self) -> float:
        if self._events:
            self._events[-1][1].synchronize()
            self._add_finished()
        return self._seconds

    def _add_finished(self) -> None:
        while self._events and self._events[0][1].query():
            first, last = self._events.popleft()
            self._seconds += first.elapsed_time(last) / 1000


def _event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
