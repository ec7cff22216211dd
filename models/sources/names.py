"""What the file names of a folder or repository say about the models in it."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from models.convert.files import INDEX, SINGLE
from models.weights.parts import part_names

_PREFERRED = ("Q4_K_M", "Q8_0")
_QUANT = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d_\w+|B?F16|F32|(?:MX|NV)FP4\w*)(?![A-Z0-9])")


def has_safetensors(names: Collection[str]) -> bool:
    return "config.json" in names and (SINGLE in names or INDEX in names)


def gguf_models(names: Iterable[str]) -> list[str]:
    """One name for each model: of a split set, the first part that is there."""
    sets: dict[str, str] = {}
    for name in sorted(filter(_is_model, names)):
        sets.setdefault(part_names(name)[0], name)
    return list(sets.values())


def _is_model(name: str) -> bool:
    file = PurePosixPath(name).name.lower()
    # With a quantization beside it, "imatrix" only tells how a model was made.
    auxiliary = "mmproj" in file or ("imatrix" in file and not quant_of(file))
    return file.endswith(".gguf") and not file.startswith(".") and not auxiliary


def quant_of(name: str) -> str | None:
    """The whole label, so F16 is not found in BF16, nor Q2_K in Q2_K_XL. The last one counts."""
    labels = _QUANT.findall(name.upper().replace("FP16", "F16"))
    return labels[-1] if labels else None


def choose(models: list[str], tag: str | None) -> str | None:
    """The model that a tag names by its quantization or its file name. Without a tag, a common quantization."""
    # Of equals, the plainest name: a single file before its split copy, a model before its adapter or variant.
    models = sorted(models, key=lambda name: (bool(re.search("lora|adapter", name, re.IGNORECASE)), len(name)))
    for wanted in (tag.upper(),) if tag else _PREFERRED:
        for label in (wanted, f"UD-{wanted}"):
            for name in models:
                if label.replace("FP16", "F16") == quant_of(name) or label == PurePosixPath(name).name.upper():
                    return name
    return models[0] if models and not tag else None
