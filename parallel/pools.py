"""The pages or state slots of each KV cache group. They follow from the first group's pages, and grow with them."""

from collections.abc import Sequence

from models.state.groups import StateGroup
from models.state.paged import PAGE, pages_for
from parallel.job import Job

_TYPICAL_SEQUENCE = 512  # tokens; a cache that holds only a few such needs the fixed state of only a few sequences
_FEWEST_SEQUENCES = 4
_IDLE_CHECKPOINTS = 4  # at least


def request_slots(job: Job, groups: Sequence[StateGroup], pages: int) -> int:
    """The most sequences that run at once."""
    if not any(group.recurrent for group in groups):
        return job.max_seqs
    return min(job.max_seqs, max(_FEWEST_SEQUENCES, pages * PAGE // min(job.context, _TYPICAL_SEQUENCE)))


def pool_sizes(job: Job, groups: Sequence[StateGroup], pages: int) -> list[int]:
    """The pages or slots of each group. A rank allocates one more of each, for the rows that pad a recorded step."""
    sequences = request_slots(job, groups, pages)
    checkpoints = max(_IDLE_CHECKPOINTS, sequences // 2)

    def size(group: StateGroup) -> int:
        if group.recurrent:  # a sequence holds its state, and that of its latest page boundary
            return 2 * sequences + checkpoints + job.draft_rows
        if group.window is None:
            return pages
        under_way = pages_for(job.step_tokens) + pages_for(job.draft_rows)
        return min(pages, (sequences + checkpoints) * (pages_for(group.window) + 2) + under_way)

    return list(map(size, groups))


def pool_bytes(job: Job, groups: Sequence[StateGroup], pages: int, unit_bytes: Sequence[int]) -> int:
    """All the pools' bytes, with the padding rows' share. `unit_bytes` is `Stage.state_bytes`."""
    return sum((size + 1) * each for size, each in zip(pool_sizes(job, groups, pages), unit_bytes, strict=True))
