"""Byte-level BPE, which a file calls `gpt2`."""

import math
from functools import cached_property
from itertools import chain, count, filterfalse, pairwise

import tokenizers
from gguf.vocab import bytes_to_unicode
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

from launcher.text.pretokenizers import pretokenizer
from launcher.text.vocabulary import Vocabulary
from models.weights.metadata import Metadata

# Tokens spell each byte as one printable character.
_BYTES = {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}
# The library's merger takes a second to build for a large vocabulary. Up to here, plain Python is done sooner.
_FIRST_CHARACTERS, _LONGEST_WORD = 1 << 14, 128


class BytePairs:
    def __init__(self, keys: Metadata) -> None:
        self._pre = pretokenizer(keys)
        self.add_bos, self.prefix = self._pre.add_bos, ""
        self.vocabulary = Vocabulary(keys, default_ids={})
        splits = [Split(tokenizers.Regex(pattern), "isolated") for pattern in self._pre.patterns]
        self._splitter = Sequence([*splits, ByteLevel(add_prefix_space=False, use_regex=False)])
        self._characters: float = 0  # encoded so far

    def encode(self, text: str) -> list[int]:
        """`text` holds no special tokens."""
        self._characters += len(text)
        if self._characters <= _FIRST_CHARACTERS:
            words = [word for word, _ in self._splitter.pre_tokenize_str(text)]
            if all(len(word) <= _LONGEST_WORD for word in words):
                return [token for word in words for part in self._merge(word) for token in self._tokens_of(part)]
        self.prepare()
        merger, absent = self._merger
        [encoded] = merger.encode_batch_fast([text])  # unlike `encode`, it lets other threads run
        return [part for token in encoded.ids for part in absent.get(token, (token,))]

    def prepare(self) -> None:
        """From now on, the library merges every text."""
        self._characters, _ = math.inf, self._merger

    def decode(self, spelling: str) -> bytes:
        return b"".join(_BYTES.get(character) or character.encode() for character in spelling)

    def _merge(self, word: str) -> list[str]:
        """Join the pair of the lowest rank, leftmost first, until none has one."""
        if self._pre.whole_words and word in self._ids:
            return [word]
        ranks, parts = self._ranks, list(word)
        while found := [(ranks[pair], at) for at, pair in enumerate(map(" ".join, pairwise(parts))) if pair in ranks]:
            _, at = min(found)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        return parts

    def _tokens_of(self, spelling: str) -> list[int]:
        """Bytes and merges may name tokens that the file lacks: SmolLM2 has none for some control characters.

        llama.cpp merges as if they were there, then keeps their ASCII characters.
        """
        ids = self._ids
        return [ids[spelling]] if spelling in ids else [ids[c] for c in spelling if c.isascii() and c in ids]

    @cached_property
    def _ids(self) -> dict[str, int]:
        return self.vocabulary.index()

    @cached_property
    def _ranks(self) -> dict[str, int]:
        """By "left right", from the last merge to the first. As in llama.cpp, a repeat keeps its first rank."""
        return dict(zip(reversed(self.vocabulary.keys.array("merges", str)), count(step=-1)))

    @cached_property
    def _merger(self) -> tuple[tokenizers.Tokenizer, dict[int, list[int]]]:
        """The library's tokenizer, and the tokens that replace each id it gives past the vocabulary."""
        ids, ranks = self._ids, self._ranks
        parted = (merge.partition(" ") for merge in sorted(ranks, key=ranks.__getitem__))
        merges = [(left, right) for left, _, right in parted if left and right]  # the others never apply
        needed = chain(_BYTES, chain.from_iterable(merges), map("".join, merges))
        spare = dict(zip(set(filterfalse(ids.__contains__, needed)), count(len(self.vocabulary.tokens))))
        merger = tokenizers.Tokenizer(tokenizers.models.BPE(ids | spare, merges, ignore_merges=self._pre.whole_words))
        merger.pre_tokenizer = self._splitter
        absent = {token: self._tokens_of(spelling) for spelling, token in spare.items()}
        for table in ("_ids", "_ranks"):  # tens of megabytes, which nothing reads again
            vars(self).pop(table, None)
        return merger, absent
