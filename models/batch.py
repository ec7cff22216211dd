"""One step's tokens, as a flat list from many sequences. Chunks of prefill and decode tokens share a batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from models.state.paged import PAGE, pages_for

NO_STATE = -1  # as a source: recurrent state starts from zeros


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """Ready to be copied to `device`. From memory that is not pinned, a copy may wait for all that is queued there."""
    return torch.from_numpy(array).pin_memory() if device.type == "cuda" else torch.from_numpy(array)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


@dataclass(slots=True)  # not frozen, which would take four times as long to make
class Chunk:
    """Consecutive tokens of one sequence: a piece of its prompt, or the one token that it decodes."""

    tokens: Sequence[int]
    position: int  # of the first token; everything before it is in the cache
    pages: Sequence[int]  # the sequence's cache pages, up to its last token here
    adapter: int = 0  # which of the job's adapters it runs with, from 1; 0 is the base model
    expanded: bool | None = None  # latent attention's form. None takes the cheaper, which for one token is absorbed
    window_pages: Sequence[Sequence[int]] = ()  # like `pages`, for the groups from 1 on; left out, they are the same
    # The slots that recurrent state is read from and written to. Left out, both are the chunk's place in its batch.
    source: int = NO_STATE
    target: int = NO_STATE

    def pages_in(self, group: int) -> Sequence[int]:
        return self.window_pages[group - 1] if group and self.window_pages else self.pages

    def state_slots(self, place: int) -> tuple[int, int]:
        return (place if self.position else NO_STATE, place) if self.target == NO_STATE else (self.source, self.target)


FORMS = {None: 0, False: 1, True: 2}  # `Chunk.expanded` as a number


class Layout(NamedTuple):
    """A batch on the host, as arrays with an entry for each chunk."""

    tokens: np.ndarray  # of all chunks, one after another
    counts: np.ndarray  # of tokens
    positions: np.ndarray  # of the first token
    adapters: np.ndarray
    forms: np.ndarray  # see `FORMS`
    sources: np.ndarray
    targets: np.ndarray
    page_starts: np.ndarray  # [paged groups, chunks]: where the chunk's page table begins in `pages`
    pages: np.ndarray

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> "Layout":
        groups = 1 + max((len(chunk.window_pages) for chunk in chunks), default=0)
        tables = [np.asarray(chunk.pages_in(group), np.int32) for group in range(groups) for chunk in chunks]
        page_starts = np.array([0, *accumulate(map(len, tables))][:-1], np.int32).reshape(groups, len(chunks))
        fields = [
            (len(chunk.tokens), chunk.position, chunk.adapter, FORMS[chunk.expanded], *chunk.state_slots(place))
            for place, chunk in enumerate(chunks)
        ]
        tokens = np.array([token for chunk in chunks for token in chunk.tokens], np.int32)
        return cls._make(
            [tokens, *np.array(fields, np.int32).reshape(-1, 6).T, page_starts, np.concatenate([tokens[:0], *tables])]
        )

    @property
    def is_plain_decode(self) -> bool:
        """Whether a recorded decode step can run it: one token a chunk, and no expanded latent attention."""
        return len(self.tokens) == len(self.counts) and FORMS[True] not in self.forms

    def chunks(self) -> list[Chunk]:
        chunks, tokens, forms = [], iter(self.tokens.tolist()), list(FORMS)
        columns = self.counts, self.positions, self.adapters, self.forms, self.sources, self.targets, self.page_starts.T
        for count, position, adapter, form, source, target, starts in zip(*(c.tolist() for c in columns), strict=True):
            pages, *windows = (self.pages[start : start + pages_for(position + count)].tolist() for start in starts)
            own = list(islice(tokens, count))
            chunks.append(Chunk(own, position, pages, adapter, forms[form], windows, source, target))
        return chunks

    def pack(self) -> np.ndarray:
        """The contents of a `Batch`'s buffer, without the page tables."""
        starts = np.zeros(len(self.counts) + 1, np.int32)
        np.cumsum(self.counts, out=starts[1:])
        positions, adapters, tables = self.positions, self.adapters, self.page_starts
        if len(self.tokens) > len(self.counts):
            positions = np.arange(len(self.tokens)) + np.repeat(positions - starts[:-1], self.counts)
            adapters, tables = np.repeat(adapters, self.counts), np.repeat(tables, self.counts, 1)
        slots = self.pages[tables + positions // PAGE] * PAGE + positions % PAGE
        groups = np.concatenate([slots, self.page_starts], 1).ravel()
        parts = self.tokens, positions, adapters, starts, self.sources, self.targets, groups
        return np.concatenate(parts, dtype=np.int32)


@dataclass(frozen=True)
class Batch:
    """Views of one int32 buffer, so that a step reaches the device, or a recording's inputs, in one copy."""

    buffer: Tensor
    n_tokens: int
    n_sequences: int
    source: Sequence[Chunk] = ()  # on the host; a recording's batch has none, since its contents change
    n_groups: int = 1  # paged ones that have tables of their own
    table: Tensor | None = None  # the page tables, where they outlast the step. Otherwise they end the buffer
    group_index: int = 0

    @classmethod
    def of(cls, chunks: Sequence[Chunk], device: torch.device | str = "cpu") -> "Batch":
        layout = Layout.of(chunks)
        buffer = to_device(np.concatenate([layout.pack(), layout.pages]), torch.device(device))
        return cls(buffer, len(layout.tokens), len(chunks), chunks, len(layout.page_starts))

    @staticmethod
    def size(n_tokens: int, n_sequences: int, n_pages: int = 0, n_groups: int = 1) -> int:
        return (3 + n_groups) * (n_tokens + n_sequences) + 1 + n_pages

    def group(self, index: int) -> "Batch":
        """The same batch, with the `slots`, `page_starts` and `pages` of another paged group."""
        index = index if self.n_groups > 1 else 0
        return self if index == self.group_index else replace(self, group_index=index)

    @property
    def tokens(self) -> Tensor:
        return self.buffer[: self.n_tokens]

    @property
    def positions(self) -> Tensor:
        return self.buffer[self.n_tokens : 2 * self.n_tokens]

    @property
    def adapters(self) -> Tensor:
        return self.buffer[2 * self.n_tokens : 3 * self.n_tokens]

    @property
    def starts(self) -> Tensor:
        """Sequence s has the tokens starts[s] to starts[s + 1]. One that pads a recorded step may have none."""
        return self._part(3 * self.n_tokens, self.n_sequences + 1)

    @property
    def state_sources(self) -> Tensor:
        """For each sequence, the slot that its recurrent state starts from, or `NO_STATE`."""
        return self._part(3 * self.n_tokens + self.n_sequences + 1, self.n_sequences)

    @property
    def state_targets(self) -> Tensor:
        return self._part(3 * self.n_tokens + 2 * self.n_sequences + 1, self.n_sequences)

    @property
    def slots(self) -> Tensor:
        """Where each token goes in the KV cache (vLLM's slot mapping): page * PAGE + place in the page."""
        return self._part(self._group_start(self.group_index), self.n_tokens)

    @property
    def page_starts(self) -> Tensor:
        """Sequence s has the pages from pages[page_starts[s]] on."""
        return self._part(self._group_start(self.group_index) + self.n_tokens, self.n_sequences)

    @property
    def pages(self) -> Tensor:
        return self.buffer[self._group_start(self.n_groups) :] if self.table is None else self.table

    @property
    def is_decode(self) -> bool:
        return self.n_tokens == self.n_sequences

    def chunks(self) -> Iterator[tuple[slice, Chunk]]:
        """Each sequence's rows of the batch, and its chunk, whose `pages` are this group's.

        A recorded step may ask only in `Kernels.unrecorded`.
        """
        start = 0
        for place, c in enumerate(self.source or self._read_chunks()):
            own = Chunk(c.tokens, c.position, c.pages_in(self.group_index), c.adapter, c.expanded)
            own.source, own.target = c.state_slots(place)
            yield slice(start, start := start + len(c.tokens)), own

    def ends(self, rows: list[int]) -> "Batch | None":
        """The batch of only these rows. None unless they are in order, and each chunk's are its last tokens."""
        wanted, chunks, taken = set(rows), [], list[int]()
        for chunk, stop in zip(self.source, accumulate(len(chunk.tokens) for chunk in self.source), strict=True):
            if count := len(wanted.intersection(range(stop - len(chunk.tokens), stop))):
                position = chunk.position + len(chunk.tokens) - count
                chunks.append(replace(chunk, tokens=chunk.tokens[-count:], position=position))
                taken += range(stop - count, stop)
        return Batch.of(chunks, self.buffer.device) if taken == rows else None

    def _read_chunks(self) -> Iterator[Chunk]:
        """From the buffer as it is now, which waits for the device."""
        tokens, positions, adapters, starts, page_starts = (
            part.tolist() for part in (self.tokens, self.positions, self.adapters, self.starts, self.page_starts)
        )
        states = zip(self.state_sources.tolist(), self.state_targets.tolist(), strict=True)
        for (start, stop), first, state in zip(pairwise(starts), page_starts, states, strict=True):
            pages = self.pages[first : first + pages_for(positions[stop - 1] + 1)].tolist()
            yield Chunk(tokens[start:stop], positions[start], pages, adapters[start], None, (), *state)

    def _group_start(self, index: int) -> int:
        return self.size(self.n_tokens, self.n_sequences, 0, index)

    def _part(self, start: int, length: int) -> Tensor:
        return self.buffer[start : start + length]
