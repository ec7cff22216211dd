"""What a back end offers: products with packed weights, faster forms of operations, and recording.

A layer touches activations only through products, operations and views, which is what lets a back end record a step.
Activations and results are as operation.py describes them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from inspect import signature
from typing import Any, NamedTuple

from torch import Tensor

from models.batch import Batch
from models.ops.fusions import expert_matmuls, swiglu_expert_matmul
from models.ops.operation import OPERATIONS, Need, Operation, Result, all_operations
from models.ops.rowwise import swiglu
from models.weights.packed import Packed

# The most of a weight that a GPU unpacks at once: 2,048 of Llama-8B's longest rows, a full wave of cuBLAS's tiles.
PANEL_BYTES = 64 << 20

# From the kernels, the chosen experts and the results of their first products: what their last product takes.
Activate = Callable[["Kernels", Tensor, list[Tensor]], Tensor]


def only_swiglu(kernels: "Kernels", chosen: Tensor, projected: list[Tensor]) -> Tensor:
    """The `Activate` that a back end may fuse with the products."""
    return swiglu(kernels, *projected)


class Probe(NamedTuple):
    """The size of a product that the start-up check runs."""

    tokens: int
    rows: int = 16  # about so many of the weight's


class RecordingFailed(Exception):
    """`record` gave up, and the step can still be run without it."""


class Kernels(ABC):
    recorded_sizes: Sequence[int] = range(1, 257)  # a decode batch is padded to the next of these; larger ones run
    records_ahead = False  # recording can fail, or needs the step to have run before, and so belongs in start-up
    distrusted: Collection[Need] = ()  # what failed the start-up check

    def offers(self, need: Need) -> bool:
        """Whether this back end has a kernel for it."""
        name, variant = need
        return _takes(getattr(type(self), name, None), variant) if isinstance(variant, tuple) else True

    def run(self, operation: Operation[..., Any], arguments: dict[str, Any]) -> Any:
        """Runs an operation, by this back end's kernel if it has one, and otherwise by the definition."""
        need = operation.need(arguments)
        if self.offers(need) and need not in self.distrusted:
            return getattr(self, operation.name)(**arguments)
        if operation.shape is None:
            return self.recorded_plainly(operation, arguments)
        return self.unrecorded(partial(operation.compute, arguments), operation.shape(**arguments))

    def fused(self, name: str, arguments: dict[str, Any]) -> Any:
        """The result of one of fusions.py, or None if it is to be done in its parts."""
        need = name, ()
        return getattr(self, name)(**arguments) if self.offers(need) and need not in self.distrusted else None

    def __getattr__(self, name: str) -> Any:
        """A user's operator is handed only the kernels, so `kernels.add(a, b)` works as `add(kernels, a, b)` does."""
        if name not in all_operations():
            raise AttributeError(name)
        return partial(OPERATIONS[name], self)

    def probes(self, slots: int, matrices: int) -> list[Probe]:
        """Sizes that between them reach every kernel of a product in which a token takes `slots` of the `matrices`."""
        return [Probe(1), Probe(5)]

    def repack(self, weight: Packed, release: Callable[[], None]) -> Packed | None:
        """The weight in a form that is quicker to read, if there is one. `release` unmaps what has been read so far."""
        return None

    def close(self) -> None:  # noqa: B027
        """Frees the weights that `repack` gave."""

    @abstractmethod
    def embed(self, tokens: Tensor, table: Packed, first: int) -> Tensor:
        """[T] -> [T, E]. `table` holds the ids from `first` on; any other id gives zeros."""

    @abstractmethod
    def matmul(self, x: Tensor, weight: Packed, bias: Tensor | None = None) -> Tensor:
        """[T, K] by [N, K] -> [T, N]."""

    @abstractmethod
    def head_matmul(self, x: Tensor, weight: Packed, transposed: bool) -> Tensor:
        """[T, H, K] by [H, N, K], or by [H, K, N] if `transposed` -> [T, H, N]."""

    @abstractmethod
    def to_experts(self, x: Tensor, weight: Packed, chosen: Tensor, first: int) -> Tensor:
        """[T, K] by the chosen of [X, N, K] -> [T, used, N]. `weight` starts at expert `first`; others give zeros."""

    @abstractmethod
    def from_experts(self, x: Tensor, weight: Packed, chosen: Tensor, first: int, shares: Tensor) -> Tensor:
        """[T, used, K] by the chosen of [X, N, K], summed with the weights `shares` -> [T, N]."""

    def feed_forwards(
        self,
        x: Tensor,
        inward: Sequence[Packed],
        activate: Activate,
        down: Packed,
        chosen: Tensor,
        first: int,
        shares: Tensor,
    ) -> Tensor:
        """[T, E] through each token's chosen feed-forwards -> [T, E]. Offload may run all of it on the host."""
        if activate is only_swiglu:
            inner = swiglu_expert_matmul(self, x, inward, chosen, first)
        else:
            inner = activate(self, chosen, list(expert_matmuls(self, x, inward, chosen, first)))
        return self.from_experts(inner, down, chosen, first, shares)

    def experts(
        self, x: Tensor, gate: Packed, up: Packed, down: Packed, chosen: Tensor, first: int, shares: Tensor
    ) -> Tensor:
        """For a user's operator: `feed_forwards` with SwiGLU."""
        return self.feed_forwards(x, (gate, up), only_swiglu, down, chosen, first, shares)

    def begin(self, batch: Batch, rows: int | None = None) -> None:  # noqa: B027
        """Called before each pass. If only some of its `rows` are wanted, the model's end sees that many."""

    def on_host(self, action: Callable[[], object]) -> None:
        """Do work that is not one of these kernels, such as a collective. It may change tensors only in place."""
        action()

    def recorded_plainly(self, operation: Operation[..., Any], arguments: dict[str, Any]) -> Any:
        """Runs an operation's definition so that it can be recorded. It reads no host value and changes no argument."""
        return operation.compute(arguments)

    def unrecorded(self, compute: Callable[[], Tensor], shape: tuple[int, ...]) -> Tensor:
        """Work that reads values on the host. A recording is cut around it, where a CUDA graph holds `on_host` work."""
        return compute()

    def record(self, step: Callable[[], Result]) -> Callable[[], Result]:
        """Return a cheaper way to run `step` again and again, without running it now.

        `step` must read its inputs from buffers that stay in place, and must not branch on their contents.
        A result is valid until the next run of any recording.
        """
        return step


@cache
def _takes(form: Callable[..., Any] | None, names: tuple[str, ...]) -> bool:
    if form is None:
        return False
    parameters = signature(form).parameters
    return parameters.keys() >= set(names) or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
