"""Windows through a GGUF model, on any mapping."""

from collections.abc import Iterator
from typing import cast

import numpy as np
from tqdm import tqdm

from launcher.engine.runtime import Runtime
from launcher.engine.sequences import Scoring
from launcher.perplexity.windows import OnLogprobs, Windows
from models.errors import UserError


def score(runtime: Runtime, windows: Windows, on_logprobs: OnLogprobs | None) -> np.ndarray:
    """The log-probability of each scored token."""
    if runtime.adapter.lead:
        raise UserError("lora= holds a tuned prompt, which task=perplexity does not support. Leave it out.")

    def scoring(number: int, ids: list[int]) -> Scoring:
        each = on_logprobs and (lambda index, logprobs: on_logprobs(windows.number(number, index), logprobs))
        return Scoring(number, ids, runtime.adapter, first=windows.first, on_logprobs=each)

    found = []
    finished = runtime.loop.finish_in_order(scoring(*window) for window in enumerate(windows))
    for window in tqdm(cast(Iterator[Scoring], finished), total=len(windows), unit="window", disable=None, leave=False):
        if window.error is not None:
            raise UserError(f"Window {window.id + 1} of the text cannot be scored. {window.error}")
        found.append(np.array(window.logprobs))
    return np.concatenate(found)
