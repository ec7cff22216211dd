"""Hold the GPU code to its budgets for an H100, from its real binaries and launches, with no GPU.

    python -m benchmarks.gpu.budgets [--only REGEX]

These are bounds and counts, not speeds. docs/internals/gpu-kernels.md has the method. Exits with 1 on a miss.
"""

import argparse
import math
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as QuantType

from benchmarks.gpu import sass
from benchmarks.gpu.layers import LAYERS, launches_a_layer
from benchmarks.gpu.resources import Launch, compiled_for, launches, measure, packed_of
from benchmarks.gpu.steps import count_steps
from models.ops.triton.formats import FLOATS, RUN, TYPES
from models.ops.triton.kernels import TritonKernels
from models.ops.triton.tiles import H100


class Shape(NamedTuple):
    rows: int
    columns: int
    experts: int = 0
    used: int = 0


LLAMA = {"Llama up": Shape(14336, 4096), "Llama down": Shape(4096, 14336)}
EXPERTS = {
    "R1 up": Shape(2048, 7168, 32, 8),  # tp=8 with ep_size=8. By default a rank has an eighth of each expert:
    "R1/8 up": Shape(256, 7168, 256, 8),
    "R1/8 down": Shape(7168, 256, 256, 8),
    "Qwen up": Shape(512, 2048, 256, 8),
    "Qwen down": Shape(2048, 512, 256, 8),
    "gpt-oss": Shape(2880, 2880, 128, 4),
}
SMALLEST = {
    "Llama k": Shape(1024, 4096),
    "R1 kv_a": Shape(576, 7168),
    "R1/8 shared": Shape(256, 7168),
    "Qwen shared": Shape(512, 2048),
}
_COMMON = [QuantType[name] for name in ("Q4_0", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "IQ4_XS", "MXFP4")]
_NARROW = [kind for kind in sorted(TYPES - set(FLOATS)) if re.match(r"[IT]?Q[123]", kind.name)]
_REGISTERS, _SHARED_BYTES, _MOST_RESIDENT = 1 << 16, 228 << 10, 32  # of an SM


class Budget(NamedTuple):
    name: str
    count: Callable[[], float]
    least: float = 0
    most: float = math.inf

    def holds(self, count: float) -> bool:
        return self.least <= count <= self.most


class Product:
    """The kernel that reads the weights. Any that prepares the activations counts only as a launch."""

    def __init__(self, kind: QuantType, shape: Shape, tokens: int) -> None:
        self.kind, self.shape, self.tokens = kind, shape, tokens
        block, size = GGML_QUANT_SIZES[kind]
        self.bytes_a_weight = size / block

    @property
    def launch(self) -> Launch:
        kernels, (rows, columns, experts, used) = TritonKernels(torch.bfloat16, H100), self.shape
        x = torch.empty(self.tokens, columns, device="meta")
        if not experts:
            return launches(partial(kernels.matmul, x, packed_of(self.kind, rows, columns)), H100)[-1]
        chosen, weight = x.new_empty(self.tokens, used).int(), packed_of(self.kind, experts, rows, columns)
        return launches(partial(kernels.to_experts, x, weight, chosen, 0), H100)[-1]

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and columns that a program reads in one pass of its loop."""
        given = self.launch.arguments
        if tile := given.get("tile"):
            return tile.rows * tile.threads // tile.lanes, 2 * RUN * tile.lanes
        return given["OUTPUTS"], given["DEPTH"]

    def issue_bound(self) -> float:
        launch, shape = self.launch, self.shape
        passes = math.ceil(shape.columns / self.tile[1]) / launch.arguments.get("splits", 1)
        counts = sass.executed(sass.disassemble(compiled_for(launch, H100).asm["cubin"]), passes)
        read = max(1, shape.used) * shape.rows * shape.columns * self.bytes_a_weight
        return 100 * sass.issue_bound(counts, read / (launch.programs * 32 * launch.options["num_warps"]))

    def programs(self) -> float:
        return self.launch.programs

    def kilobytes_in_flight(self) -> float:
        """If every program that an SM holds has asked for one pass's weights."""
        launch, used = self.launch, measure(self.launch, H100)
        by_registers = _REGISTERS // (-(-used.registers // 8) * 8 * 32 * launch.options["num_warps"])
        resident = min(by_registers, _SHARED_BYTES // (used.shared + 1024), _MOST_RESIDENT, launch.programs / sass.SMS)
        rows, columns = self.tile
        return resident * rows * min(columns, self.shape.columns) * self.bytes_a_weight / 1000


def budgets() -> Iterator[Budget]:
    for kind in *_COMMON, *_NARROW:
        for name, shape in (LLAMA | EXPERTS).items():
            if shape.columns % GGML_QUANT_SIZES[kind][0] == 0:
                least = 150 if kind in _COMMON else 80
                yield Budget(f"issue bound, %: {kind.name}, {name}", Product(kind, shape, 1).issue_bound, least)
    for tokens, least in (4, 100), (16, 80), (32, 80):
        for name, shape in LLAMA.items():
            product = Product(QuantType.Q4_K, shape, tokens)
            yield Budget(f"issue bound, %: Q4_K, {name}, {tokens} tokens", product.issue_bound, least)
    for tokens in 1, 4, 16, 64:
        for name, shape in (LLAMA | SMALLEST).items():
            product = Product(QuantType.Q4_K, shape, tokens)
            yield Budget(f"programs: {name}, {tokens} tokens", product.programs, sass.SMS)
            if name in LLAMA and tokens <= 16:
                yield Budget(f"KB in flight: {name}, {tokens} tokens", product.kilobytes_in_flight, 24)
    for name, most in zip(LAYERS, (9, 18), strict=True):
        for sequences in 1, 4, 32:
            count = partial(_launches, name, sequences)
            yield Budget(f"launches a layer: {name}, batch of {sequences}", count, 1, most)
    steps = cache(count_steps)
    yield Budget("ms of the host: 2,048 prompt tokens", lambda: steps().launch_ms, most=3)
    yield Budget("passes over the logits", lambda: steps().passes, 1, 2)


def _launches(name: str, sequences: int) -> float:
    return launches_a_layer(name, sequences).total()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="a regular expression that the name of a budget must contain")
    only, held = parser.parse_args().only, []
    for budget in budgets():
        if re.search(only, budget.name):
            held.append(budget.holds(count := budget.count()))
            limit = f"<= {budget.most}" if budget.most < math.inf else f">= {budget.least}"
            print(f"{budget.name:50} {count:8.1f} {limit:7} {'' if held[-1] else 'MISS'}", flush=True)
    print(f"{sum(held)} of {len(held)} hold. resources.py looks for spills and serialized wgmma.")
    return 0 if held and all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
