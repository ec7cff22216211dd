"""How many tokens to draft, and how many of those to verify: the numbers that promise the most tokens a second.

Estimates go stale unless something else is tried now and then. So it probes, as far as its budget allows: with guesses
that are scored but not verified, with larger steps, and with steps that have no drafts, which give the baseline.
"""

from collections import deque
from dataclasses import dataclass
from statistics import median_low
from weakref import WeakSet

import numpy as np

from launcher.engine.acceptance import Acceptance
from launcher.engine.draft_budget import DraftBudget
from launcher.engine.sequences import Sequence
from launcher.engine.step_costs import StepCosts

_LEAST_GAIN, _GAIN_IN_DEBT = 0.02, 0.15  # that drafts must promise
_CLEAR_GAIN = 1.5  # accepted tokens for each sequence, at which the baseline hardly matters and is timed less often
_FAR_LARGER = 1.5  # times a step's tokens
_LONGEST_STEP = 8  # times its estimate; beyond that the process was held up
_NEGLIGIBLE, _ASSUMED_PASS, _HOPELESS_PASS = 0.005, 0.1, 0.8  # a drafter's pass, as a share of a step
# In steps:
_DEEP_DEBT, _MOST_OWED = 2, 16
_PROBE_MISSES, _PROBE_STEPS = 5, 12  # a probe ends after either
_BASELINE_EVERY, _RECONSIDER_EVERY = 48, 16  # while drafting, and while not


@dataclass(eq=False)
class TimedStep:
    """What the policy learns from a step."""

    sequences: int = 0  # that decode
    drafted: int = 0
    accepted: int = 0
    is_prefill: bool = False
    is_ahead: bool = False  # it was scheduled before its tokens had arrived
    has_waited: bool = False  # it would have been, but for drafting
    seconds: float = 0.0  # from when its tokens were there until its own arrived, drafting included
    draft_seconds: float = 0.0
    passes: int = 0  # of the drafter; a lookup is one
    caught_up: int = 0  # earlier tokens that the drafter had to read first
    # The policy notes what was in flight with it, itself included:
    together: int = 1
    beside_prefill: bool = False
    beside_drafts: bool = False
    beside_slower: bool = False

    @property
    def tokens(self) -> int:
        return self.sequences + self.drafted


class DraftPolicy:
    def __init__(self, most: int, overhead: int, is_autoregressive: bool) -> None:
        """A drafter that `is_autoregressive` takes a pass for each token. `overhead` is as for `StepCosts`."""
        self._is_autoregressive = is_autoregressive
        self.acceptance, self._costs, self._budget = Acceptance(most), StepCosts(overhead), DraftBudget()
        self._pass_times: deque[float] = deque(maxlen=5)
        self._usual_pass: float | None = None
        self._catch_up_times: deque[float] = deque(maxlen=3)  # for each token
        self._in_flight: WeakSet[TimedStep] = WeakSet()  # a step that failed is never completed
        self._forgone = 0.0  # seconds, for want of a recording
        self._probe_left = 0.0  # from 1 down
        self._since_baseline = 0.0
        self._idle_steps = 0  # until drafting is reconsidered
        self._expects_gain = self._is_probe_new = False

    def to_guess(self, sequences: list[Sequence], most: int, backlog: int, beside_prompts: bool) -> int:
        """How many tokens to ask the drafter for. `backlog` is the least that it would have to read first."""
        if not self._costs.is_known or (self._since_baseline >= _BASELINE_EVERY and not beside_prompts):
            return 0
        plain, a_pass = self._costs.of(len(sequences)), self._pass_time(unknown=0.0)
        self._budget.draw_savings(sequences, plain)
        if not self._is_autoregressive and a_pass < _NEGLIGIBLE * plain:
            return most
        catching_up = backlog * min(self._catch_up_times, default=0.0)
        if self._probe_left <= 0 and self._budget.allows_probe(min(_PROBE_MISSES * a_pass, plain), catching_up):
            self._probe_left, self._is_probe_new = 1.0, True
        if is_probing := self._probe_left > 0:
            self._probe_left -= 1 / _PROBE_STEPS
            if not self._is_autoregressive:
                return most
        elif self._idle_steps:
            self._idle_steps -= 1
            return 0
        count = self._best_length(sequences, most)
        self._expects_gain, self._idle_steps = count > 0, 0 if count or is_probing else _RECONSIDER_EVERY
        return most if count and not self._is_autoregressive else max(count, int(is_probing))

    def to_catch_up(self, sequences: int) -> int:
        """After `to_guess`: of how many sequences the drafter may read the backlog. One is enough for a probe."""
        is_probe_new, self._is_probe_new = self._is_probe_new, False
        if self._expects_gain and self._budget.balance >= -_MOST_OWED * self._costs.of(sequences):
            return sequences
        return int(is_probe_new and self._budget.balance >= 0)

    def to_verify(self, sequences: list[Sequence], lengths: list[int]) -> list[int]:
        """How much of each guess to put in the step."""
        if not (any(lengths) and self._costs.is_known):
            return [0] * len(lengths)
        owners, positions = np.nonzero(np.arange(max(lengths)) < np.array(lengths)[:, None])
        savings = _savings(np.array(self.acceptance.right(sequences, max(lengths))))[owners, positions]
        order = np.argsort(-savings, kind="stable")
        spent = self._pass_time(0.0) * max(lengths) * self._is_autoregressive
        rates, seconds = self._rates(len(sequences), savings[order], np.ones(len(order)), spent, spent)
        count = self._best_affordable(len(sequences), rates, seconds)
        counts: list[int] = np.bincount(owners[order[:count]], minlength=len(lengths)).tolist()
        return counts

    def start(self, step: TimedStep) -> None:
        step.beside_prefill, step.beside_drafts = step.is_prefill, step.has_waited or self._has_drafts(step)
        step.together = max(1, len(self._in_flight) + 1 - step.is_ahead)
        for other in self._in_flight if self._in_flight else ():
            self._note_overlap(step, other)
            self._note_overlap(other, step)
        self._in_flight.add(step)

    def complete(self, step: TimedStep, advanced: list[Sequence]) -> None:
        self._in_flight.discard(step)
        missed = self.acceptance.score(advanced)
        if self._costs.is_known:
            plain = self._costs.of(max(1, step.sequences))
            gain, drafting = self._gain(step, plain), advanced if step.drafted else []
            self._budget.book(step.seconds if step.is_prefill else plain, gain, plain, drafting)
            self._time_drafter(step, plain)
            self._shorten_probe(step, missed, plain)
        is_baseline = not (step.beside_prefill or step.beside_drafts)
        if is_baseline or (step.drafted and not (step.beside_prefill or step.beside_slower)):
            self._costs.add(step.tokens, max(step.seconds - step.draft_seconds, 1e-9))
        if is_baseline:
            self._since_baseline = 0
        elif self._has_drafts(step):
            is_clear = step.accepted >= _CLEAR_GAIN * step.sequences
            self._since_baseline += (0.25 if is_clear else 1) / step.together

    def _best_length(self, sequences: list[Sequence], most: int) -> int:
        right, offered = (np.array(of(sequences, most)) for of in (self.acceptance.right, self.acceptance.offered))
        savings = _savings(right * offered).ravel()
        order = np.argsort(-savings, kind="stable")
        lengths = np.maximum.accumulate(order % most) + 1
        passes = np.cumsum([1, *(np.minimum(1, offered.sum(0)[1:]) * self._is_autoregressive)])
        drafting = passes[lengths - 1] * self._pass_time(_ASSUMED_PASS * self._costs.of(len(sequences)))
        rates, _ = self._rates(len(sequences), savings[order], offered.ravel()[order], drafting, 0)
        return int(lengths[count - 1]) if (count := rates.argmax()) else 0

    def _rates(
        self, sequences: int, savings: np.ndarray, rows: np.ndarray, drafting: np.ndarray | float, spent: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """A sequence's tokens a second, and the seconds, for a step with none, one, two and so on of the candidates.

        Each candidate token brings its `savings`, and adds `rows` to the step. `drafting` is the time to guess so many,
        of which `spent` is gone even if none is taken. The rate with none includes the margin that drafts must beat.
        """
        plain, tokens, debt = self._costs.of(sequences), sequences + rows.cumsum(), max(0.0, -self._budget.balance)
        seconds = np.maximum(self._costs.of_each(tokens, hopeful=not debt), plain) + drafting
        # The harmonic mean, so that a sequence with good drafts does not hold up the others.
        kept = 1 / (1 - savings.cumsum() / sequences) * (tokens <= max(self._costs.most_tokens, 2 * sequences))
        margin = _LEAST_GAIN + (_GAIN_IN_DEBT - _LEAST_GAIN) * min(debt / plain / _DEEP_DEBT, 1)
        seconds = np.concatenate([[plain + spent], seconds])
        return np.concatenate([[1 + margin], kept]) / seconds, seconds

    def _best_affordable(self, sequences: int, rates: np.ndarray, seconds: np.ndarray) -> int:
        """The number of drafts. A new size of step is recorded only once doing without has lost as much time."""
        best = int(rates.argmax())
        if not best or self._costs.has_run(sequences + best):
            return best
        recorded = (count for count in range(len(rates)) if not count or self._costs.has_run(sequences + count))
        fallback = max(recorded, key=rates.__getitem__)
        self._forgone += seconds[fallback] * (rates[best] - rates[fallback]) / rates[0]
        if self._forgone < self._costs.recording + self._budget.unpaid_recordings:
            return fallback
        self._forgone = 0
        return best

    def _has_drafts(self, step: TimedStep) -> bool:
        return bool(step.drafted or (step.passes and self._is_autoregressive))

    def _note_overlap(self, step: TimedStep, other: TimedStep) -> None:
        """Steps that are in flight together hold each other up."""
        step.beside_prefill |= other.is_prefill
        step.beside_drafts |= self._has_drafts(other)
        if other.tokens != step.tokens:
            step.beside_slower |= other.tokens > _FAR_LARGER * step.tokens or not self._costs.has_run(other.tokens)

    def _gain(self, step: TimedStep, plain: float) -> float:
        """The time that drafting saved. What a recording took is booked apart."""
        if not (step.drafted or step.has_waited or (step.beside_drafts and step.together > 1)):
            return -step.draft_seconds
        expected = self._costs.of(max(1, step.tokens))
        taken = expected if step.beside_prefill else step.seconds - step.draft_seconds
        if step.drafted and not self._costs.has_run(step.tokens):
            recording = min(max(0.0, taken - expected), self._costs.recording)
            self._budget.unpaid_recordings += recording
            taken -= recording
        saved = plain * (1 + step.accepted / max(1, step.sequences))
        return saved - min(taken, _LONGEST_STEP * expected) - step.draft_seconds

    def _time_drafter(self, step: TimedStep, plain: float) -> None:
        if step.caught_up:
            extra = step.draft_seconds - step.passes * self._pass_time(_ASSUMED_PASS * plain)
            self._catch_up_times.append(max(0.0, extra) / step.caught_up)
        elif step.passes:
            self._pass_times.append(step.draft_seconds / step.passes)
            if len(self._pass_times) > 1:  # the first warms up
                self._usual_pass = median_low(self._pass_times)

    def _pass_time(self, unknown: float) -> float:
        return unknown if self._usual_pass is None else self._usual_pass

    def _shorten_probe(self, step: TimedStep, missed: float, plain: float) -> None:
        """A slower drafter must be right more often, and so fewer misses rule it out."""
        if self._probe_left > 0:
            share = self._pass_time(0.0) / plain
            self._probe_left -= missed * (max(share, 1 / _PROBE_MISSES) - 1 / _PROBE_STEPS)
            if step.passes and not step.caught_up and share > _HOPELESS_PASS:
                self._probe_left = 0


def _savings(chances: np.ndarray) -> np.ndarray:
    """[sequences, positions]: from the chance that a drafted token is kept, to how far it lowers steps per token."""
    tokens = 1 + chances.cumsum(1)
    savings: np.ndarray = 1 / (tokens - chances) - 1 / tokens
    return savings
