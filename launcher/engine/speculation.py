"""One replica's speculative decoding: it asks the drafter for what the policy wants, and times the steps for it."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import compress

from launcher.engine.cache.manager import CacheManager
from launcher.engine.draft_policy import DraftPolicy, TimedStep
from launcher.engine.sequences import Sequence
from parallel.worker.step import StepOutput


class Drafter:
    """A source of guesses."""

    is_autoregressive = True  # each token takes a pass of a model
    is_on_workers = False  # it drafts at the end of a step, whose output brings the guesses
    needs_lockstep = False  # it computes on this rank, which only the caller's thread may do

    def __call__(self, sequences: list[Sequence], most: int) -> list[list[int]]:
        """For each sequence, at most that many next tokens."""
        raise NotImplementedError

    def backlog(self, sequence: Sequence) -> int:
        """The tokens that it must read before it can guess, because it was not asked while they came."""
        return 0


class Mtp(Drafter):
    """Multi-token prediction. See `parallel/worker/proposer.py`."""

    is_on_workers = True

    def __call__(self, sequences: list[Sequence], most: int) -> list[list[int]]:
        return [sequence.proposal[:most] for sequence in sequences]


@dataclass(eq=False)
class Speculation(TimedStep):
    """The drafting for one step, and its timing."""

    began: float = 0.0
    awaits_tokens: bool = False  # if so, it begins anew when they arrive
    asked: dict[int, int] | None = None  # of the workers, by request slot


class Speculator:
    def __init__(self, drafter: Drafter, policy: DraftPolicy, clock: Callable[[], float] = time.perf_counter) -> None:
        self._drafter, self._policy, self._clock = drafter, policy, clock
        self._drafting: set[Sequence] = set()  # those that are likely to have drafts in their next step
        self._followed: set[Sequence] = set()  # those whose backlog may be read, which can take several steps

    @property
    def needs_tokens(self) -> bool:
        """Whether the next step must wait for the last one's tokens, because drafts start from them."""
        return bool(self._drafting)

    def begin(self, is_ahead: bool, could_be_ahead: bool) -> Speculation:
        has_waited = could_be_ahead and self.needs_tokens
        return Speculation(is_ahead=is_ahead, has_waited=has_waited, began=self._clock(), awaits_tokens=is_ahead)

    def draft(self, step: Speculation, sequences: list[Sequence], most: int, beside_prompts: bool) -> None:
        """Sets each one's `draft`."""
        self._drafting.difference_update(sequences)
        if most < 1:
            return
        start = self._clock()
        if self._drafter.is_on_workers:
            guesses = self._drafter(sequences, most)
        else:
            guesses = self._guess(step, sequences, most, beside_prompts)
        if any(guesses):
            drafts = [each.usable(guess) if guess else [] for each, guess in zip(sequences, guesses, strict=True)]
            counts = self._policy.to_verify(sequences, list(map(len, drafts)))
            self._drafting.update(compress(sequences, counts))
            if not step.is_ahead:  # there a lookup only tells whether the next step should wait
                for sequence, draft, count in zip(sequences, drafts, counts, strict=True):
                    sequence.draft = draft[:count]
        step.draft_seconds = self._clock() - start

    def ask_workers(
        self, step: Speculation, cache: CacheManager, sampling: list[Sequence], most: int, beside_prompts: bool
    ) -> dict[int, int]:
        """The most tokens to draft after the step, by request slot. The block's keys for them need spare pages."""
        asked: dict[int, int] = {}
        if not (self._drafter.is_on_workers and sampling and most > 0):
            return asked
        most = self._policy.to_guess(sampling, most, 0, beside_prompts)
        for sequence in sampling if most else ():
            start = int(cache.computed[sequence.slot])
            if (count := min(most, sequence.decodes_until - start - 1)) > 0 and cache.reserve(sequence, start + count):
                asked[sequence.slot] = count
        step.asked, step.passes = asked, max(asked.values(), default=0)
        self._drafting.update(sequence for sequence in sampling if sequence.slot in asked)
        return asked

    def start(self, step: Speculation, sequences: int, drafted: int, is_prefill: bool) -> None:
        step.sequences, step.drafted, step.is_prefill = sequences, drafted, is_prefill
        self._policy.start(step)

    def complete(
        self,
        step: Speculation,
        output: StepOutput,
        advanced: list[Sequence],
        accepted: int,
        in_flight: Iterable[Speculation | None],
    ) -> None:
        now = self._clock()
        step.seconds, step.accepted = now - step.began, accepted
        for later in in_flight:
            if later is not None and later.awaits_tokens:
                later.began, later.awaits_tokens = now, False
        if step.asked:
            step.draft_seconds += output.draft_seconds
            step.passes = max(map(len, output.drafts.values()), default=0)
        self._policy.complete(step, advanced)
        for sequence in advanced if self._drafter.is_on_workers else ():
            sequence.proposal = output.drafts.get(sequence.slot, [])
            if step.asked and sequence.slot in step.asked:
                self._policy.acceptance.note(sequence, sequence.proposal, step.asked[sequence.slot])

    def forget(self, sequence: Sequence) -> None:
        self._drafting.discard(sequence)
        self._followed.discard(sequence)

    def _guess(self, step: Speculation, sequences: list[Sequence], most: int, beside_prompts: bool) -> list[list[int]]:
        """Gives an empty list if the drafter was not asked."""
        drafter, policy = self._drafter, self._policy
        backlogs = {sequence: drafter.backlog(sequence) for sequence in sequences}
        if not (count := policy.to_guess(sequences, most, min(backlogs.values()), beside_prompts)):
            self._followed.difference_update(sequences)
            return []
        asked, allowed = backlogs, policy.to_catch_up(len(sequences))
        if any(backlogs.values()):
            self._followed.update(sorted(sequences, key=backlogs.__getitem__)[:allowed])
            asked = {each: backlog for each, backlog in backlogs.items() if not backlog or each in self._followed}
        if drafter.is_autoregressive:
            self._drafting.update(asked)
        if not asked or (drafter.is_autoregressive and step.is_ahead):
            return []
        guesses = dict(zip(asked, drafter(list(asked), count), strict=True))
        for sequence, guess in guesses.items():
            if guess or not asked[sequence]:
                policy.acceptance.note(sequence, guess, count)
        step.passes = max(1, *map(len, guesses.values())) if drafter.is_autoregressive else 1
        step.caught_up = sum(max(0, backlog - drafter.backlog(s)) for s, backlog in asked.items() if backlog)
        return [guesses.get(sequence, []) for sequence in sequences]
