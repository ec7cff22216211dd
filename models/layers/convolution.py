"""The short convolution over time that comes before a recurrence."""

from torch import Tensor

from models.layers.base import Layer, Pass
from models.ops.recurrent import causal_conv
from models.weights.slices import Catalog


class Convolution(Layer):
    """A causal convolution of the channels `held`, then SiLU. `history` is the shape of a sequence's state."""

    def __init__(self, catalog: Catalog, name: str, channels: int, taps: int, held: range, dilation: int = 1) -> None:
        super().__init__()
        self.taps = catalog.vector(f"{name}.weight", (channels, taps), held)
        self.bias = catalog.optional_vector(f"{name}.bias", (channels,), held)
        self.history = (taps - 1) * dilation, len(held)

    def forward(self, x: Tensor, run: Pass, history: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.values
        return causal_conv(run.kernels, x, self.taps.values, bias, history, run.batch)


def runs(sizes: tuple[int, ...], held: tuple[range, ...]) -> list[range]:
    """Parts of these `sizes` follow each other in one tensor. Gives where the `held` rows of each are in it."""
    starts = (sum(sizes[:index]) for index in range(len(sizes)))
    return [range(start + own.start, start + own.stop) for start, own in zip(starts, held, strict=True)]
