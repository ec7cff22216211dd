"""The time of a step, estimated from bandwidths and links. docs/internals/planner.md states the model."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from parallel.machine.all_reduce import AllReducePolicy, Method
from parallel.mapping import Mapping
from parallel.planner.cluster import Link, NvLink, RankHardware, Speed
from parallel.planner.footprint import Footprint

REACHED = 0.6  # of a GPU's datasheet figures
# The types whose issue bound, by benchmarks/gpu/budgets.py, is below the bandwidth. They reach that much less.
ISSUE_BOUNDS = {
    **{"TQ1_0": 0.35, "IQ1_M": 0.65, "IQ2_XXS": 0.65, "IQ2_XS": 0.7, "Q1_0": 0.7},
    **{"IQ2_S": 0.75, "IQ3_XXS": 0.8, "IQ3_S": 0.8, "IQ1_S": 0.85, "Q3_K": 0.9},
}
A_LAYER = 40e-6  # seconds of small kernels
A_STEP, A_SEQUENCE = 0.5e-3, 2e-6  # seconds of rank 0's Python for each step, and for each sequence in it
A_CONVERSION = 2e-6  # seconds to launch one
DISK = 2e9  # bytes a second
_ENDLESS = 1 << 16  # tokens, in a step so long that only their arithmetic counts


@dataclass(frozen=True)
class Estimate:
    """Tokens a second."""

    decode: float  # of one sequence
    batch: float  # of as many sequences as run together
    prefill: float  # of a long prompt
    overhead: int  # tokens of a prompt that take as long as what any step costs, such as reading the weights
    sequences: int = 1  # behind `batch`, over all replicas

    @property
    def merit(self) -> float:
        """What mappings are ranked by: latency and throughput count alike."""
        return self.decode * self.batch


class Work(NamedTuple):
    """What the time of a step depends on."""

    tokens: float
    sequences: float
    rows: float  # of logits
    cached: float  # tokens that are read from the cache
    pairs: float  # of a token and one that it attends to

    @classmethod
    def even(cls, tokens: float, sequences: float, context: int) -> Self:
        return cls(tokens, sequences, sequences, sequences * context, tokens * context)


class StageCost:
    """A stage's times, in seconds. `footprint` is its largest shard's, and `shares` are its ranks' proportions."""

    def __init__(
        self,
        footprint: Footprint,
        members: Sequence[RankHardware],
        receiver: RankHardware | None,
        shares: Sequence[int],
    ) -> None:
        self._footprint, self._size = footprint, len(members)
        self._loads = {(rank, share / max(shares)) for rank, share in zip(members, shares, strict=True)}
        self._inner = members[0].link_to(members[-1])
        self._policy, self._bandwidth = AllReducePolicy(), min(rank.device.bandwidth for rank in members)
        if (job := footprint.job).device == "cuda" and not job.share_gpus and self._size > 1:
            nvlink, bfloat16 = isinstance(self._inner, NvLink), job.dtype in ("auto", "bfloat16")
            self._policy = AllReducePolicy.of(job.all_reduce, nvlink, bfloat16)
        self._onward = None if receiver is None else members[0].link_to(receiver)
        offloaded = footprint.residency.offloaded
        self._weights = Counter(
            (
                item.nbytes,
                math.prod(map(len, item.matrix.slice.ranges)),
                ISSUE_BOUNDS.get(item.matrix.slice.type.name, 1),
                item.matrix.usage,
                item.at_end,
                offloaded.get(item),
            )
            for item in footprint.residency.items
        )
        stage = footprint.stage
        self._mixing = stage.mixing_costs(footprint.cache_dtype)
        # Those of hidden states. A mixer's own all-reduces are small, or occur once in a model.
        self._all_reduces = sum(len(each.sums) for each in stage.blocks) - sum(len(m.inner_sums) for m in stage.mixers)

    def compute(self, work: Work) -> float:
        """The slowest rank's time for a step, with the all-reduces."""
        reducing = self._all_reduces * self.all_reduce(work.tokens)
        return max(load * self._on(rank, work) for rank, load in self._loads) + reducing

    def all_reduce(self, tokens: float) -> float:
        size, nbytes, converting = self._size, 4 * tokens * self._footprint.stage.summed_width, 0.0
        match self._policy.method(nbytes, may_round=True):
            case Method.ONE_SHOT:  # between two barriers
                return _sent(self._inner, nbytes * (size - 1), 2)
            case Method.BFLOAT16:
                nbytes, converting = nbytes / 2, 2 * (A_CONVERSION + 1.5 * nbytes / self._bandwidth)
        return converting + _sent(self._inner, 2 * nbytes * (size - 1) / size, 2 * math.log2(size))

    def handover(self, work: Work) -> float:
        return 0 if self._onward is None else _sent(self._onward, self._hidden(work), 1)

    def _hidden(self, work: Work) -> float:
        return 4 * work.tokens * self._footprint.stage.width

    def _on(self, rank: RankHardware, work: Work) -> float:
        footprint, reached = self._footprint, 1 if rank.budget.device is None else REACHED
        device = Speed(reached * rank.device.bandwidth, reached * rank.device.rate)
        seconds, copying = A_LAYER * len(footprint.stage.layers), 0.0
        for mixing, layers in self._mixing.items():
            seconds += layers * _bound(*mixing.of(work.tokens, work.sequences, work.cached, work.pairs), device)
        for (nbytes, values, bound, usage, at_end, offload), alike in self._weights.items():
            count = work.rows if at_end else work.tokens
            read = alike * nbytes * (1 - (1 - usage) ** count)
            streams = offload is not None and offload.streams(count, decode=work.tokens == work.sequences)
            speed = device if offload is None or streams else rank.host
            on_gpu = speed is device and rank.budget.device is not None
            seconds += _bound(read / bound if on_gpu else read, 2 * alike * count * usage * values, speed)
            copying += read / DISK if offload is not None and offload.paged else read / rank.copy_rate if streams else 0
        return max(seconds, copying)


def stage_costs(mapping: Mapping, hardware: Sequence[RankHardware], stages: Sequence[Footprint]) -> list[StageCost]:
    """One for each stage of the first replica."""
    receivers = [*(hardware[group.start] for group in mapping.tp_groups[1 : mapping.pp_size]), None]
    members = [hardware[group.start : group.stop] for group in mapping.tp_groups]
    shares = [mapping.shard(group.start).proportions for group in mapping.tp_groups]
    return list(map(StageCost, stages, members, receivers, shares))


def estimate(mapping: Mapping, hardware: Sequence[RankHardware], stages: Sequence[Footprint]) -> Estimate:
    job, costs = stages[0].job, stage_costs(mapping, hardware, stages)
    context = job.cache_tokens.wanted // 2  # on average

    def times(tokens: float, sequences: float, context: int = context) -> list[float]:
        work = Work.even(tokens, sequences, context)
        return [cost.compute(work) + cost.handover(work) for cost in costs]

    held = (footprint.sequences_of(context) for footprint in stages)
    sequences = max(1, min(job.cache_tokens.most // max(1, context), *held))
    steps = min(sequences, mapping.pp_size)
    together = times(sequences / steps, sequences / steps)
    # One interpreter schedules for all replicas. It overlaps the steps, but the tokens' way back to the start does not.
    scheduling = mapping.dp_size * (steps * A_STEP + sequences * A_SEQUENCE)
    batch = sequences / max(sum(together) + A_STEP, steps * max(together), scheduling)
    prefill = job.max_batch_tokens / max(times(job.max_batch_tokens, 1))

    a_token, overhead = sum(times(_ENDLESS, 1, 0)) / _ENDLESS, 1
    while sum(times(overhead, 1, 0)) > 2 * overhead * a_token:
        overhead *= 2
    replicas, decode = mapping.dp_size, 1 / (sum(times(1, 1)) + A_STEP)
    return Estimate(decode, replicas * batch, replicas * prefill, overhead, replicas * sequences)


def _sent(link: Link, size: float, hops: float) -> float:
    return hops * link.latency / 1e6 + size / link.bandwidth / 1e9


def _bound(read: float, operations: float, speed: Speed) -> float:
    return max(read / speed.bandwidth, operations / speed.rate)
