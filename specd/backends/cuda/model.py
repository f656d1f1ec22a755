"""A model's weights and caches on the device, and the launches of its forward pass."""

from collections.abc import Container
from itertools import repeat

import numpy as np
import torch
from numpy.typing import NDArray

from specd.backends.cuda.batch import Batch
from specd.backends.cuda.capacity import LOGITS_BUCKETS, MAX_ROWS, ROW_BUCKETS
from specd.backends.cuda.device import allocate_tensor
from specd.backends.cuda.kernels.attention import choose_tile_sizes
from specd.backends.cuda.kernels.embedding import look_up_embeddings
from specd.backends.cuda.kernels.kv_move import MOVE_GROUP_SIZE, move_tokens
from specd.backends.cuda.kernels.linear import run_linear
from specd.backends.cuda.kernels.norm import normalize_rows
from specd.backends.cuda.kv_cache import create_kv_caches, get_kv_layer
from specd.backends.cuda.layers.attention import AttentionBlock
from specd.backends.cuda.layers.decoder import DecoderLayer, Mixer
from specd.backends.cuda.layers.delta_net import DeltaNetBlock
from specd.backends.cuda.layers.layer_input import LayerEmbeddings
from specd.backends.cuda.logits.device_logits import DeviceLogits
from specd.backends.cuda.recurrent_cache import CudaRecurrentCache
from specd.backends.cuda.residual import ResidualStream
from specd.backends.cuda.weights.loader import WeightLoader
from specd.backends.native import array_names
from specd.backends.native.backend import SlotCache
from specd.backends.native.cache_shapes import find_delta_nets
from specd.backends.protocol import ModelSpec
from specd.models.config import AttentionConfig, DeltaNetConfig, ModelConfig
from specd.utils.progress import ProgressCallback


class CudaModel:
    """A pass is `run_layers` for the bucket of its rows, then `run_lm_head` for that of its rows of logits."""

    def __init__(
        self,
        config: ModelConfig,
        spec: ModelSpec,
        loader: WeightLoader,
        report_progress: ProgressCallback,
        column_token_ids: NDArray[np.int64] | None = None,
        bidirectional_layers: Container[int] = (),
    ) -> None:
        """The last two parameters are for a draft head."""
        self.config = config
        self.loader = loader
        self._spec = spec
        dtype = loader.activation_dtype
        self.kv_caches = create_kv_caches(config, spec, dtype)
        delta_nets = find_delta_nets(config)
        self._recurrent_cache = CudaRecurrentCache(delta_nets, spec.slot_count, dtype) if delta_nets else None
        self.caches: list[SlotCache] = [*self.kv_caches, *filter(None, [self._recurrent_cache])]
        attention_configs = [layer.mixer for layer in config.layers if isinstance(layer.mixer, AttentionConfig)]
        self.batch = Batch(spec, self.kv_caches, choose_tile_sizes(attention_configs, dtype))

        self.embeddings = loader.load_table(config.embeddings)
        self._layer_embeddings = LayerEmbeddings(config.layer_embeddings, loader) if config.layer_embeddings else None
        self.layers = []
        for layer_index, layer in enumerate(config.layers):
            report_progress("loading weights", layer_index / len(config.layers))
            mixer = self._load_mixer(layer_index, layer_index in bidirectional_layers)
            self.layers.append(DecoderLayer(layer, config, mixer, loader))
        self.final_norm = loader.load_norm(config.final_norm, config.hidden_size)
        self._lm_head = loader.load_matrix(array_names.LM_HEAD, config.lm_head)

        self.hidden_states = allocate_tensor(MAX_ROWS, config.hidden_size)
        self.taps = allocate_tensor(MAX_ROWS, len(spec.tapped_layers), config.hidden_size, dtype=torch.bfloat16)
        column_count = config.lm_head.output_sizes[0]
        self.logits = DeviceLogits(
            spec.vocabulary, column_count, config.logit_scale, config.logit_soft_cap, column_token_ids
        )

    def run_layers(self, capacity: int) -> None:
        """Compute `hidden_states` and `taps`, and extend the caches."""
        batch = self.batch.create_view(capacity)
        hidden_states = self.hidden_states[:capacity]
        token_ids, top_token_ids = batch.token_ids, self.logits.top_token_ids
        scale = self.config.embedding_scale
        look_up_embeddings(batch.rows, token_ids, self.embeddings, scale, hidden_states, top_token_ids)
        stream = ResidualStream(batch.rows, hidden_states, self.loader.activation_dtype)
        embeddings = self._layer_embeddings
        all_inputs = embeddings.iterate_inputs(stream, token_ids, top_token_ids) if embeddings else repeat(None)
        for layer_index, (layer, layer_inputs) in enumerate(zip(self.layers, all_inputs, strict=False)):
            mixer_output = layer.mixer.run(stream, batch)
            # Copying before the mixer would change the kernel that its norm uses.
            self._copy_taps(stream, layer_index)
            layer.finish_layer(stream, mixer_output, layer_inputs)
        stream.flush_values()
        self._copy_taps(stream, len(self.layers))

    def run_lm_head(self, capacity: int) -> None:
        """Compute `logits`, and their top tokens."""
        rows = self.batch.get_logits_rows(capacity)
        inputs = allocate_tensor(capacity, self.config.hidden_size, dtype=self.loader.activation_dtype)
        normalize_rows(rows, self.hidden_states, self.final_norm, inputs, row_indices=self.batch.logits_indices)
        run_linear(self._lm_head, rows, inputs, self.logits.values[:, :capacity])
        self.logits.launch_kernels(rows)

    def launch_all_kernels(self) -> None:
        """Launch each kernel that a pass can need, so that `compile_only` finds them."""
        for capacity in ROW_BUCKETS:
            self.run_layers(capacity)
        for capacity in LOGITS_BUCKETS:
            self.run_lm_head(capacity)
        for cache in self.kv_caches:
            move_tokens(cache.pages, [-1, -1] * MOVE_GROUP_SIZE)

    def _copy_taps(self, stream: ResidualStream, layer_index: int) -> None:
        for tap_index, tapped_layer in enumerate(self._spec.tapped_layers):
            if tapped_layer == layer_index:
                normalize_rows(stream.rows, stream.flush_values(), outputs=self.taps[:, tap_index])

    def _load_mixer(self, layer_index: int, is_bidirectional: bool) -> Mixer:
        config = self.config.layers[layer_index].mixer
        if isinstance(config, DeltaNetConfig):
            assert self._recurrent_cache
            return DeltaNetBlock(config, self.loader, self._recurrent_cache, layer_index)
        kv_layer_index = layer_index if config.kv_source_layer is None else config.kv_source_layer
        kv_layer = get_kv_layer(self.kv_caches, kv_layer_index)
        return AttentionBlock(config, self.loader, kv_layer, self._spec.max_context, is_bidirectional)
