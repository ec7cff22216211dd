"""The one thread that steps an engine, for the calls of any number of others.

Signals are handled on the main thread, so Ctrl-C never lands inside a step, which the other ranks could not take back.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, TypeVar

from models.errors import UserError

T = TypeVar("T")
Steps = Generator[None, None, T]  # yields whenever it needs a step, and returns its result

_LOOK_S = 0.2  # not every way to interrupt a thread ends its wait for a lock


def own_thread_count() -> int:
    """Pins this thread's count of torch threads. Until a thread first asks, it follows the last one that any set."""
    import torch  # late, as `import ggufrun` loads no numerical library

    return torch.get_num_threads()


def _binding(on_gpu: bool) -> Callable[[], None]:
    """A function that gives its caller this thread's GPU and count of torch threads, which are thread-local."""
    import torch

    threads, gpu = own_thread_count(), torch.cuda.current_device() if on_gpu else None

    def bind() -> None:
        if own_thread_count() != threads:
            torch.set_num_threads(threads)
        if gpu is not None:
            torch.cuda.set_device(gpu)

    return bind


@dataclass(eq=False)
class _Call:
    steps: Steps[Any]
    alone: bool
    future: Future[Any] = field(default_factory=Future)

    @property
    def waits_for_others(self) -> bool:
        return self.alone and not self.future.cancelled()


class EngineThread:
    """Calls start in the order in which they come. Make it in the thread that loaded the model."""

    def __init__(self, step: Callable[[], object], on_gpu: bool) -> None:
        self._step: Callable[[], object] | None = step  # None once it has stopped
        self._inbox: SimpleQueue[_Call] = SimpleQueue()  # which signal handlers and the garbage collector may use
        self._thread = threading.Thread(target=self._serve, args=[_binding(on_gpu)], name="ggufrun engine", daemon=True)
        self._stopped: Future[None] = Future()
        self._thread.start()

    def submit(self, steps: Steps[T], alone: bool = False) -> Future[T]:
        """Cancelling the future closes `steps`. A call that runs `alone` waits for those before it to end."""
        self._inbox.put(call := _Call(steps, alone))
        if self._step is None or not self._thread.is_alive():  # as after a fork
            _settle(call.future.set_exception, closed())
        return call.future

    def run(self, steps: Steps[T], alone: bool = False) -> T:
        """An exception in the waiting thread, such as Ctrl-C's, cancels the call."""
        if threading.current_thread() is self._thread:
            raise UserError("The engine was called from inside one of its own calls. Call it once that has returned.")
        future = self.submit(steps, alone)
        try:
            self._wait(future)
            return future.result()
        finally:
            future.cancel()

    async def arun(self, steps: Steps[T]) -> T:
        """Cancelling the task cancels the call."""
        return await asyncio.wrap_future(self.submit(steps))

    def stop(self, last: Callable[[], object]) -> None:
        """Waits for the calls so far, runs `last` and ends the thread. `last` runs even if this wait is interrupted."""

        def end() -> None:
            self._step = None
            last()

        future = self.submit(at_once(end), alone=True)
        if threading.current_thread() is not self._thread:
            self._wait(self._stopped)
            if (error := future.exception()) is not None and not isinstance(error, _Closed):
                raise error

    def _wait(self, future: Future[Any]) -> None:
        while not future.done() and self._thread.is_alive():
            with suppress(TimeoutError):
                future.exception(_LOOK_S)

    def _serve(self, bind: Callable[[], None]) -> None:
        waiting: deque[_Call] = deque()
        running: list[_Call] = []
        try:
            bind()
            while self._step is not None:
                self._turn(waiting, running)
        finally:
            self._step = None
            self._receive(waiting, at_least=0)
            for call in (*running, *waiting):
                _settle(call.future.set_exception, closed())
            self._stopped.set_result(None)

    def _receive(self, waiting: deque[_Call], at_least: int) -> None:
        waiting.extend(self._inbox.get() for _ in range(max(at_least, self._inbox.qsize())))

    def _turn(self, waiting: deque[_Call], running: list[_Call]) -> None:
        self._receive(waiting, at_least=int(not (waiting or running)))
        running[:] = filter(_advance, running)
        while waiting and self._step is not None and not (running and waiting[0].waits_for_others):
            if _advance(call := waiting.popleft()):
                running.append(call)
        if running and self._step is not None:
            try:
                self._step()
            except BaseException as error:
                running[:] = [call for call in running if _advance(call, error)]


class _Closed(UserError):
    pass


def closed() -> UserError:
    return _Closed("This engine is closed. Make a new one.")


def at_once(action: Callable[[], T]) -> Steps[T]:
    """A call that needs no step."""
    yield from ()
    return action()


def _advance(call: _Call, error: BaseException | None = None) -> bool:
    """Resumes a call, or throws `error` into it. Returns whether it needs another step."""
    try:
        if call.future.cancelled():
            call.steps.close()
            return False
        call.steps.send(None) if error is None else call.steps.throw(error)
        return True
    except StopIteration as end:
        _settle(call.future.set_result, end.value)
    except BaseException as failure:
        _settle(call.future.set_exception, failure)
    return False


def _settle(setter: Callable[[Any], None], outcome: Any) -> None:
    with suppress(InvalidStateError):  # it was cancelled meanwhile
        setter(outcome)
