"""RMSNorm and LayerNorm."""

from typing import Protocol

from torch import Tensor

from models.layers.base import Layer
from models.ops.fusions import add_norm
from models.ops.interface import Kernels
from models.ops.rowwise import norm
from models.weights.slices import Catalog


class Norm(Layer):
    """RMSNorm, or LayerNorm if `centered`. Without a `name` it has no weight.

    With a weight for each head, `heads` are those that the rank holds.
    """

    def __init__(
        self, catalog: Catalog, name: str | None, shape: tuple[int, ...], *heads: range, eps: float, centered: bool
    ) -> None:
        super().__init__()
        self.weight = catalog.vector(f"{name}.weight", shape, *heads) if name else None
        self.bias = catalog.optional_vector(f"{name}.bias", shape, *heads) if name else None
        self.eps, self.centered = eps, centered

    def forward(self, x: Tensor, kernels: Kernels, mean_square: Tensor | None = None) -> Tensor:
        return norm(kernels, x, *self._settings(), mean_square=mean_square)

    def of_sum(self, a: Tensor, b: Tensor, kernels: Kernels) -> tuple[Tensor, Tensor]:
        """The sum, and its norm."""
        return add_norm(kernels, a, b, *self._settings())

    def _settings(self) -> tuple[Tensor | None, Tensor | None, float, bool]:
        weight, bias = (None if part is None else part.values for part in (self.weight, self.bias))
        return weight, bias, self.eps, self.centered


class MakeNorm(Protocol):
    """`Family.norm`, which knows the family's kind of norm and its epsilon."""

    def __call__(self, catalog: Catalog, name: str | None, shape: tuple[int, ...], *heads: range) -> Norm: ...
