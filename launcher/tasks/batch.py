"""What the tasks that map rows to rows share: where the rows come from and go to, progress, and the report."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from launcher.rows.prompts import Prompt
from launcher.rows.reader import count_rows, read_rows
from launcher.rows.writer import check_destination, is_report, open_output, write_report, write_row
from launcher.settings import Config
from models.errors import UserError

log = logging.getLogger(__name__)

_ERRORS_SHOWN = 5


class Destinations:
    """Made before the model loads, so that a wrong path costs no time."""

    def __init__(self, config: Config) -> None:
        named = {
            key: Path(name).expanduser() for key in ("input", "output", "report") if (name := getattr(config, key))
        }
        self.input, self.output, self.report = named.get("input"), named.get("output"), named.get("report")
        taken = {Path(config.model).expanduser().resolve(): "model"}
        for key, path in named.items():
            if not path.is_char_device() and (other := taken.setdefault(path.resolve(), key)) != key:
                raise UserError(f"{other}= and {key}= are the same file, {path}. Name another.")
        if self.output is not None:
            check_destination("output", self.output, config.overwrite)
        if self.report is not None:
            check_destination("report", self.report, config.overwrite or is_report(self.report))

    def write_report(self, report: dict[str, Any]) -> None:
        if self.report is not None:
            write_report(self.report, report)


class Files(Destinations):
    def __init__(self, config: Config) -> None:
        if (config.prompt is None) == (config.input is None):
            raise UserError(f'task={config.task} takes either prompt="some text" or input=rows.jsonl. Give one.')
        super().__init__(config)
        self._config = config
        self._total = None if self.input is None else count_rows(self.input)

    def prompts(self) -> Iterator[Prompt]:
        if self.input is not None:
            return read_rows(self.input)
        return iter([Prompt(0, self._config.prompt, templated=self._config.chat_template)])

    def write(self, rows: Iterable[dict[str, Any]]) -> int:
        """Gives the exit status."""
        if self.input is None:
            rows = list(rows)
            if "error" in rows[0]:
                raise UserError(rows[0]["error"])
        failed = 0
        # None shows the bar on a terminal only. Rows that go to the terminal are their own progress.
        with open_output(self.output) as file:
            hidden = True if self.input is None or file.isatty() else None
            for row in tqdm(rows, total=self._total, unit="row", disable=hidden):
                write_row(file, row)
                if "error" in row and (failed := failed + 1) <= _ERRORS_SHOWN:
                    log.error("Row %r: %s", row["id"], row["error"])
        if failed > _ERRORS_SHOWN:
            log.error("%d more rows failed. Each has its error in the output.", failed - _ERRORS_SHOWN)
        return int(failed > 0)
