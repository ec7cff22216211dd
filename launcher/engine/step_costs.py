"""What a decode step takes by its number of tokens, learnt from noisy timings."""

from collections import deque
from statistics import median_high, median_low

import numpy as np

_SAMPLES, _TRUSTED = 5, 3  # timings kept for each size, and how many it takes to outvote a stray one
_FORGOTTEN_AFTER = 512  # steps; a size that looked slow then gets another try
_DRIFT, _MOST_DRIFT = 0.2, 1.25


class StepCosts:
    """A step takes its size's relative cost times a common scale, in seconds.

    The scale follows what slows all sizes, such as a growing context or a busy machine. So a size that ran long ago can
    still be compared with one that runs now.
    """

    def __init__(self, overhead: int) -> None:
        """For sizes that it has not timed, a step's fixed cost is taken to be that of `overhead` tokens."""
        self._overhead, self._scale = overhead, 1.0
        self.is_known = False  # nothing can be estimated before
        self._relative: dict[int, float] = {}
        self._samples: dict[int, deque[float]] = {}
        self._timed_at: dict[int, int] = {}
        self._steps = self._latest_size = 0
        # On a CPU, the first step of a size is recorded, and later ones are replayed.
        self._first: dict[int, float] = {}
        self._recordings: deque[float] = deque([0.0], _SAMPLES)

    def add(self, tokens: int, seconds: float) -> None:
        samples = self._samples.setdefault(tokens, deque(maxlen=_SAMPLES))
        if tokens not in self._timed_at:
            self._first[tokens] = seconds
            if self.is_known:
                least = self.of_each(np.array([tokens]), hopeful=True)[0]
                # The timing tells little if no recording has been seen yet, or if one's noise drowns a step.
                is_telling = least / 4 < self.recording < least
                self._relative[tokens] = max(least, (seconds - self.recording) * is_telling) / self._scale
        else:
            if tokens in self._first:
                self._recordings.append(max(0.0, self._first.pop(tokens) - seconds))
            if len(samples) >= _TRUSTED:
                surprise = seconds / (self._scale * self._relative[tokens])
                self._scale *= min(max(surprise, 1 / _MOST_DRIFT), _MOST_DRIFT) ** _DRIFT
            if len(samples) < _TRUSTED or tokens != self._latest_size:  # only a change of size compares two sizes
                samples.append(seconds / self._scale)
                self._relative[tokens] = median_low(samples)
            self.is_known |= len(samples) > 1
        self._steps += 1
        self._latest_size, self._timed_at[tokens] = tokens, self._steps
        if self._steps % _FORGOTTEN_AFTER == 0 and len(samples) > 1:
            for size in [size for size in self._relative if self._timed_at[size] <= self._steps - _FORGOTTEN_AFTER]:
                del self._samples[size], self._relative[size]

    def has_run(self, tokens: int) -> bool:
        return tokens in self._timed_at

    @property
    def recording(self) -> float:
        """What the first step of a size takes on top."""
        return median_high(self._recordings)

    @property
    def most_tokens(self) -> float:
        """Estimates far past the largest size that ran are unsure, though less costly than recording sizes between."""
        largest = max(self._relative)
        return max(2 * largest + 1, self.recording / self.of(largest) * largest)

    def of(self, tokens: int) -> float:
        if tokens in self._relative:
            return self._scale * self._relative[tokens]
        return float(self.of_each(np.array([tokens]), hopeful=False)[0])

    def of_each(self, tokens: np.ndarray, hopeful: bool) -> np.ndarray:
        """If `hopeful`, sizes with fewer than two timings get a low estimate, so that they are tried."""
        timed = (item for item in self._relative.items() if not hopeful or len(self._samples[item[0]]) > 1)
        sizes, costs = np.array(sorted(timed)).T
        below = np.maximum(sizes.searchsorted(tokens, side="right") - 1, 0)
        assumed = costs[below] * (self._overhead + tokens) / (self._overhead + sizes[below])
        slope = (costs[-1] - costs[0]) / max(1, sizes[-1] - sizes[0])
        beyond = np.maximum(assumed, costs[-1] + slope * (tokens - sizes[-1]))
        linear = np.where(tokens < sizes[0], assumed, np.interp(tokens, sizes, costs))
        linear = np.where(tokens > sizes[-1], beyond, linear)
        estimates: np.ndarray = self._scale * (np.sqrt(np.minimum(assumed, linear) * linear) if hopeful else linear)
        return estimates
