"""The program's entry: logging, the exit status, and which side of the pipeline this process is on."""

import importlib
import io
import logging
import os
import signal
import sys
from typing import NoReturn

from launcher.config import for_each_job
from launcher.settings import Config
from models.errors import RankLost, UserError
from parallel.place import given_place


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    handler = logging.StreamHandler()
    for package in ("launcher", "parallel", "models"):
        logger = logging.getLogger(package)
        logger.setLevel(logging.INFO)
        logger.handlers, logger.propagate = [handler], False

    place = None
    try:
        if (place := given_place()) is not None:
            from parallel.launch import follow_unless_first

            follow_unless_first()
        else:  # unwind, so that the other ranks and any half-written file go too
            for ending in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(ending) != signal.SIG_IGN:  # as under nohup
                    signal.signal(ending, lambda number, _: sys.exit(128 + number))
        status = for_each_job(_run_task)
    except UserError as error:
        print(f"ggufrun: error: {error}", file=sys.stderr)
        status = 2
    except RankLost as error:
        print(f"ggufrun: error: {error}", file=sys.stderr)
        status = 1
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except SystemExit as stop:  # --help, a bad flag, SIGTERM, or a follower that is done
        status = int(stop.code or 0)

    if place is not None and place.rank == 0:
        from parallel.launch import finish

        finish(status)
    sys.exit(status)


def _run_task(config: Config) -> int:
    # Imported late, so that --help and task=tokenize do not wait for torch.
    status: int = importlib.import_module(f"launcher.tasks.{config.task}").run(config)
    return status
