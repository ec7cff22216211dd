"""Models from Hugging Face. The hub is asked once for each repository and tag; later runs need no network."""

import errno
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub  # its functions are slow to import, which happens at their first use
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError, RepositoryNotFoundError

from models.convert import DEFAULT_QUANT, QUANTS, checked_quant
from models.convert.architectures import architecture_name
from models.convert.files import INDEX, SIDE_FILES, SINGLE, shard_names
from models.errors import UserError
from models.sources.cache import cache_error, converted, once
from models.sources.names import choose, gguf_models, has_safetensors, quant_of
from models.weights.parts import part_names

log = logging.getLogger(__name__)

TIMEOUT_S = 15
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)


@dataclass(frozen=True)
class Offer:
    """What a repository has for a tag: GGUF parts, or if there are none, safetensors to convert."""

    revision: str
    names: list[str]  # all of its files
    parts: list[str]


def request_for(tag: str | None) -> str:
    return tag.upper() if tag else "default"


def offer_for(repo: str, tag: str | None) -> Offer:
    revision, names = _listing(repo, lambda names: bool(choose(gguf_models(names), tag)) or has_safetensors(names))
    models = gguf_models(names)
    if chosen := choose(models, tag):
        log.info("Using %s from %s", chosen, repo)
        return Offer(revision, names, part_names(chosen))
    if models and not (has_safetensors(names) and str(tag).upper() in QUANTS):
        offered = dict.fromkeys(quant_of(name) or Path(name).name for name in models)
        raise UserError(f"hf:{repo} has no {tag}. Choose one of {', '.join(offered)}.")
    return Offer(revision, names, [])


def model_file(repo: str, tag: str | None) -> Path:
    def fetch(cache: Path) -> list[Path]:
        offer = offer_for(repo, tag)
        if offer.parts:
            return [download(repo, offer.revision, name) for name in offer.parts]
        quant = checked_quant(tag or DEFAULT_QUANT)
        source = _download_safetensors(repo, offer.revision, offer.names)
        # A snapshot's folder is named after its revision.
        return [converted(source, cache / f"{source.name}-{quant}.gguf", quant)]

    return once(repo, request_for(tag), fetch)


def safetensors_folder(repo: str) -> Path:
    return _download_safetensors(repo, *_listing(repo, has_safetensors))


def _listing(repo: str, suffices: Callable[[list[str]], bool]) -> tuple[str, list[str]]:
    """The newest revision and its files. When the hub gives no answer, a downloaded revision that suffices."""
    try:
        info = huggingface_hub.model_info(repo, timeout=TIMEOUT_S)
        return str(info.sha), [file.rfilename for file in info.siblings or []]
    except Exception as error:
        snapshots = Path(constants.HF_HUB_CACHE).glob(f"models--{repo.replace('/', '--')}/snapshots/*")
        for snapshot in sorted(snapshots, key=lambda folder: folder.stat().st_mtime, reverse=True):
            names = [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()]
            if suffices(names):
                return snapshot.name, names
        raise explained(repo, error) from error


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
    """Any exception, because huggingface_hub lets those of its HTTP clients through, and they share no base class."""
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
