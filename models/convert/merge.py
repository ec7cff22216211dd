"""Adds a LoRA adapter to a model's weights as they are converted.

The layers say which part of an adapter goes with which rows of a tensor, so the sum is what they compute with `lora=`,
whichever layout the adapter and the model have.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from gguf import GGMLQuantizationType as QuantType

from models.adapters.contents import Contents, Factors
from models.adapters.copies import check_copy
from models.adapters.loading import check_adapter, read_adapter
from models.adapters.shards import cut, target_in
from models.convert.source import Source
from models.convert.tensors import OutputTensor
from models.errors import UserError
from models.families import family_of
from models.layers.compressed_attention import CompressedAttention
from models.layers.experts import RoutedExperts
from models.layers.latent_attention import LatentAttention
from models.layers.linear import Linear
from models.layers.side_path import SidePath, Target
from models.layers.vocabulary import Embedding
from models.stage import Stage
from models.weights.slices import Matrix, Slice

log = logging.getLogger(__name__)

_EMBEDDING, _OUTPUT = "token_embd.weight", "output.weight"


class _Term(NamedTuple):
    """What an adapter adds to a layer's weight."""

    part: Slice
    target: Target
    factors: Factors
    transposed: bool  # the layer goes from the weight's rows to its columns

    def products(self, name: str) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """For each matrix in the tensor of that name: its first row there, and the two factors of what it gains."""
        firsts, seconds = cut(self.target, self.factors, torch.device("cpu"))
        rows, apart = self.part.ranges[-2], len(self.part.tensors) > 1
        for index, (a, b) in enumerate(zip(firsts, seconds, strict=True)):
            if not apart or self.part.tensors[index].name == name:
                first = rows.start + (0 if apart else index * self.part.shape[-2])
                yield (first, a.T, b.T) if self.transposed else (first, b, a)


def merged(source: Source, lora: Path, kind: QuantType) -> list[OutputTensor]:
    """The model's tensors with the adapter added. `kind` is the type that they will be written in."""
    family = family_of(source.header)
    adapter = read_adapter(lora, family)
    check_adapter(adapter, family)
    if adapter.prompt is not None:
        raise UserError(
            f"lora={lora} is a tuned prompt, which cannot be merged into weights. Run the model with lora=."
        )
    for copy in adapter.copies:
        check_copy(adapter, copy, source.header.tensors[copy.of], _named(source, copy.of).pieces)

    terms, tensors = _terms(Stage.whole(family), adapter), source.tensors()
    if _OUTPUT not in source.header.tensors and (_EMBEDDING in terms or _OUTPUT in terms):
        log.info("The adapter changes the embedding or the output head, so the two are no longer tied.")
        tensors.append(replace(_named(source, _EMBEDDING), name=_OUTPUT))
    if any(info.block > 1 and info.type == kind for each in terms.values() for t in each for info in t.part.tensors):
        log.warning(
            "Warning: the weights are already %s, so small changes round back to the old values and the adapter may be "
            "partly lost. convert.type=F16 keeps it.",
            kind.name,
        )
    return [replace(t, pieces=_added(t.name, t.pieces, terms[t.name])) if t.name in terms else t for t in tensors]


def _named(source: Source, name: str) -> OutputTensor:
    return next(tensor for tensor in source.tensors() if tensor.name == name)


def _terms(stage: Stage, adapter: Contents) -> dict[str, list[_Term]]:
    """By the name of the tensor that they go to."""
    terms, reached = defaultdict(list), set()
    for weight, path, transposed in _adaptable(stage):
        if target := target_in(adapter, path):
            reached.add(target.name)
            for name in [_OUTPUT] if target.name == "output" else [info.name for info in weight.slice.tensors]:
                terms[name].append(_Term(weight.slice, target, adapter.factors[target.name], transposed))
    if left := [name for name in adapter.factors if name not in reached]:
        raise UserError(f"lora={adapter.path} adapts {left[0]}, which cannot be merged. Run the model with lora=.")
    return dict(terms)


def _adaptable(stage: Stage) -> Iterator[tuple[Matrix, SidePath, bool]]:
    for layer in stage.modules():
        match layer:
            case Linear(scale=None):  # an adapter's term is not to be scaled
                yield layer.weight, layer.lora, False
            case Embedding():
                yield layer.table, layer.lora, True
            case LatentAttention():
                yield layer.k, layer.k_lora, not layer.k_is_transposed
                yield layer.v, layer.v_lora, False
            case CompressedAttention():
                yield layer.grouped, layer.grouped_lora, False
            case RoutedExperts(gate_scale=None, up_scale=None):
                if layer.gate is not None:
                    yield layer.gate, layer.gate_lora, False
                yield layer.up, layer.up_lora, False
                # Any scale but NVFP4's applies to an adapter's term too.
                if layer.down_scale is None or layer.down.slice.type != QuantType.NVFP4:
                    yield layer.down, layer.down_lora, False


def _added(name: str, pieces: Iterable[torch.Tensor], terms: list[_Term]) -> Iterator[torch.Tensor]:
    products, done = [product for term in terms for product in term.products(name)], 0
    for piece in pieces:
        rows = piece.reshape(-1, piece.shape[-1]).clone()
        for first, left, right in products:
            if (start := max(first, done)) < (stop := min(first + len(left), done + len(rows))):
                rows[start - done : stop - done].addmm_(left[start - first : stop - first], right)
        done += len(rows)
        yield rows
