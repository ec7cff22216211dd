"""A call of a product, an operation or a fusion, as data."""

from dataclasses import is_dataclass
from inspect import signature
from typing import Any, NamedTuple

from torch import Tensor

from models.batch import Batch
from models.ops.fusions import FUSIONS
from models.ops.interface import Kernels
from models.ops.operation import OPERATIONS, Need
from models.weights.packed import Packed

# The names of each product's arguments.
PRODUCTS = {name: list(signature(getattr(Kernels, name)).parameters)[1:] for name in Kernels.__abstractmethods__}


class Call(NamedTuple):
    operation: str
    arguments: dict[str, Any]
    in_experts: bool = False  # it is part of `Kernels.feed_forwards`, and so runs wherever their weights are

    @classmethod
    def of(cls, operation: str, *arguments: Any, **named: Any) -> "Call":
        names = PRODUCTS.get(operation) or OPERATIONS[operation].parameters
        return cls(operation, dict(zip(names, arguments, strict=False)) | named)

    @property
    def weight(self) -> Packed | None:
        return next((value for value in self.arguments.values() if isinstance(value, Packed)), None)

    @property
    def weights(self) -> list[Packed]:
        """The packed weights that it reads, of which a fusion may have several."""
        if self.operation in FUSIONS:
            return list(self.arguments.get("weights", ()))
        return [] if self.weight is None else [self.weight]

    @property
    def need(self) -> Need:
        """The kernel that a back end must have for it."""
        if self.operation in FUSIONS:
            return self.operation, ()
        weight = self.weight
        return OPERATIONS[self.operation].need(self.arguments) if weight is None else (self.operation, weight.type)

    @property
    def layout(self) -> tuple[Any, ...]:
        """All of it but the tensors' values. Calls that agree in this reach the same kernels."""
        return self.need, self.in_experts, *map(_layout, self.arguments.values())

    def with_arguments(self, **changes: Any) -> "Call":
        return self._replace(arguments=self.arguments | changes)

    def run(self, kernels: Kernels) -> Any:
        if self.operation in FUSIONS:
            return FUSIONS[self.operation](kernels, **self.arguments)
        return getattr(kernels, self.operation)(**self.arguments)

    @property
    def product_shape(self) -> tuple[int, ...]:
        x, weight, *_ = (self.arguments.get(name) for name in PRODUCTS[self.operation])
        assert x is not None and weight is not None
        match self.operation:
            case "matmul":
                return len(x), weight.shape[0]
            case "head_matmul":
                return *x.shape[:2], weight.shape[2 if self.arguments["transposed"] else 1]
            case "to_experts":
                return *self.arguments["chosen"].shape, weight.shape[1]
        return len(x), weight.shape[1]


def _layout(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.data_ptr() % 16
    if isinstance(value, Packed):
        return type(value), value.type, _layout(value.data)
    if isinstance(value, Batch):
        return None
    if isinstance(value, list | tuple):
        return tuple(map(_layout, value))
    return tuple(map(_layout, vars(value).values())) if is_dataclass(value) else value
