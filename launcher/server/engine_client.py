"""Between the event loop, which reads and writes HTTP, and the one thread that steps the engine.

That thread never waits for a client. It notes after each step how far a request has come, and the event loop reads the
generations' lists, which only grow, up to there. So a slow reader holds no page, and no backlog builds up for it.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

from launcher.engine.loop import Loop
from launcher.engine.sequences import Generation, Sequence
from launcher.requests.answer import Progress
from launcher.server.errors import ApiError
from launcher.server.metrics import Metrics

_TICK_S = 0.2  # how soon an idle engine sees that it is to stop


class OpenRequest:
    """One request's sequences. `size` is how many places it takes in the queue."""

    def __init__(self, size: int, stream: bool) -> None:
        self.size, self.stream, self.arrived = size, stream, time.perf_counter()
        self.sequences: list[Sequence] = []
        self.progress = [Progress()]  # one for each sequence, once they are known
        self.first_token_at: float | None = None
        self.error: ApiError | None = None
        self.changed, self.event_loop = asyncio.Event(), asyncio.get_running_loop()

    @property
    def generated_tokens(self) -> int:
        return sum(each.tokens for each in self.progress)

    @property
    def done(self) -> bool:
        return self.error is not None or all(each.finished for each in self.progress)


class EngineClient:
    """The server's queue of requests: it admits them, hands them to the engine, and wakes their handlers."""

    def __init__(self, metrics: Metrics) -> None:
        self.capacity = 0  # sequences, running and waiting
        self._metrics = metrics
        self._open: set[OpenRequest] = set()  # the event loop's
        self._running: set[OpenRequest] = set()  # the engine's
        self._inbox: SimpleQueue[tuple[Callable[[Loop, OpenRequest], None], OpenRequest]] = SimpleQueue()
        self._refusal: str | None = None
        metrics.open_requests.set_function(lambda: len(self._open))

    # On the event loop.

    def check(self) -> None:
        if self._refusal is not None:
            raise ApiError(503, self._refusal)

    @contextmanager
    def admit(self, size: int, stream: bool) -> Iterator[OpenRequest]:
        """A place in the queue. Leaving the block frees all that the request holds."""
        if sum(request.size for request in self._open) >= self.capacity:
            raise ApiError(429, "The server's queue is full. Try again shortly.", code="rate_limit_exceeded")
        self._open.add(request := OpenRequest(size, stream))
        try:
            self.check()  # only now, so that `close` cannot miss the request
            yield request
        finally:
            self._open.remove(request)
            self._inbox.put((self._remove, request))

    def submit(self, request: OpenRequest, sequences: Iterable[Sequence]) -> None:
        request.sequences = list(sequences)
        request.progress = [Progress()] * len(request.sequences)
        self._inbox.put((self._add, request))

    # On any thread.

    def drain(self) -> None:
        self._refusal = self._refusal or "The server is shutting down."

    def close(self, message: str) -> None:
        """Refuses new requests, and fails the unfinished ones with a 503."""
        self._refusal = self._refusal or message
        unfinished = [request for request in list(self._open) if not request.done]
        for request in unfinished:
            request.error = ApiError(503, message)
        _wake(unfinished)

    # On the engine's thread.

    @property
    def drained(self) -> bool:
        return self._refusal is not None and all(request.done for request in list(self._open))

    def turn(self, loop: Loop) -> None:
        """Applies the queued additions and removals, waiting briefly for one if idle, and runs one step."""
        with suppress(Empty):
            action, request = self._inbox.get(block=not loop.busy, timeout=_TICK_S)
            action(loop, request)
        for _ in range(self._inbox.qsize()):
            action, request = self._inbox.get()
            action(loop, request)
        if loop.busy:
            loop.step()
        else:
            loop.idle()
        changed = [request for request in list(self._running) if self._update(loop, request)]
        _wake([request for request in changed if request.stream or request.done])

    def _add(self, loop: Loop, request: OpenRequest) -> None:
        self._running.add(request)
        self._metrics.prompt_tokens.inc(sum(len(sequence.prompt_ids) for sequence in request.sequences))
        for sequence in request.sequences:
            loop.add(sequence, request.stream, request=request)

    def _remove(self, loop: Loop, request: OpenRequest) -> None:
        if request in self._running:
            self._running.remove(request)
            for sequence in request.sequences:
                loop.remove(sequence)

    def _update(self, loop: Loop, request: OpenRequest) -> bool:
        """Records the request's progress and errors after a step. Returns whether anything changed."""
        progress = list(map(Progress.of, request.sequences))
        if progress == request.progress:
            return False
        generated = sum(each.tokens for each in progress)
        self._metrics.generated_tokens.inc(generated - request.generated_tokens)
        if generated and request.first_token_at is None:
            request.first_token_at = time.perf_counter()
            self._metrics.first_token.observe(request.first_token_at - request.arrived)
        for sequence in request.sequences:
            if sequence.error:  # clients try again after a 500
                request.error = ApiError(
                    400 if isinstance(sequence, Generation) and sequence.dead_end else 500, sequence.error
                )
        request.progress = progress
        if request.done:
            self._remove(loop, request)
        return True


def _wake(requests: list[OpenRequest]) -> None:
    def wake() -> None:
        for request in requests:
            request.changed.set()

    if requests:
        requests[0].event_loop.call_soon_threadsafe(wake)
