"""GGUF records only the name of a byte-level pre-tokenizer. The name is found from the way that it splits text."""

import re
from pathlib import Path
from typing import Any

from models.errors import UserError

_GPT2 = "<ByteLevel's own pattern>"
_CASED = "<the cased letters>"  # DeepSeek-V2 lists them, in over a hundred ranges
_DIGIT = r"\p{N}"
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", _DIGIT, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACE)
_DEEPSEEK_V2 = (
    r"[\r\n]",
    rf"\s?{_CASED}+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACE,
)

# The patterns that split the text, one after the other.
_NAMES = {
    (_GPT2,): "gpt-2",
    (_DIGIT, _GPT2): "smollm",  # Command R's too
    ("|".join((_WORD, r"\p{N}{1,3}", _SIGNS, _SPACE)),): "llama-bpe",
    ("|".join((_WORD, _DIGIT, _SIGNS, _SPACE)),): "qwen2",
    ("|".join(_TEKKEN),): "tekken",
    # Its vocabulary joins no digits, so both ways of splitting them give the same tokens.
    (*_DEEPSEEK_V2, _DIGIT): "deepseek-llm",
    (*_DEEPSEEK_V2, r"\p{N}+"): "deepseek-llm",
    _DEEPSEEK_V3: "deepseek-v3",
}
_IGNORE_MERGES = ("llama-bpe", "tekken")


def is_byte_level(tokenizer: dict[str, Any]) -> bool:
    return any(step["type"] == "ByteLevel" for step in _steps(tokenizer["pre_tokenizer"]))


def pre_tokenizer_name(path: Path, tokenizer: dict[str, Any]) -> str:
    """`tokenizer` is the content of tokenizer.json."""
    # NFC is let through, as in Qwen: it changes no text that is typed the usual way.
    steps = [step for step in _steps(tokenizer["normalizer"]) if step["type"] != "NFC"]
    steps += _steps(tokenizer["pre_tokenizer"])
    patterns = tuple(pattern for step in steps if (pattern := _pattern(step)))
    if tokenizer["model"]["ignore_merges"] and _NAMES.get(patterns) not in _IGNORE_MERGES:
        patterns += ("<ignore_merges>",)
    if patterns not in _NAMES:
        raise UserError(
            f"{path} has an unknown pre-tokenizer ({', then '.join(patterns) or 'no splitting'}). "
            f"Use a model that splits text like one of {', '.join(dict.fromkeys(_NAMES.values()))}."
        )
    return _NAMES[patterns]


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    match stage:
        case {"pretokenizers": inner} | {"normalizers": inner}:
            return [step for part in inner for step in _steps(part)]
    return [stage] if stage else []


def _pattern(step: dict[str, Any]) -> str | None:
    """None for a step that leaves the text whole. A step that is no plain split is described, and matches no name."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex}:
            return _GPT2 if use_regex else None
        case {"type": "Digits", "individual_digits": individual}:
            return _DIGIT if individual else _DIGIT + "+"
        case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": pattern}}:
            return re.sub(r"\[A-Za-zµÀ-Ö[^]]*]", _CASED, pattern.replace("\r", r"\r").replace("\n", r"\n"))
    return str(step)
