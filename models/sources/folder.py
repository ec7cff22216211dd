"""The one model of a local folder."""

import hashlib
from pathlib import Path

from models.convert import DEFAULT_QUANT
from models.convert.files import SIDE_FILES, shard_names
from models.errors import UserError
from models.sources.cache import converted, once
from models.sources.names import gguf_models, has_safetensors
from models.weights.header import read_header


def model_file(folder: Path) -> Path:
    names = [file.name for file in folder.iterdir()]
    models = _models(folder, names)
    if not models and has_safetensors(names):
        return _conversion(folder)
    # A downloaded repository often keeps each quantization in a folder of its own.
    models = models or _models(folder, [str(file.relative_to(folder)) for file in folder.glob("*/*")])
    if not models:
        raise UserError(
            f"{folder} holds no model. Give a folder with a GGUF file, or with config.json and model.safetensors."
        )
    if len(models) > 1:
        raise UserError(f"{folder} holds {len(models)} models: {', '.join(models)}. Name one of them in model=.")
    return folder / models[0]


def _models(folder: Path, names: list[str]) -> list[str]:
    return [name for name in gguf_models(names) if (folder / name).is_file() and not _is_auxiliary(folder / name)]


def _is_auxiliary(path: Path) -> bool:
    return read_header(path).metadata.get("general.type", str, "model") in ("adapter", "mmproj", "imatrix")


def _conversion(folder: Path) -> Path:
    files = [folder / name for name in (*SIDE_FILES, *shard_names(folder))]
    state = _digest([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists()])

    def convert(cache: Path) -> list[Path]:
        for outdated in (*cache.glob("*.gguf"), *cache.glob("*.json")):
            outdated.unlink()
        return [converted(folder, cache / f"{state}-{DEFAULT_QUANT}.gguf", DEFAULT_QUANT)]

    return once(f"local--{folder.resolve().name[:50]}-{_digest(folder.resolve())}", state, convert)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
