"""The settings of one loaded model, as every rank gets them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from models.offload.rules import Rule
from parallel.budget import MemoryBudget
from parallel.mapping import Mapping


class CacheTokens(NamedTuple):
    """Sizes of the KV cache, in tokens."""

    least: int  # that will do
    wanted: int
    most: int  # that can be used


@dataclass(frozen=True)
class Job:
    """What every rank needs to know in order to load. Rank 0 sends it to the others."""

    model: str  # as the user gave it
    path: Path  # where rank 0 found it
    overrides: dict[str, Any]
    mapping: Mapping
    device: str
    threads: int | None
    dtype: str
    kernels: str
    max_batch_tokens: int
    max_seqs: int  # request slots and rows of a decode step; with drafts it can exceed engine.max_seqs
    context: int  # at most; the cache may turn out to hold less
    cache_tokens: CacheTokens
    rules: tuple[Rule, ...] = ()
    budgets: tuple[MemoryBudget, ...] = ()  # of each rank
    most_recorded: int | None = None  # sequences in a decode step
    adapters: tuple[Path, ...] = ()  # in the order of `Chunk.adapter`
    cache_type: str = "auto"
    cache_key: str = "engine.context"  # the one that sets `cache_tokens`, for messages
    most_running: int | None = None  # engine.max_seqs
    draft_rows: int = 0  # the most drafted tokens in a step
    mtp: bool = False  # the last stage drafts, with the prediction block
    share_gpus: bool = False
    all_reduce: str = "auto"
    repack: bool = True
    measure: bool = False  # each device's bandwidth and matmul rate

    @property
    def step_tokens(self) -> int:
        """The most tokens that a step can have."""
        return min(self.max_batch_tokens, self.context * self.max_seqs)

    def cache_dtype(self, floats: torch.dtype) -> torch.dtype:
        return torch.int8 if self.cache_type == "int8" else floats
