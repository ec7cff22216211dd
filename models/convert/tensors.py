"""Which tensors the GGUF file gets, and from where. Nothing is read until a tensor's pieces are iterated."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import gguf
import torch

from models.convert.architectures import head_size
from models.convert.checkpoint import Checkpoint, Shape
from models.convert.model import Model
from models.errors import UserError

PIECE_VALUES = 1 << 22

_EMBEDDING, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
_MIXTRAL_PROJECTIONS = {"gate": "w1", "down": "w2", "up": "w3"}


@dataclass(frozen=True)
class OutputTensor:
    """A tensor of the GGUF file that is being written."""

    name: str
    shape: Shape
    pieces: Iterable[torch.Tensor]  # float32, whole rows, in order; good for one pass
    is_table: bool = False  # it holds whole numbers, and is written as I32


def plan_tensors(model: Model) -> list[OutputTensor]:
    """Every tensor that the model has is found with its shape, and every one of the checkpoint is accounted for."""
    checkpoint, layers = model.checkpoint, model.config.num_hidden_layers
    names = gguf.get_tensor_name_map(model.architecture.arch, layers)
    tensors = [] if model.rope_divisors is None else [_whole("rope_freqs.weight", model.rope_divisors)]
    for name, shape in model.shapes.items():
        if name == _OUTPUT and _is_tied(model):
            continue
        for tensor in _converted(model, name, shape):
            gguf_name = names.get_name(tensor.name, try_suffixes=(".weight", ".bias"))
            if gguf_name is None:
                raise _no_place(checkpoint, name)
            tensors.append(OutputTensor(gguf_name, tensor.shape, tensor.pieces))

    # DeepSeek-V3's extra layers predict further tokens for speculation. Old checkpoints store rope's frequencies.
    extra_layers = range(layers, layers + (getattr(model.config, "num_nextn_predict_layers", None) or 0))
    for name in sorted(checkpoint.unclaimed):
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        if not name.endswith(".rotary_emb.inv_freq") and not (layer and int(layer[1]) in extra_layers):
            raise _no_place(checkpoint, name)
    return tensors


def _no_place(checkpoint: Checkpoint, name: str) -> UserError:
    return UserError(
        f"{checkpoint.folder} has the tensor {name}, which has no place in a GGUF file of its architecture. "
        "Check that config.json belongs to these weights, and merge any adapter into them."
    )


def _whole(name: str, values: torch.Tensor) -> OutputTensor:
    return OutputTensor(name, tuple(values.shape), [values])


def _read(checkpoint: Checkpoint, name: str, shape: Shape, step: int | None = None) -> Iterator[torch.Tensor]:
    """Claims the tensor now, and reads it later, `step` items of its first dimension at a time."""
    checkpoint.claim(name, shape)
    step = step or max(1, PIECE_VALUES // math.prod(shape[1:]))
    return (checkpoint.read(name, slice(start, min(start + step, shape[0]))) for start in range(0, shape[0], step))


def _is_tied(model: Model) -> bool:
    """As in transformers, a stored output that differs from the embedding overrules the configuration."""
    if not model.config.tie_word_embeddings:
        return False
    if _OUTPUT not in model.checkpoint:
        return True
    embedding, output = (_read(model.checkpoint, name, model.shapes[name]) for name in (_EMBEDDING, _OUTPUT))
    return all(map(torch.equal, embedding, output))


def _converted(model: Model, name: str, shape: Shape) -> list[OutputTensor]:
    """What one tensor of transformers' model becomes, under names that the gguf package can map."""
    checkpoint = model.checkpoint
    if name.endswith((".experts.gate_up_proj", ".experts.down_proj")):
        return _experts(checkpoint, name, shape)
    if name.endswith(".kv_b_proj.weight"):
        return _latent_projections(model, name, shape)
    if model.architecture.halves_to_pairs and re.search(r"\.[qk]_proj\.", name):
        heads = _read(checkpoint, name, shape, head_size(model.config))
        return [OutputTensor(name, shape, (torch.stack(head.chunk(2), dim=1).flatten(0, 1) for head in heads))]
    pieces = _read(checkpoint, _stored_name(checkpoint, name), shape)
    return [OutputTensor(name.replace("e_score_correction_bias", "e_score_correction.bias"), shape, pieces)]


def _stored_name(checkpoint: Checkpoint, name: str) -> str:
    """Mixtral's checkpoints have names of their own for the router and the experts."""
    mixtral = name.replace(".mlp.", ".block_sparse_moe.")
    mixtral = re.sub(r"(?<=\.)(gate|down|up)_proj(?=\.)", lambda match: _MIXTRAL_PROJECTIONS[match[1]], mixtral)
    return mixtral if mixtral in checkpoint else name


def _experts(checkpoint: Checkpoint, name: str, shape: Shape) -> list[OutputTensor]:
    """transformers stacks the experts and fuses gate with up. A checkpoint does too, or has a matrix for each."""
    prefix, fused = name.rsplit(".", 1)
    projections = fused.removesuffix("_proj").split("_")
    count, rows, columns = shape[0], shape[1] // len(projections), shape[2]

    def pieces(index: int, projection: str) -> Iterator[torch.Tensor]:
        if (stacked := _stored_name(checkpoint, name)) in checkpoint:
            return (expert[0, index * rows : (index + 1) * rows] for expert in _read(checkpoint, stacked, shape, 1))
        stored = (_stored_name(checkpoint, f"{prefix}.{expert}.{projection}_proj.weight") for expert in range(count))
        return chain(*(_read(checkpoint, matrix, (rows, columns)) for matrix in stored))

    return [
        OutputTensor(f"{prefix}.{projection}_proj.weight", (count, rows, columns), pieces(index, projection))
        for index, projection in enumerate(projections)
    ]


def _latent_projections(model: Model, name: str, shape: Shape) -> list[OutputTensor]:
    """Each head's K, transposed so that it can be applied to the query, and its V."""
    config = model.config
    heads, k_rows, v_rows, rank = config.num_attention_heads, config.qk_nope_head_dim, config.v_head_dim, shape[1]
    keys = (head[:k_rows].T for head in _read(model.checkpoint, name, shape, k_rows + v_rows))
    values = (head[k_rows:] for head in _read(model.checkpoint, name, shape, k_rows + v_rows))
    return [
        OutputTensor(name.replace("kv_b_proj", "k_b_proj"), (heads, rank, k_rows), keys),
        OutputTensor(name.replace("kv_b_proj", "v_b_proj"), (heads, v_rows, rank), values),
    ]
