"""The groups `finetune` and `rollout`."""

from dataclasses import dataclass
from typing import Any

from pydantic import field_validator

from launcher.settings.keys import Form, key, one_of


@dataclass(frozen=True)
class Finetune:
    rank: int = key(8, "the LoRA rank of a new adapter", ge=1, le=1024)
    alpha: float = key(16.0, "LoRA's alpha: the update is scaled by alpha / rank", gt=0, le=1e6)
    targets: list[str] = key([], "weights to adapt, such as [attn_q,attn_v] or [q_proj,v_proj]; [] is all", Form.TEXTS)
    learning_rate: float = key(2e-4, "AdamW's peak learning rate", gt=0, le=1)
    schedule: str = one_of("cosine", "linear", "constant")
    warmup_steps: int = key(0, "steps over which the learning rate rises", ge=0)
    weight_decay: float = key(0.0, "AdamW's weight decay", ge=0, le=1)
    max_grad_norm: float | None = key(1.0, "gradients are clipped to this; null leaves them", gt=0)
    batch_size: int = key(8, "input rows a step, over all replicas", ge=1)
    micro_batch_tokens: int = key(512, "tokens a pass; a step accumulates as many passes as it needs", ge=1)
    max_length: int = key(2048, "longer rows are cut", ge=2)
    epochs: int = key(1, "passes over the input", ge=1)
    steps: int | None = key(None, "optimizer steps; null goes by epochs", ge=1)
    eval_split: float = key(0.05, "the share of the rows that is held out", ge=0, lt=1)
    eval_every: int = key(50, "steps between evaluations", ge=1)
    checkpoint_every: int = key(20, "steps between checkpoints", ge=1)
    activation_checkpointing: bool = key(True, "keep only each block's input, and recompute in the backward pass")
    fuse: bool = key(False, "for generation, add the adapter to the weights that are not quantized")
    seed: int = key(0, "for a new adapter, the split and the order of rows")

    @field_validator("targets", mode="before")
    @classmethod
    def _one_or_many(cls, targets: Any) -> Any:
        return [targets] if isinstance(targets, str) else targets


@dataclass(frozen=True)
class Rollout:
    reward: str | None = key(
        None, "file.py:function, which maps an input row and an answer to a number", Form.PATH, min_length=1
    )
    group_size: int = key(8, "GRPO's group: answers to each prompt", ge=2, le=4096)
    kl: float = key(0.02, "the weight of the KL divergence from the model without its adapter", ge=0, le=1000)
