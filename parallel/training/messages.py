"""What rank 0 tells the ranks to train, and on what. Plain data that travels as JSON."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from models.adapters.contents import Factors


class Pair(NamedTuple):
    """The A and B of one weight. A list of them, in the model's order, lays out an adapter as one flat tensor."""

    name: str
    rows: int
    columns: int
    rank: int
    scale: float

    @property
    def layer(self) -> int:
        return int(self.name.split(".")[1])

    @property
    def size(self) -> int:
        return self.rank * (self.columns + self.rows)


def unflatten(flat: Tensor, layout: Sequence[Pair]) -> dict[str, Factors]:
    """Views of `flat`."""
    factors = {}
    for pair, values in zip(layout, flat.split([pair.size for pair in layout]), strict=True):
        a, b = values.split([pair.rank * pair.columns, pair.rows * pair.rank])
        factors[pair.name] = Factors(a.view(pair.rank, pair.columns), b.view(pair.rows, pair.rank), pair.scale)
    return factors


class Example(NamedTuple):
    """Each target adds share * (kl * divergence - advantage * log-probability) to the loss."""

    tokens: list[int]
    targets: list[int]  # the places of the tokens to predict
    share: float = 1.0
    advantage: float = 1.0


class Objective(NamedTuple):
    temperature: float = 1.0
    kl: float = 0.0  # the weight of the divergence from the model without its adapter
