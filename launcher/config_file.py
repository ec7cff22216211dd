"""The user's own config file, laid over ggufrun's keys whether or not its defaults list asks for that."""

import argparse
import logging
import os
from pathlib import Path, PurePosixPath

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from launcher.settings import Form, keys_of
from launcher.settings.presets import CONF
from models.disk import user_path
from models.errors import UserError

log = logging.getLogger(__name__)


def with_own_config(arguments: list[str]) -> list[str]:
    """The command line, changed to name a completed copy of the file that it names."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    # With -c, which would otherwise be taken for the start of one of the others.
    for spellings in (("--config-name", "-cn"), ("--config-dir", "-cd"), ("--config-path", "-cp"), ("--cfg", "-c")):
        parser.add_argument(*spellings)
    given, rest = parser.parse_known_args(arguments)
    folder, primary = (text and user_path(text).absolute() for text in (given.config_dir, given.config_path))
    name = given.config_name or "config"
    if not (primary or (folder and given.config_name) or name.removesuffix(".yaml") != "config"):
        if folder and (unread := _find([folder], name)) and not unread.samefile(CONF / "config.yaml"):
            log.warning("Warning: %s is not read. To use it, add --config-name config.", unread)
        return arguments
    if (path := _find([place for place in (primary, folder) if place] or [CONF, Path()], name)) is None:
        return arguments  # Hydra finds it elsewhere, or says that it is missing

    own, group = _read(path), None
    if "defaults" in own:
        own.defaults = [_base(), *(own.defaults or [])]
        if len((relative := PurePosixPath(name)).parts) > 1 and not relative.is_absolute():
            group = str(relative.parent)  # from which the names in its defaults list start
    else:
        own.defaults = ["/config", "_self_"]
        folder, primary = folder or primary, None  # --config-path would hide the packaged config and its presets
    name = f"{path.stem}-completed"
    ConfigStore.instance().store(name=name, group=group, node=own, package="_global_")
    flags = {"config-name": f"{group}/{name}" if group else name, "config-dir": folder, "config-path": primary}
    return rest + [f"--{flag}={value}" for flag, value in (flags | {"cfg": given.cfg}).items() if value]


def _base() -> str:
    """The packaged config without its groups of presets, since a defaults list can name a group only once."""
    base = _read(CONF / "config.yaml")
    base.defaults = [entry for entry in base.defaults if isinstance(entry, str) or None not in entry.values()]
    ConfigStore.instance().store(name="packaged-base", node=base, package="_global_")
    return "/packaged-base"


def _find(folders: list[Path], name: str) -> Path | None:
    file = user_path(name if name.endswith((".yaml", ".yml")) else f"{name}.yaml")
    return next(filter(os.path.isfile, (folder / file for folder in folders)), None)


def _read(path: Path) -> DictConfig:
    try:
        with path.open("rb") as file:
            own = OmegaConf.load(file)
    except OSError as error:  # which is also OmegaConf's error for a lone value
        raise UserError(f"Cannot read the config {path}: {error}. Correct it.") from error
    if not isinstance(own, DictConfig) or not (own.get("defaults") is None or OmegaConf.is_list(own.defaults)):
        raise UserError(f"The config {path} must hold lines such as `task: serve`, and defaults must be a list.")
    for group, key in (name.split(".") for name in keys_of(Form.TEXTS)):
        values = None if OmegaConf.is_interpolation(own, group) else own.get(group)
        plain = isinstance(values, DictConfig) and not OmegaConf.is_interpolation(values, key)
        if plain and isinstance(text := own[group].get(key), str):  # the schema takes only a list
            own[group][key] = [text]
    return own
