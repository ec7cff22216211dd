"""The mapping as a user states it, in part or not at all. It imports no torch, since `--help` shows it."""

from dataclasses import dataclass, field

from models.errors import UserError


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
