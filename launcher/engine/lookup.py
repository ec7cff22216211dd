"""Drafts with no model: what followed the last time that the sequence's latest tokens came up."""

import sys
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from launcher.engine.sequences import Sequence
from launcher.engine.speculation import Drafter

# The tokens that match, and the most to draft from that. Wrong drafts cost time, and a match of two is mostly chance.
_TRUST = {16: 63, 8: 15, 4: 7, 3: 3}


class Lookup(Drafter):
    is_autoregressive = False

    def __init__(self) -> None:
        # One character for each token, because searching a string is fast and needs no index.
        self._texts: WeakKeyDictionary[Sequence, str] = WeakKeyDictionary()

    def __call__(self, sequences: list[Sequence], most: int) -> list[list[int]]:
        return [self._draft(sequence, most) for sequence in sequences]

    def _draft(self, sequence: Sequence, most: int) -> list[int]:
        text, lead = self._texts.get(sequence, ""), len(sequence.adapter.lead)
        text += "".join(chr(token % sys.maxunicode) for token in sequence.tokens[len(text) :])
        self._texts[sequence] = text
        if text.rfind(text[-min(_TRUST) :], lead, -1) < 0:  # the usual case, which so takes one search
            return []
        for length, trusted in _TRUST.items():
            if (found := text.rfind(text[-length:], lead, -1)) >= 0:
                count, start = min(most, trusted), found + length
                return list(islice(cycle(sequence.tokens[start : start + count]), count))
        return []
