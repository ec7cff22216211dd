"""The scheduler and its loop on a stand-in pipeline, whose answers depend on everything in a sequence's pages."""

import random
from collections import deque
from types import SimpleNamespace

import pytest

from launcher.engine.loop import Loop
from launcher.engine.pages import Pages
from launcher.engine.scheduler import Scheduler
from launcher.engine.sequences import Generation, Scoring
from launcher.settings import Limits, Sampling
from models.cache import PAGE
from parallel.step import Choice

TOKENIZER = SimpleNamespace(end_ids=frozenset({0}), piece=lambda token: b"x")


def answer(context):
    return hash(tuple(context)) % 50


class HashPipeline:
    def __init__(self, depth, pages):
        self.depth, self.cache, self.results, self.steps = depth, [None] * pages * PAGE, deque(), []
        self.under_way = []  # how many were, at each collect

    def submit(self, step, replica):
        assert len(self.results) < self.depth
        contexts = []
        for chunk in step.chunks:
            slots = [page * PAGE + at for page in chunk.pages for at in range(PAGE)]
            for position, token in enumerate(chunk.tokens, chunk.position):
                self.cache[slots[position]] = token
                contexts.append([self.cache[slot] for slot in slots[: position + 1]])
        self.results.append([Choice(answer(contexts[row]), -answer(contexts[row])) for row in step.rows])
        self.steps.append(step)

    def collect(self, replica):
        self.under_way.append(len(self.results))
        return self.results.popleft()


def make(depth=1, pages=1000, tokens=512, seqs=32):
    pipeline = HashPipeline(depth, pages)
    return pipeline, Loop(pipeline, [Scheduler(Pages(pages), Limits(tokens, seqs), depth)])


def generation(prompt, new, context=10**6, ignore_eos=True):
    return Generation(0, prompt, Sampling(max_tokens=new, ignore_eos=ignore_eos), 0, TOKENIZER, context)


@pytest.mark.parametrize("seed", range(40))
def test_every_sequence_gets_its_solo_answer_whatever_the_limits(seed):
    pick = random.Random(seed)
    pages, tokens, seqs = pick.choice([5, 6, 9, 40]), pick.choice([1, 3, 16, 200]), pick.choice([1, 3, 32])
    pipeline, loop = make(pick.randint(1, 4), pages, tokens, seqs)
    prompts = [pick.choices(range(50), k=pick.randint(1, 70)) for _ in range(20)]
    sequences = [Scoring(0, p) if pick.random() < 0.3 else generation(p, 40, 5 * PAGE, False) for p in prompts]
    assert list(loop.finish_in_order(sequences)) == sequences

    for prompt, sequence in zip(prompts, sequences, strict=True):
        if isinstance(sequence, Scoring):
            assert sequence.logprobs == [-answer(prompt[:n]) for n in range(1, len(prompt))]
            continue
        expected = [*prompt, answer(prompt)]
        while expected[-1] != 0 and len(expected) < min(5 * PAGE, len(prompt) + 40):
            expected.append(answer(expected))
        assert (sequence.tokens, sequence.finish_reason) == (expected, "length" if expected[-1] else "stop")
    for step in pipeline.steps:
        assert len(step.chunks) <= seqs and sum(len(chunk.tokens) for chunk in step.chunks) <= tokens


def test_a_full_cache_recomputes_the_youngest():
    _, loop = make(pages=4)
    first, second = loop.finish_in_order([generation([1] * 4, 50), generation([2] * 4, 50)])
    assert len(first.tokens) == len(second.tokens) == 54
    assert loop.totals["prefill_tokens"] > 8


def test_decoding_sequences_are_shared_out_so_that_every_stage_has_a_step():
    pipeline, loop = make(depth=4)
    list(loop.finish_in_order(generation([n], 30) for n in range(16)))
    assert {len(step.chunks) for step in pipeline.steps[1:]} == {4}
    assert set(pipeline.under_way[1:-4]) == {4}


def test_the_chunks_of_one_prompt_follow_each_other_down_the_stages():
    pipeline, loop = make(depth=2)
    list(loop.finish_in_order([generation([1] * 400, 1)]))
    assert len(pipeline.steps) >= 2 and set(pipeline.under_way[:-1]) == {2}


def test_a_newcomer_joins_the_batch_as_soon_as_there_is_room():
    pipeline, loop = make(seqs=2)
    list(loop.finish_in_order([generation([1], 20), generation([2], 3), generation([3] * 5, 3)]))
    assert [[len(chunk.tokens) for chunk in step.chunks] for step in pipeline.steps[2:5]] == [[1, 1], [1, 5], [1, 1]]
    assert (loop.totals["prefill_tokens"], loop.totals["decode_tokens"]) == (2 + 6, 22)


def test_input_is_read_only_as_it_is_needed():
    _, loop = make(seqs=4)
    numbers = iter(range(10**9))
    next(loop.finish_in_order(generation([1], 5) for _ in numbers))
    assert next(numbers) <= 12


def test_a_stream_that_is_given_up_frees_its_pages():
    _, loop = make(depth=2, pages=4)
    stream = loop.stream(generation([1] * 40, 20))
    next(stream)
    stream.close()
    assert "".join(loop.stream(generation([2] * 40, 20))) == "x" * 20
