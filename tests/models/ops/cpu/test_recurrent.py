import pytest
import torch

from models.ops.ngrams import recent_tokens
from models.ops.recurrent import causal_conv, delta_rule, selective_scan
from tests.models.ops.recurrent import assert_as_defined, conv_call, delta_call, scan_call, tokens_call


@pytest.mark.parametrize("sizes", [(300, 4, True, 1), (5, 3, True, 3), (16, 1, False, 1), (0, 4, False, 1)])
def test_convolution(kernels, sizes):
    assert_as_defined(kernels.causal_conv, causal_conv, conv_call, *sizes)


@pytest.mark.parametrize(
    "sizes", [(2, 4, 128, 128, 1, 1, 0), (3, 5, 7, 85, 1, 2, 1), (2, 2, 37, 70, 37, 1, 0), (0, 0, 16, 16, 1, 1, 0)]
)
def test_delta_rule(kernels, sizes):
    assert_as_defined(kernels.delta_rule, delta_rule, delta_call, *sizes)


@pytest.mark.parametrize("sizes", [(2, 4, 128, 64), (3, 9, 7, 85), (0, 0, 16, 16)])
def test_selective_scan(kernels, sizes):
    assert_as_defined(kernels.selective_scan, selective_scan, scan_call, *sizes)


@pytest.mark.parametrize(
    ("name", "make_call", "sizes"),
    [
        ("causal_conv", conv_call, (300, 4, True, 1)),
        ("delta_rule", delta_call, (2, 4, 9, 70, 9, 1, 0)),
        ("selective_scan", scan_call, (2, 4, 9, 70)),
    ],
)
def test_chunks_and_threads_change_no_bit(kernels, name, make_call, sizes):
    results = []
    for threads, chunks in (2, [(70, 0, 0)]), (3, [(1, 0, 0), (2, 0, 0), (67, 0, 0)]), (1, [(1, 0, 0)] * 70):
        torch.set_num_threads(threads)
        arguments, state = make_call(*sizes, chunks)
        results.append(torch.cat([getattr(kernels, name)(*arguments).flatten(), state[0].flatten()]))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("length", [2, 4])
def test_recent_tokens(kernels, length):
    assert_as_defined(kernels.recent_tokens, recent_tokens, tokens_call, length)
