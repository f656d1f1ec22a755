"""Packs selection queries into records, and launches the sampling kernels on them."""

import struct
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from specd.backends.cuda.capacity import ROW_BUCKETS, get_bucket
from specd.backends.cuda.device import allocate_tensor
from specd.backends.cuda.graphs import GraphSet
from specd.backends.cuda.kernels.query_scores import CANDIDATE_COUNT, WEIGHT_GROUPS, QueryBuffers, score_queries
from specd.backends.cuda.kernels.token_selection import select_tokens
from specd.backends.cuda.kernels.top_logits import LogitsBuffers
from specd.backends.cuda.logits.columns import MASKED, ColumnMap
from specd.backends.cuda.logits.layout import GROUP_SIZE, MAX_QUERIES
from specd.backends.cuda.logits.transfers import upload_words
from specd.backends.selection import MIN_TEMPERATURE, Adjustments, Distribution, SelectionQuery

MAX_MASK_WORDS = 1 << 16
_DISTRIBUTION_FIELDS = struct.Struct("Qddffi")  # from SEED to TOP_K
_ROW_FIELDS = struct.Struct("9i")  # from POSITION on
_RECORD_BYTES = _DISTRIBUTION_FIELDS.size + _ROW_FIELDS.size


class QueryLauncher:
    def __init__(self, logits: LogitsBuffers, columns: ColumnMap) -> None:
        max_rows, group_count = logits.group_maxima.shape
        column_count = len(columns.token_ids)
        self._capacity = capacity = min(MAX_QUERIES, get_bucket(max_rows))
        self._logits = logits
        self._column_maps = [columns, columns]  # the model's, and that of `_mapped_ids`
        self._mapped_ids: NDArray[np.int64] | None = None
        self._token_tables = allocate_tensor(2, column_count, dtype=torch.int32).copy_(logits.token_ids)
        # Any one query fits: two lists of adjustments, and a mask.
        self._max_bytes = (1 + capacity) * _RECORD_BYTES + 4 * (6 * column_count + MAX_MASK_WORDS)
        self._buffers = QueryBuffers(
            records=allocate_tensor(self._max_bytes // 4, dtype=torch.int32).zero_(),
            logits=allocate_tensor(capacity, group_count * GROUP_SIZE),
            noise=allocate_tensor(capacity, group_count * GROUP_SIZE),
            group_maxima=allocate_tensor(capacity, group_count),
            group_weights=allocate_tensor(capacity, group_count),
            group_scores=allocate_tensor(capacity, group_count),
            group_best_keys=allocate_tensor(capacity, group_count, dtype=torch.int64),
            candidate_keys=allocate_tensor(capacity, CANDIDATE_COUNT.value, dtype=torch.int64),
            candidate_weights=allocate_tensor(capacity, -(-group_count // WEIGHT_GROUPS), CANDIDATE_COUNT.value),
            group_lists=allocate_tensor(capacity, group_count, dtype=torch.int32),
        )
        capacities = [bucket for bucket in ROW_BUCKETS if bucket <= capacity]
        self._graphs = GraphSet().capture_buckets(self.launch_kernels, capacities)

    def launch_kernels(self, capacity: int) -> None:
        score_queries(capacity, self._buffers, self._logits.values, self._token_tables)
        select_tokens(capacity, self._buffers, self._logits, self._token_tables)

    def enqueue_queries(self, queries: Iterable[tuple[int, SelectionQuery]]) -> None:
        """Enqueue the kernels for pairs of row and query: once, unless they exceed the capacity of the buffers."""
        batch = _RecordBatch(self._capacity, self._max_bytes)
        for row, query in queries:
            table = 0 if query.mapped_ids is None else self._load_mapped_ids(query.mapped_ids)
            if not batch.try_add_query(row, query, table, self._column_maps[table]):
                self._enqueue_batch(batch)
                batch = _RecordBatch(self._capacity, self._max_bytes)
                is_added = batch.try_add_query(row, query, table, self._column_maps[table])
                assert is_added
        self._enqueue_batch(batch)

    def _enqueue_batch(self, batch: "_RecordBatch") -> None:
        words = batch.get_words()
        upload_words(words, self._buffers.records[: len(words)])
        self._graphs[get_bucket(batch.query_count)]()

    def _load_mapped_ids(self, mapped_ids: NDArray[np.int64]) -> int:
        """Return the index of the token table for `mapped_ids`. A process has only one such map."""
        if mapped_ids is not self._mapped_ids:
            token_ids = self._column_maps[0].token_ids
            table = np.where(token_ids == MASKED, MASKED, mapped_ids[token_ids]).astype(np.int32)
            self._column_maps[1] = ColumnMap(table, int(table.max()) + 1)
            self._mapped_ids = mapped_ids
            upload_words(table, self._token_tables[1])
        return 1


class _RecordBatch:
    """The contents of `QueryBuffers.records`: the records, and then the adjustments and masks that they refer to."""

    def __init__(self, capacity: int, max_bytes: int) -> None:
        self.query_count = 0
        self._max_bytes = max_bytes
        self._capacity = capacity
        self._data = bytearray((1 + capacity) * _RECORD_BYTES)
        # Those of the previous query, each with its packed form.
        self._distribution: tuple[Distribution | None, bytes] = (None, b"")
        self._shared: tuple[Adjustments | None, tuple[int, int]] = (None, (0, 0))

    def try_add_query(self, row: int, query: SelectionQuery, table: int, columns: ColumnMap) -> bool:
        """Add `query`, or return False if the batch is full."""
        if self.query_count == self._capacity:
            return False
        distribution, position, shared_adjustments, row_adjustments, allowed_mask, _ = query
        if distribution is not self._distribution[0]:
            self._distribution = distribution, _pack_distribution(distribution, len(columns.token_ids))
        if shared_adjustments is not self._shared[0]:
            self._shared = shared_adjustments, self._append_adjustments(shared_adjustments, columns)
        row_fields = self._append_adjustments(row_adjustments, columns)
        mask_offset = 0 if allowed_mask is None else self._append_mask(allowed_mask, columns.vocab_size)
        if len(self._data) > self._max_bytes:
            del self._data[self._max_bytes :]
            return False
        self.query_count += 1
        start = self.query_count * _RECORD_BYTES
        fields = _ROW_FIELDS.pack(position, row, table, mask_offset, *self._shared[1], *row_fields, 0)
        self._data[start : start + _RECORD_BYTES] = self._distribution[1] + fields
        return True

    def get_words(self) -> NDArray[np.int32]:
        words = np.frombuffer(self._data, np.int32)
        words[0] = self.query_count
        return words

    def _append_adjustments(self, adjustments: Adjustments | None, columns: ColumnMap) -> tuple[int, int]:
        """Return the offset and the number of the entries."""
        if adjustments is None:
            return 0, 0
        offset = len(self._data) // 4
        entry_columns = columns.get_columns(adjustments.token_ids)
        has_column = entry_columns != MASKED
        for values in (entry_columns, adjustments.factors, adjustments.offsets):
            self._data += values[has_column].tobytes()
        return offset, (len(self._data) // 4 - offset) // 3

    def _append_mask(self, allowed_mask: NDArray[np.bool_], vocab_size: int) -> int:
        offset = len(self._data) // 4
        bits = np.packbits(allowed_mask[:vocab_size], bitorder="little").tobytes()
        self._data += bits.ljust(4 * -(-vocab_size // 32), b"\0")
        return offset


def _pack_distribution(distribution: Distribution, column_count: int) -> bytes:
    temperature, top_k, top_p, _, seed = distribution
    if not temperature:
        return _DISTRIBUTION_FIELDS.pack(0, 0.0, 1.0, 1.0, -np.inf, 0)
    inverse_temperature = 1 / max(temperature, MIN_TEMPERATURE)
    top_k = top_k if 0 < top_k < column_count else 0
    return _DISTRIBUTION_FIELDS.pack(seed, temperature, top_p, inverse_temperature, distribution.min_p_offset, top_k)
