"""A generation as one of a reply's choices: what has come since it was last asked."""

import codecs
import secrets
from collections import deque
from collections.abc import Iterable
from itertools import accumulate
from typing import Any, NamedTuple

from launcher.engine.sequences import Generation, Likeliest
from launcher.server.worker import Mark
from launcher.text.answer import AnswerReader
from launcher.text.tokenizer import Tokenizer

_Decoder = codecs.getincrementaldecoder("utf-8")


class _Token(NamedTuple):
    id: int
    piece: bytes
    start: int  # in characters of the text
    stop: int
    logprob: float | None
    likeliest: Likeliest | None


class Choice:
    def __init__(self, index: int, generation: Generation, tokenizer: Tokenizer, logprobs: bool) -> None:
        self.generation = generation
        self._index, self._tokenizer, self._logprobs = index, tokenizer, logprobs
        self._mark: Mark | None = None
        self._decoder = _Decoder(errors="replace")
        self._decoded = self._shown = 0  # characters
        self._held: deque[_Token] = deque()

    def whole(self, mark: Mark) -> dict[str, Any]:
        raise NotImplementedError

    def deltas(self, mark: Mark) -> list[dict[str, Any]]:
        raise NotImplementedError

    def _take(self, mark: Mark) -> tuple[str, list[_Token]]:
        """The new text, and its tokens. A token waits with its text, or it could give away part of a stop string."""
        generation, new = self.generation, range(self._mark.tokens if self._mark else 0, mark.tokens)
        self._mark = mark
        text = "".join(generation.pieces[new.start : new.stop])
        self._shown += len(text)
        for at in new if self._logprobs else ():
            token, start = generation.token_ids[at], self._decoded
            piece = self._tokenizer.piece(token)
            self._decoded += len(self._decoder.decode(piece))
            scores = generation.logprobs[at], generation.top_logprobs[at]
            self._held.append(_Token(token, piece, start, self._decoded, *scores))
        tokens, held, shown = [], self._held, self._shown
        uncut = mark.finished and self._decoded <= shown
        while held and (uncut or (held[0].start < shown and (mark.finished or held[0].stop <= shown))):
            tokens.append(held.popleft())
        return text, tokens


class ChatChoice(Choice):
    def __init__(
        self, index: int, generation: Generation, tokenizer: Tokenizer, logprobs: bool, reader: AnswerReader
    ) -> None:
        super().__init__(index, generation, tokenizer, logprobs)
        self._reader = reader

    def whole(self, mark: Mark) -> dict[str, Any]:
        said, logprobs = self._read(mark)
        content = None if "tool_calls" in said else ""
        message = {"role": "assistant", "content": content, "refusal": None, **said}
        return {"index": self._index, "message": message, "logprobs": logprobs, "finish_reason": self._reason(said)}

    def deltas(self, mark: Mark) -> list[dict[str, Any]]:
        if mark == self._mark:
            return []
        deltas = [] if self._mark else [self._delta({"role": "assistant", "content": ""})]
        said, logprobs = self._read(mark)
        for index, call in enumerate(said.get("tool_calls", [])):
            call["index"] = index
        if said or (logprobs and logprobs["content"]):
            deltas.append(self._delta(said, logprobs))
        if mark.finished:
            deltas.append(self._delta({}, reason=self._reason(said)))
        return deltas

    def _delta(self, delta: dict[str, Any], logprobs: Any = None, reason: str | None = None) -> dict[str, Any]:
        return {"index": self._index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

    def _read(self, mark: Mark) -> tuple[dict[str, Any], dict[str, Any] | None]:
        text, tokens = self._take(mark)
        parts = self._reader.push(text, last=mark.finished)
        calls = [
            {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}
            for call in parts.calls
        ]
        said = {"reasoning_content": parts.reasoning, "content": parts.content, "tool_calls": calls}
        logprobs = {"content": list(map(self._entry, tokens)), "refusal": None} if self._logprobs else None
        return {name: value for name, value in said.items() if value}, logprobs

    def _reason(self, said: dict[str, Any]) -> str | None:
        reason = self.generation.finish_reason
        return "tool_calls" if "tool_calls" in said and reason == "stop" else reason

    def _entry(self, token: _Token) -> dict[str, Any]:
        def entry(piece: bytes, logprob: float | None) -> dict[str, Any]:
            return {"token": piece.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(piece)}

        others = [entry(self._tokenizer.piece(other), logprob) for other, logprob in token.likeliest or []]
        return entry(token.piece, token.logprob) | {"top_logprobs": others}


class TextChoice(Choice):
    def __init__(
        self, index: int, generation: Generation, tokenizer: Tokenizer, logprobs: bool, prompt: str | None, echo: bool
    ) -> None:
        """`prompt` is the text, unless it came as tokens."""
        super().__init__(index, generation, tokenizer, logprobs)
        self._prompt = tokenizer.decode(generation.prompt_ids) if prompt is None else prompt
        self._came_as_text, self._echo = prompt is not None, echo
        self._decoded = self._shown = len(self._prompt)  # offsets count from the prompt's start

    def whole(self, mark: Mark) -> dict[str, Any]:
        text, tokens = self._take(mark)
        if self._echo:
            text, tokens, self._echo = self._prompt + text, self._prompt_tokens() + tokens, False
        logprobs = {
            "tokens": [_name(token.piece) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": list(map(self._likeliest, tokens)),
            "text_offset": [token.start for token in tokens],
        }
        reason = self.generation.finish_reason if mark.finished else None
        return {
            "index": self._index,
            "text": text,
            "logprobs": logprobs if self._logprobs else None,
            "finish_reason": reason,
        }

    def deltas(self, mark: Mark) -> list[dict[str, Any]]:
        if mark in (self._mark, Mark()):  # the prompt is scored by the time of the first token
            return []
        delta = self.whole(mark)
        return [delta] if delta["text"] or mark.finished or (self._logprobs and delta["logprobs"]["tokens"]) else []

    def _prompt_tokens(self) -> list[_Token]:
        if not self._logprobs:
            return []
        generation, decoder = self.generation, _Decoder(errors="replace")
        pieces = list(self._tokenizer.spell(generation.prompt_ids))
        if self._came_as_text and self._tokenizer.adds_bos:
            pieces[0] = b""
        offsets = list(accumulate((len(decoder.decode(piece)) for piece in pieces), initial=0))
        scores: Iterable[Any] = [None, *generation.prompt_logprobs], [None, *generation.prompt_top_logprobs]
        return list(map(_Token, generation.prompt_ids, pieces, offsets, offsets[1:], *scores))

    def _likeliest(self, token: _Token) -> dict[str, float | None] | None:
        """With the chosen token among them. Where two print alike, the likelier stays."""
        if token.likeliest is None:
            return None
        named: dict[str, float | None] = {}
        for other, logprob in token.likeliest:
            named.setdefault(_name(token.piece if other == token.id else self._tokenizer.piece(other)), logprob)
        named.setdefault(_name(token.piece), token.logprob)
        return named


def _name(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
