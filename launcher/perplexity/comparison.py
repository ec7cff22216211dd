"""The KL divergence of a model from its baseline. They load in turn, and a temporary file bridges the two."""

import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from models.errors import UserError

# A log-probability is kept in 16 bits, down to -64. Once the row is normalised again, that rounding moves the
# divergence only in the second order: by about 4e-8.
_STEPS, _LOWEST = 1024, -(2**16 - 1) / 1024
_PERCENTILES = (50, 90, 95, 99, 99.9, 100)


class Comparison:
    """`keep` gets each of the model's rows of log-probabilities, and then `compare` gets the baseline's."""

    def __init__(self, rows: int, vocabulary: int) -> None:
        """`vocabulary` is what both have. Past it there is only padding."""
        self._vocabulary, self._row_bytes = vocabulary, 2 * vocabulary
        self._best, self._divergences, self._agreed = np.zeros(rows, np.int64), np.full(rows, np.nan), 0
        self._size = rows * self._row_bytes
        with self._writing():
            if shutil.disk_usage(tempfile.gettempdir()).free < self._size:
                raise OSError(0, "there is less than that free")
            self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def keep(self, number: int, logprobs: np.ndarray) -> None:
        logprobs = logprobs[: self._vocabulary]
        self._best[number] = logprobs.argmax()
        with self._writing():
            self._file.seek(number * self._row_bytes, os.SEEK_SET)
            self._file.write(np.rint(logprobs.clip(_LOWEST, 0) * -_STEPS).astype(np.uint16))
            self._file.flush()

    def compare(self, number: int, logprobs: np.ndarray) -> None:
        self._file.seek(number * self._row_bytes, os.SEEK_SET)
        ours = _normalised(np.frombuffer(self._file.read(self._row_bytes), np.uint16) / -_STEPS)
        theirs = _normalised(logprobs[: self._vocabulary].astype(np.float64))
        self._agreed += int(theirs.argmax() == self._best[number])
        self._divergences[number] = np.exp(theirs) @ (theirs.clip(_LOWEST) - ours)

    def figures(self) -> dict[str, Any]:
        divergences = self._divergences.clip(0)
        percentiles = np.percentile(divergences, _PERCENTILES).tolist()
        return {
            "kl_divergence": float(divergences.mean()),
            "kl_divergence_error": standard_error(divergences),
            "kl_percentiles": dict(zip(map(str, _PERCENTILES), percentiles, strict=True)),
            "top_token_agreement": self._agreed / len(divergences),
        }

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"baseline= needs a temporary file of {math.ceil(self._size / 2**20)} MiB in {tempfile.gettempdir()}: "
                f"{error.strerror}. Set TMPDIR to a folder on a larger disk, or give a shorter text."
            ) from error


def standard_error(values: np.ndarray) -> float:
    """The standard error of their mean, as if they were independent."""
    return float(values.std() / math.sqrt(max(1, len(values) - 1)))


def _normalised(logprobs: np.ndarray) -> np.ndarray:
    return logprobs - np.log(np.exp(logprobs).sum())
