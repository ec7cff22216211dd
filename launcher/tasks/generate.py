from collections.abc import Iterable
from contextlib import closing

from launcher.engine.runtime import Runtime
from launcher.settings import Config
from launcher.tasks.batch import Files


def run(config: Config) -> int:
    files = Files(config)
    with closing(Runtime(config)) as runtime:
        if files.input is None and files.output is None:
            status = _show(runtime.stream(next(files.prompts()), config.sampling))
        else:
            status = files.write(runtime.rows(runtime.generations(files.prompts(), config.sampling)))
        files.write_report(runtime.report())
    return status


def _show(pieces: Iterable[str]) -> int:
    for piece in pieces:
        print(piece, end="", flush=True)
    print(flush=True)
    return 0
