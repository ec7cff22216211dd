"""What the tasks that map rows to rows share: where the rows come from, how they are written, and progress."""

import json
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm

from launcher.rows.prompts import Prompt
from launcher.rows.reader import Reader
from launcher.settings import Config
from launcher.tasks.paths import Paths
from models.errors import UserError

log = logging.getLogger(__name__)

_ERRORS_SHOWN = 5
# JSON lets these stand as they are, but many readers would end the line there.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class Rows:
    def __init__(self, config: Config) -> None:
        if (config.prompt is None) == (config.input is None):
            raise UserError(f'task={config.task} takes either prompt="some text" or input=rows.jsonl. Give one.')
        self.paths, self._config = Paths(config), config
        self._reader = None if self.paths.input is None else Reader(self.paths.input)

    def prompts(self) -> Iterator[Prompt]:
        if self._reader is not None:
            return iter(self._reader)
        return iter([Prompt(0, self._config.prompt, templated=self._config.chat_template)])

    def would_wait(self) -> bool:
        return self._reader is not None and self._reader.would_wait()

    def write(self, rows: Iterable[dict[str, Any]]) -> int:
        """Gives the exit status."""
        if self._reader is None:
            rows = list(rows)
            if "error" in rows[0]:
                raise UserError(rows[0]["error"])
        failed, total = 0, self._reader.count if self._reader else None
        with self.paths.open_output() as file:
            # None shows the bar on a terminal only. Rows that go to the terminal are their own progress.
            hidden = True if self._reader is None or file.isatty() else None
            for row in tqdm(rows, total=total, unit="row", disable=hidden):
                print(json.dumps(row, ensure_ascii=False).translate(_LINE_BREAKS), file=file, flush=True)
                if "error" in row and (failed := failed + 1) <= _ERRORS_SHOWN:
                    log.error("Row %r: %s", row["id"], row["error"])
        if failed > _ERRORS_SHOWN:
            log.error("%d more rows failed. Each has its error in the output.", failed - _ERRORS_SHOWN)
        return int(failed > 0)
