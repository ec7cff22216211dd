"""How a plan fits, and how many sequences it holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from launcher.engine.capacity import size_cache
from launcher.settings import Limits
from models.errors import UserError
from models.state.paged import pages_for
from parallel.planner.footprint import Footprint
from parallel.planner.plans import Plan
from parallel.planner.words import size


def fits_in(footprints: Sequence[Footprint]) -> str:
    """The slowest memory that holds any weight: gpu, ram or disk."""
    if any(footprint.residency.offloaded_bytes(paged=True) for footprint in footprints):
        return "disk"
    return "ram" if any(each.residency.offloaded or each.budget.device is None for each in footprints) else "gpu"


@dataclass(frozen=True)
class Verdict:
    """The context and KV cache that a plan would run with."""

    plan: Plan
    limits: Limits
    context: int
    pages: int  # of one replica's cache, at most

    @classmethod
    def of(cls, plan: Plan, limits: Limits, model_context: int) -> Self:
        """Raises the `UserError` that a run would, if the plan does not fit."""
        if problem := plan.problem():
            raise UserError(problem)
        most_pages = min(footprint.pages_in(footprint.cache_bytes) for footprint in plan.footprints)
        pages, context, _ = size_cache(limits, model_context, most_pages)
        return cls(plan, limits, context, pages if limits.cache_tokens else most_pages)

    def sequences(self, tokens: int) -> int:
        """How many of that length fit, over all replicas. Windows and recurrent state hold engine.max_seqs at most."""
        fixed = (each.sequences_of(tokens) for each in self.plan.footprints if len(each.stage.state_groups) > 1)
        return self.plan.mapping.dp_size * min([self.pages // pages_for(tokens), *fixed])

    def words(self) -> str:
        footprints, context = self.plan.footprints, f"with a context of {self.context} tokens"
        offloaded, paged = (
            sum(each.residency.offloaded_bytes(paged) for each in footprints) for paged in (False, True)
        )
        if paged:
            how = (
                f"It runs only from disk, {context}: {size(paged)} of weights do not fit in RAM. Expect about "
                f"{1 / self.plan.estimate.decode:.2g} s a token, less for what the page cache keeps."
            )
        elif offloaded:
            how = f"It fits with offload to RAM, which holds {size(offloaded)} of weights, {context}."
        else:
            how = f"It fits in {'GPU memory' if fits_in(footprints) == 'gpu' else 'RAM'}, {context}."
        lengths = dict.fromkeys((self.context, min(self.context, footprints[0].job.cache_tokens.wanted)))
        counts = ", or ".join(map(self._held, lengths))
        return f"{how}\nThe KV cache holds {counts} at once. engine.max_seqs allows up to {self._allowed}."

    @property
    def _allowed(self) -> int:
        return self.plan.mapping.dp_size * self.limits.max_seqs

    def _held(self, tokens: int) -> str:
        count, by_pages = self.sequences(tokens), self.plan.mapping.dp_size * (self.pages // pages_for(tokens))
        return f"{'at least ' * (self._allowed <= count < by_pages)}{count} sequence(s) of {tokens} tokens"
