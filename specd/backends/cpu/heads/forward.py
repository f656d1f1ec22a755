"""The phases of a draft head: the projection of the target's states, the forward pass, and the Markov term.

Every row of a forward pass computes keys and values. Only the query rows, which are an autoregressive head's logits
rows or a block head's blocks, run the rest of a layer.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from specd.backends.cpu.batch import ROW_COUNT, allocate_batch, fill_batch
from specd.backends.cpu.buffers import FloatArray
from specd.backends.cpu.capacity import MAX_ROWS
from specd.backends.cpu.forward import DecoderPhases
from specd.backends.cpu.kv_cache import CpuKVCache
from specd.backends.cpu.layers.attention import AttentionLayers
from specd.backends.cpu.pass_builder import LinearInput, PassBuilder
from specd.backends.native import array_names
from specd.backends.native.head_sources import get_attention, split_qkv_projection
from specd.backends.protocol import Span
from specd.models.config import LayerConfig
from specd.models.heads.config import AutoregressiveConfig, HeadConfig, MarkovConfig, ProjectionConfig


class StateProjection:
    """Computes `outputs` from `inputs`, for the first `builder.batch.counts[ROW_COUNT]` rows."""

    def __init__(self, config: ProjectionConfig, builder: PassBuilder) -> None:
        self.inputs = self.outputs = builder.get_buffer("taps", config.input_size)
        for index, norm in enumerate(config.input_norms):
            size = config.input_size // len(config.input_norms)
            part = self.inputs[:, index * size :]
            builder.add_row_copy(part, part, size, norm, array_names.get_tap_norm_name(index))
        if config.linear:
            size = config.linear.output_sizes[0]
            self.outputs = builder.get_buffer("states", size)
            builder.add_linear(array_names.STATE_PROJECTION, config.linear, LinearInput(self.inputs), self.outputs)
            if config.output_norm:
                builder.add_row_copy(
                    self.outputs, self.outputs, size, config.output_norm, array_names.PROJECTED_STATE_NORM
                )


class HeadForwardPass:
    """The phases of a head's forward pass. `write_inputs` prepares them, and the results are in `top_k_args`."""

    def __init__(
        self,
        config: HeadConfig,
        builder: PassBuilder,
        kv_caches: list[CpuKVCache],
        max_context: int,
        masked_columns: list[int],
    ) -> None:
        """`builder` gets the phases of the query rows."""
        self._config = config
        self._hidden_size = hidden_size = config.decoder.hidden_size
        self._query_builder = builder
        self._kv_builder = builder.fork()
        self._query_layers = AttentionLayers(builder, kv_caches, max_context)
        self._kv_layers = AttentionLayers(self._kv_builder, kv_caches, max_context)
        self._query_rows = np.zeros(MAX_ROWS, np.int64)  # the index of each among all rows
        self._bidirectional_batch = builder.batch._replace(lookahead_counts=allocate_batch().lookahead_counts)
        self._embeddings = builder.weights.get_table(array_names.EMBEDDINGS, hidden_size)
        self._decoder = decoder = DecoderPhases(config.decoder, builder)
        self.output_states = decoder.hidden_states

        if config.autoregressive:
            self._inputs = self._kv_builder.get_buffer("pairs", 2 * hidden_size)
            self._add_autoregressive_layer(config.autoregressive)
        else:
            self._inputs = self._kv_builder.get_buffer("attention_inputs", hidden_size)
            for layer_index, layer in enumerate(config.decoder.layers):
                norm = layer.mixer.input_norm, f"{layer_index}.{array_names.QKV}{array_names.INPUT_NORM_SUFFIX}"
                builder.add_row_copy(
                    decoder.hidden_states, self._inputs, hidden_size, *norm, destination_rows=self._query_rows
                )
                self._add_layer(layer_index, layer, self._inputs)
        self.top_k_args = decoder.add_lm_head(masked_columns)

    def write_inputs(self, spans: Sequence[Span], query_counts: Sequence[int], rows_per_block: int) -> None:
        """Fill the batches and the input buffers. The last `query_counts[i]` tokens of span i are query rows."""
        size = self._hidden_size
        is_block_head = self._config.block is not None
        state_buffer = self._inputs[:, :size] if is_block_head else self._inputs[:, size : 2 * size]
        token_ids: list[int] = []
        query_spans = []
        query_rows: list[int] = []
        lookahead_counts: list[int] = []
        end_row = 0
        for span, query_count in zip(spans, query_counts, strict=True):
            first_row, end_row = end_row, end_row + span.num_scheduled_tokens
            first_query = len(span.token_ids) - query_count
            token_ids += span.token_ids[first_query if is_block_head else span.num_computed_tokens :]
            states = state_buffer[first_row : end_row - query_count if is_block_head else end_row]
            states[:] = 0 if span.hidden_states is None else span.hidden_states
            if query_count:
                query_spans.append(replace(span, num_computed_tokens=first_query))
                query_rows += range(end_row - query_count, end_row)
                lookahead_counts += reversed(range(query_count))
        fill_batch(self._kv_builder.batch, spans, rows_per_block)
        fill_batch(self._query_builder.batch, query_spans, rows_per_block)
        self._query_rows[: len(query_rows)] = query_rows
        self._bidirectional_batch.lookahead_counts[: len(query_rows)] = lookahead_counts

        embeddings = (self._decoder.hidden_states if is_block_head else self._inputs)[: len(token_ids), :size]
        embeddings[:] = self._embeddings.read_rows(token_ids)[:, :size]
        embeddings *= self._config.decoder.embedding_scale

    def _add_autoregressive_layer(self, config: AutoregressiveConfig) -> None:
        size = self._hidden_size
        kv_builder, query_builder = self._kv_builder, self._query_builder
        hidden_states = self._decoder.hidden_states
        (layer,) = self._config.decoder.layers
        states = self._inputs[:, size:]
        attention_inputs = pairs = kv_builder.get_buffer("normalized_pairs", 2 * size)
        kv_builder.add_row_copy(self._inputs, pairs, size, config.embedding_norm, array_names.EMBEDDING_NORM)
        kv_builder.add_row_copy(states, pairs[:, size:], size, config.state_norm, array_names.STATE_NORM)
        residuals = pairs[:, size:] if config.normalizes_residual else states
        if config.fusion:
            residuals = kv_builder.get_buffer("fused", size)
            attention_inputs = kv_builder.get_buffer("attention_inputs", size)
            kv_builder.add_linear(array_names.FUSION, config.fusion, LinearInput(pairs), residuals)
            norm_name = f"0.{array_names.QKV}{array_names.INPUT_NORM_SUFFIX}"
            kv_builder.add_row_copy(residuals, attention_inputs, size, layer.mixer.input_norm, norm_name)
        query_builder.add_row_copy(residuals, hidden_states, size, source_rows=self._query_rows)
        self._add_layer(0, layer, attention_inputs)
        if config.normalizes_output:
            self.output_states = query_builder.get_buffer("output_states", size)
            norm_name = array_names.LM_HEAD + array_names.INPUT_NORM_SUFFIX
            query_builder.add_row_copy(
                hidden_states, self.output_states, size, self._config.decoder.final_norm, norm_name
            )

    def _add_layer(self, layer_index: int, layer: LayerConfig, inputs: FloatArray) -> None:
        """Add `layer`, whose attention reads `inputs`. Those are normalized, and have a row for each token."""
        attention = get_attention(layer)
        query_proj, kv_proj = split_qkv_projection(attention)
        keys, values = self._kv_builder.get_output_parts("kv", kv_proj)
        self._kv_builder.add_linear(f"{layer_index}.{array_names.KV}", kv_proj, LinearInput(inputs), keys)
        self._kv_layers.add_cache_write(layer_index, attention, None, (keys, values))

        builder = self._query_builder
        raw_queries, *gates = builder.get_output_parts("queries_and_gates", query_proj)
        rows = builder.select_rows(ROW_COUNT, self._query_rows)
        builder.add_linear(f"{layer_index}.{array_names.QKV}", query_proj, LinearInput(inputs), raw_queries, rows)
        queries = self._query_layers.add_cache_write(layer_index, attention, raw_queries, None)
        is_bidirectional = self._config.block and layer_index in self._config.block.bidirectional_layers
        batch = self._bidirectional_batch if is_bidirectional else builder.batch
        outputs = self._query_layers.add_attention(layer_index, attention, queries, batch)
        self._decoder.finish_layer(layer_index, layer, LinearInput(outputs, gates=gates[0] if gates else None))


class MarkovTerm:
    """Adds the bias of a token to a row of the last forward pass's logits, in a buffer of its own."""

    def __init__(self, config: MarkovConfig, builder: PassBuilder, forward_pass: HeadForwardPass) -> None:
        rank = config.projection.input_size
        base_args = forward_pass.top_k_args
        self._embeddings = builder.weights.get_table(array_names.MARKOV_EMBEDDINGS, rank)
        self._inputs = builder.get_buffer("embeddings", rank)
        self._rows: NDArray[np.int64] = np.zeros(MAX_ROWS, np.int64)
        logits = builder.get_buffer("logits", base_args.width)
        builder.add_row_copy(base_args.logits, logits, base_args.width, source_rows=self._rows)
        inputs = LinearInput(self._inputs)
        builder.add_linear(array_names.MARKOV_PROJECTION, config.projection, inputs, logits, add_to_outputs=True)
        self.top_k_args = builder.add_top_k(logits, base_args.masked_token_ids, ROW_COUNT)

    def write_inputs(self, rows: Sequence[int], token_ids: Sequence[int]) -> None:
        self._rows[: len(rows)] = rows
        self._inputs[: len(rows)] = self._embeddings.read_rows(token_ids)
