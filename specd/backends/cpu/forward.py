"""The transformer's forward pass, built once as a list of kernel phases over preallocated buffers."""

import math

import numpy as np
from numpy.typing import NDArray

from specd.backends.cpu import top_k
from specd.backends.cpu.batch import LOGITS_COUNT
from specd.backends.cpu.buffers import FloatArray
from specd.backends.cpu.capacity import BLOCK_SIZE
from specd.backends.cpu.layers.attention import AttentionLayers
from specd.backends.cpu.layers.delta_net import add_delta_net
from specd.backends.cpu.layers.feed_forward import add_gate_up, add_mixture
from specd.backends.cpu.pass_builder import LinearInput, PassBuilder
from specd.backends.cpu.recurrent_cache import CpuRecurrentCache
from specd.backends.native import array_names
from specd.models.config import (
    AttentionConfig,
    LayerConfig,
    LayerEmbeddingConfig,
    LinearConfig,
    ModelConfig,
    NormConfig,
)


class CpuForwardPass:
    """The phases of a model's forward pass.

    To run it, fill the batch, call `write_embeddings`, and run the builder's phases with `get_item_counts()`. The
    results are in `top_k_args` and `taps`.
    """

    def __init__(
        self,
        model_config: ModelConfig,
        builder: PassBuilder,
        attention_layers: AttentionLayers,
        recurrent_cache: CpuRecurrentCache | None,
        masked_token_ids: list[int],
        tapped_layers: tuple[int, ...],
    ) -> None:
        self._builder = builder
        self._decoder = decoder = DecoderPhases(model_config, builder)
        self._hidden_size = hidden_size = model_config.hidden_size
        self._tapped_layers = tapped_layers
        tap_width = len(tapped_layers) * hidden_size
        self.taps = builder.get_buffer("taps", tap_width)[:, :tap_width]
        embeddings = builder.weights.get_table(array_names.EMBEDDINGS, hidden_size)
        # For each table, the buffer that a token's row is written to, and its scale.
        self._lookups = [(embeddings, decoder.hidden_states, model_config.embedding_scale)]
        if model_config.layer_embeddings:
            decoder.layer_inputs = self._add_layer_inputs(model_config.layer_embeddings)

        for layer_index, layer in enumerate(model_config.layers):
            self._add_taps(layer_index)
            if isinstance(layer.mixer, AttentionConfig):
                mixer_output = attention_layers.add_layer(layer_index, layer.mixer, decoder.hidden_states)
            else:
                assert recurrent_cache
                mixer_output = add_delta_net(builder, recurrent_cache, layer_index, layer.mixer, decoder.hidden_states)
            decoder.finish_layer(layer_index, layer, mixer_output)
        self._add_taps(len(model_config.layers))
        self.top_k_args = decoder.add_lm_head(masked_token_ids)

    def write_embeddings(self, token_ids: list[int]) -> None:
        for table, buffer, scale in self._lookups:
            rows = buffer[: len(token_ids), : table.width]
            rows[:] = table.read_rows(token_ids)
            if scale != 1:
                rows *= scale

    def get_item_counts(self) -> NDArray[np.int64]:
        """Return the number of work items of each phase that the current batch needs."""
        builder = self._builder
        item_counts = builder.phase_list.get_item_counts()
        return item_counts if builder.batch.counts[LOGITS_COUNT] else item_counts[: builder.required_phase_count]

    def _add_taps(self, layer_index: int) -> None:
        """Copy the residual stream to each part of `taps` that is for the input of the layer `layer_index`."""
        for tap_index, tapped_layer in enumerate(self._tapped_layers):
            if tapped_layer == layer_index:
                destination = self.taps[:, tap_index * self._hidden_size :]
                self._builder.add_row_copy(self._decoder.hidden_states, destination, self._hidden_size)
                self._builder.require_phases()

    def _add_layer_inputs(self, config: LayerEmbeddingConfig) -> FloatArray:
        """Add the phases that compute the inputs of all layers, and return their buffer."""
        builder = self._builder
        size = config.table.shape[1]
        layer_inputs = builder.get_buffer("layer_inputs", size + BLOCK_SIZE)  # a layer reads its part with padding
        self._lookups.append(
            (builder.weights.get_table(array_names.LAYER_EMBEDDINGS, size), layer_inputs, config.embedding_scale)
        )
        projections = builder.get_buffer("layer_projections", size)
        builder.add_linear(
            array_names.LAYER_PROJECTION, config.projection, LinearInput(self._decoder.hidden_states), projections
        )
        norm_name = array_names.LAYER_PROJECTION + array_names.OUTPUT_NORM_SUFFIX
        builder.add_residual(
            projections, layer_inputs, size, norm=config.norm, norm_name=norm_name, total_scale=math.sqrt(0.5)
        )
        return layer_inputs


class DecoderPhases:
    """Owns the residual stream, and adds the phases that follow a layer's mixer or the last layer."""

    layer_inputs: FloatArray  # the caller sets this for a model with `layer_embeddings`

    def __init__(self, model_config: ModelConfig, builder: PassBuilder) -> None:
        self._model_config = model_config
        self._builder = builder
        self.hidden_states = builder.get_buffer("hidden_states", model_config.hidden_size)

    def finish_layer(self, layer_index: int, layer: LayerConfig, mixer_output: LinearInput) -> None:
        """Add the mixer's output projection, and the other blocks of `layer`."""
        name = f"{layer_index}.{array_names.MIXER_OUTPUT}"
        norm_name = name + array_names.OUTPUT_NORM_SUFFIX
        self._add_output_projection(name, layer.mixer.output_proj, mixer_output, layer.mixer_output_norm, norm_name)
        self._add_feed_forward(layer_index, layer)

    def add_lm_head(self, masked_token_ids: list[int]) -> top_k.TopKArgs:
        """Add the output layer and the top-k phase, and return the arguments of the latter."""
        builder = self._builder
        config = self._model_config
        logits = builder.get_buffer("logits", config.lm_head.output_sizes[0])
        rows = builder.select_rows(LOGITS_COUNT, builder.batch.logits_indices)
        inputs = LinearInput(self.hidden_states, config.final_norm)
        builder.add_linear(array_names.LM_HEAD, config.lm_head, inputs, logits, rows)
        soft_cap = config.logit_soft_cap or 0.0
        return builder.add_top_k(logits, masked_token_ids, LOGITS_COUNT, config.logit_scale, soft_cap)

    def _add_feed_forward(self, layer_index: int, layer: LayerConfig) -> None:
        """Add the blocks of `layer` that follow its mixer."""
        builder = self._builder
        prefix = f"{layer_index}."
        output_scale = float(builder.get_vector(prefix + array_names.OUTPUT_SCALE, size=1)[0])
        total_scale = 1.0 if layer.layer_input else output_scale
        norm = layer.feed_forward_output_norm
        norm_name = prefix + array_names.FEED_FORWARD_NORM
        if layer.moe:
            outputs = add_mixture(builder, prefix, layer.moe, layer.mlp, self.hidden_states)
            self._add_block_output(outputs, norm, norm_name, total_scale)
        elif layer.mlp:
            inputs = add_gate_up(builder, prefix, layer.mlp, self.hidden_states)
            self._add_output_projection(
                prefix + array_names.DOWN, layer.mlp.down_proj, inputs, norm, norm_name, total_scale
            )

        block = layer.layer_input
        if block:
            size = block.output_proj.input_size
            gates = builder.get_buffer("layer_input_gates", size)
            builder.add_linear(
                prefix + array_names.LAYER_INPUT_GATE, block.gate_proj, LinearInput(self.hidden_states), gates
            )
            inputs = LinearInput(self.layer_inputs[:, layer_index * size :], gates=gates, activation=block.activation)
            name = prefix + array_names.LAYER_INPUT_OUTPUT
            norm_name = name + array_names.OUTPUT_NORM_SUFFIX
            self._add_output_projection(name, block.output_proj, inputs, block.output_norm, norm_name, output_scale)

    def _add_output_projection(
        self,
        name: str,
        config: LinearConfig,
        inputs: LinearInput,
        norm: NormConfig | None,
        norm_name: str,
        total_scale: float = 1.0,
    ) -> None:
        """Add the last matrix of a block. Without a norm or a scale, it accumulates in the residual stream."""
        if norm is None and total_scale == self._model_config.residual_scale == 1:
            self._builder.add_linear(name, config, inputs, self.hidden_states, add_to_outputs=True)
        else:
            outputs = self._builder.get_buffer("block_output", self._model_config.hidden_size)
            self._builder.add_linear(name, config, inputs, outputs)
            self._add_block_output(outputs, norm, norm_name, total_scale)

    def _add_block_output(
        self, outputs: FloatArray, norm: NormConfig | None, norm_name: str, total_scale: float
    ) -> None:
        self._builder.add_residual(
            outputs,
            self.hidden_states,
            self._model_config.hidden_size,
            norm=norm,
            norm_name=norm_name,
            source_scale=self._model_config.residual_scale,
            total_scale=total_scale,
        )
