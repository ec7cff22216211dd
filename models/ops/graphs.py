"""Recording on a GPU: CUDA graphs that share one memory pool. Work that no graph can hold makes them piecewise."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from weakref import WeakSet

import torch
from torch import Tensor

from models.ops.interface import RecordingFailed
from models.ops.operation import Result

LADDER = (1, 2, 4, *range(8, 65, 8), *range(96, 257, 32))


class Graphs:
    """Sharing a pool is safe because one graph runs at a time, and its result is copied before the next does."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._alive: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._capture = ExitStack()
        self._segments: list[Callable[[], object]] = []  # of the step being captured: graphs, and the work between

    def capture(self, step: Callable[[], Result]) -> Callable[[], Result]:
        segments = self._segments
        try:
            # The first context puts the stream back, which a capture that fails does not.
            with torch.cuda.stream(torch.cuda.current_stream()), warnings.catch_warnings(), self._capture:
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # as between two cuts
                self._begin_graph()
                out = step()
        except RuntimeError as error:
            # Ending a spoilt capture raises too, and says less than what spoilt it.
            raise RecordingFailed(str(error.__context__ or error).partition("\n")[0]) from error
        finally:
            self._segments = []

        def replay() -> Result:
            for segment in segments:
                segment()
            return out

        return replay

    def outside(self, compute: Callable[[], Tensor], shape: tuple[int, ...]) -> Tensor:
        """During a capture, end the graph here, and have each replay run `compute` before the next graph."""
        if not self._segments:
            return compute()
        out = torch.empty(shape, device="cuda")
        self._capture.close()
        self._segments.append(lambda: out.copy_(compute()))
        self._begin_graph()
        return out

    def _begin_graph(self) -> None:
        if not self._alive:  # the allocator does not take back a pool whose last graph is gone
            self._pool = torch.cuda.graph_pool_handle()
        self._alive.add(graph := torch.cuda.CUDAGraph())
        self._segments.append(graph.replay)
        # "thread_local" lets NCCL's watchdog thread go on asking about its events.
        self._capture.enter_context(torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"))
