"""The mapping and the budgets as a user states them, in part or not at all. No torch, since `--help` shows them."""

import re
from dataclasses import dataclass, field, fields
from typing import Annotated, Any

from pydantic import BeforeValidator, ByteSize, TypeAdapter, field_validator

from models.errors import UserError


def _bytes(size: Any) -> int:
    """By itself, `ByteSize` reads "1,5GiB" as one byte."""
    if not re.fullmatch(r"\d+|\d*\.?\d+ ?([kmgt]i?b?|b)", text := str(size).strip().lower()):
        raise ValueError("write a size such as 20GiB or 500MB")
    return int(TypeAdapter(ByteSize).validate_python(text + "b" * text.endswith("i")))


Size = Annotated[int, BeforeValidator(_bytes)]


@dataclass(frozen=True)
class MappingRequest:
    pp_size: int | None = field(default=None, metadata={"ge": 1, "description": "pipeline stages"})
    tp_size: int | None = field(default=None, metadata={"ge": 1, "description": "ranks that share each layer"})
    moe_ep_size: int | None = field(
        default=None, metadata={"ge": 1, "description": "groups of experts in a stage; divides tp_size"}
    )
    pp_partition: list[int] | None = field(
        default=None, metadata={"min_length": 1, "description": "layers of each stage, such as [14,16]"}
    )
    dp_size: int | None = field(default=None, metadata={"ge": 1, "description": "replicas of the pp x tp group"})

    @property
    def stages(self) -> int | None:
        if self.pp_partition and self.pp_size not in (None, len(self.pp_partition)):
            raise UserError(
                f"mapping.pp_partition={self.pp_partition} has {len(self.pp_partition)} stages, "
                f"but mapping.pp_size={self.pp_size}. Change one of them."
            )
        return len(self.pp_partition) if self.pp_partition else self.pp_size

    @property
    def fewest_ranks(self) -> int:
        return (self.dp_size or 1) * (self.stages or 1) * (self.tp_size or self.moe_ep_size or 1)


@dataclass(frozen=True)
class MemoryRequest:
    device: Any = field(
        default=None, metadata={"description": "such as 20GiB, or a list by rank; null is what is free"}
    )
    host: Any = field(default=None, metadata={"description": "the same for a rank's process on the host"})
    weights: Any = field(default=None, metadata={"description": "the same for the weights on a rank's device"})

    @field_validator("device", "host", "weights")
    @classmethod
    def _sizes(cls, given: Any) -> Any:
        sizes = [None if size is None else _bytes(size) for size in (given if isinstance(given, list) else [given])]
        return sizes if isinstance(given, list) else sizes[0]

    def of(self, rank: int, ranks: int) -> list[int | None]:
        """The three budgets of one rank."""
        budgets = []
        for key in fields(self):
            given = getattr(self, key.name)
            if isinstance(given, list) and len(given) != ranks:
                raise UserError(
                    f"memory.{key.name} lists {len(given)} budget(s), and there are {ranks} rank(s). "
                    "Give one for each, or one size for all."
                )
            budgets.append(given[rank] if isinstance(given, list) else given)
        return budgets
