"""How many steps are in flight, and how prefill is cut into chunks. docs/engine.md gives the reasoning."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from launcher.engine.sequences import Sequence
from models.state.paged import PAGE, pages_for

_FEWEST_BESIDE_STREAMS, _FEWEST_SERVED = 64, 128  # tokens
_PREFILL_FOR_EACH = 4  # prompt tokens that a short step may take for each running sequence (many make it long anyway)
# So many tokens save more in latent attention's expanded form than rebuilding the context costs.
_WORTH_EXPANDING = 256
_ABSORBED_SHARE = 16  # at most one in so many tokens of a long prompt is left to the absorbed form


class Prefill(NamedTuple):
    sequence: Sequence
    computed: int

    @property
    def unread(self) -> int:
        return len(self.sequence.tokens) - self.computed


@dataclass(frozen=True)
class ChunkingPolicy:
    stages: int
    overhead: int  # tokens that take as long as what any step costs
    on_cpu: bool
    latent_attention: bool = False
    serving: bool = False  # a request may come at any time, and has to wait for the step under way

    def expanded_end(self, sequence: Sequence) -> int | None:
        """Latent attention takes its expanded form before this position, and its absorbed form from there on.

        It follows from the prompt's length alone, so the answer does not depend on how the work was cut. It is rounded
        down, so that a short question after a long cached prefix seldom rebuilds all the keys and values.
        None lets each chunk take the cheaper form: a GPU's kernels round by the size of the batch anyway.
        """
        if not (self.latent_attention and self.on_cpu):
            return None
        length, unit = sequence.prompt_end, PAGE
        while unit < _WORTH_EXPANDING and 2 * unit * _ABSORBED_SHARE <= length:
            unit *= 2
        return length - length % unit

    def depth(self, running: int, prefilling: int) -> int:
        """One step for each stage. While no sequence decodes, a spare one covers for a stage that is late."""
        return self.stages + (self.stages > 1 and prefilling == running)

    def prompt_tokens(self, prefills: list[Prefill], running: int, streams: int) -> int:
        most = self._least_waste(prefills, running)
        # A full step takes a CPU as long as a hundred that only decode, and a stream would stand still.
        if self.on_cpu and running > 1 and streams:
            most = min(most, max(_FEWEST_BESIDE_STREAMS, _PREFILL_FOR_EACH * running))
        elif self.on_cpu and self.serving:
            most = min(most, max(_FEWEST_SERVED, _PREFILL_FOR_EACH * running))
        return max(most, sum(map(self._fewest_expanded, prefills)))

    def _fewest_expanded(self, prefill: Prefill) -> int:
        """Each expanded chunk rebuilds the keys and values of its whole context, so it must be long enough to pay."""
        left = (self.expanded_end(prefill.sequence) or 0) - prefill.computed
        return max(0, min(left, prefill.computed // 2, _WORTH_EXPANDING))

    def _least_waste(self, prefills: list[Prefill], running: int) -> int:
        """Reading `total` tokens in `steps` wastes `steps * overhead * share + (stages - 1) * total / steps`.

        The first is what more steps cost, less the part that decoding would pay anyway. The second is the time of the
        other stages, which wait for a long step to pass.
        """
        if self.stages == 1:
            return sum(prefill.unread for prefill in prefills)
        total = sum(len(sequence.tokens) - sequence.cached_tokens for sequence, _ in prefills)
        steps = max(1, round(math.sqrt(total * (self.stages - 1) / (self.overhead * len(prefills) / running))))
        return PAGE * pages_for(math.ceil(total / steps))
