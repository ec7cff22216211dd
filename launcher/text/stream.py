"""Generated tokens to text that is safe to show as it comes."""

import codecs
from collections.abc import Sequence

from launcher.text.tokenizer import Tokenizer


def unfinished(text: str, strings: Sequence[str]) -> int:
    """The first place from which `text` may turn out to be one of `strings`, or else its end."""
    starts = range(max(0, len(text) - max(map(len, strings), default=0)), len(text))
    return next((start for start in starts if any(string.startswith(text[start:]) for string in strings)), len(text))


class TextStream:
    """Holds back a partial UTF-8 character, and whatever may turn out to be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = ()) -> None:
        self._tokenizer, self._stop = tokenizer, stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False  # a stop string was found; it and all that follows are cut

    def push(self, token: int) -> str:
        """The text that this token makes final."""
        return self._release(self._decoder.decode(self._tokenizer.piece(token)))

    def finish(self) -> str:
        """The text still held back, once no token follows."""
        text = self._release(self._decoder.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, new: str) -> str:
        if not self._stop:
            return new
        if self.stopped:
            return ""
        text = self._held + new
        if found := [start for string in self._stop if (start := text.find(string)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = unfinished(text, self._stop)
        self._held = text[safe:]
        return text[:safe]
