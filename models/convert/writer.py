"""Writes a converted model, a piece of a tensor at a time."""

import math
import os
import re
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as QuantType
from gguf import GGUFValueType
from tqdm import tqdm

from models.adapters.loading import adapter_files
from models.changes import Watch
from models.convert import STAGING_PREFIX, checked_quant
from models.convert.merge import merged
from models.convert.source import Source, open_source, weight_files
from models.convert.tensors import OutputTensor
from models.disk import commit
from models.errors import UserError
from models.weights.damage import find_damage, warn_of_damage

_KEY_COUNT_AT = 16  # bytes into a GGUF file
_WRITTEN_ANEW = re.compile(r"split\..*|general\.(architecture|type|file_type|quantization_version|alignment)")
_KEPT_AS_F32 = re.compile(r"_norm\.|\.ffn_gate_inp|\.ssm_conv1d|_ape\.|hc_\w*fn\.")
_F16_MAX = 65504.0
# The blocks' scales are F16 too.
_LARGEST = {QuantType.F16: _F16_MAX, QuantType.Q8_0: _F16_MAX * 127, QuantType.Q4_0: _F16_MAX * 8}


def convert(
    model: Path,
    output: Path,
    quant: str,
    with_weights: bool = True,
    last_check: Callable[[], None] = lambda: None,
    lora: Path | None = None,
) -> None:
    """Turns a safetensors folder or a GGUF model into a GGUF file. `output` appears, or is replaced, only when whole.

    `lora` is merged into it. Without weights it has the same header and size, and a hole in place of the data.
    `last_check` may raise, to leave `output` as it is.
    """
    quant, inputs = checked_quant(quant), [*weight_files(model), *(adapter_files(lora) if lora else [])]
    if os.path.realpath(output) in map(os.path.realpath, inputs):
        raise UserError(f"output={output} is one of the files that the conversion reads. Name another.")
    watch = Watch(inputs)
    with watch.reading():
        source = open_source(model)
        tensors = source.tensors() if lora is None else merged(source, lora, QuantType[quant])
    types = _choose_types(tensors, QuantType[quant])
    try:
        with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=output.parent) as staging:
            partial = Path(staging, "partial")
            _write_header(partial, source, quant, tensors, types)
            if with_weights:
                warn_of_damage(find_damage(inputs))
                with watch.reading():
                    _append_data(partial, model, tensors, types)
            else:
                sizes = partial.stat().st_size, *(_nbytes(tensor, types[tensor.name]) for tensor in tensors)
                os.truncate(partial, sum(size + -size % gguf.GGUF_DEFAULT_ALIGNMENT for size in sizes))
            last_check()
            commit(partial, output)
    except OSError as error:
        size = tqdm.format_sizeof(sum(_nbytes(tensor, types[tensor.name]) for tensor in tensors), "B")
        raise UserError(
            f"Cannot write {output}: {error.strerror}. It needs a writable folder with {size} free."
        ) from error


def _choose_types(tensors: list[OutputTensor], wanted: QuantType) -> dict[str, QuantType]:
    head = "output.weight" if any(tensor.name == "output.weight" for tensor in tensors) else "token_embd.weight"

    def choose(tensor: OutputTensor) -> QuantType:
        if tensor.is_table:
            return QuantType.I32
        if len(tensor.shape) == 1 or not tensor.name.endswith(".weight") or _KEPT_AS_F32.search(tensor.name):
            return QuantType.F32
        if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0]:
            return QuantType.F16
        # Four bits in the output head cost the most quality for the least space.
        return QuantType.Q8_0 if wanted == QuantType.Q4_0 and tensor.name == head else wanted

    return {tensor.name: choose(tensor) for tensor in tensors}


def _nbytes(tensor: OutputTensor, kind: QuantType) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))


def _keys(source: Source, quant: str) -> tuple[dict[str, Any], list[bytes]]:
    """Those to encode, and those to copy as they are stored."""
    kept = {key: value for key, value in source.header.metadata.values.items() if not _WRITTEN_ANEW.fullmatch(key)}
    keys = {
        "general.type": gguf.GGUFType.MODEL,
        "general.file_type": gguf.LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"].value,
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    copied = [source.stored_keys[key] for key in kept if key in source.stored_keys]
    return keys | {key: value for key, value in kept.items() if key not in source.stored_keys}, copied


def _write_header(
    path: Path, source: Source, quant: str, tensors: list[OutputTensor], types: dict[str, QuantType]
) -> None:
    keys, copied = _keys(source, quant)
    with closing(gguf.GGUFWriter(path, source.header.metadata.get("general.architecture", str))) as writer:
        for key, value in keys.items():
            # llama.cpp wants single integers unsigned, and those in arrays signed.
            writer.add_key_value(
                key, value, GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            )
        for tensor in tensors:
            kind = types[tensor.name]
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), _nbytes(tensor, kind), kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        assert writer.fout is not None
        [file] = writer.fout  # the writer cannot take a key that is already encoded
        file.writelines(copied)
        writer.write_ti_data_to_file()
        file.seek(_KEY_COUNT_AT)
        file.write((len(writer.kv_data[0]) + len(copied)).to_bytes(8, "little"))


def _append_data(path: Path, model: Path, tensors: list[OutputTensor], types: dict[str, QuantType]) -> None:
    """`GGUFWriter` takes only whole tensors, and one of DeepSeek-R1's is 15 GB as float32."""
    total = sum(_nbytes(tensor, types[tensor.name]) for tensor in tensors)
    with path.open("ab") as file, tqdm(desc="Converting", total=total, unit="B", unit_scale=True, disable=None) as bar:

        def align() -> None:
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))

        align()
        for tensor in tensors:
            for piece in tensor.pieces:
                _check_range(model, tensor.name, piece, types[tensor.name])
                values = piece.contiguous().numpy()
                stored = values.astype("<i4") if tensor.is_table else gguf.quantize(values, types[tensor.name])
                bar.update(file.write(stored.data))
            align()


def _check_range(model: Path, name: str, piece: torch.Tensor, kind: QuantType) -> None:
    largest = piece.abs().max().item()
    if not math.isfinite(largest):
        raise UserError(f"The weights in {model} for {name} hold NaN or infinity. Use an undamaged checkpoint.")
    if largest > _LARGEST.get(kind, math.inf):
        raise UserError(f"The weights in {model} for {name} reach {largest:g}, which overflows {kind.name}. Use BF16.")
