"""A gated delta net."""

import torch
from torch import Tensor

from specd.backends.cuda.kernels.delta_net import DeltaNetVectors, run_delta_net
from specd.backends.cuda.kernels.linear import run_linear
from specd.backends.cuda.recurrent_cache import CudaRecurrentCache
from specd.backends.cuda.residual import ResidualStream
from specd.backends.cuda.weights.loader import WeightLoader
from specd.backends.native import array_names
from specd.models.config import DeltaNetConfig


class DeltaNetBlock:
    def __init__(
        self, config: DeltaNetConfig, loader: WeightLoader, cache: CudaRecurrentCache, layer_index: int
    ) -> None:
        self.config = config
        self._input_norm = loader.load_norm(config.input_norm, config.input_proj.input_size)
        self.input_proj = loader.load_matrix(array_names.QKV, config.input_proj)
        self.gate_proj = loader.load_matrix(array_names.DELTA_GATES, config.gate_proj)
        self._output_proj = loader.load_matrix(array_names.MIXER_OUTPUT, config.output_proj)
        head_norm = loader.load_norm(config.head_norm, config.value_dim)
        assert head_norm
        self.vectors = DeltaNetVectors(
            taps=torch.stack([loader.load_vector(tap) for tap in config.convolution_taps]),
            decay_rates=loader.load_vector(config.decay_rates),
            decay_biases=loader.load_vector(config.decay_biases),
            head_norm=head_norm,
        )
        self._storage = cache.get_layer_storage(layer_index)

    def run(self, stream: ResidualStream, batch: object = None) -> Tensor:
        """Return the partials of the block's output. The cache describes the spans, so `batch` is not read."""
        rows = stream.rows
        inputs = stream.normalize_values(self._input_norm)
        projections = run_linear(self.input_proj, rows, inputs)
        gates = run_linear(self.gate_proj, rows, inputs)
        outputs = run_delta_net(self.config, self.vectors, self._storage, rows, projections, gates)
        return run_linear(self._output_proj, rows, outputs)
