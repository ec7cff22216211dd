from collections import deque

import pytest


class Reluctant:
    """A copy stream at its worst: it spoils a destination at once, and fills it only when that is waited for."""

    def __init__(self, device):
        self.queue = deque()

    def start(self, copies):
        for destination, _ in copies:
            destination.fill_(0xFF)
        self.queue.append(copies)

        def wait():
            while any(queued is copies for queued in self.queue):
                for destination, source in self.queue.popleft():
                    destination.copy_(source)

        return wait

    def close(self):
        pass


@pytest.fixture
def reluctant(monkeypatch):
    monkeypatch.setattr("models.offload.loading.copy_stream", Reluctant)
