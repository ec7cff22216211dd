"""Models from Hugging Face. The hub is asked once for each name; later runs need no network."""

import errno
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub  # its functions are slow to import, which happens at their first use
from huggingface_hub import constants
from huggingface_hub.errors import (
    GatedRepoError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from models.convert import DEFAULT_QUANT, QUANTS, checked_quant
from models.convert.architectures import architecture_name
from models.errors import UserError
from models.sources.cache import cache_error, converted, forget, once, recorded
from models.sources.hub_name import HubName
from models.sources.names import choose, gguf_models, has_safetensors, is_model, named_file, offered
from models.weights.folder import INDEX, SIDE_FILES, SINGLE, shard_names
from models.weights.parts import part_names

log = logging.getLogger(__name__)

TIMEOUT_S = 15
_SHORT_COMMIT = 7  # digits
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)


@dataclass(frozen=True)
class Offer:
    """What a repository has for a tag: GGUF parts, or if there are none, safetensors to convert."""

    revision: str
    names: list[str]  # all of its files
    parts: list[str]


def offer_for(name: HubName) -> Offer:
    revision, names = _listing(name, lambda names: bool(_chosen(name, names)) or has_safetensors(names))
    if chosen := _chosen(name, names):
        log.info("Using %s from %s", chosen, name.repo)
        return Offer(revision, names, part_names(chosen))
    models = gguf_models(names)
    if name.path or (models and not (has_safetensors(names) and str(name.tag).upper() in QUANTS)):
        wanted = ":".join(filter(None, (name.path, name.tag)))
        choices = ", ".join(models) if name.path else offered(models)
        remedy = f"Choose one of {choices}." if models else "It holds no GGUF model, so leave the path out."
        raise UserError(f"{name.place} has no {wanted}. {remedy}")
    return Offer(revision, names, [])


def _chosen(name: HubName, names: list[str]) -> str | None:
    """A file that is named in full is taken whatever it seems to be."""
    if name.path:
        if not name.tag and (file := named_file(names, name.path)):
            return file
        names = [file for file in names if file.startswith(f"{name.path}/")]
    return named_file(names, name.tag or "") or choose(gguf_models(names), name.tag)


def recorded_file(name: HubName) -> Path | None:
    """The file that an earlier run found for this name. A record that took a draft head for the model is dropped."""
    path = recorded(name.repo, name.request)
    if path is None or is_model(path.name) or (name.tag or name.path or "").lower().endswith(".gguf"):
        return path
    forget(name.repo, name.request)
    return None


def model_file(name: HubName) -> Path:
    def fetch(cache: Path) -> list[Path]:
        offer = offer_for(name)
        if offer.parts:
            return [download(name.repo, offer.revision, part) for part in offer.parts]
        quant = checked_quant(name.tag or DEFAULT_QUANT)
        source = _download_safetensors(name.repo, offer.revision, offer.names)
        # A snapshot's folder is named after its revision.
        return [converted(source, cache / f"{source.name}-{quant}.gguf", quant)]

    return recorded_file(name) or once(name.repo, name.request, fetch)


def safetensors_folder(name: HubName) -> Path:
    if name.path:
        raise UserError(f"Safetensors are read from the top of {name.place}. Leave /{name.path} out.")
    return _download_safetensors(name.repo, *_listing(name, has_safetensors))


def _listing(name: HubName, suffices: Callable[[list[str]], bool]) -> tuple[str, list[str]]:
    """The revision's commit and its files. When the hub gives no answer, a downloaded commit that suffices."""
    try:
        info = huggingface_hub.model_info(name.repo, revision=name.revision, timeout=TIMEOUT_S)
        return str(info.sha), [file.rfilename for file in info.siblings or []]
    except RevisionNotFoundError as error:
        raise UserError(f"hf:{name.repo} has no revision {name.revision}. Give a branch, a tag or a commit.") from error
    except Exception as error:
        for snapshot in _snapshots(name):
            names = [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()]
            if suffices(names):
                return snapshot.name, names
        raise explained(name.repo, error) from error


def _snapshots(name: HubName) -> list[Path]:
    """Those that may stand for the revision, best first. Where none was asked for, any does."""
    folder = Path(constants.HF_HUB_CACHE, f"models--{name.repo.replace('/', '--')}")
    commit = name.revision or "main"
    with suppress(OSError):
        commit = (folder / "refs" / commit).read_text().strip()
    newest = sorted(folder.glob("snapshots/*"), key=lambda snapshot: snapshot.stat().st_mtime, reverse=True)
    named = [snapshot for snapshot in newest if len(commit) >= _SHORT_COMMIT and snapshot.name.startswith(commit)]
    return named if name.revision else named + newest


def _download_safetensors(repo: str, revision: str, names: list[str]) -> Path:
    folder, weights = download_side_files(repo, revision, names)
    for name in weights:
        download(repo, revision, name)
    return folder


def download_side_files(repo: str, revision: str, names: list[str]) -> tuple[Path, list[str]]:
    """All of a safetensors model but its weights. Gives its folder, and the names of those."""
    if not has_safetensors(names):
        raise UserError(
            f"hf:{repo} holds no safetensors model (config.json, with {SINGLE} or {INDEX}). "
            "Use another repository of the model."
        )
    config = download(repo, revision, "config.json")
    architecture_name(config)  # refuses before the weights are fetched
    for name in SIDE_FILES:
        if name in names:
            download(repo, revision, name)
    return config.parent, [SINGLE] if SINGLE in names else shard_names(config.parent)


def download(repo: str, revision: str, name: str) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(repo, name, revision=revision))
    except Exception as error:
        raise explained(repo, error) from error


def explained(repo: str, error: Exception) -> UserError:
    """A download's failure as a message. It takes any exception: those of the hub's HTTP clients share no base."""
    if isinstance(error, GatedRepoError):
        return UserError(
            f"hf:{repo} is gated. Accept its terms at https://huggingface.co/{repo}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, RepositoryNotFoundError):
        return UserError(
            f"hf:{repo} does not exist, or is private. Check the name; for a private one, run `hf auth login`."
        )
    if isinstance(error, RemoteEntryNotFoundError):
        return UserError(f"hf:{repo} is incomplete: it lacks {error.response.url}. Use another model.")
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return cache_error(constants.HF_HUB_CACHE, error)
    cause = " ".join(str(error.__cause__ or error).split())
    return UserError(
        f"Cannot download hf:{repo} from {constants.ENDPOINT} ({cause}). "
        "Check the network and that HF_HUB_OFFLINE is unset, and run again; or give model= a local file."
    )
