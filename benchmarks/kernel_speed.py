"""Time the CPU kernels alone: python -m benchmarks.kernel_speed --types Q4_K Q6_K --threads 1."""

import argparse
import timeit
from collections.abc import Callable
from functools import partial
from itertools import cycle

import torch
from gguf import GGMLQuantizationType as QuantType

from benchmarks.random_weights import random_weight
from models.batch import Batch, Chunk
from models.ops.cpu.kernels import CpuKernels
from models.ops.cpu.library import Library, installed_library
from models.state.paged import CacheShape, pages_for
from models.weights.packed import Packed

COLD_BYTES = 256 << 20  # of weights read in turn, so that they come from memory as a model's do
ATTENTION = {"grouped": (32, CacheShape(8, 64, 64)), "latent": (128, CacheShape(1, 576, 512, values_in_keys=True))}


def best_seconds(run: Callable[[], object]) -> float:
    once = timeit.timeit(run, number=1)
    return min(timeit.repeat(run, number=1, repeat=max(3, int(0.3 / once))))


def time_matmul(kernels: CpuKernels, kind: QuantType, shape: list[int], tokens: list[int]) -> None:
    rows, columns = shape
    data = random_weight(kind, rows, columns).data
    weights = cycle([Packed(data.clone(), kind) for _ in range(COLD_BYTES // data.numel() + 1)])

    def multiply(x: torch.Tensor) -> None:
        kernels.matmul(x, next(weights))

    line = f"{kind.name:8}"
    for count in tokens:
        x = torch.randn(count, columns)
        seconds = best_seconds(partial(multiply, x))
        line += f" | {count:4} tokens {count * rows * columns / seconds / 1e9:6.1f} GMAC/s"
        line += f" {data.numel() / seconds / 1e9:5.1f} GB/s" if count == 1 else ""
    print(line, flush=True)


def time_attention(kernels: CpuKernels, name: str, context: int, tokens: int, dtype: torch.dtype) -> None:
    heads, shape = ATTENTION[name]
    cache = shape.allocate(pages_for(context), dtype, torch.device("cpu"))
    for part in cache.keys, cache.values:
        part[:] = torch.randn(part.shape)
    batch = Batch.of([Chunk([0] * tokens, context - tokens, range(pages_for(context)))])
    q = torch.randn(tokens, heads, shape.key_size)
    seconds = best_seconds(partial(kernels.attention, q, cache, batch, 0.1, heads // shape.heads, 0))
    products = tokens * (context - tokens / 2) * heads * (shape.key_size + shape.value_size)
    print(
        f"{name} attention, {tokens} of {context} tokens: {seconds * 1e3:.2f} ms, {products / seconds / 1e9:.1f} GMAC/s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="*", help="default: all")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 512])
    parser.add_argument("--shape", nargs=2, type=int, default=[8192, 2048], metavar=("ROWS", "COLUMNS"))
    parser.add_argument("--contexts", nargs="*", type=int, default=[512, 4096], help="for attention")
    parser.add_argument("--cache-type", choices=["float16", "bfloat16", "float32", "int8"], default="float16")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--path", help="an instruction set; default: the fastest here")
    parser.add_argument("--library", help="another build to time")
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    kernels = CpuKernels(Library(args.library) if args.library else installed_library(), args.path)
    print(f"{kernels.path}, {args.threads} threads")
    offered = [kind.name for kind in QuantType if kernels.offers(("matmul", kind))]
    for name in offered if args.types is None else args.types:
        time_matmul(kernels, QuantType[name], args.shape, args.tokens)
    for context in args.contexts:
        for name in ATTENTION:
            for tokens in (1, min(context, 64)):
                time_attention(kernels, name, context, tokens, getattr(torch, args.cache_type))


if __name__ == "__main__":
    main()
