"""Which tokens keep an answer inside a JSON schema. llguidance works that out on rank 0, from the file's vocabulary."""

import json
import re
import textwrap
import threading
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from launcher.text.tokenizer import Tokenizer
from models.errors import UserError
from parallel.step import pack_mask

MAX_SCHEMA_CHARACTERS = 200_000

_LIMITS = LLParserLimits(verbose_errors=False)  # its defaults bound the work of compiling, and of each mask
# Free white space would let a model pad its answer for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Forcing picks one spelling of fixed text. Without it, the model picks the tokens that it is used to.
_OPTIONS = '%llguidance {"no_forcing": true}'


class Grammar:
    """A place in a grammar. Once it has failed it stays so, and `advance` says why."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    @property
    def is_over(self) -> bool:
        return self._matcher.is_stopped()

    def allowed_start(self, tokens: list[int]) -> list[int]:
        return tokens[: self._matcher.validate_tokens(tokens)]

    def mask_after(self, tokens: list[int]) -> str:
        """For `Draw.allowed`, if `tokens` came next."""
        if not tokens:
            return pack_mask(self._matcher.compute_bitmask())
        self._matcher.consume_tokens(tokens)
        bits = self._matcher.compute_bitmask()
        self._matcher.rollback(len(tokens))
        return pack_mask(bits)

    def advance(self, token: int) -> str | None:
        """Gives the error, if there is one."""
        if self._matcher.consume_token(token):
            return None
        return f"The answer cannot be kept to the schema: {_cause(self._matcher)} Simplify the schema."


class Grammars:
    """For any thread. The index of the vocabulary is built when the first schema comes."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._index: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, schema: dict[str, Any], frame: str = "start: json") -> Grammar:
        """`frame` is a Lark grammar for the whole answer, in which the rule `json` stands for the schema."""
        try:
            text = json.dumps({**schema, "x-guidance": _LAYOUT})
        except RecursionError:
            raise UserError("The schema is nested too deeply. Flatten it.") from None
        if len(text) > MAX_SCHEMA_CHARACTERS:
            raise UserError(f"The schema has over {MAX_SCHEMA_CHARACTERS} characters, which is the limit. Shorten it.")
        return self.lark(f"{frame}\njson: %json {text}")

    def lark(self, source: str) -> Grammar:
        matcher = LLMatcher(self._indexed(), f"{_OPTIONS}\n{source}", log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise UserError(f"The schema cannot be enforced: {_cause(matcher)} Correct or simplify it.")
        return Grammar(matcher)

    def _indexed(self) -> LLTokenizer:
        with self._lock:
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


def _cause(matcher: LLMatcher) -> str:
    # llguidance quotes the grammar that we made, by line and column, which tells the schema's author nothing.
    cause = re.sub(r"(?m)^at \d+\(\d+\): |^\s*(\d+ )?\|.*$|<non-verbose/>", "", matcher.get_error())
    return textwrap.shorten(cause.replace("NoExtensionBias", "no text fits it"), 300).rstrip(".") + "."
