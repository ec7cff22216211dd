"""A row under way: the sequences that it needs, and the output row that they become."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

from launcher.batch.prompts import Prompt
from launcher.engine.loop import Loop
from launcher.engine.sequences import Sequence

Row = dict[str, Any]


class Pending:
    def __init__(self, sequences: Iterable[Sequence], make_row: Callable[[], Row]) -> None:
        self.sequences, self._make_row = list(sequences), make_row

    @property
    def finished(self) -> bool:
        return all(sequence.finished for sequence in self.sequences)

    @cached_property
    def row(self) -> Row:
        """The output row. Read it only once `finished` is true."""
        return self._make_row()


def one_sequence_each(sequences: Callable[[list[Prompt]], Iterable[Sequence]]) -> Callable[[Prompt], Pending]:
    """For a task with one sequence a row, such as `Runtime.scorings`."""

    def start(prompt: Prompt) -> Pending:
        [sequence] = sequences([prompt])
        return Pending([sequence], lambda: prompt.output(sequence.row()))

    return start


def finish_in_order(
    loop: Loop,
    rows: Iterable[tuple[int, Pending]],
    would_wait: Callable[[], bool] = lambda: False,
    after_step: Callable[[dict[int, Pending]], None] = lambda _: None,
) -> Iterator[tuple[int, Row]]:
    """`Loop.finish_in_order` for rows and their indices. `after_step` gets those that a step has finished."""
    owners: dict[Sequence, tuple[int, Pending]] = {}
    between_rows = True

    def sequences() -> Iterator[Sequence]:
        nonlocal between_rows
        for index, pending in rows:
            for sequence in pending.sequences:
                owners[sequence], between_rows = (index, pending), sequence is pending.sequences[-1]
                yield sequence

    def note(finished: dict[int, Sequence]) -> None:
        after_step(
            {index: pending for index, pending in map(owners.__getitem__, finished.values()) if pending.finished}
        )

    for sequence in loop.finish_in_order(sequences(), lambda: between_rows and would_wait(), note):
        index, pending = owners.pop(sequence)
        if sequence is pending.sequences[-1]:
            yield index, pending.row
