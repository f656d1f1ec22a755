"""An attention block."""

import torch
from torch import Tensor

from specd.backends.cuda.batch import BatchView
from specd.backends.cuda.device import get_device
from specd.backends.cuda.kernels.attention import compute_attention
from specd.backends.cuda.kernels.linear import run_linear
from specd.backends.cuda.kernels.rope import HeadNorms, compute_rotations, prepare_heads
from specd.backends.cuda.kv_cache import KVLayer
from specd.backends.cuda.residual import ResidualStream
from specd.backends.cuda.weights.loader import WeightLoader
from specd.backends.native import array_names
from specd.models.config import AttentionConfig


class AttentionBlock:
    def __init__(
        self,
        config: AttentionConfig,
        loader: WeightLoader,
        kv_layer: KVLayer,
        max_context: int,
        is_bidirectional: bool = False,
    ) -> None:
        self.config = config
        self.kv_layer = kv_layer
        self.is_bidirectional = is_bidirectional
        self.input_norm = loader.load_norm(config.input_norm, config.qkv_proj.input_size)
        self.head_norms = _load_head_norms(config, loader)
        self.sinks = loader.load_vector(config.sinks) if config.sinks else None
        frequencies = config.rope.get_frequencies(max_context) if config.rope else ()
        self.frequencies = torch.tensor(frequencies, dtype=torch.float32, device=get_device().torch_device)
        self._qkv_proj = loader.load_matrix(array_names.QKV, config.qkv_proj)
        self._output_proj = loader.load_matrix(array_names.MIXER_OUTPUT, config.output_proj)

    def run(self, stream: ResidualStream, batch: BatchView) -> Tensor:
        return self.run_normalized(stream.normalize_values(self.input_norm), batch)

    def run_normalized(self, inputs: Tensor, batch: BatchView) -> Tensor:
        """Return the partials of the block's output, for `inputs` that are already normalized."""
        projections = run_linear(self._qkv_proj, batch.rows, inputs)
        return run_linear(self._output_proj, batch.rows, self.attend_projections(projections, batch))

    def attend_projections(self, projections: Tensor, batch: BatchView) -> Tensor:
        """Return the input of the output projection, and store the keys and values of `projections`."""
        config = self.config
        if config.rope and config.rope not in batch.shared_tensors:
            rotations = compute_rotations(batch, self.frequencies, config.rope.attention_factor)
            batch.shared_tensors[config.rope] = rotations
        queries = prepare_heads(
            batch, config, projections, self.head_norms, batch.shared_tensors.get(config.rope), self.kv_layer
        )
        gates = projections[:, :, -config.qkv_proj.output_sizes[-1] :] if config.has_output_gate else None
        return compute_attention(batch, config, queries, self.kv_layer, self.sinks, gates, self.is_bidirectional)


def _load_head_norms(config: AttentionConfig, loader: WeightLoader) -> HeadNorms | None:
    configs = config.query_norm, config.key_norm, config.value_norm
    if not any(configs):
        return None
    ones = torch.ones(config.head_dim, device=get_device().torch_device)
    gains, epsilons = zip(*(loader.load_norm(norm, config.head_dim) or (ones, -1.0) for norm in configs), strict=True)
    return HeadNorms(torch.stack(gains), ones.new_tensor(epsilons))
