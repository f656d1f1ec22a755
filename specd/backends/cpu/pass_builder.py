"""Collects the phases of a forward pass and owns their buffers. It has the steps that all layer types share."""

import itertools
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specd.backends.cpu import linear, residual, row_copy, top_k
from specd.backends.cpu.batch import ROW_COUNT, BatchMetadata, allocate_batch
from specd.backends.cpu.buffers import FloatArray, allocate_rows, allocate_zeros, get_row_stride
from specd.backends.cpu.capacity import MAX_ROWS, pad_size
from specd.backends.cpu.compiler import NULL
from specd.backends.cpu.formats.registry import get_weight_format
from specd.backends.cpu.isa import CACHE_LINE_BYTES, PANEL_WIDTH
from specd.backends.cpu.phase_list import PhaseList
from specd.backends.cpu.thread_pool import KernelPhase
from specd.backends.cpu.weights import PackedWeights
from specd.backends.native import array_names
from specd.backends.protocol import NUM_TOP_TOKENS
from specd.models.config import SILU, ActivationConfig, LinearConfig, NormConfig

CalibrationSums = dict[str, FloatArray]  # by matrix name: the sum of the squares of each input, of shape [depth]

MIN_CLAIM_BYTES = 64 << 10  # of weights; a shorter read ends before prefetching takes effect


@dataclass(frozen=True, slots=True)
class LinearInput:
    """The input of a matrix: `values`, with at most one of a norm and gates."""

    values: FloatArray
    norm: NormConfig | None = None
    gates: FloatArray | None = None
    activation: ActivationConfig | None = None  # of the gates; by default, a sigmoid

    @property
    def operation(self) -> int:
        if self.gates is not None:
            return linear.GATED_UNIT if self.activation else linear.SIGMOID_GATE
        return linear.RMS_NORM if self.norm else linear.IDENTITY


@dataclass(frozen=True, slots=True)
class LinearRows:
    """The rows that a matrix multiplies. There are `batch.counts[count_index] * rows_per_token`."""

    count_index: int
    rows_per_token: int
    source_rows: NDArray[np.int64]  # for each, the row of the input
    groups: linear.RowGroups


class PassBuilder:
    def __init__(
        self,
        weights: PackedWeights,
        batch: BatchMetadata,
        thread_count: int,
        calibration_sums: CalibrationSums | None,
        phase_list: PhaseList | None = None,
    ) -> None:
        """If `calibration_sums` is given, each pass adds to it."""
        self.weights = weights
        self.batch = batch
        self.thread_count = thread_count
        self.phase_list = phase_list or PhaseList()
        self.required_phase_count = 0  # a pass without logits runs only this many first phases
        self._first_count_index = self.phase_list.add_counts(batch.counts)
        self._calibration_sums = calibration_sums
        self._buffers: dict[tuple[object, ...], FloatArray] = {}
        self._all_rows = self.select_rows(ROW_COUNT, np.arange(MAX_ROWS))

    def fork(self) -> "PassBuilder":
        """Return a builder that adds to the same list of phases, but has its own batch and buffers."""
        return PassBuilder(self.weights, allocate_batch(), self.thread_count, self._calibration_sums, self.phase_list)

    def add_phase(self, phase: KernelPhase, count_index: int, multiplier: int = 1, max_count: int = MAX_ROWS) -> None:
        """Add a phase with `multiplier * min(batch.counts[count_index], max_count)` work items."""
        self.phase_list.append(phase, self._first_count_index + count_index, multiplier, max_count)

    def require_phases(self) -> None:
        """Record that a pass without logits also needs the phases so far, as the last one writes a cache or a tap."""
        self.required_phase_count = len(self.phase_list.phases)

    def get_buffer(self, name: object, size: int, row_count: int = MAX_ROWS) -> FloatArray:
        """Return [row_count, padded size], which all layers share.

        Each size has its own buffer, so that the padding stays zero. Otherwise it would affect quantized inputs.
        """
        key = (name, size, row_count)
        if key not in self._buffers:
            self._buffers[key] = allocate_rows(row_count, pad_size(size))
        return self._buffers[key]

    def get_scratch(self, size: int) -> FloatArray:
        """Return [thread, padded size], whose content lasts for one work item."""
        return self.get_buffer("scratch", size, self.thread_count)

    def get_output_parts(self, name: str, config: LinearConfig, row_count: int = MAX_ROWS) -> list[FloatArray]:
        """Return a buffer for the output of `config`, as a view from the start of each fused module's columns."""
        widths = [pad_size(size) for size in config.output_sizes]
        buffer = self.get_buffer(name, sum(widths), row_count)
        return [buffer[:, sum(widths[:index]) :] for index in range(len(widths))]

    def get_vector(self, name: str, size: int, default: float = 1.0) -> NDArray[Any]:
        """Return the packed vector `name`, or `size` times `default` if the model has none."""
        vector = self.weights.find_bytes(name)
        return np.full(size, default, np.float32) if vector is None else vector.view(np.float32)

    def select_rows(self, count_index: int, source_rows: NDArray[np.int64]) -> LinearRows:
        """Return the first `batch.counts[count_index]` of `source_rows`, for a matrix without experts."""
        return LinearRows(count_index, 1, source_rows, linear.make_single_group(self.batch.counts[count_index:]))

    def add_linear(
        self,
        name: str,
        config: LinearConfig,
        inputs: LinearInput,
        destination: FloatArray,
        rows: LinearRows | None = None,
        add_to_outputs: bool = False,
    ) -> None:
        """Add the phases that multiply `inputs` by the matrix `name`, and write or add that to `destination`."""
        rows = rows or self._all_rows
        module_count = len(config.weights)
        starts = [index for index in range(module_count) if array_names.get_part_name(name, index) in self.weights]
        for start, end in itertools.pairwise([*starts, module_count]):
            part_name = array_names.get_part_name(name, start)
            outputs = destination[:, sum(map(pad_size, config.output_sizes[:start])) :]
            encoded_inputs = self._add_encoding(name, part_name, config.input_size, inputs, rows)
            part = config.select_modules(start, end)
            self._add_multiplication(part_name, part, encoded_inputs, outputs, rows, add_to_outputs)

    def add_residual(
        self,
        source: FloatArray,
        destination: FloatArray,
        size: int,
        *,
        norm: NormConfig | None = None,
        norm_name: str = "",
        gates: FloatArray | None = None,
        source_scale: float = 1.0,
        total_scale: float = 1.0,
    ) -> None:
        """Add a phase that `ResidualArgs` describes."""
        args = residual.ResidualArgs(
            source=source,
            source_stride=get_row_stride(source),
            destination=destination,
            destination_stride=get_row_stride(destination),
            is_in_place=source is destination,
            size=size,
            norm_size=(norm.weight.shape[0] if norm.weight else size) if norm else 0,
            norm_weight=self.get_vector(norm_name, size) if norm else NULL,
            norm_epsilon=norm.epsilon if norm else 0.0,
            gates=NULL if gates is None else gates,
            gate_stride=0 if gates is None else get_row_stride(gates),
            source_scale=source_scale,
            total_scale=total_scale,
        )
        self.add_phase(KernelPhase(residual.get_residual_kernel(), args), ROW_COUNT)

    def add_row_copy(
        self,
        source: FloatArray,
        destination: FloatArray,
        size: int,
        norm: NormConfig | None = None,
        norm_name: str = "",
        *,
        source_rows: NDArray[np.int64] | None = None,
        destination_rows: NDArray[np.int64] | None = None,
    ) -> None:
        """Add a phase that `RowCopyArgs` describes. By default, the rows are in order."""
        args = row_copy.RowCopyArgs(
            source=source,
            source_stride=get_row_stride(source),
            source_rows=self._all_rows.source_rows if source_rows is None else source_rows,
            destination=destination,
            destination_stride=get_row_stride(destination),
            destination_rows=self._all_rows.source_rows if destination_rows is None else destination_rows,
            size=size,
            has_norm=norm is not None,
            norm_weight=self.get_vector(norm_name, size) if norm else NULL,
            norm_epsilon=norm.epsilon if norm else 0.0,
        )
        self.add_phase(KernelPhase(row_copy.get_row_copy_kernel(), args), ROW_COUNT)

    def add_top_k(
        self,
        logits: FloatArray,
        masked_token_ids: Sequence[int],
        count_index: int,
        scale: float = 1.0,
        soft_cap: float = 0.0,
    ) -> top_k.TopKArgs:
        """Add a phase that `TopKArgs` describes, and return those."""
        args = top_k.TopKArgs(
            logits=logits,
            row_stride=get_row_stride(logits),
            width=logits.shape[1],
            scale=scale,
            soft_cap=soft_cap,
            masked_token_ids=np.array(masked_token_ids, np.int64),
            masked_token_count=len(masked_token_ids),
            top_token_ids=np.zeros((MAX_ROWS, NUM_TOP_TOKENS), np.int64),
            top_probs=np.zeros((MAX_ROWS, NUM_TOP_TOKENS), np.float32),
        )
        self.add_phase(KernelPhase(top_k.get_top_k_kernel(), args), count_index)
        return args

    def _add_encoding(
        self, name: str, part_name: str, input_size: int, inputs: LinearInput, rows: LinearRows
    ) -> FloatArray:
        """Add the phase that encodes `inputs` for one part of the matrix `name`, and return its destination."""
        format_name = self.weights.get_format_name(part_name)
        depth = pad_size(input_size)
        # With the gap between a buffer's rows, this is an odd number of cache lines, so rows map to different sets.
        encoded_bytes = pad_size(get_weight_format(format_name).get_input_row_bytes(depth), 4 * CACHE_LINE_BYTES)
        destination = self.get_buffer("encoded", encoded_bytes // 4, MAX_ROWS * rows.rows_per_token)
        scratch = self.get_scratch(2 * depth)
        smoothing = self.weights.find_bytes(part_name + array_names.SMOOTHING_SUFFIX)
        input_orders = self.weights.find_bytes(part_name + array_names.INPUT_ORDER_SUFFIX)
        sums_of_squares = None
        if self._calibration_sums is not None:
            sums_of_squares = self._calibration_sums.setdefault(part_name, allocate_zeros(depth))
        args = linear.EncodeArgs(
            input_operation=inputs.operation,
            source=inputs.values,
            source_stride=get_row_stride(inputs.values),
            source_rows=rows.source_rows,
            input_size=input_size,
            depth=depth,
            norm_weight=self.get_vector(name + array_names.INPUT_NORM_SUFFIX, input_size) if inputs.norm else NULL,
            norm_epsilon=inputs.norm.epsilon if inputs.norm else 0.0,
            gates=NULL if inputs.gates is None else inputs.gates,
            gate_stride=0 if inputs.gates is None else get_row_stride(inputs.gates),
            activation=linear.ActivationArgs(*astuple(inputs.activation or SILU)),
            has_smoothing=smoothing is not None,
            smoothing=NULL if smoothing is None else smoothing,
            has_input_orders=input_orders is not None,
            input_orders=NULL if input_orders is None else input_orders,
            groups=rows.groups,
            is_calibrating=sums_of_squares is not None,
            sums_of_squares=NULL if sums_of_squares is None else sums_of_squares,
            scratch=scratch,
            scratch_stride=get_row_stride(scratch),
            destination=destination,
            destination_stride=destination.strides[0],
        )
        grain_size = 1 if sums_of_squares is None else len(destination)  # one thread then sums all rows, in order
        phase = KernelPhase(linear.get_encode_kernel(format_name), args, grain_size)
        self.add_phase(phase, rows.count_index, rows.rows_per_token)
        return destination

    def _add_multiplication(
        self,
        name: str,
        config: LinearConfig,
        encoded_inputs: FloatArray,
        destination: FloatArray,
        rows: LinearRows,
        add_to_outputs: bool,
    ) -> None:
        format_name = self.weights.get_format_name(name)
        weight_format = get_weight_format(format_name)
        depth = pad_size(config.input_size)
        panels = self.weights.get_bytes(name)
        panel_count = sum(map(pad_size, config.output_sizes)) // PANEL_WIDTH
        panel_bytes = weight_format.get_panel_bytes(depth)
        args = linear.MatmulArgs(
            panels=panels,
            panel_count=panel_count,
            panel_bytes=panel_bytes,
            panels_end=panels.ctypes.data + (config.expert_count or 1) * panel_count * panel_bytes,
            depth=depth,
            groups=rows.groups,
            min_group_count=rows.rows_per_token,
            inputs=encoded_inputs,
            input_stride=encoded_inputs.strides[0],
            outputs=destination,
            output_stride=get_row_stride(destination),
            add_to_outputs=add_to_outputs,
            has_bias=bool(config.biases),
            bias=self.weights.get_bytes(name + array_names.BIAS_SUFFIX) if config.biases else NULL,
        )
        phase = KernelPhase(linear.get_matmul_kernel(format_name), args, max(1, MIN_CLAIM_BYTES // panel_bytes))
        self.add_phase(phase, rows.count_index, rows.rows_per_token * panel_count, max_count=1)
