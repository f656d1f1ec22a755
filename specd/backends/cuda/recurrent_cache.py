"""The states and the records of the gated delta nets on the device, and the description of a pass for their kernels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from specd.backends.cuda.capacity import MAX_ROWS
from specd.backends.cuda.device import allocate_tensor
from specd.backends.cuda.kernels.delta_net import SPAN_FIELD_COUNT, LayerStorage
from specd.backends.cuda.recurrence_layout import get_recurrence_layout, get_recurrent_capacity
from specd.backends.cuda.recurrence_steps import list_steps
from specd.backends.native.recurrent_cache import ZERO_STATE, RecurrentCache, SpanNodes
from specd.backends.protocol import Span
from specd.models.config import DeltaNetConfig


class CudaRecurrentCache(RecurrentCache):
    """A shared state is copied before the pass, so the kernel updates states in place, and each slot needs only one."""

    def __init__(self, nets: dict[int, DeltaNetConfig], slot_count: int, activation_dtype: torch.dtype) -> None:
        net = next(iter(nets.values()))
        layout = get_recurrence_layout(net)
        capacity = get_recurrent_capacity(net, slot_count)
        super().__init__(nets, slot_count, capacity)
        self._record_count = record_count = capacity.record_count
        self.states = allocate_tensor(capacity.state_count, len(nets), layout.state_size)
        self.inputs = allocate_tensor(len(nets), record_count, layout.input_size, dtype=activation_dtype)
        self.operands = allocate_tensor(MAX_ROWS + len(nets) * record_count, layout.operand_size)
        self.states[ZERO_STATE].zero_()
        self.inputs[:, 0].zero_()

        self._span_table_size = (SPAN_FIELD_COUNT * slot_count + 2) // 2 * 2  # kernels specialize on alignment
        max_step_count = (MAX_ROWS + slot_count) * (capacity.max_pending_tokens + 1)
        size = self._span_table_size + MAX_ROWS * len(net.convolution_taps) + max_step_count
        self._batch = allocate_tensor(size, dtype=torch.int64).zero_()

    def get_layer_storage(self, layer_index: int) -> LayerStorage:
        index = self.layer_indices.index(layer_index)
        return LayerStorage(
            spans=self._batch,
            row_records=self._batch[self._span_table_size :],
            slot_count=len(self._slots),
            states=self.states[:, index],
            inputs=self.inputs[index],
            operands=self.operands,
            operand_offset=index * self._record_count,
        )

    def begin_pass(self, spans: Sequence[Span]) -> None:
        for span in spans:
            slot = self._slots[span.slot]
            if span.get_commit_length() > slot.commit_length and self._state_pool.get_reference_count(slot.state) > 1:
                state = self._state_pool.allocate()
                self.states[state].copy_(self.states[slot.state])
                self._state_pool.release([slot.state])
                self._slots[span.slot] = replace(slot, state=state)
        super().begin_pass(spans)

    def write_batch(self, spans: Sequence[SpanNodes]) -> None:
        values = [0] * self._span_table_size
        for nodes in spans:
            for record, tap_records in zip(nodes.records[nodes.computed_count :], nodes.tap_records, strict=True):
                values += tap_records
                values[-1] = record
        span_table = [len(spans)]
        for nodes in spans:
            first_step = len(values)
            values += list_steps(nodes)
            span_table += nodes.destination_state, first_step, len(values)
        values[: len(span_table)] = span_table
        # CUDA stages a copy from pageable memory before the call returns.
        self._batch[: len(values)].copy_(torch.from_numpy(np.array(values, np.int64)), non_blocking=True)
