"""Text to token ids and back, from a file's metadata alone. The ids are llama.cpp's."""

import json
import logging
import re
import reprlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import takewhile
from typing import Any

from gguf import TokenType

from launcher.text.byte_pairs import BytePairs
from launcher.text.constraint import BadField
from launcher.text.sentence_pieces import SentencePieces
from launcher.text.specials import SPECIAL, Mask, Specials, is_marker
from launcher.text.template import ChatTemplate
from launcher.text.vocabulary import Vocabulary
from launcher.text.windows import WINDOW, in_windows
from models.errors import UserError
from models.weights.metadata import Metadata

log = logging.getLogger(__name__)

# The regex engine of `tokenizers` panics after ten million steps back in one match; ours take up to two a character.
MAX_CHARACTERS = 4_000_000
CUT = "97531246808642"  # in a message: the prompt ends here. Digits, which no filter of a template changes

_RERANK_TEMPLATE = "tokenizer.chat_template.rerank"  # not Jinja, despite its name
_MODELS: dict[str, type[BytePairs | SentencePieces]] = {"gpt2": BytePairs, "gemma4": BytePairs, "llama": SentencePieces}
_BYTE_TOKENS = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}


class TooLong(UserError):
    """A text that cannot come to as few tokens as were allowed."""


class Tokenizer:
    """What only encoding needs is built, and checked, when the first text is encoded.

    With `context`, a text far too long for it is refused from its start.
    """

    def __init__(self, metadata: Metadata, chat_template: bool | str = True) -> None:
        """`chat_template` is the setting of that name, which may name a file."""
        keys = metadata.under("tokenizer.ggml")
        name = keys.get("model", str)
        if name not in _MODELS:
            raise UserError(
                f"{keys.path}: the tokenizer {reprlib.repr(name)} in {keys.prefix}model is not supported. "
                "Use a model with BPE (gpt2, gemma4) or SentencePiece (llama)."
            )
        self._model = _MODELS[name](keys)
        self._vocabulary = vocabulary = self._model.vocabulary
        self._template = ChatTemplate(
            metadata, MAX_CHARACTERS, None if isinstance(chat_template, bool) else chat_template
        )
        # The first Gemma 4 files say that they want no BOS, and write nonsense without one.
        adds_bos = name == "gemma4" or keys.get("add_bos_token", bool, self._model.add_bos)
        self._start = [_needed(vocabulary, "bos", vocabulary.bos)] if adds_bos else []
        self._end = [_needed(vocabulary, "eos", vocabulary.eos)] if keys.get("add_eos_token", bool, False) else []
        self._model_name = metadata.get("general.name", str, "")
        self._metadata = metadata
        self._pieces: dict[int, bytes] = {}
        self._warned: set[str] = set()

        self.vocab_size: int = len(vocabulary.tokens)
        self.end_ids: frozenset[int] = vocabulary.end_ids
        suppressed = keys.array("suppress_tokens", int) if "suppress_tokens" in keys else []
        self.suppressed_ids: frozenset[int] = frozenset(token for token in suppressed if 0 <= token < self.vocab_size)
        self.adds_bos: bool = bool(self._start)
        self.has_chat_template: bool = self._template.in_file
        self.chat_template: str = self._template.source

    def expect_chat(self) -> None:
        """Starts the template's process in the background, so that the first `encode_chat` is quicker."""
        if self.has_chat_template:
            self._template.start()

    def expect_many(self) -> None:
        """Build now whatever a long text needs, so that no later one is held up."""
        self._model.prepare()

    def encode(self, text: str, ends: bool = True, context: int | None = None) -> list[int]:
        """Raw text: special tokens are parsed. With `ends`, BOS and EOS are added where the file asks for them."""
        tokens = self._encode(text, text, context)
        if ends and self._start and tokens[:1] == self._start:
            self.warn_once(
                f"A prompt starts with the BOS token {self.spelling(tokens[0])!r}, and this model adds one too, "
                "so it has two. Leave it out of the text."
            )
        return self._start + tokens + self._end if ends else tokens

    def encode_document(self, text: str) -> list[int]:
        """As llama.cpp reads a file: control tokens that it spells, such as WikiText's <unk>, stay text. No EOS."""
        masked = text
        for spelling in self._specials.control:
            masked = masked.replace(spelling, "\0" * len(spelling))
        return self._start + self._encode(text, masked, None)

    def encode_rendered(self, text: str) -> list[int]:
        """Raw text that a chat template may have written: it starts with one BOS at most, and gets no EOS."""
        return self._with_one_bos(text, text, None)

    def encode_infill(self, prefix: str, suffix: str, context: int | None = None) -> list[int]:
        """The prompt for the text between `prefix` and `suffix`, in which special tokens stay text."""
        before, after, middle = self._vocabulary.infill_ids()
        if before is None or after is None or middle is None:
            raise BadField("This model has no fill-in-the-middle tokens. Leave out suffix.", "suffix")
        first, second = (self._encode(text, "", context) for text in (prefix, suffix))
        return [*self._start, before, *first, after, *second, middle]

    def encode_pair(self, query: str, document: str, context: int | None = None) -> list[int]:
        """A reranker's prompt, in which the special tokens that the two texts spell stay text."""
        parts = re.split(r"\{(query|document)\}", self._metadata.get(_RERANK_TEMPLATE, str))
        if sorted(parts[1::2]) != ["document", "query"]:
            raise self._metadata.error(_RERANK_TEMPLATE, "should have {query} and {document} once each")
        masked = list(parts)
        parts[1::2] = texts = [query if name == "query" else document for name in parts[1::2]]
        masked[1::2] = ["\0" * len(text) for text in texts]
        return self._encode("".join(parts), "".join(masked), context)

    def encode_chat(
        self, messages: list[dict[str, Any]], context: int | None = None, cut: bool = False, /, **variables: Any
    ) -> list[int]:
        """The prompt for the assistant's next turn, or with `add_generation_prompt=False` the conversation alone.

        `variables` go to the template, such as `tools` and `enable_thinking`. Special tokens that they or the messages
        spell out stay text, as `Mask` says. With `cut`, the prompt ends where the last message has `CUT`.
        """
        if not self.has_chat_template:
            self.warn_once(
                f"{self._vocabulary.keys.path} has no chat template, so messages are written as ChatML, which the "
                "model may not know. Give its own template with chat_template=FILE."
            )
        text, masked = self._render(messages, variables)
        if (end := text.rfind(CUT) if cut else len(text)) < 0:
            raise BadField(
                "The chat template leaves out the end of the last message, so it cannot be continued. "
                "Give the prompt as raw text.",
                "continue_final_message",
            )
        return self._with_one_bos(text[:end], masked[:end], context)

    def render_chat(self, messages: list[dict[str, Any]], /, **variables: Any) -> str:
        """The text that `encode_chat` encodes."""
        return self._render(messages, variables)[0]

    def printed(self, text: str) -> str:
        """What is seen of an answer that spells `text`, up to its end token."""
        parts = takewhile(lambda part: part not in self.end_ids, self._specials.split(text, text))
        return "".join(self.piece(part).decode() if isinstance(part, int) else part for part in parts)

    def warn_once(self, warning: str) -> None:
        """Logs a warning the first time only, where each row or request would repeat it."""
        if warning not in self._warned:
            self._warned.add(warning)
            log.warning("%s", warning)

    def piece(self, token: int) -> bytes:
        """What a token prints, which may be part of a character. A model may have more rows than there are tokens."""
        if (piece := self._pieces.get(token)) is None:
            piece = self._pieces[token] = self._piece(token)
        return piece

    def spelling(self, token: int | None) -> str:
        """A token as the vocabulary spells it, whether or not it prints."""
        return self._vocabulary.tokens[token] if token is not None and token < self.vocab_size else ""

    def _piece(self, token: int) -> bytes:
        if not 0 <= token < self.vocab_size:
            return b""
        spelling = self._vocabulary.tokens[token]
        match self._vocabulary.types[token]:
            case TokenType.NORMAL:
                return self._model.decode(spelling)
            case TokenType.USER_DEFINED:
                return spelling.encode()
            case TokenType.BYTE:
                return _BYTE_TOKENS.get(spelling, b"")
            case _:
                return spelling.encode() if is_marker(spelling) and token not in self.end_ids else b""

    def spell(self, tokens: Iterable[int]) -> Iterator[bytes]:
        """Undoes `encode`, token by token: special tokens are spelt out, and a space that it added is left out."""
        added = self._model.prefix.encode()
        for token in tokens:
            if token < self.vocab_size and self._vocabulary.types[token] in SPECIAL:
                piece, added = self.spelling(token).encode(), self._model.prefix.encode()
            else:
                piece, added = self.piece(token).removeprefix(added), b""
            yield piece

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(self.spell(tokens)).decode(errors="replace")

    @cached_property
    def _specials(self) -> Specials:
        return Specials(self._vocabulary, self.chat_template, self._model_name)

    def _render(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> tuple[str, str]:
        """The text, and the same with the special tokens of the messages masked."""
        bos, eos = (self.spelling(token) for token in (self._vocabulary.bos, self._vocabulary.eos))
        variables = {"tools": None, "documents": None, "add_generation_prompt": True, **variables, "messages": messages}
        try:
            said = json.dumps(variables, ensure_ascii=False)
            _check(said)
            mask = Mask(self._specials, in_use="".join((said, self._template.source, bos, eos)))
            variables = mask.apply(variables)
        except RecursionError:
            raise UserError("The messages are nested too deeply. Flatten them.") from None
        except TypeError as error:
            raise UserError(f"The messages cannot be written as JSON: {error}. Use texts and numbers.") from None
        masked = self._template.render(variables | {"bos_token": bos, "eos_token": eos})
        return mask.undo(masked), masked

    def _with_one_bos(self, text: str, masked: str, context: int | None) -> list[int]:
        """Many templates write a BOS of their own, which takes the place of the file's."""
        bos = self._vocabulary.bos
        if bos is not None and (own := re.match(rf"(?:\s*{re.escape(self.spelling(bos))})+", masked)):
            return [bos, *self._encode(text[own.end() :], masked[own.end() :], context)]
        return self._start + self._encode(text, masked, context)

    def _encode(self, text: str, masked: str, context: int | None) -> list[int]:
        _check(text)
        tokens: list[int] = []
        for part in self._specials.split(text, masked):
            for some in [[part]] if isinstance(part, int) else self._in_windows(self._model.prefix + part):
                tokens += some
                if context is not None and len(text) > WINDOW and len(tokens) > 2 * context:
                    raise TooLong(
                        f"The prompt has {len(text)} characters, too many for the context of {context}. Shorten it."
                    )
        return tokens

    def _in_windows(self, text: str) -> Iterator[list[int]]:
        return in_windows(text, self._model.encode, self.piece)


def _check(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise TooLong(f"The text has {len(text)} characters, and the limit is {MAX_CHARACTERS}. Split it.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"The text is not valid Unicode: it holds the lone surrogate {text[error.start]!a}. Give it as UTF-8."
        ) from None


def _needed(vocabulary: Vocabulary, role: str, token: int | None) -> int:
    if token is None:
        raise vocabulary.keys.error(f"{role}_token_id", "is missing, and every text needs that token")
    return token
