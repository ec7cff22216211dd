"""What every layer is given, and what it declares."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, ClassVar, NamedTuple, TypeGuard, TypeVar

import torch
from torch import Tensor, nn

from models.batch import Batch
from models.layers.rope import RopeSettings
from models.ops.interface import Kernels
from models.ops.rotary import Rotation
from models.state.groups import StateGroup, StateShape
from models.weights.slices import Matrix, Weight

AllReduce = Callable[[Tensor], None]  # sums in place over the tensor-parallel group


@dataclass
class Lookahead:
    """Lets a block's last sum and the next block's first norm be one kernel."""

    norm: nn.Module | None = None  # of the next block
    done: tuple[Tensor, Tensor] | None = None  # a block's output, and that norm of it


@dataclass(frozen=True)
class Pass:
    """One forward pass: what all of a stage's layers share."""

    kernels: Kernels
    batch: Batch
    paged: Mapping[StateGroup, Batch]  # the batch with each group's page tables
    rotations: Mapping[RopeSettings, Rotation]
    all_reduce: AllReduce
    carried: dict[str, Tensor] = field(default_factory=dict)  # for later layers: see carrying.py
    lookahead: Lookahead = field(default_factory=Lookahead)

    @property
    def rotation(self) -> Rotation:
        """For a user's operator, in a model that has one kind of rope."""
        [only] = self.rotations.values()
        return only


def weights_of(module: nn.Module) -> Iterator[Weight]:
    return (part for part in module.modules() if isinstance(part, Weight))


Module = TypeVar("Module", bound=nn.Module)


def is_plain(module: nn.Module | None, kind: type[Module]) -> TypeGuard[Module]:
    """Whether it is just a `kind`, not replaced or hooked, so that a fusion may do its work without calling it."""
    return type(module) is kind and not (module._forward_hooks or module._forward_pre_hooks)


class Layer(nn.Module):
    """A module with weights. It declares them in their order of use, which is the order in which they are streamed."""

    # Asked in place of its class, which a user's operator would hide.
    mixes_tokens: ClassVar[bool] = False

    def declare_last(self, *names: str) -> None:
        """Moves these children to the end of that order."""
        for name in names:
            self._modules[name] = self._modules.pop(name)

    def workspace_bytes(self, tokens: int, context: int, device: str) -> int:
        """A step's temporary memory, as if each product's result lived to the end, with one more of the widest."""
        results = [0]
        for weight in weights_of(self):
            if isinstance(weight, Matrix):
                *stack, rows, _ = map(len, weight.slice.ranges)
                chosen = round(weight.usage * weight.slice.shape[0])
                results.append(rows * (1 if not stack else stack[0] if weight.usage == 1 else chosen))
        return tokens * (sum(results) + max(results)) * torch.float32.itemsize


class MixingCost(NamedTuple):
    """What an attention or recurrent layer costs beyond its products with weights."""

    token_bytes: int = 0  # read for each cached token in sight
    pair_operations: int = 0  # for each token and one that it attends to
    window: int | None = None
    sequence_bytes: int = 0  # read and written for each sequence
    token_operations: int = 0

    def of(self, tokens: float, sequences: float, cached: float, pairs: float) -> tuple[float, float]:
        """A step's bytes and operations. `cached` and `pairs` count as if there were no window."""
        if self.window is not None:
            cached, pairs = min(cached, sequences * self.window + tokens), min(pairs, tokens * self.window)
        read = cached * self.token_bytes + sequences * self.sequence_bytes
        return read, pairs * self.pair_operations + tokens * self.token_operations


class AttentionLayer(Layer):
    """A mixer: any layer that mixes tokens, recurrent ones too. It maps (x, pass, cache) to this rank's partial sum.

    Most set one `state` and one `rope`. A layer with several overrides `states` and `ropes`.
    """

    mixes_tokens = True
    state: StateShape
    rope: RopeSettings | None = None
    shares_cache: Hashable | None = None  # a stage's layers that agree in this have one cache
    inner_sums: ClassVar[tuple[str, ...]] = ()  # what any all-reduces of its own are of

    @property
    def states(self) -> tuple[StateShape, ...]:
        return (self.state,)

    @property
    def ropes(self) -> tuple[RopeSettings, ...]:
        return () if self.rope is None else (self.rope,)

    def costs(self, cache_dtype: torch.dtype) -> tuple[MixingCost, ...]:
        raise NotImplementedError

    def allocate(self, units: Mapping[StateGroup, int], dtype: torch.dtype, device: torch.device) -> Any:
        """Its cache: what its state allocates, or the tensors of all its states in a row."""
        caches = [state.allocate(units[state.group], dtype, device) for state in self.states]
        return caches[0] if len(caches) == 1 else tuple(chain(*caches))
