"""The kernel interface on the C library. Each method lists the fields of an operation's struct in native/."""

import logging
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from models.batch import Batch
from models.ops import operation as plain
from models.ops.attention import reach_of
from models.ops.cpu.library import Library
from models.ops.cpu.pool import Pool
from models.ops.cpu.recording import NotReplayable, Recording
from models.ops.cpu.recurrent import RecurrentForms
from models.ops.cpu.sparse import SparseForms
from models.ops.cpu.tables import table_for
from models.ops.cpu.tape import Argument, Operation, Player
from models.ops.interface import Kernels
from models.ops.operation import Need, Result, tensors_of
from models.ops.rotary import Rotation
from models.ops.routing import Routing
from models.ops.scaling import GELU, Gating
from models.state.paged import LayerCache, Pages, parts_of
from models.weights.packed import ROW_ALIGNMENT, Packed, Repacked

logger = logging.getLogger(__name__)

_REPACKED_AT_ONCE = 16 << 20  # bytes of the file, which count as the process's memory while they are mapped


class CpuKernels(RecurrentForms, SparseForms, Kernels):
    """For one calling thread at a time. `path` names an instruction set; by default it is the fastest here."""

    def __init__(self, library: Library, path: str | None = None) -> None:
        self.path = path or library.paths()[0]
        self._library = library
        self._address = cache(lambda operation: library.address(f"{self.path}_{operation}"))
        self._player = Player(library)
        # A replay overwrites its pool whatever lives there, so eager results need one of their own.
        self._eager_pool, self._recorded_pool = Pool(), Pool()
        self._weight_pool = Pool()
        self._recording: Recording | None = None

    def offers(self, need: Need) -> bool:
        return super().offers(need) if isinstance(need[1], tuple) else self._library.has_type(self.path, need[1])

    def repack(self, weight: Packed, release: Callable[[], None]) -> Repacked | None:
        if not weight.data.numel() or not self._library.repacks(self.path, weight.type):
            return None
        stack = _as_stack(weight.data)
        matrices, rows, size = stack.shape
        panels = self._weight_pool.empty((matrices, rows + -rows % ROW_ALIGNMENT, size), torch.uint8)
        together, step = max(1, _REPACKED_AT_ONCE // stack.stride(0)), _REPACKED_AT_ONCE // stack.stride(1)
        step += ROW_ALIGNMENT - step % ROW_ALIGNMENT
        for first, row in product(range(0, matrices, together), range(0, rows, step)):
            part = slice(first, first + together), slice(row, row + step)
            self._run("repack", panels[part], *self._weight(Packed(stack[part], weight.type)))
            release()
        return Repacked(weight.data, weight.type, panels[:, :rows] if weight.data.dim() == 3 else panels[0, :rows])

    def close(self) -> None:
        self._weight_pool.close()

    def embed(self, tokens: Tensor, table: Packed, first: int) -> Tensor:
        out = self._empty(len(tokens), table.shape[1])
        self._run("embed", out, tokens, *self._weight(table), first)
        return out

    def matmul(self, x: Tensor, weight: Packed, bias: Tensor | None = None) -> Tensor:
        out = self._empty(len(x), weight.shape[0])
        self._run("product", out[:, None], x[:, None], *self._weight(weight), bias, None, 0, None)
        return out

    def head_matmul(self, x: Tensor, weight: Packed, transposed: bool) -> Tensor:
        out = self._empty(*x.shape[:2], weight.shape[2 if transposed else 1])
        if transposed:
            self._run("transposed_product", out, x, *self._weight(weight))
        else:
            self._run("product", out, x, *self._weight(weight), None, None, 0, None)
        return out

    def route(
        self,
        logits: Tensor,
        bias: Tensor | None,
        routing: Routing,
        *,
        table: Tensor | None = None,
        tokens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        shape = len(logits), min(routing.used, logits.shape[1])
        chosen, shares = self._empty(*shape, dtype=torch.int32), self._empty(*shape)
        scoring = routing.sigmoid, routing.sqrt_softplus, routing.normalize, float(routing.scale)
        grouping = routing.groups, routing.groups_used, routing.group_best
        self._run("route", chosen, shares, logits, bias, *scoring, *grouping, table, tokens)
        return chosen, shares

    def to_experts(self, x: Tensor, weight: Packed, chosen: Tensor, first: int) -> Tensor:
        out = self._empty(*chosen.shape, weight.shape[1])
        self._run("product", out, _for_each(x, chosen), *self._weight(weight), None, chosen, first, None)
        return out

    def from_experts(self, x: Tensor, weight: Packed, chosen: Tensor, first: int, shares: Tensor) -> Tensor:
        out = self._empty(len(x), weight.shape[1])
        self._run("product", _for_each(out, chosen), x, *self._weight(weight), None, chosen, first, shares)
        return out

    def norm(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        centered: bool,
        *,
        mean_square: Tensor | None = None,
    ) -> Tensor:
        out, rows = self._empty(*x.shape), _with_heads(x)
        weight, bias = (None if part is None else part.expand(rows.shape[1:]) for part in (weight, bias))
        self._run("norm", _with_heads(out), rows, weight, bias, float(eps), centered, mean_square)
        return out

    def mean_squares(self, a: Tensor, b: Tensor, a_size: int, b_size: int) -> Tensor:
        out = self._empty(len(a), 2)
        self._run("mean_square", out[:, :1], a, a_size)
        self._run("mean_square", out[:, 1:], b, b_size)
        return out

    def scale(self, x: Tensor, factor: float, by: Tensor | None = None) -> Tensor:
        factors = None if by is None else _with_heads(by.expand(*x.shape[:-1], 1))
        return self._map("scale", x, float(factor), factors, None)

    def scale_by_expert(self, x: Tensor, factors: Tensor, chosen: Tensor) -> Tensor:
        return self._map("scale", x, 1.0, factors, chosen)

    def scale_by_position(self, x: Tensor, positions: Tensor, strength: float, period: int, offset: int) -> Tensor:
        return self._map("scale_by_position", x, positions, float(strength), period, offset)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return self._map("soft_cap", x, float(cap))

    def geglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return self._map("gated", gate, _with_heads(up), *GELU)

    def limited_swiglu(self, gate: Tensor, up: Tensor, limit: float, early: bool) -> Tensor:
        return self._map("gated", gate, _with_heads(up), *Gating.limited(float(limit), early))

    def clamped_swiglu(self, gate: Tensor, up: Tensor, limit: float, slope: float) -> Tensor:
        return self._map("gated", gate, _with_heads(up), *Gating.clamped(float(limit), float(slope)))

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        out = self._empty(*gate.shape)
        self._run("swiglu", _with_heads(out), _with_heads(gate), _with_heads(up))
        return out

    def add(self, a: Tensor, b: Tensor, b_scale: Tensor | None = None) -> Tensor:
        out = self._empty(*a.shape)
        self._run("add", out, a, b, b_scale)
        return out

    def concat(self, a: Tensor, b: Tensor) -> Tensor:
        out = self._empty(*a.shape[:2], a.shape[2] + b.shape[2])
        self._place(out[:, :, None, : a.shape[2]], a, None, None)
        self._place(out[:, :, None, a.shape[2] :], b, None, None)
        return out

    def rope(self, x: Tensor, rotation: Rotation) -> Tensor:
        out = self._empty(*x.shape)
        self._place(out[:, :, None], x, None, rotation)
        return out

    def store(self, x: Tensor, pages: Pages, slots: Tensor, rotation: Rotation | None = None) -> None:
        self._place(pages, x, slots, rotation)

    def attention(
        self,
        q: Tensor,
        cache: LayerCache,
        batch: Batch,
        scale: float,
        group: int,
        offset: int,
        window: int | None = None,
        chunk: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        out = self._empty(*q.shape[:2], cache.values.shape[-1])
        layout = batch.positions, batch.starts, batch.page_starts, batch.pages
        (keys, *key_scales), (values, *value_scales) = parts_of(cache.keys), parts_of(cache.values)
        rest = float(scale), group, offset, *key_scales, *value_scales, reach_of(window, chunk), sinks
        self._run("attention", out, q, keys, values, *layout, *rest)
        return out

    def reglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return self._map("reglu", gate, _with_heads(up))

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return self._map("sigmoid_gate", x, _with_heads(gate))

    def add_expert_bias(
        self, x: Tensor, bias: Tensor, chosen: Tensor, first: int, shares: Tensor | None = None
    ) -> Tensor:
        return self._map("add_expert_bias", x, bias, chosen, first, shares)

    def angles(self, positions: Tensor, frequencies: Tensor, magnitude: float, lag: int = 0) -> tuple[Tensor, Tensor]:
        cos, sin = self._empty(2, len(positions), len(frequencies))
        self._run("angles", cos, sin, positions, frequencies, float(magnitude), lag)
        return cos, sin

    def peaks(self, logits: Tensor, first: int) -> Tensor:
        out = self._empty(len(logits), 3, dtype=torch.float64)
        self._run("peaks", out, logits, first)
        return out

    def noisy_peaks(self, scaled: Tensor, keys: Tensor, floors: Tensor, first: int) -> tuple[Tensor, Tensor]:
        index, best = (torch.empty(len(scaled), dtype=like.dtype) for like in (keys, floors))
        self._run("noisy_peaks", index, best, scaled, keys, floors, first)
        return index, best

    def on_host(self, action: Callable[[], object]) -> None:
        if self._recording is None:
            action()
        elif isinstance(action, Operation):
            self._recording.entries.append(action.entry())
            for argument in action.arguments:
                tensor = argument.data if isinstance(argument, Packed) else argument
                if isinstance(tensor, Tensor) and not self._recorded_pool.holds(tensor):
                    self._recording.inputs[tensor.untyped_storage().data_ptr()] = tensor
        else:
            self._recording.cut()
            self._recording.segments.append(action)

    def recorded_plainly(self, operation: plain.Operation[..., Any], arguments: dict[str, Any]) -> Any:
        if self._recording is None:
            return operation.compute(arguments)
        # A trial run gives the shapes of the results. The inputs hold no values yet, and an index must be in range.
        indices = [name for name, x in arguments.items() if isinstance(x, Tensor) and not x.is_floating_point()]
        trial = self._recording.unwatched(
            lambda: operation.compute(arguments | {name: torch.zeros_like(arguments[name]) for name in indices})
        )
        outs = tuple(self._empty(*part.shape, dtype=part.dtype) for part in tensors_of(trial))
        self.on_host(lambda: list(map(Tensor.copy_, outs, tensors_of(operation.compute(arguments)))))
        return outs if isinstance(trial, tuple) else outs[0]

    def unrecorded(self, compute: Callable[[], Tensor], shape: tuple[int, ...]) -> Tensor:
        if self._recording is None:
            return compute()
        out = self._empty(*shape)
        self.on_host(lambda: out.copy_(compute()))
        return out

    def record(self, step: Callable[[], Result]) -> Callable[[], Result]:
        self._recorded_pool.forget()
        self._recording = recording = Recording(self._player)
        try:
            with recording:
                result = step()
        except NotReplayable as error:
            logger.warning("Decoding will be slower: its steps cannot be recorded, because a layer calls %s.", error)
            return step
        finally:
            self._recording = None
        recording.cut()
        return partial(recording.replay, result)

    def _place(self, pages: Pages, x: Tensor, slots: Tensor | None, rotation: Rotation | None) -> None:
        angles: tuple[Argument, ...] = None, None, False, 0
        if rotation is not None:
            angles = rotation.cos, rotation.sin, rotation.pairs, rotation.start(x.shape[-1])
        out, *scales = parts_of(pages)
        self._run("place", out, x, slots, *angles, *scales)

    def _map(self, operation: str, x: Tensor, *arguments: Argument) -> Tensor:
        out = self._empty(*x.shape)
        self._run(operation, _with_heads(out), _with_heads(x), *arguments)
        return out

    def _weight(self, weight: Packed) -> tuple[Packed, Tensor | None, bool]:
        assert self._library.has_type(self.path, weight.type)
        data = weight.panels if isinstance(weight, Repacked) else weight.data
        return Packed(_as_stack(data), weight.type), table_for(weight.type), isinstance(weight, Repacked)

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return (self._eager_pool if self._recording is None else self._recorded_pool).empty(shape, dtype)

    def _run(self, operation: str, out: Tensor, *arguments: Argument) -> None:
        if out.numel():
            self.on_host(Operation(self._player, self._address(operation), (out, *arguments)))


def _with_heads(x: Tensor) -> Tensor:
    return x if x.dim() == 3 else x[:, None]


def _as_stack(data: Tensor) -> Tensor:
    return data if data.dim() == 3 else data[None]


def _for_each(x: Tensor, chosen: Tensor) -> Tensor:
    return x[:, None].expand(-1, chosen.shape[1], -1)
