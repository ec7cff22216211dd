"""What the scheduler asks of the workers, and what comes back. Both travel as arrays, with a little JSON behind.

A step is a delta. Workers keep each request slot's page tables and sampling state, and a step names only what changes.
"""

import base64
import json
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import numpy as np

PENDING = -1  # as a token: the one that an earlier step is still sampling for this slot
SAMPLE = -1  # in `Step.given`
NEVER = -1e30  # as a bias. It is finite, so that a grammar which allows nothing else can still end

Likeliest = list[tuple[int, float]]  # tokens and their log-probabilities, best first
Detail = Likeliest | np.ndarray

_STEP_HEADER, _OUTPUT_HEADER = struct.Struct("<6i"), struct.Struct("<2qd")
_CHUNK_FIELDS, _CHANGE_FIELDS = 6, 4


class SamplingParams(NamedTuple):
    """What a sequence wants at each position that it asks about."""

    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    listed: int = 0  # how many of the likeliest tokens to report
    vector: Literal["logprobs", "hidden"] | None = None  # over the whole vocabulary, or after the final norm
    # Changes to the logits, in this order and before temperature. Log-probabilities do not show them.
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Sequence[tuple[int, float]] = ()
    held_back: Sequence[int] = ()  # tokens that the answer's first `min_tokens` may not be
    min_tokens: int = 0
    # Positions:
    prompt_start: int = 0
    prompt_end: int = 0
    noise_offset: int = 0  # added to the position that the noise depends on

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


class Admission(NamedTuple):
    """A sequence takes a request slot."""

    slot: int
    adapter: int
    params: SamplingParams
    tokens: Sequence[int]  # all so far if it has penalties, since those that are cached appear in no step


@dataclass
class Step:
    """All arrays are int32."""

    chunks: np.ndarray  # [6, chunks]: slot, position, token count, latent attention's form, state source and target
    tokens: np.ndarray
    rows: np.ndarray  # the tokens that need a result, in rising order
    given: np.ndarray  # for each row, the token to score, or `SAMPLE`
    table_changes: np.ndarray  # [changes, 4], for `PageTables.write`
    admissions: list[Admission] = field(default_factory=list)
    masks: dict[int, str] = field(default_factory=dict)  # by place in `rows`; from `pack_mask`
    proposals: dict[int, int] = field(default_factory=dict)  # by slot, the most tokens to draft after this step
    waits_for: int = 0  # how many steps back its `PENDING` tokens are sampled
    wants_figures: bool = False

    @property
    def n_tokens(self) -> int:
        return len(self.tokens)

    @property
    def slots(self) -> np.ndarray:
        slots: np.ndarray = self.chunks[0]
        return slots

    @property
    def positions(self) -> np.ndarray:
        positions: np.ndarray = self.chunks[1]
        return positions

    @property
    def counts(self) -> np.ndarray:
        counts: np.ndarray = self.chunks[2]
        return counts

    def token_slots(self) -> np.ndarray:
        return np.repeat(self.slots, self.counts)

    def token_positions(self) -> np.ndarray:
        counts = self.counts
        return np.arange(self.n_tokens) + np.repeat(self.positions - counts.cumsum() + counts, counts)

    def encode(self) -> bytes:
        sizes = len(self.slots), self.n_tokens, len(self.rows), len(self.table_changes)
        arrays = self.chunks, self.tokens, self.rows, self.given, self.table_changes
        rest = _json(self.admissions, list(self.masks.items()), list(self.proposals.items()))
        header = _STEP_HEADER.pack(*sizes, self.waits_for, self.wants_figures)
        return b"".join([header, *(array.tobytes() for array in arrays), rest])

    @classmethod
    def decode(cls, data: bytes) -> Self:
        chunks, tokens, rows, changes, waits_for, wants_figures = _STEP_HEADER.unpack_from(data)
        reader = _Reader(data, _STEP_HEADER.size)
        step = cls(
            reader.array(np.int32, _CHUNK_FIELDS * chunks).reshape(_CHUNK_FIELDS, chunks),
            reader.array(np.int32, tokens),
            reader.array(np.int32, rows),
            reader.array(np.int32, rows),
            reader.array(np.int32, _CHANGE_FIELDS * changes).reshape(changes, _CHANGE_FIELDS),
            waits_for=waits_for,
            wants_figures=bool(wants_figures),
        )
        if rest := reader.rest():
            step.admissions = [Admission(slot, lora, SamplingParams(*own), ids) for slot, lora, own, ids in rest[0]]
            step.masks, step.proposals = map(dict, rest[1:])
        return step


@dataclass
class StepOutput:
    """An entry for each of a step's rows."""

    tokens: np.ndarray  # int32
    logprobs: np.ndarray  # float64; not finite if any logit was not
    details: dict[int, Detail] = field(default_factory=dict)  # the likeliest tokens, or a vector, where asked for
    drafts: dict[int, list[int]] = field(default_factory=dict)  # by request slot, for `Step.proposals`
    draft_seconds: float = 0.0  # that those took

    @classmethod
    def blank(cls, rows: int) -> Self:
        return cls(np.zeros(rows, np.int32), np.zeros(rows))

    def put(self, rows: np.ndarray, part: "StepOutput") -> None:
        self.tokens[rows], self.logprobs[rows] = part.tokens, part.logprobs
        self.details |= {int(rows[row]): detail for row, detail in part.details.items()}

    def encode(self) -> bytes:
        vectors = [detail for detail in self.details.values() if isinstance(detail, np.ndarray)]
        index = [(row, len(each) if isinstance(each, np.ndarray) else each) for row, each in self.details.items()]
        header = _OUTPUT_HEADER.pack(len(self.tokens), sum(map(len, vectors)), self.draft_seconds)
        arrays = (array.tobytes() for array in (self.logprobs, self.tokens, *vectors))
        return b"".join([header, *arrays, _json(index, list(self.drafts.items()))])

    @classmethod
    def decode(cls, data: bytes) -> Self:
        rows, values, draft_seconds = _OUTPUT_HEADER.unpack_from(data)
        reader = _Reader(data, _OUTPUT_HEADER.size)
        logprobs = reader.array(np.float64, rows)
        output, vectors = cls(reader.array(np.int32, rows), logprobs), reader.array(np.float32, values)
        index, drafts = reader.rest() or ([], [])
        output.drafts, output.draft_seconds = dict(drafts), draft_seconds
        for row, entry in index:
            if isinstance(entry, int):
                output.details[row], vectors = vectors[:entry].copy(), vectors[entry:]
            else:
                output.details[row] = [(token, logprob) for token, logprob in entry]
        return output


def _json(*parts: list[Any]) -> bytes:
    return json.dumps(parts).encode() if any(parts) else b""


class _Reader:
    def __init__(self, data: bytes, start: int) -> None:
        self._data, self._at = data, start

    def array(self, dtype: type, count: int) -> np.ndarray:
        array: np.ndarray = np.frombuffer(self._data, dtype, count, self._at)
        self._at += array.nbytes
        return array

    def rest(self) -> Any:
        return json.loads(self._data[self._at :]) if self._at < len(self._data) else None


def pack_mask(bits: bytes) -> str:
    """`bits` has one for each token that is allowed, lowest first."""
    return base64.b64encode(zlib.compress(bits, 1)).decode()


def unpack_mask(mask: str) -> bytes:
    return zlib.decompress(base64.b64decode(mask))
