"""A token's result is the same to the bit whatever shares its batch, and on any number of threads."""

from dataclasses import replace

import pytest
import torch

from benchmarks.random_weights import random_weight
from models.batch import Batch
from models.ops.routing import Routing
from models.state.paged import CacheShape
from tests.models.ops.cpu.inputs import FLOATS, QUANTIZED, filled_cache


def assert_invariant(run, tokens):
    """`run` takes a slice of the tokens."""
    whole = run(slice(0, tokens))
    for threads, size in [(1, 1), (3, 1), (1, 2), (2, 3), (5, 7)]:
        torch.set_num_threads(threads)
        assert torch.equal(torch.cat([run(slice(at, at + size)) for at in range(0, tokens, size)]), whole)


@pytest.mark.parametrize("kind", FLOATS + QUANTIZED, ids=lambda kind: kind.name)
@pytest.mark.sweep
def test_products(kernels, kind):
    columns = 523 if kind in FLOATS else 512
    weight, x, bias = random_weight(kind, 3, 33, columns), torch.randn(9, 3, columns), torch.randn(33)
    chosen, shares = torch.rand(9, 4).argsort()[:, :3].int(), torch.rand(9, 3)

    def run(rows):
        results = [
            kernels.matmul(x[rows, 0], weight[0], bias),
            kernels.head_matmul(x[rows], weight, False),
            kernels.head_matmul(x[rows, :, :33], weight, True),
            kernels.to_experts(x[rows, 0], weight, chosen[rows], 0),
            kernels.from_experts(x[rows], weight, chosen[rows], 0, shares[rows]),
        ]
        return torch.cat([result.flatten(1) for result in results], 1)

    assert_invariant(run, 9)


def test_rows(kernels):
    x, weight = torch.randn(9, 101), torch.randn(101)

    def run(rows):
        normed = kernels.norm(x[rows], weight, weight, 1e-5, True)
        return torch.cat([kernels.swiglu(normed, x[rows]), kernels.route(x[rows], None, Routing(4))[1]], 1)

    assert_invariant(run, 9)


@pytest.mark.parametrize(
    ("dtype", "position"), [(torch.float16, 0), (torch.float16, 50), (torch.float16, 1010), (torch.int8, 500)], ids=str
)
@pytest.mark.parametrize(("shape", "group"), [(CacheShape(2, 64, 64), 7), (CacheShape(1, 40, 32, True), 3)])
@pytest.mark.parametrize("window", [None, 17])
@pytest.mark.sweep
def test_attention(kernels, shape, group, dtype, position, window):
    batch, cache = filled_cache(shape, dtype, [(position, 30)])
    q, (_, chunk) = torch.randn(30, shape.heads * group, shape.key_size), next(batch.chunks())
    sinks = torch.randn(q.shape[1]) if window else None

    def run(rows):
        piece = replace(chunk, tokens=chunk.tokens[rows], position=position + rows.start)
        return kernels.attention(q[rows], cache, Batch.of([piece]), 0.3, group, 0, window=window, sinks=sinks)

    assert_invariant(run, 30)
