"""The dense feed-forward (MLP)."""

from collections.abc import Callable

from torch import Tensor

from models.layers.base import Layer
from models.layers.linear import Linear, fusible, project
from models.ops.fusions import swiglu_matmul
from models.ops.interface import Kernels
from models.ops.rowwise import swiglu
from models.weights.slices import Catalog

Activation = Callable[[Kernels, Tensor, Tensor], Tensor]  # of the gate and up projections


class FeedForward(Layer):
    """A gated MLP, split by width on the blocks of the down projection. Gives this rank's term of the output.

    If it is `fused`, ffn_up has the gate's rows and then its own. Unless it is `gated`, up is its own gate.
    """

    def __init__(
        self,
        catalog: Catalog,
        width: int,
        activation: Activation,
        suffix: str = "",
        fused: bool = False,
        gated: bool = True,
    ) -> None:
        super().__init__()
        self.activation = activation
        down = catalog.info(f"ffn_down{suffix}.weight")
        inner = down.shape[-1]
        held = catalog.shard.cut(inner, down.block)
        self.gate: Linear | None
        if fused:
            halves = held, range(inner + held.start, inner + held.stop)
            self.gate, self.up = (Linear(catalog, f"ffn_up{suffix}", (2 * inner, width), rows) for rows in halves)
        else:
            self.gate = Linear(catalog, f"ffn_gate{suffix}", (inner, width), held) if gated else None
            self.up = Linear(catalog, f"ffn_up{suffix}", (inner, width), held)
        self.down = Linear(catalog, f"ffn_down{suffix}", (width, inner), columns=held)

    def forward(self, x: Tensor, kernels: Kernels) -> Tensor:
        if self.activation is swiglu and self.gate is not None and (parts := fusible([self.gate, self.up])):
            return self.down(swiglu_matmul(kernels, x, *parts), kernels)
        projected = project(x, kernels, self.gate, self.up)
        return self.down(self.activation(kernels, projected[0], projected[-1]), kernels)
