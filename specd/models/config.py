"""The description of a model as data: its layers, their sizes and the tensors that hold their weights.

A backend implements these layer types, and never tests the name of a family.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass

from specd.models.rope import RopeConfig
from specd.models.tensor_view import TensorView


@dataclass(frozen=True, slots=True)
class NormConfig:
    """An RMS normalization."""

    weight: TensorView | None  # None for a weight of 1
    epsilon: float


@dataclass(frozen=True, slots=True)
class LinearConfig:
    """Linear modules that have the same input, and so can be fused into one matrix product."""

    weights: tuple[TensorView, ...]  # each of shape [output size, input_size], in the order of the fused output
    biases: tuple[TensorView, ...] = ()  # one for each weight, or none
    expert_count: int | None = None  # if set, each expert has such modules

    @property
    def input_size(self) -> int:
        return self.weights[0].shape[1]

    @property
    def output_sizes(self) -> list[int]:
        return [weight.shape[0] for weight in self.weights]

    @property
    def weight_count(self) -> int:
        return (self.expert_count or 1) * sum(self.output_sizes) * self.input_size

    def select_modules(self, start: int, end: int) -> "LinearConfig":
        return LinearConfig(self.weights[start:end], self.biases[start:end], self.expert_count)

    def repeat_for_experts(self, views: tuple[TensorView, ...]) -> list[TensorView]:
        """Return `views`, which are the weights or the biases, of each expert in turn."""
        if self.expert_count is None:
            return list(views)
        return [view.select_expert(expert_index) for expert_index in range(self.expert_count) for view in views]


@dataclass(frozen=True, slots=True)
class ActivationConfig:
    """A gated linear unit: `gate * sigmoid(linear * gate + cubic * gate**3) * (up + up_offset)`.

    First, `gate` is clamped to at most `limit`, and `up` to between `-limit` and `limit`.
    """

    linear: float = 1.0
    cubic: float = 0.0
    up_offset: float = 0.0
    limit: float = math.inf


SILU = ActivationConfig()
GELU_TANH = ActivationConfig(linear=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


@dataclass(frozen=True, slots=True)
class AttentionConfig:
    """Grouped-query attention."""

    input_norm: NormConfig
    # The queries; the keys, unless `kv_source_layer` is set; the values, unless that or `reuses_keys_as_values` is;
    # and, if `has_output_gate`, the logits of sigmoid gates on the input of `output_proj`.
    qkv_proj: LinearConfig
    output_proj: LinearConfig
    head_count: int
    kv_head_count: int
    head_dim: int
    scale: float  # of the attention scores
    rope: RopeConfig | None
    window_size: int | None = None  # the number of positions that a token attends to, including its own
    # Applied to each head, before RoPE.
    query_norm: NormConfig | None = None
    key_norm: NormConfig | None = None
    value_norm: NormConfig | None = None
    sinks: TensorView | None = None  # for each head, a score that joins the softmax and has no value
    has_output_gate: bool = False
    reuses_keys_as_values: bool = False  # as they are before `key_norm`
    kv_source_layer: int | None = None  # the index of an earlier layer, whose keys and values this one attends to

    @property
    def query_group_size(self) -> int:
        """The number of query heads that share one key-value head."""
        return self.head_count // self.kv_head_count


@dataclass(frozen=True, slots=True)
class DeltaNetConfig:
    """A gated delta net. Each value head has a recurrent state S of shape [key_dim, value_dim], and no KV cache.

    Queries, keys and values pass a causal depthwise convolution and SiLU. Queries and keys are then L2-normalized. For
    each token: `S *= exp(-exp(decay_rates) * softplus(a + decay_biases))`, `S += outer(k, sigmoid(b) * (v - k @ S))`,
    and the input of `output_proj` is `head_norm(q @ S / sqrt(key_dim)) * silu(z)`.
    """

    input_norm: NormConfig
    input_proj: LinearConfig  # z, then the queries, keys and values as one part
    gate_proj: LinearConfig  # b, then a
    output_proj: LinearConfig
    key_head_count: int  # each key head serves consecutive value heads
    value_head_count: int
    key_dim: int
    value_dim: int
    convolution_taps: tuple[TensorView, ...]  # a weight for each channel; the last tap is for the current token
    decay_rates: TensorView
    decay_biases: TensorView
    head_norm: NormConfig


@dataclass(frozen=True, slots=True)
class MlpConfig:
    """A feed-forward network: `down_proj(activation(gate(x), up(x)))`."""

    input_norm: NormConfig
    gate_up_proj: LinearConfig
    down_proj: LinearConfig
    activation: ActivationConfig
    output_norm: NormConfig | None = None  # for experts, of their weighted sum


@dataclass(frozen=True, slots=True)
class MoeConfig:
    """A mixture of experts: the sum of the experts with the highest router logits, weighted by their softmax."""

    router_norm: NormConfig
    router: LinearConfig  # a logit for each expert; then, optionally, one for a sigmoid gate on the shared expert
    experts: MlpConfig
    experts_per_token: int
    normalizes_weights: bool = True  # whether the softmax is over the selected experts, or else over all
    expert_scales: TensorView | None = None  # multiplies each expert's weight

    @property
    def expert_count(self) -> int:
        return self.router.output_sizes[0]


@dataclass(frozen=True, slots=True)
class LayerInputConfig:
    """Gemma 4's third block: `output_norm(output_proj(activation(gate_proj(x), the layer's own input)))`."""

    gate_proj: LinearConfig
    output_proj: LinearConfig
    activation: ActivationConfig
    output_norm: NormConfig


@dataclass(frozen=True, slots=True)
class LayerConfig:
    """A decoder layer. Each of its blocks reads the residual stream, and adds its output to it.

    The feed-forward block is the sum of `mlp` and `moe`. If it has both, `mlp` is the shared expert.
    """

    mixer: AttentionConfig | DeltaNetConfig
    mlp: MlpConfig | None = None
    moe: MoeConfig | None = None
    mixer_output_norm: NormConfig | None = None
    feed_forward_output_norm: NormConfig | None = None
    layer_input: LayerInputConfig | None = None
    output_scale: TensorView | None = None  # a scalar that multiplies the residual stream at the end


@dataclass(frozen=True, slots=True)
class LayerEmbeddingConfig:
    """The layers' own inputs: `(norm(projection(embedding)) + embedding_scale * table[token]) / sqrt(2)`.

    Each layer has `size` consecutive columns of those, which are normalized separately.
    """

    table: TensorView
    embedding_scale: float
    projection: LinearConfig
    norm: NormConfig
    size: int


@dataclass(frozen=True, slots=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    max_context: int
    embeddings: TensorView
    layers: tuple[LayerConfig, ...]
    final_norm: NormConfig
    lm_head: LinearConfig
    layer_embeddings: LayerEmbeddingConfig | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies the output of each block
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None  # the logits become `cap * tanh(logits / cap)`

    def iterate_tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yield the name and the stored shape of each tensor that the model needs, possibly more than once."""
        return ((view.name, view.stored_shape) for view in iterate_views(self))


def iterate_views(value: object) -> Iterator[TensorView]:
    """Yield the views in `value`, which is one of the classes above or contains them."""
    if isinstance(value, TensorView):
        yield value
    elif isinstance(value, LinearConfig):
        yield from value.repeat_for_experts(value.biases + value.weights)
    elif isinstance(value, tuple):
        for item in value:
            yield from iterate_views(item)
    elif is_dataclass(value):
        for field in fields(value):
            yield from iterate_views(getattr(value, field.name))
