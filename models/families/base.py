"""The plain decoder that families differ from: pre-norm RMSNorm, grouped-query attention, SwiGLU."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from torch import Tensor

from models.errors import UserError
from models.layers.attention import Attention, AttentionSettings, Heads
from models.layers.base import AttentionLayer, Layer
from models.layers.block import Block, Sublayer
from models.layers.experts import Experts
from models.layers.feed_forward import Activation, FeedForward
from models.layers.linear import Linear
from models.layers.norm import Norm
from models.layers.rope import LLAMA3_DIVISORS, LONG_DIVISORS, SHORT_DIVISORS, RopeSettings
from models.layers.vocabulary import Embedding
from models.ops.routing import Routing
from models.ops.rowwise import swiglu
from models.state.groups import StateGroup, in_order
from models.weights.header import Header
from models.weights.slices import Catalog, Shard

CLASSIFIER = "cls.output.weight"  # a reranker's head, which rank 0 applies to pooled states
ARCHITECTURES: dict[str, type["Family"]] = {}
_SOFTMAX, _SIGMOID, _SQRT_SOFTPLUS = 1, 2, 4


class Family:
    """A file's dimensions, and how to build its layers without their weights. `index` is a layer's number."""

    architecture: ClassVar[str]  # the value of general.architecture
    rope_pairs: ClassVar[bool]
    feed_forward_norm: ClassVar[str] = "ffn_norm"
    activation: Activation = staticmethod(swiglu)
    latent_attention: ClassVar[bool] = False
    predicts_from_streams: ClassVar[bool] = False  # its prediction block reads the last block's output, with no norm
    shared_expert_module: ClassVar[str] = "shared_experts"  # its name in transformers, and so in PEFT folders
    original_modules: Mapping[str, str] = {}  # likewise for a block's weights whose names are not the usual

    def __init_subclass__(cls) -> None:
        ARCHITECTURES[cls.architecture] = cls

    def __init__(self, header: Header, context: int | None = None) -> None:
        self.header = header
        self.keys = keys = header.metadata.under(self.architecture)
        blocks = keys.positive("block_count", int)
        if blocks > len(header.tensors):
            raise keys.error("block_count", f"is {blocks}, and there are only {len(header.tensors)} tensors")
        # Blocks that draft further tokens come last, and do not bear on the next one.
        self.n_layers = blocks - keys.get("nextn_predict_layers", int, 0)
        if not 0 < self.n_layers <= blocks:
            raise keys.error("nextn_predict_layers", f"should be less than the {blocks} blocks")
        self.draft_layers = range(self.n_layers, blocks)
        self.predicting: Family | None = None  # the family that has its prediction block, where that is to draft
        if not keys.get("attention.causal", bool, True):
            raise UserError(f"{header.path} attends in both directions, which is not supported. Use a causal model.")
        self.pooling = keys.get("pooling_type", int, 0)  # one of gguf's PoolingType
        self.context = keys.positive("context_length", int)
        self.context_in_use = context or self.context
        self.width = keys.positive("embedding_length", int)
        self.vocabulary = Catalog(header, Shard()).info("token_embd.weight").shape[0]

    @cached_property
    def state_groups(self) -> list[StateGroup]:
        """The whole model's KV cache groups, which are thus the same on every rank."""
        catalog = Catalog(self.header, Shard())
        blocks = (self.layer(catalog, index) for index in range(self.n_layers))
        return in_order(state.group for block in blocks if (mixer := block.mixer) for state in mixer.states)

    @property
    def hidden_width(self) -> int:
        """The columns that pass from block to block, and so from stage to stage: the residual and anything carried."""
        return self.width

    @property
    def original_context(self) -> int:
        """What the model was trained on before its rope was scaled."""
        return self.keys.positive("rope.scaling.original_context_length", int, self.context)

    def ignores(self, name: str) -> bool:
        """Whether a tensor that no layer takes is one that does not bear on the output."""
        drafting = tuple(f"blk.{index}." for index in self.draft_layers)
        # An input_scale is for rounding activations to 4 bits.
        return (
            name.startswith(drafting)
            or name.endswith(".input_scale")
            or name in (CLASSIFIER, self._long_rope_divisors()[1])
        )

    def layer(self, catalog: Catalog, index: int) -> Block:
        """While a block is built, any key that has an item for each layer gives that layer's."""
        return self._at(index).block(catalog.under(f"blk.{index}"), index)

    def prediction_block(self, catalog: Catalog) -> Block:
        """The first MTP block. It takes no carried tensors from the layers before it."""
        return Block(*self._at(self.n_layers).sublayers(catalog.under(f"blk.{self.n_layers}"), self.n_layers))

    def prediction_norm(self, catalog: Catalog, name: str) -> Layer:
        """The MTP block's final norm."""
        return self.norm(catalog, name, (self.width,))

    def _at(self, index: int) -> "Family":
        own = copy(self)
        own.keys = self.keys.of_layer(index)
        return own

    @property
    def paths(self) -> list[Path]:
        """The files that it reads, with any separate MTP file."""
        return (self.predicting or self).header.paths

    def embedding(self, catalog: Catalog) -> Embedding:
        return Embedding(catalog, self.vocabulary, self.width)

    def output_norm(self, catalog: Catalog) -> Layer:
        """[T, hidden_width] -> [T, width]."""
        return self.norm(catalog, "output_norm", (self.width,))

    def logit_scale(self) -> float:
        return 1.0

    def logit_cap(self) -> float:
        return 0.0

    def norm(self, catalog: Catalog, name: str | None, shape: tuple[int, ...], *heads: range) -> Norm:
        eps = self.keys.positive("attention.layer_norm_rms_epsilon", float)
        return Norm(catalog, name, shape, *heads, eps=eps, centered=False)

    def head_norms(self, catalog: Catalog, index: int) -> list[Norm]:
        """The norms of each query head and each key head (QK norm)."""
        return [self.norm(catalog, name, (self.heads(index).key_size,)) for name in ("attn_q_norm", "attn_k_norm")]

    def block(self, catalog: Catalog, index: int) -> Block:
        return Block(*self.sublayers(catalog, index))

    def sublayers(self, catalog: Catalog, index: int) -> tuple[Sublayer, ...]:
        first, second = (self.norm(catalog, name, (self.width,)) for name in ("attn_norm", self.feed_forward_norm))
        return (
            Sublayer(first, attention=self.attention(catalog, index)),
            Sublayer(second, feed_forward=self.feed_forward(catalog, index)),
        )

    def heads(self, index: int) -> Heads:
        return Heads.read(self.keys.of_layer(index))

    def rope(self, index: int) -> RopeSettings:
        rope = RopeSettings.read(self.keys, self.heads(index).key_size, self.rope_pairs)
        is_llama3 = LLAMA3_DIVISORS in self.header.tensors
        return replace(rope, divisors=LLAMA3_DIVISORS if is_llama3 else self._long_rope_divisors()[0])

    def sliding_rope(self, index: int) -> RopeSettings:
        return RopeSettings.read(self.keys, self.heads(index).key_size, self.rope_pairs, "_swa")

    def with_sliding_base(self, rope: RopeSettings, index: int) -> RopeSettings:
        """For families whose sliding layers have the rope of the others, unless a key gives them another base."""
        return replace(rope, base=self.sliding_rope(index).base) if "rope.freq_base_swa" in self.keys else rope

    def _long_rope_divisors(self) -> tuple[str | None, str | None]:
        """LongRoPE's tensor in use, and the unused one.

        The context limit decides, as in llama.cpp, since cached keys cannot be rotated again.
        """
        if LONG_DIVISORS not in self.header.tensors and self.keys.get("rope.scaling.type", str, "") != "longrope":
            return None, None
        is_long = self.context_in_use > self.original_context
        return (LONG_DIVISORS, SHORT_DIVISORS) if is_long else (SHORT_DIVISORS, LONG_DIVISORS)

    def slides(self, index: int, every: int) -> bool:
        """Whether the layer has a sliding window. Unless the file gives a pattern, one layer in `every` is full."""
        key = "attention.sliding_window_pattern"
        if self.keys.is_array(key):
            own = self.keys.of_layer(index)
            is_numbers = type(next(iter(own.values[own.prefix + key]), None)) is int  # llama.cpp takes either
            return bool(own.get(key, int if is_numbers else bool))
        return not (period := self.keys.get(key, int, every)) or (index + 1) % period > 0

    def attention_settings(self, index: int) -> AttentionSettings:
        heads = self.heads(index)
        return AttentionSettings(heads, self.rope(index), heads.key_size**-0.5)

    def attention(self, catalog: Catalog, index: int) -> AttentionLayer:
        return Attention(catalog, self.width, self.attention_settings(index))

    def feed_forward(self, catalog: Catalog, index: int) -> Layer:
        return self.dense(catalog)

    def dense(self, catalog: Catalog, suffix: str = "", activation: Activation | None = None) -> FeedForward:
        return FeedForward(catalog, self.width, activation or self.activation, suffix)

    def routing(self) -> Routing:
        return Routing(self.keys.positive("expert_used_count", int), normalize=True)

    def stated_routing(self, sigmoid: bool) -> Routing:
        """MoE routing as the file's keys describe it. `sigmoid` is the gating where they name none."""
        keys = self.keys
        gating = keys.get("expert_gating_func", int, 0) or (_SIGMOID if sigmoid else _SOFTMAX)
        if gating not in (_SOFTMAX, _SIGMOID, _SQRT_SOFTPLUS):
            known = "1 (softmax), 2 (sigmoid) or 4 (the root of softplus)"
            raise keys.error("expert_gating_func", f"should be {known}, but is {gating}")
        groups = max(1, keys.get("expert_group_count", int, 1))
        groups_used = keys.positive("expert_group_used_count", int) if groups > 1 else 1
        return Routing(
            used=keys.positive("expert_used_count", int),
            sigmoid=gating == _SIGMOID,
            sqrt_softplus=gating == _SQRT_SOFTPLUS,
            normalize=keys.get("expert_weights_norm", bool, False),
            scale=keys.get("expert_weights_scale", float, 0.0) or 1.0,
            groups=groups,
            groups_used=min(groups, groups_used),
            group_best=keys.positive("expert_group_best_count", int, 2),  # ours: V2 has 1, which llama.cpp lacks
        )

    def experts(
        self,
        catalog: Catalog,
        shared: FeedForward | None = None,
        shared_gate: Linear | None = None,
        activation: Activation | None = None,
    ) -> Experts:
        """An MoE feed-forward, for the families that have one."""
        activation = activation or self.activation
        return Experts(catalog, self.width, *self.choice_of_experts(), activation, shared, shared_gate)

    def choice_of_experts(self, count: int | None = None) -> tuple[int, Routing]:
        """The number of experts and the routing, checked against each other."""
        count, routing = count or self.keys.positive("expert_count", int), self.routing()
        if count % routing.groups:
            raise self.keys.error("expert_group_count", f"should divide the {count} experts, but is {routing.groups}")
        if routing.used > (choices := count // routing.groups * routing.groups_used):
            raise self.keys.error("expert_used_count", f"is {routing.used}, with only {choices} experts to choose from")
        return count, routing

    def original_order(self, name: str, index: int) -> tuple[Tensor | None, Tensor | None]:
        """Where transformers has each row and each column of a layer's weight, if the file has them reordered."""
        return None, None
