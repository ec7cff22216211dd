"""A worker's side of looking inside a run."""

import time
import zlib
from typing import NamedTuple

from parallel.comm.calls import remote
from parallel.verify.judge import Comparison, Judge
from parallel.verify.observe import Seen, observe, to_json
from parallel.worker.worker import Worker


class Observed(NamedTuple):
    dtypes: list[str]  # of activations, and of the cache
    # Checksums of hidden states:
    received: int | None
    passed_on: int


class Inspector:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._rank = worker, worker.place.rank
        self._dtypes = [str(dtype).removeprefix("torch.") for dtype in (worker.model.dtype, worker.model.cache_dtype)]
        self._seen: dict[int, Seen] = {}

    @remote
    def clock(self) -> float:
        return time.time()

    @remote
    def keep_marks(self, most: int) -> None:
        self._worker.stopwatch.keep_marks(most)

    @remote
    def marks(self) -> list[tuple[float, str]]:
        return self._worker.stopwatch.marks()

    @remote
    def observe(self, tokens: list[int]) -> Observed:
        self._seen = observe(self._worker, tokens)
        first, last = self._seen[min(self._seen)], self._seen[max(self._seen)]
        received = zlib.crc32(first["input"].numpy().data) if "input" in first else None
        return Observed(self._dtypes, received, zlib.crc32(last["passed on"].numpy().data))

    @remote
    def seen(self, layer: int, ranks: list[int]) -> str | None:
        return to_json(self._seen[layer]) if self._rank in ranks else None

    @remote
    def judge(self, layer: int, ranks: list[int], tokens: list[int]) -> list[Comparison]:
        """Compares a layer on this rank, because rank 0's host does not have its file."""
        if self._rank not in ranks:
            return []
        judge = Judge(self._worker.job, self._worker.family, tokens, *self._dtypes)
        return judge.compare(layer, {self._rank: self._seen[layer]})
