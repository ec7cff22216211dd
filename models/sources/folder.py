"""The model of a local folder."""

import hashlib
import logging
from pathlib import Path

from models.convert import DEFAULT_QUANT, QUANTS, checked_quant
from models.errors import UserError
from models.sources.cache import converted, once
from models.sources.names import choose, gguf_models, has_safetensors, offered, quant_of, without_quant
from models.weights.folder import SIDE_FILES, shard_names
from models.weights.header import DRAFTERS, ENCODER, read_header

log = logging.getLogger(__name__)


def model_file(folder: Path, tag: str | None = None) -> Path:
    """Among quantizations, the one that a repository would give. Different models are for the user to choose from."""
    names = [file.name for file in folder.iterdir()]
    models = _models(folder, names)
    if has_safetensors(names) and not choose(models, tag) and (not models or str(tag).upper() in QUANTS):
        return _conversion(folder, checked_quant(tag or DEFAULT_QUANT))
    if tag or len(models) != 1:  # a downloaded repository often keeps a quantization in a folder of its own
        models = _models(folder, names + [str(file.relative_to(folder)) for file in folder.glob("*/*")])
    if not models:
        raise UserError(
            f"{folder} holds no model. Give a folder with a GGUF file, or with config.json and model.safetensors."
        )
    if not (chosen := choose(models, tag)):
        raise UserError(f"{folder} has no {tag}. Choose one of {offered(models)}.")
    rivals = [name for name in models if choose([name], tag)]
    if len(set(map(without_quant, rivals))) > 1 or (len(rivals) > 1 and not any(map(quant_of, rivals))):
        raise UserError(f"{folder} holds {len(rivals)} models: {', '.join(rivals)}. Name one of them in model=.")
    if len(models) > 1:
        log.info("Using %s from %s", chosen, folder)
    return folder / chosen


def _models(folder: Path, names: list[str]) -> list[str]:
    return [name for name in gguf_models(names) if (folder / name).is_file() and not _is_auxiliary(folder / name)]


def _is_auxiliary(path: Path) -> bool:
    try:
        keys = read_header(path).metadata
    except UserError:  # it must not hide the folder's other files. If it is chosen, loading says what is wrong
        return False
    kind, architecture = keys.get("general.type", str, "model"), keys.get("general.architecture", str, "")
    return kind in ("adapter", "mmproj", "imatrix") or architecture in (ENCODER, *DRAFTERS)


def _conversion(folder: Path, quant: str) -> Path:
    files = [folder / name for name in (*SIDE_FILES, *shard_names(folder))]
    state = _digest([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists()])

    def convert(cache: Path) -> list[Path]:
        for outdated in (*cache.glob("*.gguf"), *cache.glob("*.json")):
            if not outdated.name.startswith(state):
                outdated.unlink()
        return [converted(folder, cache / f"{state}-{quant}.gguf", quant)]

    return once(f"local--{folder.resolve().name[:50]}-{_digest(folder.resolve())}", f"{state}-{quant}", convert)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
