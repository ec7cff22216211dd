"""Recording on a card: CUDA graphs that share one memory pool."""

from collections.abc import Callable

import torch
from torch import Tensor

from models.kernels.interface import RecordingFailed

LADDER = (1, 2, 4, *range(8, 65, 8), *range(96, 257, 32))


class Graphs:
    """Sharing a pool is safe because one graph runs at a time, and its result is copied before the next does."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph = torch.cuda.CUDAGraph()
        try:
            # The outer context puts the stream back, which a capture that fails does not.
            # "thread_local" lets NCCL's watchdog thread go on asking about its events.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"),
            ):
                out = step()
        except RuntimeError as error:
            # Ending a spoilt capture raises too, and says less than what spoilt it.
            raise RecordingFailed(str(error.__context__ or error).partition("\n")[0]) from error

        def replay() -> Tensor:
            graph.replay()
            return out

        return replay
