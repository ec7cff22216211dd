"""Work that is done once for a host, and remembered in huggingface_hub's assets cache."""

import json
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants

from models.convert import STAGING_PREFIX, VERSION
from models.errors import UserError

log = logging.getLogger(__name__)


def once(entry: str, request: str, fetch: Callable[[Path], list[Path]]) -> Path:
    """The first of the files that `fetch` gives for a request. It is handed the entry's folder, and runs alone.

    The request is recorded only after `fetch` returns, and is answered from the record while its files exist.
    """
    record = _record(entry, request)
    folder = record.parent
    try:
        if files := _recorded(record):
            return files[0]
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            if not (files := _recorded(record)):
                files = fetch(folder)
                record.write_text(json.dumps([os.path.relpath(file, folder) for file in files]))  # so HF_HOME can move
            return files[0]
    except OSError as error:
        raise cache_error(constants.HF_ASSETS_CACHE, error) from error


def recorded(entry: str, request: str) -> Path | None:
    """What `once` would give without any work."""
    try:
        return next(iter(_recorded(_record(entry, request))), None)
    except OSError as error:
        raise cache_error(constants.HF_ASSETS_CACHE, error) from error


def forget(entry: str, request: str) -> None:
    try:
        _record(entry, request).unlink(missing_ok=True)
    except OSError as error:
        raise cache_error(constants.HF_ASSETS_CACHE, error) from error


def _record(entry: str, request: str) -> Path:
    folder = Path(constants.HF_ASSETS_CACHE, "ggufrun", entry.replace("/", "--"), f"v{VERSION}")
    return folder.absolute() / f"{request}.json"


def cache_error(cache: str, error: Exception) -> UserError:
    return UserError(f"Cannot use the cache {cache} ({error}). Free space there, or set HF_HOME to another folder.")


def _recorded(record: Path) -> list[Path]:
    try:
        files = [Path(os.path.normpath(record.parent / name)) for name in json.loads(record.read_bytes())]
    except (FileNotFoundError, ValueError):  # not written yet, or only in part
        return []
    return files if all(file.exists() for file in files) else []


def converted(source: Path, output: Path, quant: str) -> Path:
    """Converts unless `output` exists. Call it inside `once`, where any staging folder is a killed conversion's."""
    if not output.exists():
        from models.convert.writer import convert  # imports torch and transformers, which takes seconds

        for leftover in output.parent.glob(f"{STAGING_PREFIX}*"):
            shutil.rmtree(leftover)
        log.info("Converting %s to %s, once, into %s", source, quant, output)
        convert(source, output, quant)
    return output
