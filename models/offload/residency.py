"""Which weights stay on the device, and which are offloaded. A pure function of slices, rules and budgets."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

from models.layers.base import Layer
from models.layers.experts import Experts
from models.offload.rules import Wish
from models.offload.schedule import aligned
from models.stage import Stage, weights_of
from models.weights.slices import Matrix

LARGEST_SLOT = 64 << 20
WINDOW = 32 << 20  # of a paged weight that is mapped at a time

# Copying a weight to a GPU costs what some tens of tokens cost on the host. These count the tokens that read it.
_STREAM_FOR_DECODE, _STREAM_EXPERTS_FOR_PREFILL = 32, 8


class Part(IntEnum):
    """What a weight belongs to. The earlier parts are the first to be kept on the device."""

    ATTENTION = 0
    ROUTER = 1
    SHARED_EXPERTS = 2
    HEAD = 3
    FEED_FORWARD = 4
    ROUTED_EXPERTS = 5
    EMBEDDING = 6


@dataclass(frozen=True, eq=False)
class Item:
    """A matrix that may be offloaded."""

    matrix: Matrix
    part: Part
    layer: int
    wish: Wish
    nbytes: int
    at_end: bool  # of the model, where only the tokens that need logits come


@dataclass(frozen=True)
class Offload:
    """How an offloaded weight runs: a step of at least so many tokens streams it, and a smaller one uses the host."""

    prefill_from: float = math.inf
    decode_from: float = math.inf
    paged: bool = False  # the host cannot keep it either, so it is read from the file for each use

    @property
    def may_stream(self) -> bool:
        return min(self.prefill_from, self.decode_from) < math.inf

    def streams(self, tokens: float, decode: bool) -> bool:
        return tokens >= (self.decode_from if decode else self.prefill_from)


@dataclass(frozen=True)
class Residency:
    """A rank's matrices, those of them that are `offloaded`, and the bytes of each streaming `slot`."""

    items: list[Item]
    vectors: int  # bytes, with those of a prediction block; these always stay
    offloaded: dict[Item, Offload]
    slot: int = 0

    @cached_property
    def device_bytes(self) -> int:
        return self.vectors + 2 * self.slot + _bytes(item for item in self.items if item not in self.offloaded)

    def offloaded_bytes(self, paged: bool) -> int:
        return _bytes(item for item, offload in self.offloaded.items() if offload.paged == paged)

    @classmethod
    def of(cls, stage: Stage, wishes: Mapping[Matrix, Wish]) -> "Residency":
        """The residency that offloads nothing."""
        labels: dict[object, tuple[Part, int]] = {}
        for index, block in zip(stage.layers, stage.blocks, strict=True):
            parts: list[tuple[Layer, Part]] = [(block, Part.FEED_FORWARD)]
            parts += [(layer, Part.ATTENTION) for layer in block.layers() if layer.mixes_tokens]
            for experts in (module for module in block.modules() if isinstance(module, Experts)):
                parts += [(experts, Part.SHARED_EXPERTS), (experts.router, Part.ROUTER)]
                parts.append((experts.routed, Part.ROUTED_EXPERTS))
            labels |= {weight: (part, index) for module, part in parts for weight in weights_of(module)}
        head = set() if stage.head is None else set(weights_of(stage.head))
        last = (weights_of(layer) for layer in stage.blocks[-1].layers() if not layer.mixes_tokens)
        ends = head and head.union(*last)
        # The head comes last, also where it is the embedding's table.
        weights = sorted(weights_of(stage), key=head.__contains__)
        items, no_wish = [], Wish()
        for weight in weights:
            if isinstance(weight, Matrix) and (nbytes := weight.slice.nbytes):
                part, layer = labels.get(weight, (Part.HEAD, -1)) if weight.usage else (Part.EMBEDDING, -1)
                items.append(Item(weight, part, layer, wishes.get(weight, no_wish), nbytes, weight in ends))
        vectors = sum(weight.slice.nbytes for weight in weights if not isinstance(weight, Matrix))
        return cls(items, vectors + stage.predictor_bytes, {})

    @cached_property
    def least_on_device(self) -> int:
        """The smallest budget that `within` takes: the vectors, and slots that hold a row."""
        return self.vectors + 2 * _smallest_slot(item for item in self.items if _offload(item).may_stream)

    def within(self, budget: float) -> "Residency":
        """Offloads until the device's weights and slots fit in `budget` bytes."""
        candidates = [item for item in self.items if item.wish.may_stay]
        budget -= self.vectors
        spare = budget - _bytes(candidates)
        leaving = [item for item in self.items if not item.wish.may_stay]
        if spare < 2 * _slot(leaving, budget / 8):
            kept = _most_read(candidates, budget - 2 * _slot(self.items, budget / 8))
            leaving, spare = [item for item in self.items if item not in kept], budget - _bytes(kept)
        return replace(self, offloaded={item: _offload(item) for item in leaving}, slot=_slot(leaving, spare / 2))

    def paged_past(self, budget: float, device_is_host: bool) -> "Residency":
        """Leaves weights in their file until no more than `budget` bytes are kept in the host's memory."""
        on_host = self.items if device_is_host else list(self.offloaded)
        if _bytes(on_host) <= budget:
            return self
        # Which experts are worth keeping is known only to the page cache. A stack of many tensors is always a copy.
        copies = {item for item in on_host if len(item.matrix.slice.tensors) > 1}
        dense = [item for item in on_host if item.part < Part.ROUTED_EXPERTS and item not in copies]
        kept = copies | _most_read(dense, budget - _bytes(copies) - self.window_bytes())
        paged = {item: replace(self.offloaded.get(item, Offload()), paged=True) for item in on_host if item not in kept}
        return replace(self, offloaded=self.offloaded | paged)

    def window_bytes(self) -> int:
        """The most of paged weights that is mapped at once."""
        return min(WINDOW, max((item.nbytes for item in self.items), default=0)) + 2 * self.slot


def _bytes(items: Iterable[Item]) -> int:
    return sum(item.nbytes for item in items)


def _most_read(items: Iterable[Item], budget: float) -> set[Item]:
    """The items to keep in `budget` bytes, by priority. Each part of a layer stays or goes as a whole."""
    groups = defaultdict(list)
    for item in items:
        groups[not item.wish.resident, item.part, item.layer].append(item)
    kept: set[Item] = set()
    for _, group in sorted(groups.items()):
        if _bytes(group) <= budget:
            kept.update(group)
            budget -= _bytes(group)
    return kept


def _offload(item: Item) -> Offload:
    if not (usage := item.matrix.usage):  # a token reads one row of the embedding
        return Offload()
    decode = _STREAM_FOR_DECODE / usage
    prefill = decode if item.at_end else 1 if usage == 1 else _STREAM_EXPERTS_FOR_PREFILL / usage
    asked = {"device": 1, "host": math.inf}
    return Offload(
        asked.get(item.wish.prefill_device or "", prefill), asked.get(item.wish.generate_device or "", decode)
    )


def _smallest_slot(items: Iterable[Item]) -> int:
    return max(
        (aligned(item.nbytes // math.prod(map(len, item.matrix.slice.ranges[:-1]))) for item in items), default=0
    )


def _slot(items: Iterable[Item], most: float) -> int:
    """The size of a slot for those `items` that would stream: small enough that copies overlap the compute."""
    streamed = [item for item in items if _offload(item).may_stream]
    size = int(min(most, LARGEST_SLOT, _bytes(streamed) / 8))
    return max(_smallest_slot(streamed), size - size % aligned(1))
