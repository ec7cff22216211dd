"""Continuous batching over a paged cache. It holds no tensors: a page is a number that means the same on every rank.

Every stage runs steps in the order given, so a page can be handed on while a step that uses it is still under way.
"""

from collections import deque
from dataclasses import dataclass

from launcher.engine.sequences import Sequence
from models.batch import Chunk
from models.cache import pages_for
from parallel.step import Choice, Step

_SHORTEST_CHUNK = 64  # tokens; cutting a prompt finer to fill the pipeline would cost more than it gains


class Pages:
    """Hands out used pages before new ones, because on a CPU an untouched page takes no memory."""

    def __init__(self, count: int) -> None:
        self._count, self._touched = count, 0
        self._returned: list[int] = []

    @property
    def free(self) -> int:
        return self._count - self._touched + len(self._returned)

    def take(self) -> int:
        if self._returned:
            return self._returned.pop()
        assert self._touched < self._count
        self._touched += 1
        return self._touched - 1

    def give_back(self, pages: list[int]) -> None:
        self._returned += reversed(pages)


@dataclass(frozen=True)
class Scheduled:
    step: Step
    askers: list[Sequence]  # for each of the step's rows
    is_prefill: bool


class Scheduler:
    """A sequence must fit in the cache by itself. Then all finish, because the oldest never gives way."""

    def __init__(self, pages: int, max_batch_tokens: int, max_seqs: int, depth: int) -> None:
        self._pages = Pages(pages)
        self._max_tokens, self._max_seqs, self._depth = max_batch_tokens, max_seqs, depth
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # oldest first

    @property
    def wants_more(self) -> bool:
        return len(self._waiting) < self._max_seqs

    def add(self, sequence: Sequence) -> None:
        if not sequence.finished:
            self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        sequence.finished = True
        if sequence in self._running:
            self._evict(sequence)
        elif sequence in self._waiting:
            self._waiting.remove(sequence)

    def schedule(self) -> Scheduled | None:
        """The next step, or None until one that is under way has come back."""
        self._grow()
        self._admit()
        ready = [s for s in self._running if s.computed < len(s.tokens) and len(s.pages) == pages_for(len(s.tokens))]
        decoding = [s for s in ready if _is_decoding(s)]
        reading = [s for s in ready if not _is_decoding(s)]

        # Both kinds of work are shared out among `depth` steps, so that every stage has one.
        work = [(s, 1) for s in decoding[: min(self._max_tokens, self._share(len(self._running)))]]
        unread = sum(len(s.tokens) - s.computed for s in reading)
        budget = min(self._max_tokens - len(work), max(_SHORTEST_CHUNK, self._share(unread)))
        for sequence in reading:
            if count := min(budget, len(sequence.tokens) - sequence.computed):
                work.append((sequence, count))
                budget -= count
        return _build(work) if work else None

    def complete(self, scheduled: Scheduled, choices: list[Choice]) -> None:
        for sequence, choice in zip(scheduled.askers, choices, strict=True):
            if not sequence.finished:
                sequence.accept(choice)
                if sequence.finished:
                    self.remove(sequence)

    def _share(self, count: int) -> int:
        return -(-count // self._depth)

    def _grow(self) -> None:
        """Give each sequence a page for its newest token. If there is none, the youngest goes back to wait."""
        for sequence in self._running:  # only those that are yet to come are removed
            while len(sequence.pages) < pages_for(len(sequence.tokens)):
                if self._pages.free:
                    sequence.pages.append(self._pages.take())
                elif (youngest := self._running[-1]) is sequence:
                    return
                else:
                    self._evict(youngest)
                    self._waiting.appendleft(youngest)

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._max_seqs:
            needed = pages_for(len(self._waiting[0].tokens))
            # A spare page for each that runs, or the newcomer would soon be evicted again.
            if needed + len(self._running) > self._pages.free:
                return
            self._running.append(self._waiting.popleft())
            self._running[-1].pages = [self._pages.take() for _ in range(needed)]

    def _evict(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._pages.give_back(sequence.pages)
        sequence.pages, sequence.computed = [], 0


def _is_decoding(sequence: Sequence) -> bool:
    return len(sequence.prompt_ids) <= sequence.computed == len(sequence.tokens) - 1


def _build(work: list[tuple[Sequence, int]]) -> Scheduled:
    scheduled = Scheduled(Step([], [], []), [], not all(_is_decoding(sequence) for sequence, _ in work))
    step, row = scheduled.step, 0
    for sequence, count in work:
        start, stop = sequence.computed, sequence.computed + count
        step.chunks.append(Chunk(sequence.tokens[start:stop], start, sequence.pages[: pages_for(stop)]))
        for position in range(max(start, sequence.asked), stop):
            step.rows.append(row + position - start)
            step.wanted.append(sequence.wanted(position))
            scheduled.askers.append(sequence)
        sequence.computed, sequence.asked = stop, max(sequence.asked, stop)
        row += count
    return scheduled
