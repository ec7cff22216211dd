"""A transformer block, as a list of sublayers. Layers give each rank's partial sum, and the block all-reduces it."""

from collections.abc import Iterator
from functools import partial, reduce
from itertools import chain
from typing import Any

from torch import Tensor

from models.layers.base import AttentionLayer, Layer, Pass, is_plain
from models.layers.norm import Norm
from models.ops.rowwise import add

_NORMS = ("norm", "second_norm")  # the names that placement rules know, for each sublayer


class Sublayer:
    """Adds to the residual the results of some layers, by name, which read one norm and share one all-reduce."""

    def __init__(self, norm: Layer, **layers: Layer) -> None:
        self.norm, self.layers = norm, layers


class Block(Layer):
    """Only one layer, in the first sublayer, may mix tokens. The block's cache is that layer's."""

    def __init__(self, *sublayers: Sublayer) -> None:
        super().__init__()
        # By name, since a placement rule may put another module in the place of any.
        self.sublayers = {norm: tuple(each.layers) for norm, each in zip(_NORMS, sublayers, strict=False)}
        for norm, sublayer in zip(self.sublayers, sublayers, strict=True):
            for name, module in {norm: sublayer.norm, **sublayer.layers}.items():
                self.add_module(name, module)

    def layers(self) -> Iterator[Any]:
        return (getattr(self, name) for name in chain(*self.sublayers.values()))

    @property
    def mixer(self) -> AttentionLayer | None:
        """Its attention or recurrent layer, if it has one."""
        return next((layer for layer in self.layers() if layer.mixes_tokens), None)

    @property
    def sums(self) -> list[str]:
        """A name for each of its all-reduces, in order."""
        inner = () if (mixer := self.mixer) is None else mixer.inner_sums
        return [*inner, *(" and ".join(names).replace("_", "-") for names in self.sublayers.values())]

    def forward(self, x: Tensor, run: Pass, cache: Any, rows: list[int] | None) -> Tensor:
        """`rows` are the tokens whose output is wanted, or None for all.

        The model's last block gets those that need logits. The others must reach the cache, but can skip the rest.
        """
        kernels, ahead, norms = run.kernels, run.lookahead, [getattr(self, name) for name in self.sublayers]
        normed = ahead.done[1] if ahead.done is not None and ahead.done[0] is x else None
        for names, norm, following in zip(self.sublayers.values(), norms, [*norms[1:], ahead.norm], strict=True):
            normed, layers = norm(x, kernels) if normed is None else normed, [getattr(self, name) for name in names]
            terms = [layer(normed, run, cache) for layer in layers if layer.mixes_tokens]
            if rows is not None:
                x, normed, terms, rows = x[rows], normed[rows], [term[rows] for term in terms], None
            if not len(x):
                return x
            terms += [layer(normed, kernels) for layer in layers if not layer.mixes_tokens]
            run.all_reduce(total := reduce(partial(add, kernels), terms))
            x, normed = (
                following.of_sum(x, total, kernels) if is_plain(following, Norm) else (add(kernels, x, total), None)
            )
        ahead.done = None if normed is None else (x, normed)
        return x
