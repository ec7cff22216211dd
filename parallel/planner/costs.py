"""The time of a step, estimated from bandwidths and links. docs/planning.md states the model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from models.offload.residency import Item
from parallel.mapping import Mapping
from parallel.planner.cluster import Link, Seat, Speed
from parallel.planner.footprint import Footprint

_REACHED = 0.6  # of a card's datasheet figures
_A_LAYER = 40e-6  # seconds of small kernels
_DISK = 2e9  # bytes a second


@dataclass(frozen=True)
class Estimate:
    """Tokens a second."""

    decode: float  # of one sequence
    batch: float  # of as many sequences as run together
    prefill: float  # of a long prompt

    @property
    def merit(self) -> float:
        return self.decode * self.batch


def estimate(mapping: Mapping, seats: Sequence[Seat], stages: Sequence[Footprint]) -> Estimate:
    """`stages` are the first rank of each stage of the first replica, which holds the largest shard."""
    job, groups = stages[0].job, mapping.tp_groups[: mapping.pp_size]
    context = job.cache_tokens.wanted // 2  # on average

    def times(tokens: float, sequences: float) -> list[float]:
        result = []
        for group, footprint in zip(groups, stages, strict=True):
            members, hidden = seats[group.start : group.stop], 4 * tokens * footprint.stage.width
            seconds = max(_compute(footprint, seat, tokens, sequences, context) for seat in set(members))
            if (size := len(members)) > 1:
                link = members[0].link_to(members[-1])
                seconds += (
                    2 * len(footprint.stage.layers) * _sent(link, 2 * hidden * (size - 1) / size, 2 * math.log2(size))
                )
            if (receiver := mapping.next(group.start)) is not None:
                seconds += _sent(members[0].link_to(seats[receiver]), hidden, 1)
            result.append(seconds)
        return result

    held = min(footprint.cache_bytes // max(1, footprint.kv_bytes_per_token) for footprint in stages)
    sequences = max(1, min(job.max_seqs, held // max(1, context)))
    steps = min(sequences, mapping.pp_size)
    together = times(sequences / steps, sequences / steps)
    batch = sequences / max(sum(together), steps * max(together))
    prefill = job.max_batch_tokens / max(times(job.max_batch_tokens, 1))
    return Estimate(1 / sum(times(1, 1)), mapping.dp_size * batch, mapping.dp_size * prefill)


def _sent(link: Link, size: float, hops: float) -> float:
    return hops * link.latency / 1e6 + size / link.bandwidth / 1e9


def _compute(footprint: Footprint, seat: Seat, tokens: float, sequences: float, context: int) -> float:
    reached = 1 if seat.room.device is None else _REACHED
    device = Speed(reached * seat.device.bandwidth, reached * seat.device.rate)
    seconds = (
        _A_LAYER * len(footprint.stage.layers) + sequences * context * footprint.kv_bytes_per_token / device.bandwidth
    )
    copying = 0.0
    for item in footprint.residency.items:
        count, away = sequences if item.at_end else tokens, footprint.residency.away.get(item)
        read = item.nbytes * (1 - (1 - item.matrix.usage) ** count)
        streams = away is not None and away.streams(count, decode=tokens == sequences)
        seconds += _product(item, count, read, device if away is None or streams else seat.host)
        copying += read / _DISK if away is not None and away.paged else read / seat.copy_rate if streams else 0
    return max(seconds, copying)


def _product(item: Item, tokens: float, read: float, speed: Speed) -> float:
    operations = 2 * tokens * item.matrix.usage * math.prod(map(len, item.matrix.slice.ranges))
    return max(read / speed.bandwidth, operations / speed.rate)
