"""The copy stream: it fills a slot while the device computes from the other."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from models.weights.staging import Staging

Copies = Sequence[tuple[Tensor, Tensor]]  # destination and source


class CopyStream:
    """Copies run in the order in which they were started. On a CPU, a thread is all there is to it."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "ggufrun-copies")

    def start(self, copies: Copies) -> Callable[[], object]:
        """Starts copies that follow all the work so far. Call the result before anything reads the destinations."""
        return self._thread.submit(self._copy, copies).result

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _copy(self, copies: Copies) -> None:
        for destination, source in copies:
            np.copyto(destination.numpy(), source.numpy())  # torch's copy would start a second team of threads


class GpuCopyStream(CopyStream):
    """For a GPU: the thread copies the mapped file through pinned memory, on a CUDA stream of its own."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._stream, self._staging = torch.cuda.Stream(device), Staging(device)

    def start(self, copies: Copies) -> Callable[[], object]:
        queued = self._thread.submit(self._queue, copies, torch.cuda.current_stream().record_event())
        return lambda: torch.cuda.current_stream().wait_event(queued.result())

    def close(self) -> None:
        super().close()
        self._stream.synchronize()  # the allocator would hand on a slot that is still being written

    @torch.inference_mode()
    def _queue(self, copies: Copies, slot_is_free: torch.cuda.Event) -> torch.cuda.Event:
        torch.cuda.set_device(self._stream.device)  # each thread starts on GPU 0
        with torch.cuda.stream(self._stream):
            self._stream.wait_event(slot_is_free)
            for destination, source in copies:
                self._staging.copy(destination, source)
            return self._stream.record_event()


def copy_stream(device: torch.device) -> CopyStream:
    return GpuCopyStream(device) if device.type == "cuda" else CopyStream()
