"""How often drafts have lately been right, by position.

A guess is scored against the tokens that really come, so it counts even if no step has verified it.
"""

from bisect import bisect_right
from itertools import accumulate
from operator import mul
from weakref import WeakKeyDictionary

from launcher.engine.sequences import Sequence

# Predictable text comes in stretches. So the rates are kept apart by the sequence's streak: of tokens that were
# guessed right or, below zero, of guesses that were wrong from the start.
_STREAKS = (-2, 1, 3, 8)  # where each class but the first begins
_ASSUMED = (0.1, 0.1, 0.55, 0.75, 0.9)  # for each of those classes, until there are counts
_FADING = 0.97  # a position with few trials is taken to do so well, beside the one before it
_MEMORY = 0.98  # what each guess, of any class, leaves of the counts before it


class _Rates:
    """For each position of a guess, how often it succeeded when all before it had."""

    def __init__(self, positions: int, assumed: float) -> None:
        self._assumed, self._counts = assumed, [(0.0, 0.0, 0)] * positions  # successes, trials, and as of when

    def add(self, successes: int, trials: int, now: int) -> None:
        """`now` counts guesses."""
        for at, (succeeded, tried, then) in enumerate(self._counts[:trials]):
            kept = _MEMORY ** (now - then)
            self._counts[at] = kept * succeeded + (at < successes), kept * tried + 1, now

    def chances(self, positions: int, now: int) -> list[float]:
        """Of success up to each position."""
        rates, assumed = [], self._assumed
        for succeeded, tried, then in self._counts[:positions]:
            kept = _MEMORY ** (now - then)
            rates.append((kept * succeeded + assumed) / (kept * tried + 1))
            assumed = _FADING * rates[-1]
        return list(accumulate(rates, mul))


class Acceptance:
    def __init__(self, positions: int) -> None:
        self._right = [_Rates(positions, assumed) for assumed in _ASSUMED]
        self._offered = [_Rates(positions, 1.0) for _ in _ASSUMED]
        self._guesses = 0
        self._streaks: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()
        self._unscored: WeakKeyDictionary[Sequence, tuple[int, list[int]]] = WeakKeyDictionary()

    def right(self, sequences: list[Sequence], positions: int) -> list[list[float]]:
        """For each sequence and position, the chance that a guess which is so long is right so far."""
        return self._chances(self._right, sequences, positions)

    def offered(self, sequences: list[Sequence], positions: int) -> list[list[float]]:
        """The same for the chance that a guess is so long. A drafter stops where it is unsure."""
        return self._chances(self._offered, sequences, positions)

    def note(self, sequence: Sequence, guess: list[int], asked: int) -> None:
        self._guesses += 1
        self._offered[self._class_of(sequence)].add(len(guess), min(asked, len(guess) + 1), self._guesses)
        if guess:
            self._unscored[sequence] = len(sequence.tokens), guess
        else:
            self._streaks.pop(sequence, None)

    def score(self, sequences: list[Sequence]) -> float:
        """For those that have new tokens. Gives the share of the guesses that were wrong from the start."""
        misses = scored = 0
        for sequence in sequences if self._unscored else ():
            start, guess = self._unscored.pop(sequence, (0, []))
            if came := sequence.tokens[start : start + len(guess)]:
                right = next((at for at, token in enumerate(came) if token != guess[at]), len(came))
                self._right[self._class_of(sequence)].add(right, min(len(came), right + 1), self._guesses)
                streak = self._streaks.get(sequence, 0)
                if right == len(came):
                    self._streaks[sequence] = max(0, streak) + right
                else:
                    self._streaks[sequence] = 0 if right else min(0, streak) - 1
                misses, scored = misses + (not right), scored + 1
        return misses / max(1, scored)

    def _class_of(self, sequence: Sequence) -> int:
        return bisect_right(_STREAKS, self._streaks.get(sequence, 0))

    def _chances(self, rates: list[_Rates], sequences: list[Sequence], positions: int) -> list[list[float]]:
        classes = list(map(self._class_of, sequences))
        chances = {each: rates[each].chances(positions, self._guesses) for each in set(classes)}
        return [chances[each] for each in classes]
