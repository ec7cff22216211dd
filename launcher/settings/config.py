"""The top-level keys."""

import os
from dataclasses import dataclass, field
from typing import Any

from pydantic import field_validator

from launcher.settings.engine import Limits, Sampling
from launcher.settings.keys import Form, key, one_of
from launcher.settings.server import Server
from launcher.settings.shard import Shard
from launcher.settings.training import Finetune, Rollout
from models.errors import UserError
from parallel.planner.request import MappingRequest, MemoryRequest

DEFAULT_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"


@dataclass(frozen=True)
class Conversion:
    type: str | None = key(None, "F32, F16, BF16, Q8_0 or Q4_0; null is the model's :QUANT, or else Q8_0")


@dataclass(frozen=True)
class Config:
    task: str = one_of(
        *("generate", "score", "perplexity", "embed", "tokenize", "chat", "serve"),
        *("plan", "bench", "convert", "verify", "finetune", "rollout"),
    )
    model: str = key(
        DEFAULT_MODEL, "a GGUF file, a folder, or hf:org/repo[@REVISION][/path][:QUANT]", Form.PATH, min_length=1
    )
    lora: Any = key(None, "a LoRA adapter, as GGUF or a PEFT folder; or several: [a,b] or {name:a,other:b}", Form.PATH)
    baseline: str | None = key(
        None, "for task=perplexity, a GGUF or safetensors model to compare with", Form.PATH, min_length=1
    )
    prompt: str | None = key(
        None, "one text, taken as typed; beside input=, a template such as 'Sum up: {text}'", Form.TEXT
    )
    system: str | None = key(None, "a system message, for prompt= or for each row", Form.TEXT)
    chat_template: bool | str = key(
        True,
        "put prompt= through the file's chat template; or a template file to use",
        Form.PATH,
        union_mode="left_to_right",
    )
    input: str | None = key(
        None, "rows to read: JSON Lines, or a .csv, .tsv, .parquet or .json file", Form.PATH, min_length=1
    )
    shard: str | None = key(None, "K/N runs every Nth row, for task K of a job array")
    output: str | None = key(
        None, "JSON Lines to write; a GGUF file for convert, a folder for training", Form.OUTPUT, min_length=1
    )
    overwrite: bool = key(False, "replace an existing output")
    report: str | None = key(None, "a JSON file of times and sizes to write", Form.OUTPUT, min_length=1)
    trace: str | None = key(None, "a Perfetto trace of all ranks to write", Form.OUTPUT, min_length=1)
    device: str = one_of("auto", "cuda", "cpu")
    share_gpus: bool = key(False, "let ranks share GPUs, through gloo: for trying a mapping, not for speed")
    all_reduce: str = one_of(
        "auto", "nccl", "nccl_float32", description="between GPUs: auto, nccl (never one-shot) or nccl_float32"
    )
    threads: int | None = key(None, "CPU threads per rank; null shares out the cores", ge=1, le=1024)
    dtype: str = one_of("auto", "bfloat16", "float16", "float32")
    kernels: str = one_of("auto", "reference", "cpu", "triton")
    repack: bool = key(True, "on a CPU with memory to spare, copy the weights into a faster layout")
    mapping: MappingRequest = field(default_factory=MappingRequest)
    memory: MemoryRequest = field(default_factory=MemoryRequest)
    placement: Any = key(None, "rules for what is offloaded: a preset, or a YAML file", Form.PRESET_OR_FILE)
    cluster: Any = key(
        None, "for task=plan, GPUs such as 4x3090, a preset or a YAML file; null is this machine", Form.PRESET_OR_FILE
    )
    sbatch: str | None = key(None, "for task=plan, a Slurm script to write", Form.OUTPUT, min_length=1)
    sampling: Sampling = field(default_factory=Sampling)
    engine: Limits = field(default_factory=Limits)
    server: Server = field(default_factory=Server)
    finetune: Finetune = field(default_factory=Finetune)
    rollout: Rollout = field(default_factory=Rollout)
    convert: Conversion = field(default_factory=Conversion)
    metadata: dict[str, Any] = key({}, "GGUF keys to override")

    def __post_init__(self) -> None:
        Shard.parse(self.shard)
        if self.system is not None and self.chat_template is False:
            raise UserError("system= needs the chat template. Leave out chat_template=false, or put it in the prompt.")

    @field_validator("chat_template", mode="before")
    @classmethod
    def _switch_or_path(cls, value: Any) -> Any:
        if value == "":
            raise UserError("chat_template= is empty. Give true, false or the path of a template file.")
        return os.fspath(value) if isinstance(value, os.PathLike) else value
