"""Byte-level BPE, which a file calls `gpt2`."""

from functools import cached_property

import tokenizers
from gguf.vocab import bytes_to_unicode
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

from launcher.text.pretokenizers import pretokenizer
from launcher.text.vocabulary import Vocabulary
from models.weights.metadata import Metadata

# Tokens spell each byte as one printable character.
_BYTES = {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}


class BytePairs:
    def __init__(self, keys: Metadata) -> None:
        self._pre = pretokenizer(keys)
        self.add_bos, self.prefix = self._pre.add_bos, ""
        self.vocabulary = Vocabulary(keys, default_ids={})

    def encode(self, text: str) -> list[int]:
        """`text` holds no special tokens."""
        merger, absent = self._merger
        [encoded] = merger.encode_batch_fast([text])  # unlike `encode`, it lets other threads run
        return [part for token in encoded.ids for part in absent.get(token, (token,))]

    def decode(self, spelling: str) -> bytes:
        return b"".join(_BYTES.get(character) or character.encode() for character in spelling)

    @cached_property
    def _merger(self) -> tuple[tokenizers.Tokenizer, dict[int, list[int]]]:
        """The library's tokenizer, and the tokens that replace each id it gives past the vocabulary.

        Bytes and merges may name tokens that the file lacks: SmolLM2 has none for some control characters.
        llama.cpp merges as if they were there, then keeps their ASCII characters. So they get ids of their own.
        """
        ids, merges = self.vocabulary.index(), self._merges()
        needed = (spelling for left, right in merges for spelling in (left, right, left + right))
        lacking = (_BYTES.keys() - ids.keys()) | {spelling for spelling in needed if spelling not in ids}
        spare = dict(enumerate(lacking, len(self.vocabulary.tokens)))
        absent = {token: [ids[c] for c in spelling if c.isascii() and c in ids] for token, spelling in spare.items()}
        ids.update((spelling, token) for token, spelling in spare.items())

        merger = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, ignore_merges=self._pre.whole_words))
        splits = [Split(tokenizers.Regex(pattern), "isolated") for pattern in self._pre.patterns]
        merger.pre_tokenizer = Sequence([*splits, ByteLevel(add_prefix_space=False, use_regex=False)])
        return merger, absent

    def _merges(self) -> list[tuple[str, str]]:
        """In rank order. As in llama.cpp, a repeat keeps its first rank, and what is not two tokens never applies."""
        merges = (merge.partition(" ") for merge in dict.fromkeys(self.vocabulary.keys.array("merges", str)))
        return [(left, right) for left, _, right in merges if left and right]
