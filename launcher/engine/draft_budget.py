"""The time that speculation may lose. All amounts are in seconds, and `plain` is what a step takes without drafts."""

from weakref import WeakKeyDictionary

from launcher.engine.sequences import Sequence

# Shares of the running time. Together they stay under the 3% that drafting may lose.
_EARNED, _LENT = 0.015, 0.01
_SAVED_SHARE, _MOST_SAVED = 0.5, 16  # the latter in steps


class DraftBudget:
    """A balance that earns a small share of all time and whatever drafts gain, and pays whatever they lose."""

    def __init__(self) -> None:
        self.balance = 0.0
        self.unpaid_recordings = 0.0  # kept apart, or the debt would stop the drafts that they were made for
        self._price = self._since_probe = 0.0
        self._saved: WeakKeyDictionary[Sequence, float] = WeakKeyDictionary()

    def draw_savings(self, sequences: list[Sequence], plain: float) -> None:
        """What they gained earlier gets them through a run of bad luck."""
        for sequence in sequences if self._saved else ():
            if (drawn := min(self._saved.get(sequence, 0), max(plain, self._price) - self.balance)) > 0:
                self._saved[sequence] -= drawn
                self.balance += drawn

    def allows_probe(self, passes: float, catching_up: float) -> bool:
        """Catching up takes longer the longer it waits, and without a loan might never be affordable."""
        self._price = passes + max(0.0, catching_up - _LENT * self._since_probe)
        if self.balance < self._price:
            return False
        self._since_probe = 0
        return True

    def book(self, seconds: float, gain: float, plain: float, drafting: list[Sequence]) -> None:
        """For a step that would have taken `seconds` without drafts."""
        earned = _EARNED * seconds
        repaid = min(self.unpaid_recordings, max(earned, self.balance + earned + gain - plain))
        self.unpaid_recordings -= repaid
        self.balance += earned + gain - repaid
        self._since_probe += seconds
        # Larger gains stay with the sequences that made them, so that the next request does not spend them on probes.
        if (surplus := self.balance - max(plain, self._price)) > 0:
            self.balance -= surplus
            for sequence in drafting:
                saved = self._saved.get(sequence, 0) + _SAVED_SHARE * surplus / len(drafting)
                self._saved[sequence] = min(saved, _MOST_SAVED * plain / len(drafting))
