"""An estimate of the memory that the largest step takes, besides weights and KV cache."""

import math

import torch

from models.layers.vocabulary import Head, sampled_at_once
from models.ops.interface import PANEL_BYTES
from models.stage import Stage, weights_of
from parallel.job import Job

_FLOAT = 4
_HIDDEN_COPIES = 4  # a block's input, its norm, a term, and their sum
_LOGIT_COPIES = 3
_OWN_BYTES, _GATHERED_BYTES = 40, 56  # that sampling takes for each of a rank's own logits, and of all ranks'


def activation_bytes(stage: Stage, job: Job) -> int:
    context = job.context if job.device == "cuda" else job.cache_tokens.wanted  # a GPU's profile run takes the worst
    layers = (layer for block in stage.blocks for layer in block.layers())
    widest = max(layer.workspace_bytes(job.step_tokens, context, job.device) for layer in layers)
    unpacked = _panel_bytes(stage) if job.device == "cuda" else 0
    return job.step_tokens * stage.width * _FLOAT * _HIDDEN_COPIES + widest + unpacked


def _panel_bytes(stage: Stage) -> int:
    largest = max(math.prod(map(len, weight.slice.ranges)) for weight in weights_of(stage))
    return min(PANEL_BYTES, largest * torch.bfloat16.itemsize)


def logit_bytes(stage: Stage, job: Job) -> int:
    """The logits' memory when every token needs them, as in scoring."""
    if (head := stage.head) is None:
        return 0
    rows = min(job.step_tokens, head.rows_at_once(torch.device(job.device)))
    return rows * len(head.ids) * _FLOAT * _LOGIT_COPIES + sampling_bytes(head, min(rows, job.max_seqs), job.device)


def sampling_bytes(head: Head, rows: int, device: str) -> int:
    """The most that sampling takes beside the logits, which is when top-p keeps nearly every token."""
    rows = min(rows, sampled_at_once(device, head.vocabulary))
    return rows * (_OWN_BYTES * len(head.ids) + _GATHERED_BYTES * head.vocabulary)
