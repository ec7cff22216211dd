"""Time spent computing. A GPU runs behind the host, so there it is read from events, without waiting for them."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle

import numpy as np
import torch

_PAUSES_KEPT = 4096  # between two marks


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._marks: deque[tuple[float, str]] = deque(maxlen=0)
        self._on_gpu = device.type == "cuda"
        self._events: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()
        self._anchor: tuple[torch.cuda.Event, float] | None = None  # a finished event, and its time on the host's clock
        self._seconds, self._activity = 0.0, "wait"
        # Where native collectives note their times: a count, then each one's start and end on the monotonic clock.
        self.pauses = torch.from_numpy(notes := np.zeros(1 + 2 * _PAUSES_KEPT))
        self._notes, self._marked = notes, 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._on_gpu:
            first = _event()
            yield
            self._events.append((first, _event()))
            self._add_finished()
        else:
            start = self._mark("compute")
            yield
            end = self._mark("wait")  # which takes the pauses off
            self._seconds += end - start

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Around a collective. On a GPU it only joins the queue, and its time stays part of the step's."""
        if self._on_gpu or self._activity != "compute":
            yield
        else:
            start = self._mark("all-reduce")
            yield
            self._seconds -= self._mark("compute") - start

    def seconds(self) -> float:
        self._catch_up()
        return self._seconds

    def keep_marks(self, most: int) -> None:
        """From now on, remember the latest `most` changes of activity."""
        self._catch_up()
        if self._on_gpu:
            (event := _event()).synchronize()
            self._anchor = event, time.time()
        self._marks = deque([(time.time(), "wait")], maxlen=most)

    def marks(self) -> list[tuple[float, str]]:
        """Clock times, each with the activity that began then."""
        self._catch_up()
        return list(self._marks)

    def _mark(self, activity: str) -> float:
        now = time.time()
        if count := int(self._notes[0]):
            self._notes[0] = 0
            self._take_pauses(self._notes[1 : 1 + 2 * count], now)
        self._activity, self._marked = activity, now
        self._marks.append((now, activity))
        return now

    def _take_pauses(self, times: np.ndarray, now: float) -> None:
        if self._activity == "compute":
            self._seconds -= float(times[1::2].sum() - times[::2].sum())
            if self._marks.maxlen:
                times = np.maximum(self._marked, times + (now - time.clock_gettime(time.CLOCK_MONOTONIC)))
                self._marks.extend(zip(times.tolist(), cycle(["all-reduce", "compute"]), strict=False))

    def _catch_up(self) -> None:
        if self._events:
            self._events[-1][1].synchronize()
            self._add_finished()

    def _add_finished(self) -> None:
        while self._events and self._events[0][1].query():
            first, last = self._events.popleft()
            self._seconds += (seconds := first.elapsed_time(last) / 1000)
            if self._anchor is not None:
                # From step to step, because an elapsed time is a float32 and a long one would be coarse.
                start = self._anchor[1] + self._anchor[0].elapsed_time(first) / 1000
                self._marks.extend([(start, "compute"), (start + seconds, "wait")])
                self._anchor = last, start + seconds


def _event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
