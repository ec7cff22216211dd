"""What one rank holds of a model: a pipeline stage's layers, and its tensor-parallel shard of each."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor, nn

from models.batch import Batch
from models.errors import UserError
from models.families.base import Family
from models.layers.base import AllReduce, AttentionLayer, MixingCost, Pass, is_plain
from models.layers.base import weights_of as weights_of
from models.layers.block import Block
from models.layers.rope import Ropes
from models.layers.side_path import Selection, SidePath
from models.layers.vocabulary import Head
from models.ops.interface import Kernels
from models.predictor import Predictor
from models.state.paged import PAGE, BorrowedCache
from models.weights.slices import Catalog, Shard, Weight

Cache = list[Any]  # for each block, the tensors that its state allocates


def weight_bytes(module: nn.Module) -> int:
    return sum(weight.slice.nbytes for weight in weights_of(module))


def side_paths(module: nn.Module) -> Iterator[SidePath]:
    return (value for part in module.modules() for value in vars(part).values() if isinstance(value, SidePath))


class Stage(nn.Module):
    """Built from the header alone; a `Loader` then fills its weights. It never sends or receives."""

    predictor: Predictor | None

    def __init__(self, family: Family, layers: range, shard: Shard) -> None:
        super().__init__()
        catalog, size = Catalog(family.header, shard), (family.vocabulary, family.width)
        self.layers, self.width = layers, family.hidden_width
        self.summed_width = family.width  # of what an all-reduce takes, which leaves out what is only carried
        self.state_groups = family.state_groups
        self.embedding = family.embedding(catalog) if layers.start == 0 else None
        self.blk = nn.ModuleDict({str(index): family.layer(catalog, index) for index in layers})
        self.rope = Ropes.of(catalog, (rope for mixer in self.mixers for rope in mixer.ropes))
        self.head, self.selection = None, Selection()
        if layers.stop == family.n_layers:
            self.head = Head(catalog, *size, family.output_norm(catalog), family.logit_scale(), family.logit_cap())
            if self.embedding is not None:
                self.head.share(self.embedding)
        # Not one of its modules, so that placement rules, adapters and training pass it by.
        vars(self)["predictor"] = None
        if self.head is not None and family.predicting is not None:
            vars(self)["predictor"] = Predictor(family.predicting, shard, self.embedding, self.head)

    @classmethod
    def whole(cls, family: Family) -> "Stage":
        """The model in one piece, which must account for every tensor of the file."""
        stage = cls(family, range(family.n_layers), Shard())
        used = {info.name for weight in weights_of(stage) for info in weight.slice.tensors}
        if unused := [name for name in family.header.tensors if name not in used and not family.ignores(name)]:
            raise UserError(
                f"{family.header.path} has {len(unused)} tensor(s) that a {family.architecture} model does not use, "
                f"such as {unused[0]!r}. Ignoring them could give wrong answers: use a supported variant of the model."
            )
        return stage

    @property
    def predictor_weights(self) -> list[Weight]:
        """The MTP block's weights that it does not share with the stage. They are never offloaded."""
        if self.predictor is None:
            return []
        shared = set(weights_of(self))
        return [weight for weight in weights_of(self.predictor) if weight not in shared]

    @property
    def predictor_bytes(self) -> int:
        return sum(weight.slice.nbytes for weight in self.predictor_weights)

    @property
    def head_is_adapted(self) -> bool:
        return self.head is not None and self.selection.in_use and any(side_paths(self.head))

    @property
    def blocks(self) -> list[Block]:
        return cast(list[Block], list(self.blk.values()))

    @property
    def mixers(self) -> list[AttentionLayer]:
        return [mixer for block in self.blocks if (mixer := block.mixer)]

    @property
    def lenders(self) -> dict[int, int]:
        """Maps each block that shares an earlier block's KV cache to that block, both by place in `blocks`."""
        keys = [mixer.shares_cache if (mixer := block.mixer) else None for block in self.blocks]
        return {at: keys.index(key) for at, key in enumerate(keys) if key is not None and keys.index(key) < at}

    def state_bytes(self, dtype: torch.dtype) -> list[int]:
        """The bytes of one page or state slot, for each of `state_groups`."""
        lenders = self.lenders
        mixers = [block.mixer for at, block in enumerate(self.blocks) if at not in lenders]
        states = [state for mixer in mixers if mixer for state in mixer.states]
        sizes = [sum(each.unit_bytes(dtype) for each in states if each.group == group) for group in self.state_groups]
        sizes[0] += 0 if self.predictor is None else self.predictor.page_bytes(dtype)
        return sizes

    def kv_bytes_per_token(self, dtype: torch.dtype) -> int:
        """What one more token adds to a long sequence, which is nothing in a window or a recurrent layer."""
        return self.state_bytes(dtype)[0] // PAGE

    def state_bytes_per_sequence(self, dtype: torch.dtype) -> int:
        """The fixed size of a long sequence's sliding windows and recurrent state."""
        sizes = list(zip(self.state_groups, self.state_bytes(dtype), strict=True))[1:]
        return sum(size if group.window is None else size // PAGE * group.window for group, size in sizes)

    def mixing_costs(self, dtype: torch.dtype) -> Counter[MixingCost]:
        """The costs of its attention and recurrent layers, with the number of layers that have each."""
        return Counter(cost for mixer in self.mixers for cost in mixer.costs(dtype))

    def allocate_cache(
        self, sizes: Sequence[int] | int, dtype: torch.dtype, device: torch.device, zeroed: bool = False
    ) -> Cache:
        """`sizes` has the pages or slots of each of `state_groups`, or is one number for all."""
        sizes = [sizes] * len(self.state_groups) if isinstance(sizes, int) else sizes
        units = dict(zip(self.state_groups, sizes, strict=True))
        cache, lenders = Cache(), self.lenders
        for at, block in enumerate(self.blocks):
            if at in lenders:
                cache.append(BorrowedCache(*cache[lenders[at]]))
            else:
                cache.append(mixer.allocate(units, dtype, device) if (mixer := block.mixer) else ())
        for part in chain(*cache) if zeroed else ():
            part.zero_()
        return cache

    def forward(
        self,
        hidden: Tensor | None,
        batch: Batch,
        cache: Cache,
        kernels: Kernels,
        all_reduce: AllReduce,
        rows: list[int] | None = None,
    ) -> Tensor:
        """[T, width], or None on the first stage -> [T, width], or only `rows` of it."""
        if rows is not None and self.selection.in_use:  # side paths go by a token's place in the whole batch
            return self.forward(hidden, batch, cache, kernels, all_reduce)[rows]
        run = self.begin(batch, kernels, all_reduce, None if rows is None else len(rows))
        x: Tensor = cast(Tensor, hidden) if self.embedding is None else self.embedding(run)
        # The blocks at the end that only borrow caches keep nothing of a token, so they skip those that are not wanted.
        keeping = max(at for at, each in enumerate(cache) if not isinstance(each, BorrowedCache))
        blocks = self.blocks
        for at, (block, layer_cache) in enumerate(zip(blocks, cache, strict=True)):
            if at == keeping + 1 and rows is not None:
                if not rows:
                    return x[:0, : self.summed_width]
                if (ends := batch.ends(rows)) is not None:
                    x, rows, run = x[rows], None, self.begin(ends, kernels, all_reduce)
            pair = blocks[at : at + 2]  # of other kinds, or a user's, either may treat the residual in its own way
            is_usual = len(pair) == 2 and all(is_plain(each, Block) for each in pair)
            run.lookahead.norm = pair[1].get_submodule("norm") if is_usual else None
            x = block(x, run, layer_cache, rows if at == len(cache) - 1 else None)
        return x

    def begin(self, batch: Batch, kernels: Kernels, all_reduce: AllReduce, rows: int | None = None) -> Pass:
        kernels.begin(batch, rows)
        self.selection.adapters = batch.adapters
        paged = {group: batch.group(index) for index, group in enumerate(self.state_groups) if not group.recurrent}
        return Pass(kernels, batch, paged, self.rope.rotations(batch.positions, kernels), all_reduce)
