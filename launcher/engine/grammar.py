"""Which tokens keep an answer inside a grammar. llguidance works that out on rank 0, from the file's vocabulary."""

import re
import textwrap
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.text.tokenizer import Tokenizer
from launcher.text.worker import Worker, WorkerDied
from models.errors import UserError
from parallel.worker.step import pack_mask

if TYPE_CHECKING:  # most runs have no grammar
    from llguidance import LLMatcher, LLTokenizer

_KEPT = 32  # compiled grammars; agents and batches send the same one again and again
# Forcing picks one spelling of fixed text. Without it, the model picks the tokens that it is used to.
_OPTIONS = '%llguidance {"no_forcing": true}'
# llguidance's errors quote the grammar that we made, by line and column, which tells the schema's author nothing.
_NOISE = re.compile(r"^at \d+\(\d+\): |^\s*(\d+ )?\|.*$|^\s*\^+\s*$|<non-verbose/>|<backtrace>[\s\S]*", re.MULTILINE)


class Grammar:
    """A place in a grammar. Once it has failed it stays so, and `advance` says why."""

    def __init__(self, start: "LLMatcher", tokens: Iterable[int] = ()) -> None:
        self._start, self._tokens = start, list(tokens)
        self._matcher = self._replayed()

    def copy(self) -> "Grammar":
        return Grammar(self._start, self._tokens)

    def _replayed(self) -> "LLMatcher":
        matcher = self._start.deep_copy()
        matcher.consume_tokens(self._tokens)
        return matcher

    @property
    def is_over(self) -> bool:
        return self._matcher.is_stopped()

    def allowed_start(self, tokens: list[int]) -> list[int]:
        return tokens[: self._matcher.validate_tokens(tokens)]

    def mask_after(self, tokens: list[int]) -> str:
        """For `Step.masks`, if `tokens` came next."""
        if not tokens:
            return pack_mask(self._matcher.compute_bitmask())
        self._matcher.consume_tokens(tokens)
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():  # it cannot be rolled back, and the answer may yet go another way
            self._matcher = self._replayed()
        else:
            self._matcher.rollback(len(tokens))
        return pack_mask(bits)

    def advance(self, token: int) -> str | None:
        """Gives the error, if there is one."""
        # At a dead end llguidance allows an end token, and takes it as if all were well.
        if self._matcher.consume_token(token) and not self._matcher.is_error():
            self._tokens.append(token)
            return None
        return f"The answer cannot be kept to the schema: {_cause(self._matcher)} Simplify the schema."


class Grammars:
    """For any thread. One grammar is compiled at a time, so many new ones take one core from the model at most."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._index: LLTokenizer | None = None
        self._trial = Worker(Path(__file__).with_name("grammar_trial.py"))
        self._compiling = threading.Lock()
        self._compiled = lru_cache(_KEPT)(self._compile)

    def expect_many(self) -> None:
        """Index the vocabulary now. That holds the interpreter, and so every other thread, for a noticeable time."""
        with suppress(UserError), self._compiling:  # it is said again when a grammar is asked for
            self._indexed()

    def lark(self, source: str) -> Grammar:
        """`source` is in llguidance's Lark, where `%json {...}` stands for a schema."""
        if isinstance(compiled := self._compiled(f"{_OPTIONS}\n{source}"), str):
            raise UserError(compiled)
        return Grammar(compiled)

    def _compile(self, source: str) -> "LLMatcher | str":
        """Or why it cannot be compiled, which is kept too."""
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)  # its defaults bound the work of each mask
        with self._compiling:
            try:
                self._trial.ask(source)  # other faults are left for the real compilation to name
            except WorkerDied:
                return "The schema is too deep or too costly to compile. Use fewer properties and $refs."
            matcher = LLMatcher(self._indexed(), source, log_level=0, limits=limits)
            matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            return f"The schema cannot be enforced: {_cause(matcher)} Correct or simplify it."
        return matcher

    def _indexed(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        if self._index is None:
            if not (ends := sorted(token for token in self._tokenizer.end_ids if token < self._vocabulary)):
                raise UserError("A schema needs an end token, and this model has none. Leave the schema out.")
            pieces = _Pieces(self._tokenizer, self._vocabulary, ends)
            self._index = LLTokenizer(TokenizerWrapper(pieces), eos_token=ends, slices=LLTokenizer.json_slices())
        return self._index


class _Pieces:
    """A vocabulary as llguidance reads it. Tokens that print nothing are special, and no text matches them."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, ends: list[int]) -> None:
        printed = [b"" if token in ends else tokenizer.piece(token) for token in range(vocabulary)]
        self.tokens = [piece or b"<[%d]>" % token for token, piece in enumerate(printed)]
        self.special_token_ids = [token for token, piece in enumerate(printed) if not piece]
        self.eos_token_id, self.bos_token_id = ends[0], None
        self._bytes = {piece[0]: token for token, piece in enumerate(printed) if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """llguidance wants some way to spell a text, though only forcing depends on which."""
        return [self._bytes[byte] for byte in text if byte in self._bytes]


def _cause(matcher: "LLMatcher") -> str:
    cause = _NOISE.sub("", matcher.get_error()).replace("NoExtensionBias", "no text fits it")
    return textwrap.shorten(cause, 300).rstrip(".") + "."
