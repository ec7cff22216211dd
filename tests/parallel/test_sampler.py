import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from launcher.engine.sequences import derive
from models.weights.slices import Shard
from parallel.sampler import choose
from parallel.step import Draw


def on_ranks(ranks, logits, wanted):
    """`choose` on a vocabulary that is split among threads."""
    board, meeting, vocabulary = [None] * ranks, threading.Barrier(ranks, timeout=60), logits.shape[1]

    def one(index):
        def all_gather(x):
            board[index] = x
            meeting.wait()
            gathered = torch.stack(board)
            meeting.wait()
            return gathered

        ids = Shard(index, ranks).cut(vocabulary)
        return choose(logits[:, ids.start : ids.stop], ids, vocabulary, wanted, all_gather)

    with ThreadPoolExecutor(ranks) as pool:
        first, *others = pool.map(one, range(ranks))
    assert all(other == first for other in others)
    return first


def probabilities(logits, draw):
    warpers = [TemperatureLogitsWarper(draw.temperature)]
    warpers += [TopKLogitsWarper(draw.top_k)] if draw.top_k else []
    for warper in [*warpers, TopPLogitsWarper(draw.top_p), MinPLogitsWarper(draw.min_p)]:
        logits = warper(None, logits)
    return logits.softmax(-1)[0]


FILTERS = [
    {},
    {"top_k": 5},
    {"top_p": 0.6},
    {"top_p": 0.95},
    {"min_p": 0.2},
    {"top_k": 90, "top_p": 0.9, "min_p": 0.01},
]


@pytest.mark.parametrize("filters", FILTERS, ids=str)
@pytest.mark.parametrize("temperature", [0.7, 1.5])
def test_draws_follow_the_distribution_that_transformers_gives(temperature, filters):
    logits, count = torch.randn(1, 150, generator=torch.Generator().manual_seed(0)), 4000
    draws = [Draw(derive(n), temperature, **filters) for n in range(count)]
    tokens = torch.tensor([choice.token for choice in on_ranks(1, logits.expand(count, -1), draws)])
    expected, seen = probabilities(logits, draws[0]) * count, tokens.bincount(minlength=150)
    kept = expected > 0
    assert not seen[~kept].any() and seen[expected > 15].all()
    chi_square, freedom = ((seen - expected)[kept] ** 2 / expected[kept]).sum(), kept.sum() - 1
    assert chi_square < freedom + 5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("ranks", [2, 3, 7])
def test_the_split_changes_no_choice(ranks):
    logits = torch.randn(70, 2003, generator=torch.Generator().manual_seed(1))
    kinds = [*FILTERS, {"top_k": 10**9, "top_p": 0.999}]
    wanted = [Draw(derive(n), 1.0, **kinds[n % 7]) for n in range(63)] + [Draw()] * 3 + [0, 700, 1500, 2002]
    whole, split = on_ranks(1, logits, wanted), on_ranks(ranks, logits, wanted)
    tokens = [choice.token for choice in split]
    assert tokens == [choice.token for choice in whole]
    assert tokens[63:] == [*logits[63:66].argmax(-1).tolist(), 0, 700, 1500, 2002]
    expected = logits.log_softmax(-1)[range(70), tokens].tolist()
    assert [choice.logprob for choice in split] == pytest.approx(expected, abs=1e-5)


def test_greedy_ties_go_to_the_lowest_id():
    logits = torch.zeros(1, 90).index_fill(1, torch.tensor([40, 41, 80]), 1)
    assert on_ranks(1, logits, [Draw()])[0].token == on_ranks(3, logits, [Draw()])[0].token == 40
