"""The groups `finetune` and `rollout`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finetune:
    pass


@dataclass(frozen=True)
class Rollout:
    pass
