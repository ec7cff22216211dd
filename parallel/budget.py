"""A rank's memory budget: RAM, and VRAM where it has a GPU."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes that one rank may use."""

    host: int  # for the whole process
    process: int  # of those, what it takes before it has a model
    device: int | None = None  # None where there is no GPU
    weights: int | None = None  # on the device
    training: int = 0  # of the device's, what a training pass takes in place of a step

    def within(self, device: int | None, host: int | None, weights: int | None) -> "MemoryBudget":
        """Capped by the user's budgets. Without a GPU, the device holds nothing but weights."""
        budget = replace(self, host=_least(self.host, host) or 0, weights=weights)
        if self.device is None:
            return replace(budget, weights=_least(weights, device))
        return replace(budget, device=_least(self.device, device))

    @property
    def device_is_host(self) -> bool:
        return self.device is None and self.weights is None


def _least(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)
