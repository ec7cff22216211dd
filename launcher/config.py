"""Hydra, from the command line to a frozen `Config`. Nothing below this file knows of it."""

import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException
from yaml import YAMLError

from launcher.arguments import PRESET_OR_FILE, protect
from launcher.settings import Config, leaves, unknown_key, validate
from launcher.settings.server import default_sampling
from models.errors import UserError

_FOLDER = Path(__file__).resolve().parent.parent / "conf"


class _PastHydra(BaseException):
    """Carries a job's error. Hydra would catch an `Exception`, and print the whole command line before it."""


def for_each_job(job: Callable[[Config], int]) -> int:
    """Run the command line's job, or with --multirun each of them, and give the worst status."""
    statuses = [0]

    @hydra.main(config_path=str(_FOLDER), config_name="config", version_base="1.3")
    def run(composed: DictConfig) -> None:
        try:
            statuses.append(job(_frozen(composed)))
        except Exception as error:
            raise _PastHydra(error) from None

    _register()
    sys.argv[1:] = protect(sys.argv[1:])
    os.environ["HYDRA_FULL_ERROR"] = "1"  # have Hydra raise, where it would print and exit
    try:
        try:
            run()
        except _PastHydra as carrier:
            raise carrier.args[0] from None
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise _explain(error) from error
    except ValueError as error:
        if "Config group override" not in str(error):
            raise
        raise UserError("A preset such as mapping= cannot be null. Leave it out.") from error
    return max(statuses)


def _frozen(composed: DictConfig) -> Config:
    values = cast(dict, OmegaConf.to_container(composed, resolve=True))
    for key in PRESET_OR_FILE:
        if isinstance(values.get(key), dict) and values[key].keys() == {"file"}:
            values[key] = values[key]["file"]
    return validate(Config, values)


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

    def shown(value: object) -> str:
        return value if isinstance(value, str) else json.dumps(value)

    table = "\n".join(f"  {f'{key}={shown(value)}':32}  {text}" for key, value, text in leaves(Config()))
    OmegaConf.register_new_resolver("keys", lambda: table, replace=True)


def _explain(error: BaseException) -> UserError:
    causes = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    for cause in causes:
        if isinstance(cause, ConfigAttributeError | ConfigKeyError) and cause.full_key:
            return unknown_key(cause.full_key)
        if isinstance(cause, OverrideParseException):
            return UserError(
                f"Cannot read the argument {cause.override!r}. Arguments are key=value, and a text with spaces "
                'needs the shell\'s quotes: prompt="Hello there".'
            )
        if isinstance(cause, OmegaConfBaseException) and cause.full_key:
            return UserError(f"{cause.full_key} is not valid: {str(cause).splitlines()[0]}. --help lists the keys.")
    return UserError(re.split(r"\s*Config search path:", str(error))[0].strip())
