"""The mapping and the budgets as a user states them, in part or not at all. No torch, since `--help` shows them."""

import re
from dataclasses import dataclass, field, fields
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationInfo, field_validator

from models.errors import UserError


def in_bytes(size: Any, least_bare: int) -> int:
    """A bare number is bytes, but one under `least_bare` was meant as MiB or GiB.

    By itself, `ByteSize` reads "1,5GiB" as one byte.
    """
    if not re.fullmatch(r"\d+|\d*\.?\d+ ?([kmgt]i?b?|b)", text := str(size).strip().lower()):
        raise ValueError("write a size such as 20GiB or 500MB")
    if text.isdigit() and int(text) < least_bare:
        raise ValueError(f"{text} has no unit. Write {text}GiB or {text}MiB")
    return int(TypeAdapter(ByteSize).validate_python(text + "b" * text.endswith("i")))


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
        default=None, metadata={"description": "VRAM per rank, such as 20GiB, or a list by rank; null is what is free"}
    )
    host: Any = field(default=None, metadata={"description": "the same for a rank's RAM"})
    weights: Any = field(default=None, metadata={"description": "the same for the weights on a rank's device"})

    @field_validator("device", "host", "weights")
    @classmethod
    def _sizes(cls, given: Any, info: ValidationInfo) -> Any:
        least = 10_000 if info.field_name == "weights" else 1 << 20  # a tiny model streams through very little
        listed = given if isinstance(given, list) else [given]
        sizes = [None if size is None else in_bytes(size, least) for size in listed]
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
