"""What the file names of a folder or repository say about the models in it."""

import re
from collections.abc import Collection, Iterable
from itertools import groupby, product
from pathlib import PurePosixPath

from models.weights.folder import INDEX, SINGLE
from models.weights.parts import part_names

_PREFERRED = ("Q4_K_M", "Q8_0")
_FLOATS = ("F32", "F16", "BF16")
_DRAFT = re.compile("(mtp|eagle3|dflash|dspark)-")
_QUANT = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d_\w+|B?F16|F32|(?:MX|NV)FP4\w*)(?![A-Z0-9])")


def has_safetensors(names: Collection[str]) -> bool:
    return "config.json" in names and (SINGLE in names or INDEX in names)


def gguf_models(names: Iterable[str]) -> list[str]:
    """One name for each model: of a split set, the first part that is there."""
    sets: dict[str, str] = {}
    for name in sorted(filter(is_model, names)):
        sets.setdefault(part_names(name)[0], name)
    # A draft head's mark may stand anywhere in its name. Where all names have one, they are models that include a head.
    return [name for name in sets.values() if not _DRAFT.search(_file(name))] or list(sets.values())


def is_model(name: str) -> bool:
    file = _file(name).lower()
    # With a quantization beside it, "imatrix" only tells how a model was made.
    auxiliary = "mmproj" in file or _DRAFT.match(file) or ("imatrix" in file and not quant_of(file))
    return file.endswith(".gguf") and not file.startswith(".") and not auxiliary


def quant_of(name: str) -> str | None:
    """The quantization in a name: a whole label, so F16 is not found in BF16, nor Q2_K in Q2_K_XL. The last counts.

    A float type beside another label is that of the source, or of a few tensors.
    """
    labels = _QUANT.findall(_spelled(name))
    return next(reversed([label for label in labels if label not in _FLOATS] or labels), None)


def without_quant(name: str) -> str:
    """What the quantizations of one model have in common."""
    return _QUANT.sub("", _spelled(re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", _file(name))))


def choose(models: list[str], tag: str | None) -> str | None:
    """The model that llama.cpp's -hf takes for a tag, or else one that it would not find."""
    models = sorted(models, key=lambda name: (_doubt(name), name))
    if tag and (named := named_file(models, tag)):
        return named
    for _, equals in groupby(models, _doubt):
        names = list(equals)
        for matches, wanted in product((_ends_a_word, _is_label), (tag,) if tag else _PREFERRED):
            if chosen := next((name for name in names if matches(wanted, name)), None):
                return chosen
        if not tag:
            return names[0]
    return choose(models, None) if tag and tag.lower() == "latest" else None


def named_file(names: Collection[str], text: str) -> str | None:
    """The GGUF file with this path, or failing that this file name. Case only breaks a tie."""
    if text in names and text.lower().endswith(".gguf"):
        return text
    files = (name for name in sorted(names, key=len) if name.lower().endswith(".gguf"))
    return next((name for name in files if text.lower() in (name.lower(), _file(name).lower())), None)


def offered(models: list[str]) -> str:
    """The tags that choose among them, for a message."""
    return ", ".join(dict.fromkeys(quant_of(name) or _file(name) for name in models))


def _doubt(name: str) -> int:
    """Names that may not be a model's come last."""
    return 2 if re.search(r"(?<![a-z])(lora|adapter)(?![a-z])", name.lower()) else int("imatrix" in _file(name))


def _ends_a_word(tag: str, name: str) -> bool:
    """llama.cpp's rule, except that one type never stands for another, as F16 does there for BF16."""
    ours, theirs = (label and label.removeprefix("UD-") for label in (quant_of(tag), quant_of(name)))
    return bool(re.search(re.escape(tag) + "[.-]", name, re.IGNORECASE)) and (not ours or theirs in (None, ours))


def _is_label(tag: str, name: str) -> bool:
    """Whether the tag is the name's quantization, which may stand in its folder's name."""
    return quant_of(name) in (_spelled(tag), f"UD-{_spelled(tag)}")


def _spelled(text: str) -> str:
    return text.upper().replace("FP16", "F16")


def _file(name: str) -> str:
    return PurePosixPath(name).name
