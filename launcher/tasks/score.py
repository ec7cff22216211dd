from contextlib import closing

from launcher.engine.runtime import Runtime
from launcher.settings import Config
from launcher.tasks.batch import Files


def run(config: Config) -> int:
    files = Files(config)
    with closing(Runtime(config)) as runtime:
        status = files.write(runtime.rows(runtime.scorings(files.prompts())))
        files.write_report(runtime.report())
    return status
