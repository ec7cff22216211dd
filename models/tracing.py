"""Find out which kernels a stage calls, and on what layouts, without reading its matrices."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from models.batch import Batch, Chunk
from models.offload.placement import Replaced
from models.offload.weight import Offloaded
from models.ops.calls import PRODUCTS, Call
from models.ops.operation import Operation
from models.ops.reference.kernels import ReferenceKernels
from models.stage import Stage, weights_of
from models.weights.packed import Packed
from models.weights.slices import Indices, Matrix, Vector

# Latent attention has two forms, and lays its queries out in another way when a step holds both.
_STEPS = [[Chunk([0] * 3, 0, [0], expanded=expanded), Chunk([0] * 2, 0, [1])] for expanded in (False, True)]
_PAGES, _SLOTS = 6, 3


@torch.inference_mode()
def trace(stage: Stage, cache_dtype: torch.dtype, device: torch.device) -> list[Call]:
    """One call for each layout. Their activations mean nothing, and their caches are scratch memory."""
    sizes = [_SLOTS if group.recurrent else _PAGES for group in stage.state_groups]
    tracer, cache = _Tracer(device), stage.allocate_cache(sizes, cache_dtype, device)
    with ExitStack() as stack:
        for replaced, original in dict(_replacements(stage)).items():  # an operator may keep or count what it is given
            _stand_in_for_unloaded(original, device)
            vars(replaced)["forward"] = original
            stack.callback(vars(replaced).pop, "forward")
        for batch in (Batch.of(chunks, device) for chunks in _STEPS):
            hidden = stage(
                torch.zeros(batch.n_tokens, stage.width, device=device), batch, cache, tracer, lambda _: None
            )
            if stage.head is not None:
                stage.head(hidden, tracer)
            if (predictor := stage.predictor) is not None:
                before = torch.zeros(batch.n_tokens, predictor.width, device=device)
                own_cache = predictor.allocate(_PAGES, cache_dtype, device)
                predictor.head(predictor(before, batch, own_cache, tracer, lambda _: None, None), tracer)
    return [call for call in tracer.calls if not any(weight.data.is_meta for weight in call.weights)]


def _replacements(module: nn.Module) -> Iterator[tuple[Replaced, nn.Module]]:
    for part in module.modules():
        if isinstance(part, Replaced):
            yield part, (original := vars(part)["_original"])
            yield from _replacements(original)


def _stand_in_for_unloaded(module: nn.Module, device: torch.device) -> None:
    """Gives placeholders to the weights that a user's operator dropped, and so were not loaded."""
    for weight in weights_of(module):
        *leading, columns = map(len, weight.slice.ranges)
        if isinstance(weight, Matrix) and not hasattr(weight, "packed"):
            data = torch.empty(*leading, weight.slice.tensors[0].bytes_of(columns), dtype=torch.uint8, device="meta")
            weight.packed = Packed(data, weight.slice.type)
        elif isinstance(weight, Vector) and not hasattr(weight, "values"):
            dtype = torch.int32 if isinstance(weight, Indices) else torch.float32
            weight.values = torch.ones(*leading, columns, dtype=dtype, device=device)


class _Tracer(ReferenceKernels):
    """Notes the first call of each layout. Later ones reuse its result, which for a product is random."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._results: dict[tuple[Any, ...], Any] = {}
        self._device, self._generator, self._in_experts = device, torch.Generator().manual_seed(0), False
        for product in PRODUCTS:
            setattr(self, product, partial(self._product, product))

    def run(self, operation: Operation[..., Any], arguments: dict[str, Any]) -> Any:
        return self._note(Call(operation.name, arguments), partial(operation.compute, arguments))

    def fused(self, name: str, arguments: dict[str, Any]) -> None:
        """Its parts are then traced too, which is how a back end runs a call that it declines."""
        if not any(isinstance(weight, Offloaded) for weight in arguments.get("weights", ())):
            self._note(Call(name, arguments), lambda: None)

    def feed_forwards(self, *arguments: Any, **named: Any) -> Tensor:
        self._in_experts = True
        out = super().feed_forwards(*arguments, **named)
        self._in_experts = False
        return out

    def _product(self, product: str, *arguments: Any, **named: Any) -> Tensor:
        call = Call.of(product, *arguments, **named)
        return self._note(call, lambda: torch.randn(call.product_shape, generator=self._generator).to(self._device))

    def _note(self, call: Call, compute: Callable[[], Any]) -> Any:
        call = call._replace(in_experts=self._in_experts)
        if (layout := call.layout) not in self._results:
            self.calls.append(call)
            self._results[layout] = compute()
        return self._results[layout]
