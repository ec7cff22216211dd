"""Which all-reduce a sum between GPUs takes. The ranks obey it, and the planner costs it."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

MOST_ONE_SHOT = 256 << 10  # bytes, which each rank reads from every other. PyTorch switches at the same size.
# Bytes of float32 from which sending half saves more than two conversions cost. Estimated, for NVLink and for PCIe.
_LEAST_ROUNDED_ON_NVLINK, _LEAST_ROUNDED = 4 << 20, 128 << 10


class Method(Enum):
    ONE_SHOT = auto()  # in float32
    FLOAT32 = auto()
    BFLOAT16 = auto()  # and never float16, whose range some models' activations exceed


@dataclass(frozen=True)
class AllReducePolicy:
    """Chooses the method by a sum's size. All ranks of a stage must have the same policy."""

    nvlink: bool = False
    one_shot: bool = False
    rounds: bool = False

    @classmethod
    def of(cls, setting: str, nvlink: bool, bfloat16: bool) -> Self:
        """`setting` is the key `all_reduce`. Sums are rounded only where the products are, which `bfloat16` says."""
        return cls(nvlink, one_shot=nvlink and setting == "auto", rounds=bfloat16 and setting != "nccl_float32")

    def method(self, nbytes: float, may_round: bool) -> Method:
        if self.one_shot and 0 < nbytes <= MOST_ONE_SHOT:
            return Method.ONE_SHOT
        least = _LEAST_ROUNDED_ON_NVLINK if self.nvlink else _LEAST_ROUNDED
        return Method.BFLOAT16 if self.rounds and may_round and nbytes >= least else Method.FLOAT32
