"""The scheduler and its loop, on workers that have no model."""

import random
import threading
from unittest.mock import Mock

import pytest

from launcher.engine import scheduler
from launcher.engine.adapters import BASE, Adapter
from launcher.engine.drivers import ThreadedDriver
from launcher.engine.lookup import Lookup
from launcher.engine.sequences import Scoring
from models.state.groups import FULL
from models.state.paged import PAGE
from parallel.worker.step import PENDING, Step
from tests.launcher.engine.stand_in import HYBRIDS, DraftsAll, answer, finish, generation, make, solo


@pytest.mark.parametrize("seed", [*range(30), *(pytest.param(n, marks=pytest.mark.slow) for n in range(30, 400))])
def test_every_sequence_gets_its_solo_answer_whatever_else_happens(seed, monkeypatch):
    pick = random.Random(seed)
    monkeypatch.setattr(scheduler, "_MOST_REREAD", 200)

    def drafter(sequences, most):
        return [[token + (pick.random() < 0.15) for token in solo(s, pick.randint(0, most))] for s in sequences]

    class Fickle(DraftsAll):
        def to_guess(self, sequences, most, backlog, beside_prompts):
            return pick.choice([0, most, most])

    pages, tokens, seqs = pick.choice([5, 6, 9, 40]), pick.choice([1, 3, 16, 200]), pick.choice([1, 3, 32])
    drafts = (
        {"drafter": drafter, "draft": "ngram", "draft_policy": Fickle if seed % 4 == 1 else DraftsAll}
        if seed % 2
        else {}
    )
    options = {"groups": pick.choice([[FULL], *HYBRIDS.values()]), "looks_ahead": pick.random() < 0.7, **drafts}
    options |= {"most_idle": seed % 7, "prefix_cache": seed % 11 > 0, "context": 5 * PAGE}
    workers, loop = make(pick.randint(1, 4), pages, tokens, seqs, pick.randint(1, 2), **options)
    texts, expected, given_up = [pick.choices(range(50), k=70) for _ in range(3)], {}, set()
    for _ in range(20):
        prompt = pick.choice(texts)[: pick.choice([16, 32, pick.randint(1, 70)])]
        adapter = pick.choice([BASE, BASE, Adapter(1), Adapter(2, (60, 61, 62))])
        scores = [-answer([*adapter.lead, *prompt[:n]], adapter.index) for n in range(1, len(prompt))]
        if pick.random() < 0.2:
            sequence = Scoring(0, prompt, adapter)
            expected[sequence] = {"logprobs": scores}
        else:
            new, echo = pick.choice([0, 1, 40, 40]), pick.random() < 0.2
            sequence = generation(prompt, new, 5 * PAGE, False, 1.0, adapter=adapter, score_prompt=echo)
            made = solo(sequence, min(new, 5 * PAGE - sequence.prompt_end))
            made = made[: made.index(0) + 1] if 0 in made else made
            expected[sequence] = {
                "token_ids": made,
                "pieces": ["x" if token else "" for token in made],
                "finish_reason": "stop" if 0 in made else "length",
                "prompt_logprobs": scores if echo else [],
            }
            texts.append((prompt + made)[:70])
        loop.add(sequence, streaming=pick.random() < 0.5, request=pick.choice("aab"))
        for _ in range(pick.choice([0, 0, 3, 20])):
            loop.step()
        if pick.random() < 0.15:
            given_up.add(unwanted := pick.choice(list(expected)))
            loop.remove(unwanted)
        if pick.random() < 0.05:
            loop.forget_prefixes()
    for _ in range(5000):
        if loop.busy:
            loop.step()

    assert not loop.busy and not any(pool.used for core in loop.driver.cores for pool in core.scheduler.cache.pools)
    for sequence, fields in expected.items():
        assert sequence in given_up or {name: getattr(sequence, name) for name in fields} == fields
    assert all(step.n_tokens <= tokens for step in workers.steps)
    assert all(len(set(step.slots)) <= seqs for step in workers.steps)


def test_a_full_cache_recomputes_the_youngest():
    _, loop = make(pages=4, prefix_cache=False)
    first, second = loop.finish_in_order([generation([1] * 4, 50), generation([2] * 4, 50)])
    assert len(first.tokens) == len(second.tokens) == 54
    assert loop.totals["prefill_tokens"] > 8 + PAGE


def test_decoding_sequences_are_shared_out_so_that_every_stage_has_a_step():
    workers, loop = make(depth=4)
    list(loop.finish_in_order(generation([n], 30) for n in range(16)))
    assert {len(step.slots) for step in workers.steps[1:]} == {4}
    assert set(workers.in_flight[1:-4]) == {4}


def test_the_chunks_of_one_prompt_follow_each_other_down_the_stages():
    workers, loop = make(depth=2)
    list(loop.finish_in_order([generation([1] * 400, 1)]))
    assert len(workers.steps) >= 3 and set(workers.in_flight[:-2]) == {3}


@pytest.mark.parametrize("depth", [2, 4, 16])
@pytest.mark.parametrize("length", [300, 2048, 9000])
@pytest.mark.parametrize("overhead", [4, 128])
def test_a_prompt_passes_the_stages_nearly_as_soon_as_with_the_best_chunks(depth, length, overhead):
    def duration(sizes):
        return sum(sizes) + overhead * len(sizes) + (depth - 1) * (overhead + max(sizes))

    workers, loop = make(depth, overhead=overhead)
    finish(loop, generation([1] * length, 1))
    sizes = [step.n_tokens for step in workers.steps]
    best = min(
        duration([size] * (length // size) + [length % size] * bool(length % size)) for size in range(PAGE, 513, 8)
    )
    assert sum(sizes) == length and duration(sizes) < 1.05 * best


def test_a_prompt_is_spread_thinly_over_steps_that_decode_anyway():
    workers, loop = make(depth=4, seqs=65, overhead=512, on_cpu=False)
    for n in range(64):
        loop.add(generation([n], 100))
    for _ in range(8):
        loop.step()
    workers.steps.clear()
    loop.add(late := generation([1] * 500, 1))
    for _ in range(16):
        loop.step()
    assert late.finished and max(step.n_tokens for step in workers.steps) <= 64 // 4 + 48


@pytest.mark.parametrize("depth", [1, 3])
def test_a_step_is_scheduled_while_its_tokens_are_still_being_sampled(depth):
    workers, loop = make(depth, looks_ahead=True)
    sequences = [generation([n], 20, presence_penalty=1.0) for n in range(6)]
    expected = [solo(sequence, 20) for sequence in sequences]
    assert [sequence.token_ids for sequence in finish(loop, *sequences)] == expected
    steady = [Step.decode(message) for message in workers.messages[depth + 2 : -2 * depth]]
    assert all(step.tokens.tolist() == [PENDING] * (6 // depth) for step in steady)
    assert sum(step.n_tokens for step in workers.steps) == 6 * 20  # none is wasted on a sequence that ends by length


def test_a_decode_step_travels_in_as_few_bytes_after_a_long_prompt_as_after_a_short_one():
    def longest_message(length):
        workers, loop = make()
        finish(loop, generation([1] * length, 20))
        return max(map(len, workers.messages[-19:]))

    assert longest_message(2000) < longest_message(20) + 10


def test_a_newcomer_joins_the_batch_as_soon_as_there_is_room():
    workers, loop = make(seqs=2)
    list(loop.finish_in_order([generation([1], 20), generation([2], 3), generation([3] * 5, 3)]))
    assert [step.counts.tolist() for step in workers.steps[2:5]] == [[1, 1], [1, 5], [1, 1]]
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


def test_a_second_turn_computes_only_what_is_new():
    _, loop = make()
    [first] = finish(loop, generation(list(range(100)), 61))
    [second] = finish(loop, generation([*first.tokens, 1, 2, 3], 1))
    assert (first.cached_tokens, second.cached_tokens, loop.counts().cached_tokens) == (0, 160, 160)
    assert loop.totals["prefill_tokens"] == 100 + 4


@pytest.mark.parametrize("depth", [1, 3])
def test_samples_that_start_together_compute_their_prompt_once(depth):
    _, loop = make(depth, pages=90)
    finish(loop, *(generation(list(range(1201)), 2) for _ in range(4)))
    assert loop.totals["prefill_tokens"] < 1201 + PAGE


def test_a_prefix_serves_no_other_adapter_and_no_other_weights():
    _, loop = make()

    def cached(**options):
        return finish(loop, generation([7] * 40, 1, **options))[0].cached_tokens

    assert [cached(), cached(adapter=Adapter(1)), cached(adapter=Adapter(1)), cached()] == [0, 0, 32, 32]
    loop.forget_prefixes()
    assert [cached(), cached(score_prompt=True), cached()] == [0, 0, 32]


def test_the_prefix_that_was_used_longest_ago_gives_way():
    _, loop = make(pages=7)
    hits = [finish(loop, generation([n] * 33, 1))[0].cached_tokens for n in (1, 2, 3, 1, 4, 1, 3, 2)]
    assert hits == [0, 0, 0, 32, 0, 32, 32, 0]


def test_idle_prefixes_touch_no_more_memory_than_they_may():
    workers, loop = make(seqs=2, most_idle=10)
    finish(loop, *(generation([n] * 40, 2) for n in range(200)))
    assert workers.blocks_touched(group=0) <= 11 + 2 * 3


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt_behind_it():
    workers, loop = make()
    stream, long, short = generation([1], 100), generation([2] * 3000, 1), generation([3] * 20, 1)
    for sequence in (stream, long, short):
        loop.add(sequence)
        loop.step()
    assert short.finished and len(stream.token_ids) == 3 and max(step.n_tokens for step in workers.steps) == 65


def test_a_batch_that_no_one_watches_reads_in_full_steps():
    workers, loop = make()
    finish(loop, generation([1], 100), generation([2] * 3000, 1))
    assert [step.n_tokens for step in workers.steps[:5]] == [512] * 5


def test_short_prompts_cannot_starve_a_long_one():
    _, loop = make(tokens=64)
    loop.add(long := generation([1] * 640, 1))
    for n in range(20):
        for m in range(8):
            loop.add(generation([n, m] * 5, 1))
        loop.step()
    assert long.finished


def test_replicas_share_the_queue_by_load_and_replica_0_is_served_last():
    workers, loop = make(seqs=2, replicas=2)
    sequences = [generation([n], 60 if n == 0 else 4) for n in range(41)]
    assert finish(loop, *sequences) == sequences
    assert workers.replica_of_step[:2] == [1, 0] and len(workers.steps) <= 2 * 60
    assert workers.replica_of_step.count(1) >= 52


def test_a_replica_that_has_the_prefix_is_preferred_while_loads_are_close():
    workers, loop = make(replicas=2)
    finish(loop, generation([1] * 200, 1), generation([2] * 200, 1))
    assert [finish(loop, generation([n] * 200, 1))[0].cached_tokens for n in (2, 1)] == [192, 192]
    finish(loop, *(generation([1] * 200, 2) for _ in range(20)))
    assert all(len(step.slots) >= 8 for step in workers.steps[-2:])


def test_right_drafts_are_checked_in_one_step_that_can_be_replayed():
    workers, loop = make(drafter=lambda sequences, most: [solo(s, most) for s in sequences], draft="ngram")
    finish(loop, generation([1] * 10, 49, presence_penalty=1.0))
    assert [step.counts.tolist() for step in workers.steps[1:]] == [[1] * 16] * 3
    assert (loop.counts().drafted, loop.counts().accepted, loop.totals["decode_tokens"]) == (45, 45, 48)


def test_lookup_drafts_what_followed_the_longest_match():
    prompts = [[1, 2, 3, 4, 5, 6, 7, 0, 2, 3, 4, 9, 1, 2, 3, 4], [8, 9] * 3, [1, 2, 3, 9, 2, 3], [5]]
    assert Lookup()([generation(prompt, 9) for prompt in prompts], 4) == [[5, 6, 7, 0], [8, 9, 8, 9], [], []]


def test_a_replica_does_not_wait_for_a_slower_one():
    workers, loop = make(seqs=1, replicas=2, driver=ThreadedDriver)
    slow, *quick = sequences = [generation([n], 20) for n in range(6)]

    def stall(replica):
        assert replica or quick_done.wait(60)
        if all(sequence.finished for sequence in quick[:-1]):
            quick_done.set()

    quick_done, workers.before_collect = threading.Event(), stall
    for sequence in sequences:
        loop.add(sequence)
    try:
        loop.step()
        assert len(slow.token_ids) == 1 and all(sequence.finished for sequence in quick[:-1])
        while loop.busy:
            loop.step()
    finally:
        loop.driver.stop()
    assert [sequence.token_ids[0] for sequence in sequences] == [answer([n]) for n in range(6)]


def test_a_failure_on_another_replica_reaches_the_caller():
    workers, loop = make(replicas=2, driver=ThreadedDriver)
    workers.before_collect = lambda replica: 1 / (replica - 1)
    with pytest.raises(ZeroDivisionError):
        finish(loop, generation([1], 10**5), generation([2], 5))
    loop.driver.stop()


def test_a_short_request_gets_a_slot_at_once_beside_one_with_many_samples():
    _, loop = make(seqs=8)
    for sample in (samples := [generation([1] * 20, 12) for _ in range(128)]):
        loop.add(sample, request="many")
    for _ in range(5):
        loop.step()
    loop.add(short := generation([2] * 20, 4), request="short")
    for _ in range(4):
        loop.step()
    assert short.finished
    while loop.busy:
        loop.step()
    assert all(len(sample.token_ids) == 12 and sample.token_ids == samples[0].token_ids for sample in samples)


def test_a_request_with_many_prompts_does_not_take_all_of_a_step():
    _, loop = make(tokens=64)
    for n in range(20):
        loop.add(generation([n] * 10, 1), request="many")
    loop.add(longer := generation([50] * 30, 1), request="one")
    loop.step()
    assert longer.finished


def test_an_interrupted_step_leaves_no_prefix_that_it_did_not_compute(monkeypatch):
    workers, loop = make()
    loop.add(other := generation([2], 50))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(workers, "submit", Mock(side_effect=KeyboardInterrupt))
        finish(loop, generation([1] * 40, 1))
    assert "interrupted" in other.error and not loop.busy
    assert finish(loop, generation([1] * 40, 1))[0].token_ids == [answer([1] * 40)]
