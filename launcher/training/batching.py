"""From a step's examples to each replica's micro-batches. How they are dealt changes only the order of sums."""

import heapq
from collections.abc import Sequence

from parallel.mapping import Mapping
from parallel.training.messages import Example

_FOR_EACH_LATER_STAGE = 4  # micro-batches; with fewer, a pipeline would idle for over a fifth of a step


def deal(examples: Sequence[Example], mapping: Mapping, most_tokens: int) -> list[list[list[Example]]]:
    """An example is never split, so one that is longer than `most_tokens` has a micro-batch to itself."""
    wanted = _FOR_EACH_LATER_STAGE * (mapping.pp_size - 1) or 1
    replicas = []
    for share in _evenly(examples, mapping.dp_size):
        count = max(wanted, -(-_tokens(share) // most_tokens))
        while any(len(micro) > 1 and _tokens(micro) > most_tokens for micro in _evenly(share, count)):
            count += 1 + count // 8
        replicas.append([micro for micro in _evenly(share, count) if micro])
    return replicas


def _evenly(examples: Sequence[Example], count: int) -> list[list[Example]]:
    parts: list[list[Example]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for example in sorted(examples, key=lambda example: -len(example.tokens)):
        load, index = loads[0]
        parts[index].append(example)
        heapq.heapreplace(loads, (load + len(example.tokens), index))
    return parts


def _tokens(examples: Sequence[Example]) -> int:
    return sum(len(example.tokens) for example in examples)
