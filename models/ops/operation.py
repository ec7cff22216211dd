"""An operation without a packed weight is a plain torch function, defined once.

That definition is its reference, its fallback, its gradient, and what the start-up check compares with. A back end
offers a faster form by having a method of the same name. An argument that can be given only by name, and is not None,
makes a variant: a faster form that does not take it leaves that variant to the definition.

Activations are float32, with tokens first, and may be views with any strides but the last. Results are new contiguous
tensors. Any size but the number of tokens may be 0, because a rank's shard may be empty.
"""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from functools import cache
from inspect import signature
from pathlib import Path
from typing import Any, Generic, ParamSpec, Protocol, TypeVar

import torch
from gguf import GGMLQuantizationType as QuantType
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The name of an operation, with the type of its packed weight or the names that make its variant.
Need = tuple[str, QuantType | tuple[str, ...]]
Shape = Callable[..., tuple[int, ...]]

OPERATIONS: dict[str, "Operation[..., Any]"] = {}


class BackEnd(Protocol):
    def run(self, operation: "Operation[..., Any]", arguments: dict[str, Any]) -> Any: ...


class Operation(Generic[Arguments, Result]):
    def __init__(self, plain: Callable[Arguments, Result], shape: Shape | None, writes: str | None) -> None:
        assert shape or not writes, "it cannot be tried out for the shape of its result"
        self.plain, self.name, self.shape, self.writes = plain, plain.__name__, shape, writes
        parameters = signature(plain).parameters
        self.parameters = list(parameters)
        self._variants = [name for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY]
        OPERATIONS[self.name] = self

    def __call__(self, kernels: BackEnd, /, *arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        given = {name: value for name, value in named.items() if value is not None or name not in self._variants}
        return kernels.run(self, dict(zip(self.parameters, arguments, strict=False)) | given)

    def need(self, arguments: Mapping[str, Any]) -> Need:
        return self.name, tuple(name for name in self._variants if name in arguments)

    def compute(self, arguments: Mapping[str, Any]) -> Any:
        """By the definition. One that only writes gives an empty tensor."""
        plain: Callable[..., Any] = self.plain
        if isinstance(result := plain(**arguments), tuple):
            return tuple(part.contiguous() for part in result)
        return torch.empty(0) if result is None else result.contiguous()


def operation(
    shape: Shape | None = None, writes: str | None = None
) -> Callable[[Callable[Arguments, Result]], Operation[Arguments, Result]]:
    """Makes `function(...)` into `function(kernels, ...)`. It gives a tensor or a tuple of them.

    A function that reads values on the host, or changes the argument that `writes` names, can give only one float32
    tensor. It needs `shape`, which takes the arguments by name and gives that result's.
    """
    return lambda plain: Operation(plain, shape, writes)


@cache
def all_operations() -> dict[str, Operation[..., Any]]:
    """Every operation of this folder, including those that no layer has imported yet."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
    return OPERATIONS


def tensors_of(result: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)
