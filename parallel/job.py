from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from models.offload.rules import Rule
from parallel.mapping import Mapping
from parallel.room import Room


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
    max_seqs: int
    context: int  # at most; the cache may turn out to hold less
    cache_tokens: tuple[int, int, int]  # the least that will do, what is wanted, and the most that can be used
    rules: tuple[Rule, ...] = ()
    rooms: tuple[Room, ...] = ()  # of each rank
    most_recorded: int | None = None  # sequences in a decode step
    adapters: tuple[Path, ...] = ()  # in the order of `Chunk.adapter`
    cache_type: str = "auto"

    def to_json(self) -> Any:
        return TypeAdapter(Job).dump_python(self, mode="json")

    @staticmethod
    def from_json(data: Any) -> "Job":
        return TypeAdapter(Job).validate_python(data)
