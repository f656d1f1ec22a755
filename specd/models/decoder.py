"""Builds a ModelConfig from the config keys and the module names that most families have in common with Llama."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace

from specd.models.config import (
    GELU_TANH,
    SILU,
    ActivationConfig,
    AttentionConfig,
    LayerConfig,
    LinearConfig,
    MlpConfig,
    ModelConfig,
    NormConfig,
)
from specd.models.hf_config import HFConfig, get_positive_float, get_positive_int, get_vocab_size, has_tied_embeddings
from specd.models.rope import parse_rope_config
from specd.models.tensor_view import TensorView

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"
ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH, "gelu_new": GELU_TANH}
DEFAULT_NORM_EPSILON = 1e-6
MAX_LAYER_COUNT = 1024
# The prefixes of the decoder and of the output layer: in a text model, and in the two layouts of multimodal ones.
MODULE_PREFIXES = {"model.": "", "model.language_model.": "", "language_model.model.": "language_model."}


@dataclass(frozen=True, slots=True)
class ModuleBuilder:
    """Describes the modules below `prefix`, which are those of the decoder or of one layer."""

    hf_config: HFConfig  # with the family's defaults
    # The names in the checkpoint, which decide between a family's layouts. Without them, all sizes are still correct.
    tensor_names: Container[str]
    norm_offset: float = 0.0  # 1 in the families that store a norm's weight minus 1
    activation_key: str = "hidden_act"
    prefix: str = ""
    layer_index: int = 0

    @property
    def hidden_size(self) -> int:
        return self.get_size("hidden_size")

    @property
    def norm_epsilon(self) -> float:
        return get_positive_float(self.hf_config, "rms_norm_eps", default=DEFAULT_NORM_EPSILON)

    def get_size(self, *keys: str, default: int | None = None) -> int:
        return get_positive_int(self.hf_config, *keys, default=default)

    def get_flag(self, key: str) -> bool:
        value = self.hf_config.get(key)
        if value not in (None, False, True):
            raise ValueError(f"{key} in config.json must be true or false, got {value!r}")
        return bool(value)

    def get_layer_type(self, default: str, other_type: str = SLIDING_ATTENTION) -> str:
        """Return this layer's entry of `layer_types`, which may be FULL_ATTENTION or `other_type`, else `default`."""
        layer_types = self.hf_config.get("layer_types")
        if not layer_types:
            return default
        layer_count = self.get_size("num_hidden_layers")
        has_all_layers = isinstance(layer_types, list) and len(layer_types) == layer_count
        if not has_all_layers or layer_types[self.layer_index] not in (FULL_ATTENTION, other_type):
            raise ValueError(f"layer_types must be {FULL_ATTENTION} or {other_type} for each of {layer_count} layers")
        return str(layer_types[self.layer_index])

    def get_window_size(self, layer_type: str = SLIDING_ATTENTION) -> int | None:
        """Return `sliding_window` if it is set and applies to `layer_type`."""
        is_sliding = layer_type == SLIDING_ATTENTION and self.hf_config.get("sliding_window")
        return self.get_size("sliding_window") if is_sliding else None

    def get_activation(self) -> ActivationConfig:
        key = self.activation_key
        name = self.hf_config.get(key, "silu")
        if not isinstance(name, str) or name not in ACTIVATIONS:
            raise ValueError(
                f"its activation is {name!r}, and the supported values of {key} are {', '.join(ACTIVATIONS)}"
            )
        return ACTIVATIONS[name]

    def get_head_sizes(self) -> tuple[int, int, int]:
        """Return the number of query heads, the number of key-value heads, and the size of a head."""
        head_count = self.get_size("num_attention_heads")
        kv_head_count = self.get_size("num_key_value_heads", default=head_count)
        head_dim = self.get_size("head_dim", default=self.hidden_size // head_count)
        if head_count % kv_head_count:
            raise ValueError(
                f"num_attention_heads {head_count} is not a multiple of num_key_value_heads {kv_head_count}"
            )
        if head_dim % 2:
            raise ValueError(f"head_dim must be even, got {head_dim}")
        return head_count, kv_head_count, head_dim

    def has_tensor(self, name: str) -> bool:
        return self.prefix + name in self.tensor_names

    def make_view(self, name: str, *shape: int) -> TensorView:
        return TensorView(self.prefix + name, shape)

    def make_norm(self, module: str, size: int | None = None) -> NormConfig:
        weight = self.make_view(f"{module}.weight", size or self.hidden_size)
        return NormConfig(replace(weight, offset=self.norm_offset), self.norm_epsilon)

    def make_linear(self, output_sizes: dict[str, int], input_size: int, has_bias: bool = False) -> LinearConfig:
        """Return the fusion of the modules that are the keys of `output_sizes`."""
        weights = tuple(self.make_view(f"{module}.weight", size, input_size) for module, size in output_sizes.items())
        biases = tuple(self.make_view(f"{module}.bias", size) for module, size in output_sizes.items())
        return LinearConfig(weights, biases if has_bias else ())

    def make_attention(
        self,
        window_size: int | None = None,
        *,
        has_bias: bool = False,
        has_qk_norms: bool = False,
        allows_partial_rope: bool = False,
    ) -> AttentionConfig:
        head_count, kv_head_count, head_dim = self.get_head_sizes()
        query_size = head_count * head_dim
        kv_size = kv_head_count * head_dim
        qkv_sizes = {"self_attn.q_proj": query_size, "self_attn.k_proj": kv_size, "self_attn.v_proj": kv_size}
        return AttentionConfig(
            input_norm=self.make_norm("input_layernorm"),
            qkv_proj=self.make_linear(qkv_sizes, self.hidden_size, has_bias),
            output_proj=self.make_linear({"self_attn.o_proj": self.hidden_size}, query_size, has_bias),
            head_count=head_count,
            kv_head_count=kv_head_count,
            head_dim=head_dim,
            scale=head_dim**-0.5,
            rope=parse_rope_config(self.hf_config, head_dim, allows_partial_rope),
            window_size=window_size,
            query_norm=self.make_norm("self_attn.q_norm", head_dim) if has_qk_norms else None,
            key_norm=self.make_norm("self_attn.k_norm", head_dim) if has_qk_norms else None,
        )

    def make_mlp(self, module: str = "mlp", size: int | None = None, has_bias: bool = False) -> MlpConfig:
        size = size or self.get_size("intermediate_size")
        gate_up_sizes = {f"{module}.gate_proj": size, f"{module}.up_proj": size}
        return MlpConfig(
            input_norm=self.make_norm("post_attention_layernorm"),
            gate_up_proj=self.make_linear(gate_up_sizes, self.hidden_size, has_bias),
            down_proj=self.make_linear({f"{module}.down_proj": self.hidden_size}, size, has_bias),
            activation=self.get_activation(),
        )

    def make_fused_mlp(self, gate_up_module: str, down_module: str, size: int) -> MlpConfig:
        """Return a network whose gate and up projections are the two halves of one tensor."""
        gate_up = self.make_view(f"{gate_up_module}.weight", 2 * size, self.hidden_size)
        return replace(
            self.make_mlp(size=size),
            gate_up_proj=LinearConfig(gate_up.split_rows(size, size)),
            down_proj=self.make_linear({down_module: self.hidden_size}, size),
        )


def make_decoder_builder(
    hf_config: HFConfig, tensor_names: Container[str], norm_offset: float = 0.0, activation_key: str = "hidden_act"
) -> ModuleBuilder:
    """Return the builder for the module that holds the embeddings, the layers and the final norm."""
    prefix = next((prefix for prefix in MODULE_PREFIXES if f"{prefix}embed_tokens.weight" in tensor_names), "model.")
    return ModuleBuilder(hf_config, tensor_names, norm_offset, activation_key, prefix)


def build_model_config(decoder: ModuleBuilder, build_layer: Callable[[ModuleBuilder], LayerConfig]) -> ModelConfig:
    """Return the model whose layers `build_layer` describes. A stored output layer overrides tied embeddings."""
    hidden_size = decoder.hidden_size
    vocab_size = get_vocab_size(decoder.hf_config)
    layer_count = decoder.get_size("num_hidden_layers")
    if layer_count > MAX_LAYER_COUNT:
        raise ValueError(f"num_hidden_layers is {layer_count:,}, and the limit is {MAX_LAYER_COUNT:,}")
    layers = tuple(
        build_layer(replace(decoder, prefix=f"{decoder.prefix}layers.{index}.", layer_index=index))
        for index in range(layer_count)
    )
    ropes = [layer.mixer.rope for layer in layers if isinstance(layer.mixer, AttentionConfig) and layer.mixer.rope]

    embeddings = decoder.make_view("embed_tokens.weight", vocab_size, hidden_size)
    lm_head = replace(embeddings, name=f"{MODULE_PREFIXES[decoder.prefix]}lm_head.weight")
    if has_tied_embeddings(decoder.hf_config) and lm_head.name not in decoder.tensor_names:
        lm_head = embeddings
    return ModelConfig(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        max_context=max([decoder.get_size("max_position_embeddings"), *(rope.max_context for rope in ropes)]),
        embeddings=embeddings,
        layers=layers,
        final_norm=decoder.make_norm("norm"),
        lm_head=LinearConfig((lm_head,)),
    )
