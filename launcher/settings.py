"""Every key, with its default, its limits and its line in `--help`."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError, field_validator

from models.errors import UserError
from parallel.request import MappingRequest

T = TypeVar("T")

DEFAULT_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"


def _key(default: Any, description: str, **limits: Any) -> Any:
    return field(default=default, metadata={"description": description, **limits})


def _one_of(*choices: str) -> Any:
    return _key(choices[0], ", ".join(choices[:-1]) + f" or {choices[-1]}", pattern=f"^({'|'.join(choices)})$")


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = _key(1024, "the most new tokens", ge=1)
    temperature: float = _key(0.0, "0 is greedy", ge=0, le=1000)
    top_k: int = _key(0, "keep this many tokens; 0 keeps all", ge=0)
    top_p: float = _key(1.0, "keep the likeliest tokens that add up to this", gt=0, le=1)
    min_p: float = _key(0.0, "drop tokens less likely than this share of the best", ge=0, le=1)
    seed: int | None = _key(None, "null takes a new one for each run")
    stop: list[str] = field(default_factory=list, metadata={"description": "texts that end a generation"})
    ignore_eos: bool = _key(False, "carry on past an end token")

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def __post_init__(self) -> None:
        if "" in self.stop:
            raise UserError("sampling.stop holds an empty text, which would end every generation at once. Remove it.")


@dataclass(frozen=True)
class Limits:
    max_batch_tokens: int = _key(512, "tokens a step", ge=1)
    max_seqs: int = _key(32, "sequences at once", ge=1, le=4096)
    context: int | None = _key(None, "tokens a sequence; null is the model's, if the cache holds it", ge=2, le=1 << 30)
    cache_tokens: int | None = _key(None, "size of the cache; null is max_seqs x context, if memory allows", ge=2)


@dataclass(frozen=True)
class Conversion:
    type: str | None = _key(None, "F32, F16, BF16, Q8_0 or Q4_0; null is the model's :QUANT, or else Q8_0")


@dataclass(frozen=True)
class Config:
    task: str = _one_of("generate", "score", "tokenize", "convert", "bench")
    model: str = _key(DEFAULT_MODEL, "a GGUF file, a folder, or hf:org/repo[:QUANT]", min_length=1)
    prompt: str | None = _key(None, "one text, taken as typed")
    chat_template: bool = _key(True, "put prompt= through the file's chat template")
    input: str | None = _key(None, "JSON Lines to read", min_length=1)
    output: str | None = _key(None, "JSON Lines, or for task=convert a GGUF file, to write", min_length=1)
    overwrite: bool = _key(False, "replace an existing output")
    report: str | None = _key(None, "a JSON file of times and sizes to write", min_length=1)
    device: str = _one_of("auto", "cuda", "cpu")
    threads: int | None = _key(None, "CPU threads a rank; null shares out the cores", ge=1, le=1024)
    dtype: str = _one_of("auto", "bfloat16", "float16", "float32")
    kernels: str = _one_of("auto", "reference", "cpu", "triton")
    mapping: MappingRequest = field(default_factory=MappingRequest)
    sampling: Sampling = field(default_factory=Sampling)
    engine: Limits = field(default_factory=Limits)
    convert: Conversion = field(default_factory=Conversion)
    metadata: dict[str, Any] = field(default_factory=dict, metadata={"description": "GGUF keys to override"})


def leaves(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """The dotted name, value and description of each key."""
    for key in fields(settings):
        value = getattr(settings, key.name)
        if is_dataclass(value):
            yield from leaves(value, f"{prefix}{key.name}.")
        else:
            yield prefix + key.name, value, key.metadata["description"]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in tree.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value})
    return flat


def unknown_key(key: str) -> UserError:
    names = [name for name, _, _ in leaves(Config())]
    same_ending = [name for name in names if name.endswith("." + key.rpartition(".")[2])]
    close = same_ending or difflib.get_close_matches(key, names, 1)
    return UserError(f"Unknown key {key!r}. " + (f"Did you mean {close[0]}?" if close else "--help lists the keys."))


def validate(kind: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    try:
        return TypeAdapter(kind).validate_python(values, extra="forbid")
    except ValidationError as failure:
        error = failure.errors()[0]
    key = prefix + ".".join(map(str, error["loc"]))
    if error["type"] == "unexpected_keyword_argument":
        raise unknown_key(key)
    if error["type"] == "string_pattern_mismatch":
        choices = next(description for name, _, description in leaves(Config()) if name == key)
        raise UserError(f"{key}={error['input']} is not known. Use {choices}.")
    raise UserError(f"{key}={error['input']!r} is not valid. {error['msg']}.")
