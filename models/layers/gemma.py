"""Gemma's block, whose sublayers have a norm on each side, and the parts that Gemma 4 adds to it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from models.layers.base import AttentionLayer, Layer, Pass
from models.layers.block import Sublayer
from models.layers.carrying import CarryingBlock
from models.layers.experts import Experts
from models.layers.feed_forward import Activation
from models.layers.linear import Linear
from models.layers.norm import MakeNorm, Norm
from models.layers.vocabulary import Embedding
from models.ops.interface import Kernels
from models.ops.routing import Routing
from models.ops.rowwise import add, join_columns
from models.ops.scaling import geglu, scale
from models.weights.slices import Catalog, Matrix

LAYER_INPUTS = "layer inputs"  # as they are carried


class LayerInputEmbedding(Embedding):
    """Beside its embedding, a token has an input for each layer. They are the first of the carried columns."""

    sums = (*Embedding.sums, "lookup of the layers' inputs")

    def __init__(self, catalog: Catalog, vocabulary: int, width: int, layers: int, size: int, norm: MakeNorm) -> None:
        super().__init__(catalog, vocabulary, width, width**0.5)
        self.size = size
        part = catalog.slice("per_layer_token_embd.weight", (vocabulary, layers * size), self.ids)
        self.layer_table = Matrix(part, "embed", usage=0)
        self.project = Linear(catalog, "per_layer_model_proj", (layers * size, width))
        self.norm = norm(catalog, "per_layer_proj_norm", (size,))

    def forward(self, run: Pass) -> Tensor:
        kernels, x = run.kernels, super().forward(run)
        run.all_reduce(looked_up := kernels.embed(run.batch.tokens, self.layer_table.packed, self.ids.start))
        projected = scale(kernels, self.project(x, kernels), x.shape[1] ** -0.5).unflatten(1, (-1, self.size))
        inputs = add(kernels, self.norm(projected, kernels).flatten(1), scale(kernels, looked_up, self.size**0.5))
        return join_columns(kernels, [x, scale(kernels, inputs, 0.5**0.5)])


class LayerInput(Layer):
    """Mixes a layer's own input (per-layer embedding) into the residual. It is too small to shard."""

    def __init__(self, catalog: Catalog, width: int, size: int, index: int, norm: MakeNorm) -> None:
        super().__init__()
        self.columns = slice(index * size, (index + 1) * size)
        self.gate, self.down = Linear(catalog, "inp_gate", (size, width)), Linear(catalog, "proj", (width, size))
        self.norm = norm(catalog, "post_norm", (width,))

    def forward(self, x: Tensor, kernels: Kernels, inputs: Tensor) -> Tensor:
        return self.norm(self.down(geglu(kernels, self.gate(x, kernels), inputs), kernels), kernels)


class NormedExperts(Experts):
    """Experts that take the raw residual: the router and the experts each have a norm of their own."""

    def __init__(
        self, catalog: Catalog, width: int, count: int, routing: Routing, activation: Activation, norm: MakeNorm
    ) -> None:
        super().__init__(catalog, width, count, routing, activation)
        self.norm, self.router_norm = norm(catalog, "pre_ffw_norm_2", (width,)), norm(catalog, None, (width,))
        self.router_norm.weight = catalog.vector("ffn_gate_inp.scale", (width,))

    def inputs(self, x: Tensor, kernels: Kernels) -> tuple[Tensor, Tensor]:
        return scale(kernels, self.router_norm(x, kernels), x.shape[1] ** -0.5), self.norm(x, kernels)


class GemmaBlock(CarryingBlock):
    """With `experts`, they run beside the dense feed-forward. Each has a norm after it, and so its own all-reduce."""

    def __init__(
        self,
        catalog: Catalog,
        width: int,
        norm: MakeNorm,
        attention: AttentionLayer,
        feed_forward: Layer,
        experts: Layer | None,
        layer_input: LayerInput | None,
        carried: Mapping[str, int],
        is_last: bool,
    ) -> None:
        def named(name: str) -> Norm:
            return norm(catalog, name, (width,))

        first = Sublayer(named("attn_norm"), attention=attention)
        second = Sublayer(named("ffn_norm"), feed_forward=feed_forward, **({"experts": experts} if experts else {}))
        super().__init__(first, second, width=width, carried=carried, is_last=is_last)
        self.has_experts, self.layer_input = experts is not None, layer_input
        self.post_norm, self.second_post_norm = named("post_attention_norm"), named("post_ffw_norm")
        if self.has_experts:
            self.dense_post_norm, self.experts_post_norm = named("post_ffw_norm_1"), named("post_ffw_norm_2")
        self.scale = catalog.optional_vector("layer_output_scale.weight", (1,))

    @property
    def sums(self) -> list[str]:
        return ["attention", "feed-forward", *["experts"] * self.has_experts]

    def residual(self: Any, x: Tensor, run: Pass, cache: Any, rows: list[int] | None) -> Tensor:
        def summed(term: Tensor) -> Tensor:
            run.all_reduce(term)
            return term

        kernels = run.kernels
        mixed = self.attention(self.norm(x, kernels), run, cache)
        if rows is not None:
            x, mixed = x[rows], mixed[rows]
        if not len(x):
            return x
        x = add(kernels, x, self.post_norm(summed(mixed), kernels))

        out = summed(self.feed_forward(self.second_norm(x, kernels), kernels))
        if self.has_experts:
            routed = self.experts_post_norm(summed(self.experts(x, kernels)), kernels)
            out = add(kernels, self.dense_post_norm(out, kernels), routed)
        x = add(kernels, x, self.second_post_norm(out, kernels))

        if self.layer_input is not None:
            inputs = run.carried[LAYER_INPUTS][:, self.layer_input.columns]
            x = add(kernels, x, self.layer_input(x, kernels, inputs if rows is None else inputs[rows]))
        return x if self.scale is None else scale(kernels, x, 1.0, self.scale.values)
