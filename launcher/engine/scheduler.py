"""Continuous batching for one replica: which tokens make its next step, and what that step's output means.

A sequence is prefilling until all its known tokens are in steps. From then on, one that generates is decoding: arrays,
indexed by request slot, say all that its next token needs, and Python handles it only once a page.
"""

import math
from collections import Counter, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import numpy as np

from launcher.engine.cache.manager import CacheManager
from launcher.engine.chunking import ChunkingPolicy, Prefill
from launcher.engine.sequences import Sequence
from launcher.engine.speculation import Speculation, Speculator
from launcher.engine.step_builder import StepBuilder
from launcher.settings import Limits
from models.state.paged import PAGE
from parallel.worker.step import PENDING, Admission, Step, StepOutput

_PREFIX_WORTH_A_SEQUENCE = 64  # tokens
_MOST_REREAD = 1 << 14  # tokens of context, which take a CPU about as long as a replay saves
_NOT_FINITE = "The model's logits are not finite. Try dtype=float32; if that fails too, the file is damaged."


class StepDone(NamedTuple):
    """The event that an engine core emits."""

    advanced: list[Sequence]  # those that got a result; the finished ones have left
    is_prefill: bool
    tokens: int  # computed and kept
    drafted: int
    accepted: int


@dataclass
class _InFlight:
    number: int
    speculation: Speculation | None
    n_tokens: int = 0
    is_prefill: bool = False
    row_slots: np.ndarray = field(init=False)
    row_epochs: np.ndarray = field(init=False)
    drafts: list[tuple[Sequence, range]] = field(default_factory=list)  # and the rows that read the drafted tokens

    @property
    def drafted(self) -> int:
        return sum(len(rows) for _, rows in self.drafts)


class Scheduler:
    """A sequence must fit in the cache by itself. Then all finish, because the oldest never gives way for memory."""

    def __init__(
        self,
        cache: CacheManager,
        limits: Limits,
        policy: ChunkingPolicy,
        speculator: Speculator | None = None,
        looks_ahead: bool = False,
    ) -> None:
        """One that `looks_ahead` makes a step while the tokens that it reads are still being sampled."""
        self.cache, self.limits, self.policy, self._speculator = cache, limits, policy, speculator
        self._batch_tokens = limits.batch_tokens(policy.on_cpu)
        self.looks_ahead = looks_ahead
        self.running: dict[Sequence, None] = {}  # oldest first
        self.requests: Counter[Hashable] = Counter()  # how many of those each has
        self.preempted: deque[Sequence] = deque()  # until the queue takes them back
        self.in_flight: deque[_InFlight] = deque()
        self.cached_tokens = 0
        self.version = 0  # changes whenever a sequence that did not fit may now do so
        self._prefilling: dict[Sequence, None] = {}
        self._admissions: dict[int, Admission] = {}  # since the last step
        self._steps = self._streams = 0
        self._free_slots = list(reversed(range(cache.slots)))
        self._sequences = np.empty(cache.slots, object)
        self._epochs = np.zeros(cache.slots, np.int64)  # rises when a slot is left, which voids its results in flight
        self._decodes_until = np.zeros(cache.slots, np.int32)  # 0 unless it is decoding
        self._sampled_in = np.zeros(cache.slots, np.int64)  # the step that gives, or gave, its latest token
        self._last_token = np.zeros(cache.slots, np.int32)
        self._has_mask = np.zeros(cache.slots, bool)

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free_slots)

    def cost_of(self, sequence: Sequence) -> float:
        """The load, in sequences. Having the newcomer's prefix makes up for at most two."""
        load = len(self.running) + sum(each.unread for each in self._prefills()) / self._batch_tokens
        sequence.expanded_end = self.policy.expanded_end(sequence)
        return load - min(2, self.cache.match(sequence)[0] / _PREFIX_WORTH_A_SEQUENCE)

    def admit(self, sequence: Sequence) -> bool:
        """Start it, if there are pages for it and a spare one for each that runs. Else it would soon be preempted."""
        sequence.expanded_end = self.policy.expanded_end(sequence)
        if not self.cache.fits(sequence, spare_pages=len(self.running)):
            return False
        sequence.slot = slot = self._free_slots.pop()
        self._sequences[slot], self._has_mask[slot] = sequence, sequence.has_mask
        self.running[sequence] = self._prefilling[sequence] = None
        self.requests[sequence.request] += 1
        self._streams += sequence.streaming
        params = sequence.params()
        history = list(sequence.tokens) if params.has_penalties else []
        self._admissions[slot] = Admission(slot, sequence.adapter.index, params, history)
        self.cache.admit(sequence)
        self._count_cached(sequence, 0)
        return True

    def remove(self, sequence: Sequence) -> None:
        if sequence not in self.running:
            return
        slot = sequence.slot
        self.cache.free(sequence)
        del self.running[sequence]
        self._prefilling.pop(sequence, None)
        self.requests[sequence.request] -= 1
        if not self.requests[sequence.request]:
            del self.requests[sequence.request]
        self._streams -= sequence.streaming
        self._sequences[slot], self._decodes_until[slot] = None, 0
        self._epochs[slot] += 1
        self._free_slots.append(slot)
        sequence.slot, sequence.draft, sequence.proposal = -1, [], []
        if self._speculator is not None:
            self._speculator.forget(sequence)
        self.version += 1

    def roll_back(self, sequence: Sequence, position: int) -> None:
        """For one whose tokens from `position` on were not settled, and have changed. None may be in flight."""
        if sequence in self.running:
            self.cache.roll_back(sequence, position)

    def preempt_one_of(self, request: Hashable) -> None:
        self._preempt(next(sequence for sequence in reversed(self.running) if sequence.request == request))

    def forget_prefixes(self) -> None:
        while self.running:
            self._preempt_youngest()
        for pool in self.cache.pools:
            pool.release_deferred()
            pool.forget_names()

    def schedule(self) -> Step | None:
        """The next step, or None until one that is in flight is complete."""
        depth = self.policy.depth(len(self.running), len(self._prefilling))
        is_ahead, speculator = len(self.in_flight) >= depth, self._speculator
        if len(self.in_flight) >= depth + self.looks_ahead or (is_ahead and self._drafts_need_tokens()):
            return None
        speculation = None if speculator is None else speculator.begin(is_ahead, self.looks_ahead)
        oldest = self.in_flight[0].number if self.in_flight else self._steps
        slots = self._next_to_decode(oldest, depth)
        prefills, scheduled = self._prefills(), _InFlight(self._steps, speculation)
        drafting = self._draft(speculation, slots, beside_prompts=bool(prefills))
        slots = self._allocate_decoding(slots)
        try:
            for pool in self.cache.pools:
                pool.defer_releases()
            drafting = [sequence for sequence in drafting if sequence.draft]  # one that was preempted has lost its own
            builder, waits = self._decode(slots, drafting, oldest, scheduled)
            if prefills := [prefill for prefill in prefills if prefill.sequence.is_running]:
                self._prefill(builder, prefills, scheduled)
            proposals = self._ask_for_drafts(speculation, slots, prefills)
        finally:
            for pool in self.cache.pools:
                pool.release_deferred()
        if not builder.n_tokens:
            if prefills and not self.in_flight and len(self.running) > 1:  # a window or recurrent group is full
                self._preempt_youngest()
                return self.schedule()
            return None

        step = builder.build(self.cache.take_table_changes(), list(self._admissions.values()))
        step.waits_for, step.proposals = len(self.in_flight) if waits else 0, proposals
        scheduled.n_tokens, scheduled.row_slots = step.n_tokens, step.token_slots()[step.rows]
        scheduled.row_epochs = self._epochs[scheduled.row_slots]
        self._sampled_in[scheduled.row_slots] = scheduled.number
        if speculator and speculation:
            speculator.start(speculation, len(slots), scheduled.drafted, scheduled.is_prefill)
        self._admissions.clear()
        self._steps += 1
        self.in_flight.append(scheduled)
        return step

    def complete(self, output: StepOutput) -> StepDone:
        """With the output of the oldest step in flight."""
        scheduled = self.in_flight.popleft()
        counts = self._epochs[scheduled.row_slots] == scheduled.row_epochs
        for sequence, rows in scheduled.drafts:  # a drafted token counts only while all so far were the ones sampled
            if counts[rows.start]:
                sampled = output.tokens[rows.start - 1 : rows.stop - 1]
                counts[rows.start : rows.stop] = np.logical_and.accumulate(sampled == sequence.draft)
        rows_kept = np.flatnonzero(counts)
        slots, tokens, logprobs = scheduled.row_slots[rows_kept], output.tokens[rows_kept], output.logprobs[rows_kept]
        self._last_token[slots] = tokens
        advanced: list[Sequence] = self._sequences[slots].tolist()
        drafting = [(sequence, len(sequence.tokens)) for sequence, rows in scheduled.drafts if counts[rows.start - 1]]

        details = map(output.details.get, rows_kept.tolist()) if output.details else repeat(None)
        finished = _deliver(zip(advanced, tokens.tolist(), logprobs.tolist(), details, strict=False))

        accepted = 0
        for sequence, known in drafting:
            kept = max(known, len(sequence.tokens) - 1)
            self.cache.roll_back(sequence, kept)
            self.cache.commit(sequence)
            accepted, sequence.draft = accepted + kept - known, []
        advanced = list(dict.fromkeys(advanced))
        if self._speculator and scheduled.speculation:
            later = (step.speculation for step in self.in_flight)
            self._speculator.complete(scheduled.speculation, output, advanced, accepted, later)
        for sequence in finished:
            self.remove(sequence)
        kept_tokens = scheduled.n_tokens - scheduled.drafted + accepted
        return StepDone(advanced, scheduled.is_prefill, kept_tokens, scheduled.drafted, accepted)

    def _prefills(self) -> list[Prefill]:
        prefills = (Prefill(sequence, int(self.cache.computed[sequence.slot])) for sequence in self._prefilling)
        return [prefill for prefill in prefills if prefill.unread]

    def _next_to_decode(self, oldest: int, depth: int) -> np.ndarray:
        """Decoding is shared out among the steps in flight, so that every stage has one."""
        ready = self._sampled_in < oldest
        if len(self.in_flight) >= depth:  # the step is made as if the oldest were back
            ready |= (self._sampled_in == oldest) & ~self._has_mask
        slots = np.flatnonzero(ready & (self.cache.computed < self._decodes_until))
        share = min(math.ceil((len(self.running) - len(self._prefilling)) / depth), self._batch_tokens)
        return slots if len(slots) <= share else slots[np.argsort(self._sampled_in[slots], kind="stable")[:share]]

    def _allocate_decoding(self, slots: np.ndarray) -> np.ndarray:
        """Those that start a page need blocks. If there are none, the youngest goes back to wait. Gives who is left."""
        cache, version = self.cache, self.version
        cache.continue_in_place(slots)
        starting = slots[cache.computed[slots] % PAGE == 0]
        for sequence, position in zip(self._sequences[starting], cache.computed[starting].tolist(), strict=True):
            if sequence.is_running:
                cache.commit(sequence)
            while sequence.is_running and not cache.allocate(sequence, position, position + 1):
                self._preempt_youngest()
        return slots if version == self.version else slots[self._decodes_until[slots] > 0]

    def _drafts_need_tokens(self) -> bool:
        """Where a sequence goes on depends on how much of its draft is accepted."""
        if self._speculator is None:
            return False
        return self._speculator.needs_tokens or any(step.drafts for step in self.in_flight)

    def _ask_for_drafts(self, step: Speculation | None, slots: np.ndarray, prefills: list[Prefill]) -> dict[int, int]:
        """For those that decode in the step, and those whose prompts end there."""
        if self._speculator is None or step is None:
            return {}
        sampling = [
            *self._sequences[slots],
            *(sequence for sequence, _ in prefills if sequence not in self._prefilling),
        ]
        most = min(self.limits.draft_tokens, self.limits.decode_rows // max(1, len(sampling)) - 1)
        return self._speculator.ask_workers(step, self.cache, sampling, most, bool(prefills))

    def _draft(self, step: Speculation | None, slots: np.ndarray, beside_prompts: bool) -> list[Sequence]:
        """Drafts take spare rows only."""
        if self._speculator is None or step is None or not len(slots):
            return []
        limits, decoding = self.limits, self._sequences[slots].tolist()
        rows = min(limits.decode_rows, self._batch_tokens // (2 if beside_prompts else 1))
        if self.cache.is_recurrent:  # each drafted token holds a state slot until its step is complete
            rows = min(rows, len(slots) + limits.decode_rows - sum(each.drafted for each in self.in_flight))
        self._speculator.draft(step, decoding, min(limits.draft_tokens, rows // len(slots) - 1), beside_prompts)
        return [sequence for sequence in decoding if sequence.draft]

    def _decode(
        self, slots: np.ndarray, drafting: list[Sequence], oldest: int, scheduled: _InFlight
    ) -> tuple[StepBuilder, bool]:
        """Starts the step with the decoding sequences. Also gives whether a token of theirs is pending."""
        cache = self.cache
        if drafting:
            slots = slots[~np.isin(slots, [sequence.slot for sequence in drafting])]
        positions, pending = cache.computed[slots], self._sampled_in[slots] >= oldest
        tokens = np.where(pending, np.int32(PENDING), self._last_token[slots])
        builder = StepBuilder(slots, positions, tokens, cache.state_slots(slots))
        cache.computed[slots] = positions + 1
        for row in np.flatnonzero(self._has_mask[slots]).tolist():
            builder.masks[row] = self._sequences[slots[row]].mask(int(positions[row]))
        for sequence in drafting:
            self._decode_with_draft(builder, sequence)
            if count := len(sequence.draft):
                scheduled.drafts.append((sequence, range(builder.n_rows - count, builder.n_rows)))
        return builder, bool(pending.any())

    def _decode_with_draft(self, builder: StepBuilder, sequence: Sequence) -> None:
        """The draft is cut short where blocks run out."""
        cache, slot, start = self.cache, sequence.slot, len(sequence.tokens) - 1
        states = [cache.state_slots(slot)]
        for position in range(start + 1, start + 1 + len(sequence.draft)):
            if not cache.allocate(sequence, position, position + 1, is_certain=False):
                break
            states.append(cache.state_slots(slot))
        del sequence.draft[len(states) - 1 :]
        cache.computed[slot], expanded = start + len(states), None if sequence.expanded_end is None else False
        # A step can be replayed if each token is a chunk of its own, but each then reads the whole context.
        if self.policy.on_cpu and not cache.is_recurrent and len(sequence.draft) * start > _MOST_REREAD:
            builder.add(sequence, start, start + len(states), expanded, states[0])
        else:
            for position, state in enumerate(states, start):
                builder.add(sequence, position, position + 1, expanded, state)

    def _prefill(self, builder: StepBuilder, prefills: list[Prefill], scheduled: _InFlight) -> None:
        """The oldest keeps half of the step, so that shorter prompts cannot hold it up for ever."""
        budget = self.policy.prompt_tokens(prefills, len(self.running), self._streams)
        budget = min(budget, self._batch_tokens - builder.n_tokens)
        oldest, kept, first_row = prefills[0].sequence, -(-budget // 2), builder.n_rows
        for sequence, start in _in_turn(prefills):
            kept = 0 if sequence is oldest else kept
            if budget <= kept:
                continue
            self.cache.skip_cached(sequence)  # what others have computed since it started
            start = self._count_cached(sequence, start)
            rows = max(0, sequence.most_rows - (builder.n_rows - first_row))
            stop = min(start + budget - kept, len(sequence.tokens), max(start, sequence.next_result) + rows)
            count = self._add_chunks(builder, sequence, start, stop) - start
            budget, scheduled.is_prefill = budget - count, scheduled.is_prefill or count > 0
        self.version += 1

    def _add_chunks(self, builder: StepBuilder, sequence: Sequence, start: int, stop: int) -> int:
        """Gives the position that the chunks reach, which is before `stop` if blocks run out."""
        cache, slot, end = self.cache, sequence.slot, sequence.expanded_end
        cuts = sorted(
            {start, stop, *(at for at in (*cache.cuts(sequence, start, stop), end or 0) if start < at < stop)}
        )
        for first, last in pairwise(cuts):
            if not cache.allocate(sequence, first, last, is_certain=last <= sequence.settled):
                return first
            builder.add(sequence, first, last, None if end is None else first < end, cache.state_slots(slot))
            cache.computed[slot] = last
            cache.commit(sequence)
        if stop == len(sequence.tokens) and sequence.decodes_until:
            del self._prefilling[sequence]
            self._decodes_until[slot] = sequence.decodes_until
        return stop

    def _count_cached(self, sequence: Sequence, before: int) -> int:
        """Counts what the prefix cache let it skip since `before`, and gives its position."""
        position = int(self.cache.computed[sequence.slot])
        if not sequence.was_preempted:
            skipped = max(0, position - max(before, len(sequence.adapter.lead)))
            sequence.cached_tokens += skipped
            self.cached_tokens += skipped
        return position

    def _preempt_youngest(self) -> None:
        self._preempt(next(reversed(self.running)))

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        sequence.was_preempted = True
        self.preempted.append(sequence)


def _deliver(results: Iterable[tuple[Sequence, int, float, Any]]) -> list[Sequence]:
    """Gives each sequence its result, and returns those that this has finished."""
    finished, isfinite = list[Sequence](), math.isfinite
    for sequence, token, logprob, detail in results:
        if not sequence.finished:
            if isfinite(logprob):
                sequence.accept(token, logprob, detail)
            else:
                sequence.fail(_NOT_FINITE)
            if sequence.finished:
                finished.append(sequence)
    return finished


def _in_turn(prefills: list[Prefill]) -> list[Prefill]:
    """Short prompts go first, but every request's first comes before any request's second."""
    taken: Counter[Hashable] = Counter()

    def turn(prefill: Prefill) -> int:
        taken[prefill.sequence.request] += 1
        return taken[prefill.sequence.request]

    return sorted(sorted(prefills, key=lambda prefill: prefill.unread), key=turn)
