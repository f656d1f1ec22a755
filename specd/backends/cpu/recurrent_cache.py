"""The storage of the gated delta nets' states and records, and the spans of a pass as their kernels read them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specd.backends.cpu.buffers import allocate_zeros
from specd.backends.cpu.capacity import MAX_PENDING_TOKENS, MAX_ROWS, MAX_UNCOMMITTED_TOKENS, get_recurrence_layout
from specd.backends.jit.declarations import IntPointer
from specd.backends.native.recurrent_cache import RecurrentCache, RecurrentCapacity, SpanNodes
from specd.models.config import DeltaNetConfig

# Columns of `RecurrenceBatch.spans`, as in `SpanNodes`.
SOURCE_STATE, DESTINATION_STATE, NODE_COUNT, COMPUTED_COUNT, COMMIT_COUNT, FIRST_ROW, SPAN_COLUMN_COUNT = range(7)


class RecurrenceBatch(NamedTuple):
    spans: IntPointer  # [span, SPAN_COLUMN_COUNT]
    node_records: IntPointer  # [span, MAX_UNCOMMITTED_TOKENS]
    node_parents: IntPointer  # [span, MAX_UNCOMMITTED_TOKENS]
    row_records: IntPointer  # [row]; the record that a row writes
    tap_records: IntPointer  # [row, tap]


class CpuRecurrentCache(RecurrentCache):
    """The pools hold the most that all slots can need, since only the memory that is written is committed."""

    def __init__(self, nets: dict[int, DeltaNetConfig], slot_count: int) -> None:
        net = next(iter(nets.values()))
        tap_count = len(net.convolution_taps)
        state_count = 1 + slot_count + min(slot_count, MAX_ROWS)
        record_count = 1 + slot_count * (tap_count - 1 + MAX_PENDING_TOKENS) + MAX_ROWS
        super().__init__(nets, slot_count, RecurrentCapacity(state_count, record_count, MAX_ROWS, MAX_PENDING_TOKENS))
        self.layout = get_recurrence_layout(net)
        self.states = allocate_zeros(state_count, len(nets), self.layout.state_size)
        self.records = allocate_zeros(record_count, len(nets), self.layout.record_size)
        self.batch = RecurrenceBatch(
            spans=np.zeros((MAX_ROWS, SPAN_COLUMN_COUNT), np.int64),
            node_records=np.zeros((MAX_ROWS, MAX_UNCOMMITTED_TOKENS), np.int64),
            node_parents=np.zeros((MAX_ROWS, MAX_UNCOMMITTED_TOKENS), np.int64),
            row_records=np.zeros(MAX_ROWS, np.int64),
            tap_records=np.zeros((MAX_ROWS, tap_count), np.int64),
        )

    def write_batch(self, spans: Sequence[SpanNodes]) -> None:
        for span_index, nodes in enumerate(spans):
            node_count = len(nodes.records)
            rows = slice(nodes.first_row, nodes.first_row + len(nodes.tap_records))
            self.batch.spans[span_index] = (
                nodes.source_state, nodes.destination_state, node_count,
                nodes.computed_count, nodes.commit_count, nodes.first_row,
            )  # fmt: skip
            self.batch.node_records[span_index, :node_count] = nodes.records
            self.batch.node_parents[span_index, :node_count] = nodes.parents
            self.batch.row_records[rows] = nodes.records[nodes.computed_count :]
            if nodes.tap_records:
                self.batch.tap_records[rows] = nodes.tap_records
