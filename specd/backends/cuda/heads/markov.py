"""DSpark's Markov term: the bias of a token on a row of the last pass's logits."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from specd.backends.cuda.device import allocate_tensor
from specd.backends.cuda.kernels.embedding import look_up_embeddings
from specd.backends.cuda.kernels.linear import run_linear
from specd.backends.cuda.kernels.row_copy import copy_rows
from specd.backends.cuda.launch import Rows
from specd.backends.cuda.logits.device_logits import DeviceLogits
from specd.backends.cuda.weights.loader import WeightLoader
from specd.backends.native import array_names
from specd.backends.protocol import ModelSpec
from specd.models.heads.config import MarkovConfig

MAX_MARKOV_ROWS = 32


class MarkovTerm:
    """Its `logits` are separate from `base_logits`, which stay valid."""

    def __init__(
        self,
        config: MarkovConfig,
        loader: WeightLoader,
        base_logits: DeviceLogits,
        spec: ModelSpec,
        column_token_ids: NDArray[np.int64] | None,
    ) -> None:
        self._embeddings = loader.load_table(config.embeddings)
        self._projection = loader.load_matrix(array_names.MARKOV_PROJECTION, config.projection)
        self._base_values = base_logits.values
        column_count = base_logits.values.shape[2]
        self.logits = DeviceLogits(spec.vocabulary, column_count, 1.0, None, column_token_ids, MAX_MARKOV_ROWS)
        self._inputs = allocate_tensor(3, MAX_MARKOV_ROWS, dtype=torch.int32).zero_()  # row count, rows, token ids

    def upload_inputs(self, rows: Sequence[int], token_ids: Sequence[int]) -> None:
        assert 0 < len(rows) == len(token_ids) <= MAX_MARKOV_ROWS
        assert min(token_ids) >= 0 and max(token_ids) < len(self._embeddings)
        inputs = np.full(self._inputs.shape, len(rows), np.int32)
        inputs[1:, : len(rows)] = rows, token_ids
        self._inputs.copy_(torch.from_numpy(inputs), non_blocking=True)

    def run_kernels(self, capacity: int) -> None:
        counts, base_rows, token_ids = self._inputs
        rows = Rows(capacity, counts[:1])
        embeddings = allocate_tensor(capacity, self._embeddings.shape[1], dtype=self._projection.activation_dtype)
        look_up_embeddings(rows, token_ids, self._embeddings, 1.0, embeddings)
        biases = run_linear(self._projection, rows, embeddings)
        copy_rows(rows, self._base_values, self.logits.values[0], source_rows=base_rows, addends=biases)
        self.logits.launch_kernels(rows)
