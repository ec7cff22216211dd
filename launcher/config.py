"""Hydra, from the command line to a frozen `Config`. Nothing below this file knows of it."""

import io
import os
import re
import socket
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, OverrideParseException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException
from yaml import YAMLError

from launcher.arguments import protect, typed_values
from launcher.config_file import with_own_config
from launcher.settings import Config, Form, keys_of, unknown_key, validate
from launcher.settings.presets import CONF
from launcher.settings.server import default_sampling
from launcher.settings.unused import among, check_unused, planned_task
from launcher.usage import usage
from models.errors import UserError
from parallel.launch.imports import preload_torch
from parallel.watchdog.given import release


class _PastHydra(BaseException):
    """Carries a job's error. Hydra would catch an `Exception`, and print the whole command line before it."""


class JobFailed(Exception):
    """Comes back from a job that ran in another process. Its arguments are the exit status and the error."""

    @property
    def status(self) -> int:
        return int(self.args[0])

    def __str__(self) -> str:
        return self.args[1] or f"A job of the sweep ended with status {self.status}. See its log in hydra.sweep.dir."


class _Composed(BaseException):
    """Carries a single run's config out of Hydra."""


class BeforeAnyFolder(Callback):
    """Stops Hydra once it has composed a single run. It would go on to make hydra.run.dir, which is rank 0's."""

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        with flag_override(config, ["readonly", "struct"], False):
            config.hydra.runtime.output_dir = str(Path(config.hydra.run.dir).absolute())
        HydraConfig.instance().set_config(config)  # for ${hydra:...}
        raise _Composed(OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]))


def compose_all() -> list[Config]:
    """The configs that the command line makes, with nothing shown or left behind."""
    configs: list[Config] = []

    def note(config: Config) -> int:
        configs.append(config)
        return 0

    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        sys.argv += [
            f"hydra.sweep.dir='{folder}'",
            f"+hydra.callbacks.compose_only._target_={__name__}.BeforeAnyFolder",
        ]
        with suppress(SystemExit):  # a flag such as --info, or a bad one
            for_each_job(note)
    return configs


def for_each_job(job: Callable[[Config], int], submitted: Callable[[Config], object] | None = None) -> int:
    """Run the command line's job, or with --multirun each of them, and give the worst status.

    A launcher such as submitit runs them in other processes, where `submitted` takes the place of `job`.
    """
    if not {"--help", "-h"}.isdisjoint(sys.argv[1:]):  # Hydra would take as long again to compose a config for it
        print(usage())
        return 0
    if "--version" in sys.argv[1:]:  # Hydra would give its own
        print("ggufrun", release("ggufrun"))
        return 0
    os.environ["HYDRA_FULL_ERROR"] = "1"  # have Hydra raise, where it would print and exit
    if not any(word.startswith("-") or word == "task=tokenize" for word in sys.argv[1:]):
        preload_torch()  # while Hydra composes
    statuses, here, typed = [0], _process(), typed_values(sys.argv[1:])

    @hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")
    def run(composed: DictConfig) -> None:
        if _process() != here:
            if submitted is not None:
                submitted(_frozen(composed, typed))
            return
        try:
            statuses.append(job(_frozen(composed, typed)))
        except Exception as error:
            raise _PastHydra(error) from None

    _register()
    try:
        sys.argv[1:] = with_own_config(protect(sys.argv[1:]))
        try:
            run()
        except _Composed as carrier:
            statuses.append(job(_frozen(carrier.args[0], typed)))
        except _PastHydra as carrier:
            raise carrier.args[0] from None
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise _explain(error) from error
    except RuntimeError as error:
        if not type(error).__module__.startswith("submitit."):  # which is slow to import
            raise
        raise JobFailed(1, f"Slurm did not run a job of the sweep to its end: {error}") from error
    except ValueError as error:
        if "Config group override" not in str(error):
            raise
        raise UserError("A preset such as mapping= cannot be null. Leave it out.") from error
    return max(statuses)


def _process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def _frozen(composed: DictConfig, typed: dict[str, str]) -> Config:
    values = cast(dict, OmegaConf.to_container(composed, resolve=True))
    for key in keys_of(Form.PRESET_OR_FILE):
        if isinstance(values.get(key), dict) and values[key].keys() == {"file"}:
            values[key] = values[key]["file"]
    config = validate(Config, values)
    if config.task == "plan" and (task := planned_task(config)[0]) != Config.task:
        # Sampling keys that were not given take the planned task's defaults, so that the plan can tell which were.
        sampling = OmegaConf.merge(composed, {"task": task}).sampling
        config = validate(Config, values | {"sampling": OmegaConf.to_container(sampling, resolve=True)})

    def is_shared(key: str) -> bool:
        """In a sweep over tasks, or in a config file."""
        return typed.get("task", config.task) != config.task or not among(key, typed)

    check_unused(config, config.task, is_shared)
    return config


def _register() -> None:
    # OmegaConf makes a frozen dataclass read-only, which would refuse every override.
    schema = OmegaConf.structured(Config)
    for node in (schema, *schema.values()):
        if OmegaConf.is_config(node):
            OmegaConf.set_readonly(node, None)
    # These defaults depend on the task. Only here can they be told from the same value given by the user.
    OmegaConf.register_new_resolver("by_task", lambda task, key: getattr(default_sampling(task), key), replace=True)
    for key in ("max_tokens", "temperature"):
        schema.sampling[key] = f"${{by_task:${{task}},{key}}}"
    ConfigStore.instance().store(name="schema", node=schema)
    # Hydra copies the whole store each time that it composes or lists a group. Readers get copies anyway.
    ConfigStore.__deepcopy__ = lambda store, _: store  # type: ignore[attr-defined]


def _explain(error: BaseException) -> UserError:
    causes = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    for cause in causes:
        if isinstance(cause, ConfigAttributeError | ConfigKeyError) and cause.full_key:
            return unknown_key(cause.full_key)
        if isinstance(cause, OverrideParseException):
            return UserError(
                f"Cannot read the argument {cause.override!r}. Arguments are key=value, as in task=serve, and a text "
                'with spaces needs the shell\'s quotes: prompt="Hello there".'
            )
        if isinstance(cause, OmegaConfBaseException) and cause.full_key:
            problem = str(cause).splitlines()[0].rstrip(".")
            return UserError(f"{cause.full_key} is not valid: {problem}. --help lists the keys.")
    return UserError(re.split(r"\s*Config search path:", str(error))[0].strip())
