"""What a rank records. The ranks of a stage must agree on that, since they sum padded batches."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from models.batch import Batch, Chunk
from models.ladder import Ladder, covering, doubling, prompt_shapes
from models.ops.interface import Kernels
from models.stage import Stage
from models.state.paged import PAGE
from parallel.job import Job


def ladder_for(job: Job, stage: Stage, kernels: Kernels, pages: int, prompts: bool) -> Ladder:
    most = min(job.max_seqs, job.max_batch_tokens)
    decode, head = covering(kernels.recorded_sizes, most), list[int]()
    # An offloaded head is streamed or not as each step decides, and an adapted one takes its rows in groups.
    if stage.head is not None and job.most_recorded is None and not stage.head_is_adapted:
        limit = stage.head.rows_at_once(torch.device(job.device))
        head = doubling(most, limit) if kernels.records_ahead else [size for size in decode if size <= limit]
    return Ladder(decode, prompt_shapes(min(job.step_tokens, pages * PAGE), decode[-1]) if prompts else (), head)


@torch.inference_mode()
def reads_chunks(stage: Stage, kernels: Kernels, cache_dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a step with a prompt looks at its chunks on the host. A recording cannot follow what it does then."""
    batch = Batch.of([Chunk([0] * 3, 0, [0]), Chunk([0] * 2, 0, [1])], device)
    chunks, cache = _NotingReads(batch.source), stage.allocate_cache(2, cache_dtype, device, zeroed=True)
    hidden = torch.zeros(batch.n_tokens, stage.width, device=device)
    rows = None if stage.head is None else [batch.n_tokens - 1]
    stage(hidden, replace(batch, source=chunks), cache, kernels, lambda _: None, rows)
    return chunks.were_read


class _NotingReads(Sequence[Chunk]):
    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self._chunks, self.were_read = chunks, False

    def __len__(self) -> int:
        self.were_read = True
        return len(self._chunks)

    def __getitem__(self, index: Any) -> Any:
        self.were_read = True
        return self._chunks[index]
