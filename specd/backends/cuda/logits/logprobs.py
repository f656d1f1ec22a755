"""The log-probabilities that a row's top tokens do not determine."""

import math

import numpy as np
import torch

from specd.backends.cuda.device import allocate_tensor
from specd.backends.cuda.kernels.top_logits import LOGPROB_WORDS, MAX_TOP_LOGPROBS, LogitsBuffers, compute_logprobs
from specd.backends.cuda.logits.columns import MASKED, ColumnMap
from specd.backends.cuda.logits.transfers import Download, upload_words
from specd.backends.protocol import MIN_LOGPROB, TokenLogprobs


class LogprobTable:
    """The results of one round trip: for each row in `token_ids`, that token's rank and logprob, and the top tokens."""

    def __init__(self, buffers: LogitsBuffers, columns: ColumnMap, token_ids: dict[int, int], top_count: int) -> None:
        self.token_ids = token_ids
        self.top_count = top_count
        self._indices = {row: index for index, row in enumerate(token_ids)}
        ids = np.array([*token_ids.values()], np.intp)
        token_columns = columns.get_columns(ids)
        token_columns = np.where(token_columns == MASKED, ids, token_columns)  # a masked token has a column of -inf
        assert token_columns.max() < len(columns.token_ids) and top_count <= MAX_TOP_LOGPROBS
        requests = allocate_tensor(len(ids), 3, dtype=torch.int32)
        upload_words(np.stack([np.array([*token_ids]), token_columns, np.full(len(ids), top_count)], 1), requests)
        outputs = allocate_tensor(len(ids), LOGPROB_WORDS, dtype=torch.int32)
        compute_logprobs(buffers, requests, outputs)
        self._outputs = Download(outputs)
        self._outputs.wait()

    def get_entry(self, row: int, top_count: int) -> TokenLogprobs:
        index, outputs = self._indices[row], self._outputs
        top_logprobs = outputs.read_pairs(index, 2, 2 + MAX_TOP_LOGPROBS, top_count, -math.inf)
        return make_token_logprobs(outputs.floats.item(index, 1), outputs.integers.item(index, 0), top_logprobs)


def make_token_logprobs(logprob: float, rank: int, top_logprobs: list[tuple[int, float]]) -> TokenLogprobs:
    top_pairs = tuple((token_id, max(value, MIN_LOGPROB)) for token_id, value in top_logprobs)
    return TokenLogprobs(max(logprob, MIN_LOGPROB), rank, top_pairs)
