"""A feed-forward block."""

from torch import Tensor

from specd.backends.cuda.kernels.linear import run_linear
from specd.backends.cuda.launch import Rows
from specd.backends.cuda.residual import ResidualStream
from specd.backends.cuda.weights.loader import WeightLoader
from specd.backends.native import array_names
from specd.models.config import MlpConfig


class MlpBlock:
    def __init__(self, config: MlpConfig, loader: WeightLoader) -> None:
        self.input_norm = loader.load_norm(config.input_norm, config.gate_up_proj.input_size)
        self._gate_up_proj = loader.load_matrix(array_names.GATE_UP, config.gate_up_proj, config.activation)
        self._down_proj = loader.load_matrix(array_names.DOWN, config.down_proj)

    def run(self, stream: ResidualStream) -> Tensor:
        return self.run_normalized(stream.normalize_values(self.input_norm), stream.rows)

    def run_normalized(self, inputs: Tensor, rows: Rows) -> Tensor:
        """Return the partials of the block's output, for `inputs` that are already normalized."""
        return run_linear(self._down_proj, rows, run_linear(self._gate_up_proj, rows, inputs))
