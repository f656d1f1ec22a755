"""The launches of a draft head's forward pass. Every row runs through whole layers, even if only its KV is needed."""

import numpy as np
from torch import Tensor

from specd.backends.cuda.batch import BatchView
from specd.backends.cuda.capacity import MAX_LOGITS_ROWS, ROW_BUCKETS
from specd.backends.cuda.device import allocate_tensor
from specd.backends.cuda.heads.input_states import InputStates
from specd.backends.cuda.heads.markov import MAX_MARKOV_ROWS, MarkovTerm
from specd.backends.cuda.kernels.embedding import look_up_embeddings
from specd.backends.cuda.kernels.linear import run_linear
from specd.backends.cuda.kernels.row_copy import copy_rows
from specd.backends.cuda.layers.attention import AttentionBlock
from specd.backends.cuda.layers.decoder import DecoderLayer
from specd.backends.cuda.model import CudaModel
from specd.backends.cuda.residual import ResidualStream
from specd.backends.cuda.weights.loader import WeightLoader
from specd.backends.native import array_names
from specd.backends.protocol import ModelSpec
from specd.models.heads.config import HeadConfig
from specd.utils.progress import ProgressCallback


class HeadModel(CudaModel):
    """A pass uploads `input_states` and runs their projection, and then continues as any model's."""

    markov_term: MarkovTerm | None = None

    def __init__(
        self, head: HeadConfig, spec: ModelSpec, loader: WeightLoader, report_progress: ProgressCallback
    ) -> None:
        self._column_token_ids = None
        if head.token_offsets:
            offsets = loader.load_vector(head.token_offsets).cpu().numpy().astype(np.int64)
            self._column_token_ids = np.arange(len(offsets)) + offsets
        bidirectional_layers = head.block.bidirectional_layers if head.block else ()
        super().__init__(head.decoder, spec, loader, report_progress, self._column_token_ids, bidirectional_layers)
        self.input_states = InputStates(head, loader)

    def launch_all_kernels(self) -> None:
        super().launch_all_kernels()
        for capacity in ROW_BUCKETS:
            self.input_states.run_projection(capacity)

    def _embed_tokens(self, batch: BatchView, outputs: Tensor) -> Tensor:
        look_up_embeddings(batch.rows, batch.token_ids, self.embeddings, self.config.embedding_scale, outputs)
        return outputs


class AutoregressiveModel(HeadModel):
    """Its `output_states` has a row for each row of logits."""

    def __init__(
        self, head: HeadConfig, spec: ModelSpec, loader: WeightLoader, report_progress: ProgressCallback
    ) -> None:
        super().__init__(head, spec, loader, report_progress)
        config, size = head.autoregressive, self.config.hidden_size
        assert config
        self._embedding_norm = loader.load_norm(config.embedding_norm, size)
        self._state_norm = loader.load_norm(config.state_norm, size)
        self._fusion = config.fusion and loader.load_matrix(array_names.FUSION, config.fusion)
        self._residual_norm = self._state_norm if config.normalizes_residual else None
        self._output_norm = self.final_norm if config.normalizes_output else None
        self.output_states = allocate_tensor(MAX_LOGITS_ROWS, size)

    def run_layers(self, capacity: int) -> None:
        batch = self.batch.create_view(capacity)
        rows, size, dtype = batch.rows, self.config.hidden_size, self.loader.activation_dtype
        states, source_rows = self.input_states.values, self.input_states.source_rows
        pairs = allocate_tensor(capacity, 2 * size, dtype=dtype)
        embeddings = self._embed_tokens(batch, allocate_tensor(capacity, size))
        copy_rows(rows, embeddings[None], pairs[:, :size], self._embedding_norm)
        copy_rows(rows, states, pairs[:, size:], self._state_norm, source_rows)

        (layer,) = self.layers
        hidden_states = self.hidden_states[:capacity]
        stream = ResidualStream(rows, hidden_states, dtype)
        if self._fusion:
            copy_rows(rows, run_linear(self._fusion, rows, pairs), hidden_states)
            mixer_output = layer.mixer.run(stream, batch)
        else:
            copy_rows(rows, states, hidden_states, self._residual_norm, source_rows)
            mixer_output = _get_attention(layer).run_normalized(pairs, batch)
        layer.finish_layer(stream, mixer_output)
        stream.flush_values()

    def run_lm_head(self, capacity: int) -> None:
        rows = self.batch.get_logits_rows(capacity)
        copy_rows(rows, self.hidden_states[None], self.output_states, self._output_norm, self.batch.logits_indices)
        super().run_lm_head(capacity)


class BlockModel(HeadModel):
    def __init__(
        self, head: HeadConfig, spec: ModelSpec, loader: WeightLoader, report_progress: ProgressCallback
    ) -> None:
        super().__init__(head, spec, loader, report_progress)
        if head.block and head.block.markov:
            self.markov_term = MarkovTerm(head.block.markov, loader, self.logits, spec, self._column_token_ids)

    def run_layers(self, capacity: int) -> None:
        batch = self.batch.create_view(capacity)
        hidden_states = self._embed_tokens(batch, self.hidden_states[:capacity])
        stream = ResidualStream(batch.rows, hidden_states, self.loader.activation_dtype)
        for layer in self.layers:
            attention = _get_attention(layer)
            inputs = stream.normalize_values(attention.input_norm)
            # A context row's keys and values come from its state, so its own row of the stream is never used.
            copy_rows(batch.rows, self.input_states.values, inputs, source_rows=self.input_states.source_rows)
            layer.finish_layer(stream, attention.run_normalized(inputs, batch))
        stream.flush_values()

    def launch_all_kernels(self) -> None:
        super().launch_all_kernels()
        if self.markov_term:
            self.markov_term.run_kernels(MAX_MARKOV_ROWS)


def _get_attention(layer: DecoderLayer) -> AttentionBlock:
    assert isinstance(layer.mixer, AttentionBlock)
    return layer.mixer
