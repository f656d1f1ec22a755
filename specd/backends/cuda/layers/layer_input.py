"""The inputs that each layer has of its own, and the block that reads them."""

import math
from collections.abc import Iterator

from torch import Tensor

from specd.backends.cuda.device import allocate_tensor
from specd.backends.cuda.kernels.embedding import look_up_embeddings
from specd.backends.cuda.kernels.gating import apply_gates
from specd.backends.cuda.kernels.linear import run_linear
from specd.backends.cuda.kernels.norm import Update, normalize_rows
from specd.backends.cuda.residual import ResidualStream
from specd.backends.cuda.weights.loader import WeightLoader
from specd.backends.native import array_names
from specd.models.config import LayerEmbeddingConfig, LayerInputConfig


class LayerEmbeddings:
    def __init__(self, config: LayerEmbeddingConfig, loader: WeightLoader) -> None:
        self._config = config
        self._table = loader.load_table(config.table)
        self._projection = loader.load_matrix(array_names.LAYER_PROJECTION, config.projection)
        self._norm = loader.load_norm(config.norm, config.size)

    def iterate_inputs(self, stream: ResidualStream, token_ids: Tensor, top_token_ids: Tensor) -> Iterator[Tensor]:
        """Yield the inputs of each layer. `stream` must hold the embeddings when the first is requested."""
        rows = stream.rows
        projections = run_linear(self._projection, rows, stream.normalize_values(None))
        inputs = allocate_tensor(rows.capacity, self._table.shape[1])
        look_up_embeddings(rows, token_ids, self._table, self._config.embedding_scale, inputs, top_token_ids)
        size = self._config.size
        for layer_inputs, partials in zip(inputs.split(size, 1), projections.split(size, 2), strict=True):
            normalize_rows(rows, layer_inputs, update=Update(partials, self._norm, total_scale=math.sqrt(0.5)))
            yield layer_inputs


class LayerInputBlock:
    def __init__(self, config: LayerInputConfig, loader: WeightLoader) -> None:
        self.config = config
        self.output_norm = loader.load_norm(config.output_norm, config.gate_proj.input_size)
        self._gate_proj = loader.load_matrix(array_names.LAYER_INPUT_GATE, config.gate_proj)
        self._output_proj = loader.load_matrix(array_names.LAYER_INPUT_OUTPUT, config.output_proj)

    def run(self, stream: ResidualStream, layer_inputs: Tensor) -> Tensor:
        inputs = stream.normalize_values(None)
        gates = run_linear(self._gate_proj, stream.rows, inputs)
        gated_inputs = apply_gates(stream.rows, gates, layer_inputs, self.config.activation, inputs.dtype)
        return run_linear(self._output_proj, stream.rows, gated_inputs)
