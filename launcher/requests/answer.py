"""A request's generations, read into events as they grow."""

import codecs
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

from launcher.engine import sequences
from launcher.engine.sequences import Generation, Likeliest
from launcher.requests.events import Arguments, CallStart, Content, Event, Finished, Reasoning, Scored, Token, Usage
from launcher.requests.free_text import InputReader
from launcher.text.tokenizer import Tokenizer

_Decoder = codecs.getincrementaldecoder("utf-8")


class Progress(NamedTuple):
    """A snapshot of how far a sequence has come. Up to there it may be read while the engine's thread adds to it."""

    tokens: int = 0  # generated
    finished: bool = False

    @classmethod
    def of(cls, sequence: sequences.Sequence) -> "Progress":
        return cls(len(sequence.token_ids) if isinstance(sequence, Generation) else 0, sequence.finished)


class Answer:
    def __init__(self, choices: Sequence["Choice"], n: int) -> None:
        self.generations = [choice.generation for choice in choices]
        self._choices, self._n = choices, n

    def read(self, progress: Sequence[Progress] | None = None) -> dict[int, list[Event]]:
        """The new events of each choice that has any. Without `progress`, it reads all that is there."""
        ends = progress or map(Progress.of, self.generations)
        read = (choice.read(*end) for choice, end in zip(self._choices, ends, strict=True))
        return {index: events for index, events in enumerate(read) if events}

    @property
    def usage(self) -> Usage:
        """The token counts of what `read` has returned so far."""
        firsts = self.generations[:: self._n]
        return Usage(
            prompt=sum(len(first.prompt_ids) for first in firsts),
            cached=sum(first.cached_tokens for first in firsts),
            generated=sum(choice.tokens for choice in self._choices),
            reasoning=sum(choice.reasoning_tokens for choice in self._choices),
        )


class Choice:
    """One generation of a request, as in OpenAI's `choices`. It keeps track of how much has been read."""

    def __init__(self, generation: Generation, tokenizer: Tokenizer, logprobs: bool, offset: int = 0) -> None:
        self.generation, self._tokenizer, self._logprobs = generation, tokenizer, logprobs
        self.tokens = self.reasoning_tokens = 0
        self._finished = self._called = False
        self._decoder = _Decoder(errors="replace")
        self._decoded = self._shown = offset  # characters
        self._held: deque[Token] = deque()

    def read(self, tokens: int, finished: bool) -> list[Event]:
        if (tokens, finished) == (self.tokens, self._finished):
            return []
        new, self.tokens, self._finished = range(self.tokens, tokens), tokens, finished
        events: list[Event] = []
        if self._logprobs and (scored := self._scored(new)):
            events.append(Scored(scored))
        events += self._said(new)
        if finished:
            generation = self.generation
            mean = fmean(generation.logprobs or [0.0])
            if generation.finish_reason == "length":
                events.append(Finished("length", None, mean))
            else:
                events.append(Finished("tool_calls" if self._called else "stop", generation.stop_string, mean))
        return events

    def _said(self, new: range) -> Iterator[Event]:
        raise NotImplementedError

    def _scored(self, new: range) -> list[Token]:
        """The tokens to report. One is held back with its text, or it could give away part of a stop string."""
        generation, held = self.generation, self._held
        for at in new:
            piece, start = self._tokenizer.piece(token := generation.token_ids[at]), self._decoded
            self._decoded += len(self._decoder.decode(piece))
            self._shown += len(generation.pieces[at])
            alternatives = self._spelt(generation.top_logprobs[at] if generation.top_logprobs else [], token, piece)
            held.append(Token(piece, start, self._decoded, generation.logprobs[at], alternatives))
        tokens, shown, finished = [], self._shown, self._finished
        uncut = finished and self._decoded <= shown
        while held and (uncut or (held[0].start < shown and (finished or held[0].stop <= shown))):
            tokens.append(held.popleft())
        return tokens

    def _spelt(self, likeliest: Likeliest, token: int, piece: bytes) -> list[tuple[bytes, float]]:
        return [(piece if other == token else self._tokenizer.piece(other), logprob) for other, logprob in likeliest]


class ChatChoice(Choice):
    """A chat's answer, parsed into reasoning, content and tool calls. A free-text tool's `Arguments` are not JSON."""

    def __init__(
        self,
        generation: Generation,
        tokenizer: Tokenizer,
        logprobs: bool,
        push: Callable[[str, bool], Sequence[Event]],
        free_text_tools: Collection[str],
    ) -> None:
        super().__init__(generation, tokenizer, logprobs)
        self._push, self._free_text_tools = push, free_text_tools
        self._input: InputReader | None = None

    def read(self, tokens: int, finished: bool) -> list[Event]:
        """Token by token if they are scored, so that the scores of the reasoning and of the content stay apart."""
        events: list[Event] = []
        for end in range(self.tokens + 1, tokens) if self._logprobs else ():
            events += super().read(end, False)
        return events + super().read(tokens, finished)

    def _said(self, new: range) -> Iterator[Event]:
        for at in new:
            for event in self._push(self.generation.pieces[at], False):
                if isinstance(event, Reasoning):
                    self.reasoning_tokens = at + 1
                yield from self._unwrapped(event)
        if self._finished:
            for event in self._push("", True):
                yield from self._unwrapped(event)
            yield from self._end_input()

    def _unwrapped(self, event: Event) -> Iterator[Event]:
        if isinstance(event, Arguments) and self._input is not None:
            if text := self._input.push(event.text):
                yield Arguments(text)
            return
        yield from self._end_input()
        if isinstance(event, CallStart):
            self._called = True
            self._input = InputReader() if event.name in self._free_text_tools else None
        yield event

    def _end_input(self) -> Iterator[Event]:
        reader, self._input = self._input, None
        if reader is not None and (text := reader.finish()):
            yield Arguments(text)


class RawChoice(Choice):
    def __init__(
        self, generation: Generation, tokenizer: Tokenizer, logprobs: bool, prompt: str, added_bos: bool, echo: bool
    ) -> None:
        super().__init__(generation, tokenizer, logprobs, offset=len(prompt))
        self._prompt, self._added_bos, self._echo = prompt, added_bos, echo

    def read(self, tokens: int, finished: bool) -> list[Event]:
        events = super().read(tokens, finished)
        if not (events and self._echo):  # the prompt is scored by the time of the first token
            return events
        self._echo = False
        scores = [Scored(self._prompt_tokens())] if self._logprobs else []
        return [*scores, Content(self._prompt), *events]

    def _said(self, new: range) -> Iterator[Event]:
        if text := "".join(self.generation.pieces[new.start : new.stop]):
            yield Content(text)

    def _prompt_tokens(self) -> list[Token]:
        generation, decoder = self.generation, _Decoder(errors="replace")
        pieces = list(self._tokenizer.spell(generation.prompt_ids))
        if self._added_bos:
            pieces[0] = b""
        offsets = list(accumulate((len(decoder.decode(piece)) for piece in pieces), initial=0))
        alternatives = map(self._spelt, generation.prompt_top_logprobs, generation.prompt_ids[1:], pieces[1:])
        logprobs = [None, *generation.prompt_logprobs]
        return list(map(Token, pieces, offsets, offsets[1:], logprobs, [None, *alternatives]))
