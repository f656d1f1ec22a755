"""Names the arrays of the packed file, and lists the checkpoint's tensors for each. It loads no NumPy or Numba."""

from collections.abc import Iterator
from dataclasses import dataclass

from specd.backends.native import array_names
from specd.models.config import (
    AttentionConfig,
    DeltaNetConfig,
    LayerConfig,
    LinearConfig,
    MlpConfig,
    ModelConfig,
    NormConfig,
)
from specd.models.tensor_view import TensorView

Vectors = dict[str, NormConfig | TensorView | tuple[TensorView, ...] | None]  # by name; None if the layer has none
Matrices = dict[str, LinearConfig]

INTEGER_FORMAT_BITS = {"int12": 12, "int8": 8, "int4": 4}


@dataclass(frozen=True, slots=True)
class MatrixSource:
    name: str
    linear: LinearConfig
    allows_int4: bool = True

    def get_weight_format(self, model_format: str) -> str:
        """Return the format of this matrix in a model whose `weights` setting is `model_format`."""
        if model_format == "int4" and not self.allows_int4:
            return "int8"
        # These are small, and an error in them selects another expert or accumulates in a state.
        is_sensitive = self.name.endswith((array_names.ROUTER, array_names.DELTA_GATES))
        return "original" if is_sensitive else model_format


@dataclass(frozen=True, slots=True)
class VectorSource:
    name: str
    views: tuple[TensorView, ...]


def keeps_stored_blocks(weight_format: str, stored_bits: int) -> bool:
    """Return whether a quantized matrix is packed unchanged. An integer format applies only where it has fewer bits."""
    return weight_format == "original" or stored_bits <= INTEGER_FORMAT_BITS.get(weight_format, 0)


def iterate_streamed_sources(model_config: ModelConfig) -> Iterator[MatrixSource | VectorSource]:
    """Yield the sources of all arrays but the biases and the embedding tables, in the order of a forward pass."""
    layer_embeddings = model_config.layer_embeddings
    if layer_embeddings:
        vectors: Vectors = {array_names.LAYER_PROJECTION + array_names.OUTPUT_NORM_SUFFIX: layer_embeddings.norm}
        yield from iterate_sources("", vectors, {array_names.LAYER_PROJECTION: layer_embeddings.projection})
    for layer_index, layer in enumerate(model_config.layers):
        yield from iterate_sources(f"{layer_index}.", *name_layer_arrays(layer))
    yield from iterate_output_sources(model_config, allows_int4=False)


def iterate_output_sources(model_config: ModelConfig, allows_int4: bool) -> Iterator[MatrixSource | VectorSource]:
    yield from iterate_sources("", {array_names.LM_HEAD + array_names.INPUT_NORM_SUFFIX: model_config.final_norm}, {})
    yield MatrixSource(array_names.LM_HEAD, model_config.lm_head, allows_int4)


def name_embedding_tables(model_config: ModelConfig) -> dict[str, TensorView]:
    tables = {array_names.EMBEDDINGS: model_config.embeddings}
    if model_config.layer_embeddings:
        tables[array_names.LAYER_EMBEDDINGS] = model_config.layer_embeddings.table
    return tables


def iterate_sources(prefix: str, vectors: Vectors, matrices: Matrices) -> Iterator[MatrixSource | VectorSource]:
    for name, vector in vectors.items():
        views = vector.weight if isinstance(vector, NormConfig) else vector
        if views:
            yield VectorSource(prefix + name, views if isinstance(views, tuple) else (views,))
    for name, linear in matrices.items():
        yield MatrixSource(prefix + name, linear)


def name_layer_arrays(layer: LayerConfig) -> tuple[Vectors, Matrices]:
    mixer = layer.mixer
    vectors: Vectors = {array_names.QKV + array_names.INPUT_NORM_SUFFIX: mixer.input_norm}
    matrices: Matrices = {}
    if isinstance(mixer, DeltaNetConfig):
        matrices |= {array_names.QKV: mixer.input_proj, array_names.DELTA_GATES: mixer.gate_proj}
        vectors[array_names.DELTA_GATES + array_names.INPUT_NORM_SUFFIX] = mixer.input_norm
        vectors |= {array_names.CONVOLUTION: mixer.convolution_taps, array_names.HEAD_NORM: mixer.head_norm}
        vectors |= {array_names.DECAY_RATES: mixer.decay_rates, array_names.DECAY_BIASES: mixer.decay_biases}
    else:
        matrices[array_names.QKV] = mixer.qkv_proj
    matrices[array_names.MIXER_OUTPUT] = mixer.output_proj

    def add_mlp(prefix: str, mlp: MlpConfig) -> None:
        vectors[prefix + array_names.GATE_UP + array_names.INPUT_NORM_SUFFIX] = mlp.input_norm
        vectors[prefix + array_names.DOWN + array_names.OUTPUT_NORM_SUFFIX] = mlp.output_norm
        matrices.update({prefix + array_names.GATE_UP: mlp.gate_up_proj, prefix + array_names.DOWN: mlp.down_proj})

    if layer.moe:
        matrices[array_names.ROUTER] = layer.moe.router
        vectors[array_names.ROUTER + array_names.INPUT_NORM_SUFFIX] = layer.moe.router_norm
        vectors[array_names.EXPERT_SCALES] = layer.moe.expert_scales
        add_mlp(array_names.EXPERTS_PREFIX, layer.moe.experts)
    if layer.mlp:
        add_mlp("", layer.mlp)
    if isinstance(mixer, AttentionConfig):
        vectors |= {
            array_names.QUERY_NORM: mixer.query_norm,
            array_names.KEY_NORM: mixer.key_norm,
            array_names.SINKS: mixer.sinks,
        }
        vectors[array_names.VALUE_NORM] = mixer.value_norm
    if layer.layer_input:
        matrices[array_names.LAYER_INPUT_GATE] = layer.layer_input.gate_proj
        matrices[array_names.LAYER_INPUT_OUTPUT] = layer.layer_input.output_proj
        vectors[array_names.LAYER_INPUT_OUTPUT + array_names.OUTPUT_NORM_SUFFIX] = layer.layer_input.output_norm
    vectors[array_names.MIXER_OUTPUT + array_names.OUTPUT_NORM_SUFFIX] = layer.mixer_output_norm
    vectors[array_names.FEED_FORWARD_NORM] = layer.feed_forward_output_norm
    vectors[array_names.OUTPUT_SCALE] = layer.output_scale
    return vectors, matrices
