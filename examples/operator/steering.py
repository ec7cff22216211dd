"""An operator of your own: this one turns a feed-forward up or down."""

from torch import Tensor, nn


class Scaled(nn.Module):
    def __init__(self, original: nn.Module, factor: float) -> None:
        super().__init__()
        self.original, self.factor = original, factor  # its weights are loaded because it is kept

    def forward(self, x: Tensor, kernels: object) -> Tensor:
        """Under tensor parallelism this is one rank's term of the sum."""
        return self.factor * self.original(x, kernels)
