"""An adapter as its file holds it, whole and on the host. Names and the order of rows are GGUF's."""

from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor


@dataclass(frozen=True)
class Factors:
    """LoRA's A and B, which add scale * b @ a to a weight. For a stack, each is a stack or one shared matrix."""

    a: Tensor  # [..., rank, columns]
    b: Tensor  # [..., rows, rank]
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[-2]


@dataclass(frozen=True)
class Copy:
    """A whole weight that was saved beside the adapter."""

    key: str  # in the adapter's file
    of: str  # the model's tensor
    values: Tensor


@dataclass(frozen=True)
class Contents:
    path: Path
    factors: dict[str, Factors] = field(default_factory=dict)  # by the weight's name, less ".weight"
    prompt: Tensor | None = None  # [tokens, width]
    copies: tuple[Copy, ...] = ()
