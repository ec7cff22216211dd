"""What the tasks that map rows to rows share: where the rows come from, and how they are written."""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from tqdm import tqdm

from launcher.batch.output import Output
from launcher.batch.prompts import Prompt
from launcher.batch.reader import Reader
from launcher.batch.row_parser import RowParser
from launcher.runs.paths import Paths
from launcher.settings import Config
from launcher.settings.shard import Shard
from models.errors import UserError

T = TypeVar("T")


class Rows:
    """A task's input rows, from `prompt=` or its shard of `input=`, and the output that they go to."""

    def __init__(self, config: Config, may_resume: bool = False, settings: Collection[str] = ()) -> None:
        """`settings` are the fields that the task lets a row set."""
        if config.prompt is None and config.input is None:
            raise UserError(
                f'task={config.task} takes either prompt="some text" or input=rows.jsonl. Give one, or see --help.'
            )
        if config.shard is not None and config.input is None:
            raise UserError("shard= shares out the rows of input=. Give that, or leave it out.")
        self._config, self._shard = config, Shard.parse(config.shard)
        template = None if config.input is None else config.prompt
        self._parser = RowParser(settings, template, config.system, bool(config.chat_template))
        self.paths = Paths(config, may_resume and config.input is not None)
        self.reader = None if self.paths.input is None else Reader(self.paths.input, self._parser.columns)
        if self.paths.resumable and self.reader is not None and self.reader.digest is None:
            self.paths = Paths(config)  # a pipe's rows cannot be read again

    @property
    def count(self) -> int | None:
        """How many rows this shard has, or None for a pipe or a single prompt."""
        if self.reader is None or self.reader.count is None:
            return None
        return len(range(self._shard.first, self.reader.count, self._shard.stride))

    def prompts(self) -> Iterator[Prompt]:
        config = self._config
        rows = self.reader or [Prompt(0, config.prompt, templated=bool(config.chat_template))]
        return self._parser.prompts(islice(enumerate(rows), self._shard.first, None, self._shard.stride))

    def would_wait(self) -> bool:
        return self.reader is not None and self.reader.would_wait()

    def write(self, rows: Iterable[dict[str, Any]]) -> int:
        """Writes all rows to a fresh output. Returns the exit status."""
        if self.reader is None:
            rows = list(rows)
            if "error" in rows[0]:
                raise UserError(rows[0]["error"])
        with self.paths.open_output() as output:
            for index, row in enumerate(self.with_progress(rows, output)):
                output.put(index, row)
            return output.status()

    def with_progress(self, rows: Iterable[T], output: Output) -> Iterable[T]:
        # None shows the bar on a terminal only. Rows that go to the terminal are their own progress.
        hidden = True if self.reader is None or output.file.isatty() else None
        total, done = self.count, output.written + len(output.waiting)
        return tqdm(rows, total=total, initial=done, unit="row", disable=hidden)
