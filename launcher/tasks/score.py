from contextlib import closing

from launcher.engine.runtime import Runtime
from launcher.settings import Config
from launcher.tasks.batch import Rows


def run(config: Config) -> int:
    rows = Rows(config)
    with closing(Runtime(config)) as runtime:
        status = rows.write(runtime.rows(runtime.scorings(rows.prompts()), rows.would_wait))
        rows.paths.write_report(runtime.report())
    return status
