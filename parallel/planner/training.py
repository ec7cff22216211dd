"""An estimate of the memory that training takes. docs/internals/planner.md sets it beside measured peaks."""

from dataclasses import dataclass, replace

from models.stage import Stage
from parallel.budget import MemoryBudget
from parallel.job import Job
from parallel.planner.workspace import activation_bytes, logit_bytes

_FLOAT = 4
# In activations of a step of as many tokens: what autograd keeps of a block, and its backward pass on top of that.
_KEPT, _BACKWARD = 2.2, 1.5
_PINNED = {"cpu": 0.3, "cuda": 0}  # what malloc cannot give back, around each input that checkpointing keeps
# In copies of the adapter's values.
_ON_DEVICE = 4  # the values, the rank's shard of them, and the gradients of both
_ON_HOST = 4  # the values, their gradient and AdamW's two moments
_CHECKPOINT = 6  # rank 0 gathers the whole adapter with its moments, and serialises that


@dataclass(frozen=True)
class Training:
    tokens: int  # of the longest pass
    recomputes: bool  # activation checkpointing
    parameters: tuple[int, ...]  # of the adapter, in each layer

    def in_budget(self, budget: MemoryBudget, job: Job, stage: Stage, passes: int, saves: bool) -> MemoryBudget:
        """The budget with training's memory set aside, for a rank with `passes` under way at once.

        A rank that `saves` the adapter also needs RAM for the checkpoint.
        """
        own, saved = sum(self.parameters[layer] for layer in stage.layers), saves * sum(self.parameters)
        job = replace(job, max_batch_tokens=self.tokens, context=self.tokens, max_seqs=1)
        a_block, hidden = activation_bytes(stage, job), self.tokens * stage.width * _FLOAT
        kept = hidden + _PINNED[job.device] * a_block if self.recomputes else _KEPT * a_block
        working = (_KEPT * self.recomputes + _BACKWARD) * a_block + logit_bytes(stage, job) + 2 * hidden
        on_device = int(passes * len(stage.layers) * kept + working) + _ON_DEVICE * own * _FLOAT
        on_host = (_ON_HOST * own + _CHECKPOINT * saved) * _FLOAT
        return replace(budget, training=on_device, process=budget.process + on_host)
