from types import SimpleNamespace

import torch

from parallel.machine import stopwatch


def test_a_cards_spans_are_when_it_ran_them_and_not_when_they_were_queued(monkeypatch):
    times = iter([5.0, 7.0, 8.0, 8.5, 11.0])  # on the card's own clock

    class Event:
        def __init__(self):
            self.at, self.synchronize, self.query = next(times), lambda: None, lambda: True

        def elapsed_time(self, later):
            return (later.at - self.at) * 1000

    monkeypatch.setattr(stopwatch, "_event", Event)
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(time=lambda: 100.0))
    watch = stopwatch.Stopwatch(torch.device("cuda"))
    watch.keep_marks(10)
    for _ in range(2):
        with watch.running(), watch.paused():
            pass
    assert watch.marks() == [(100, "wait"), (102, "compute"), (103, "wait"), (103.5, "compute"), (106, "wait")]
    assert watch.seconds() == 3.5
