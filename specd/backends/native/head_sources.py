"""Names the arrays of a head's packed file. It loads no NumPy or Numba."""

from collections.abc import Iterator

from specd.backends.native import array_names
from specd.backends.native.array_sources import (
    Matrices,
    MatrixSource,
    Vectors,
    VectorSource,
    iterate_output_sources,
    iterate_sources,
    name_embedding_tables,
    name_layer_arrays,
)
from specd.models.config import AttentionConfig, LayerConfig, LinearConfig
from specd.models.heads.config import HeadConfig
from specd.models.tensor_view import TensorView


def get_attention(layer: LayerConfig) -> AttentionConfig:
    assert isinstance(layer.mixer, AttentionConfig)
    return layer.mixer


def split_qkv_projection(attention: AttentionConfig) -> tuple[LinearConfig, LinearConfig]:
    """Return the projection of the queries and any gates, and that of the keys and values, which more rows need."""
    weights, biases = attention.qkv_proj.weights, attention.qkv_proj.biases
    return LinearConfig(weights[:1] + weights[3:], biases[:1] + biases[3:]), attention.qkv_proj.select_modules(1, 3)


def iterate_head_sources(head: HeadConfig) -> Iterator[MatrixSource | VectorSource]:
    """Yield the sources of all arrays but the biases and the embedding tables, in the order in which they are read."""
    projection = head.projection
    vectors: Vectors = {array_names.get_tap_norm_name(index): norm for index, norm in enumerate(projection.input_norms)}
    vectors |= {array_names.PROJECTED_STATE_NORM: projection.output_norm, array_names.TOKEN_OFFSETS: head.token_offsets}
    matrices: Matrices = {array_names.STATE_PROJECTION: projection.linear} if projection.linear else {}
    if inputs := head.autoregressive:
        vectors |= {array_names.EMBEDDING_NORM: inputs.embedding_norm, array_names.STATE_NORM: inputs.state_norm}
        matrices |= {array_names.FUSION: inputs.fusion} if inputs.fusion else {}
    yield from iterate_sources("", vectors, matrices)

    for layer_index, layer in enumerate(head.decoder.layers):
        vectors, matrices = name_layer_arrays(layer)
        query_proj, kv_proj = split_qkv_projection(get_attention(layer))
        yield from iterate_sources(
            f"{layer_index}.", vectors, {array_names.KV: kv_proj, **matrices, array_names.QKV: query_proj}
        )
    yield from iterate_output_sources(head.decoder, allows_int4=True)  # it may have most of the weights
    if head.block and head.block.markov:
        yield MatrixSource(array_names.MARKOV_PROJECTION, head.block.markov.projection)


def name_head_tables(head: HeadConfig) -> dict[str, TensorView]:
    markov = head.block and head.block.markov
    return name_embedding_tables(head.decoder) | ({array_names.MARKOV_EMBEDDINGS: markov.embeddings} if markov else {})
