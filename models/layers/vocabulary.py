"""The token embedding and the output head (LM head), both split by vocabulary."""

from typing import NamedTuple

import torch
from torch import Tensor

from models.layers.base import Layer, Pass
from models.layers.linear import Linear
from models.layers.side_path import Floats, SidePath, Target
from models.ops.interface import Kernels
from models.ops.logits import draw, peaks
from models.ops.rowwise import add
from models.ops.scaling import scale, soft_cap
from models.weights.slices import Catalog, Matrix

# Values at a time. Scoring a long chunk would otherwise take more memory than a small model's weights.
_MOST_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 25}
_MOST_SAMPLED = {"cpu": 1 << 18, "cuda": 1 << 22}


def sampled_at_once(device: str, vocabulary: int) -> int:
    """Rows of logits."""
    return max(1, _MOST_SAMPLED[device] // vocabulary)


class Embedding(Layer):
    sums: tuple[str, ...] = ("lookup",)  # what each of its all-reduces is of

    def __init__(
        self, catalog: Catalog, vocabulary: int, width: int, factor: float = 1.0, name: str = "token_embd"
    ) -> None:
        super().__init__()
        self.ids, self.factor = catalog.shard.cut(vocabulary), factor
        self.table = Matrix(catalog.slice(f"{name}.weight", (vocabulary, width), self.ids), "embed", usage=0)
        self.lora = SidePath(Target.of("token_embd", self.table.slice, transposed=True), lookup=True)
        self.vocabulary = vocabulary
        self.prompts: Floats | None = None  # tuned ones, whose ids follow the vocabulary's

    def forward(self, run: Pass) -> Tensor:
        kernels, tokens = run.kernels, run.batch.tokens
        x = kernels.embed(tokens, self.table.packed, self.ids.start)
        if self.lora:
            x = self.lora.embed(x, tokens, self.ids, kernels)
        run.all_reduce(x)
        if self.factor != 1:
            x = scale(kernels, x, self.factor)
        return x if self.prompts is None else add(kernels, x, kernels.embed(tokens, self.prompts, self.vocabulary))


class Head(Layer):
    def __init__(
        self,
        catalog: Catalog,
        vocabulary: int,
        width: int,
        norm: Layer,
        scale: float,
        cap: float = 0.0,
        name: str = "output",
    ) -> None:
        super().__init__()
        self.ids, self.vocabulary = catalog.shard.cut(vocabulary), vocabulary
        self.norm, self.scale, self.cap = norm, scale, cap
        name = name if f"{name}.weight" in catalog else "token_embd"
        self.output = Linear(catalog, name, (vocabulary, width), self.ids)
        self.output.lora = SidePath(Target.of("output", self.output.weight.slice))  # its own, even where it is tied

    def share(self, embedding: Embedding) -> None:
        """Hold tied weights once where a stage has both ends."""
        if self.output.weight.slice == embedding.table.slice:
            self.output.weight.operations |= embedding.table.operations
            embedding.table = self.output.weight

    def forward(self, x: Tensor, kernels: Kernels) -> Tensor:
        """The logits of `ids`."""
        logits = self.output(self.norm(x, kernels), kernels)
        if self.scale != 1:
            logits = scale(kernels, logits, self.scale)
        return soft_cap(kernels, logits, self.cap) if self.cap > 0 else logits

    def rows_at_once(self, device: torch.device) -> int:
        return max(1, _MOST_LOGITS[device.type] // self.vocabulary)


class Logits(NamedTuple):
    values: Tensor  # [rows, this rank's ids]
    peaks: Tensor  # as the operation `peaks` gives them, or `draw`

    @classmethod
    def of(cls, head: Head, x: Tensor, kernels: Kernels, noise: Tensor | None = None) -> "Logits":
        """With `noise` it also samples. That is int64 [2, rows]: the noise's keys, then the temperatures' bits."""
        values = head(x, kernels).float().contiguous()  # a user's operator may give any type and strides
        if noise is None:
            return cls(values, peaks(kernels, values, head.ids.start))
        return cls(values, draw(kernels, values, noise[0], noise[1].view(torch.float64), head.ids.start))

    @property
    def are_drawn(self) -> bool:
        return self.peaks.shape[1] == 4
