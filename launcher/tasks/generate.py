from collections.abc import Iterable
from contextlib import closing

from launcher.engine.runtime import Runtime
from launcher.settings import Config
from launcher.tasks.batch import Rows


def run(config: Config) -> int:
    rows = Rows(config)
    with closing(Runtime(config)) as runtime:
        if config.input is None and config.output is None:
            status = _show(runtime.stream(next(rows.prompts()), config.sampling))
        else:
            status = rows.write(runtime.rows(runtime.generations(rows.prompts(), config.sampling), rows.would_wait))
        rows.paths.write_report(runtime.report())
    return status


def _show(pieces: Iterable[str]) -> int:
    for piece in pieces:
        print(piece, end="", flush=True)
    print(flush=True)
    return 0
