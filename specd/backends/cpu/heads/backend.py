"""The HeadBackend protocol over the compiled phases of a head."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specd.backends.cpu.backend import CpuBackendBase
from specd.backends.cpu.batch import LOGITS_COUNT, ROW_COUNT, allocate_batch
from specd.backends.cpu.buffers import FloatArray
from specd.backends.cpu.capacity import MAX_ROWS, pad_size
from specd.backends.cpu.heads.forward import HeadForwardPass, MarkovTerm, StateProjection
from specd.backends.cpu.logits_scanner import CpuLogitsScanner
from specd.backends.cpu.pass_builder import PassBuilder
from specd.backends.cpu.top_k import CpuLogitsOutput, TopKArgs
from specd.backends.native import array_names
from specd.backends.native.head_spans import split_block
from specd.backends.native.head_tensors import HeadTensors
from specd.backends.protocol import LogitsOutput, ModelSpec, Span
from specd.utils.progress import ProgressCallback


class ReducedLogitsOutput(CpuLogitsOutput):
    """Translates the logits of a reduced vocabulary, in which column i is the target's token `token_ids[i]`."""

    def __init__(self, buffers: TopKArgs, token_ids: NDArray[np.int64], vocab_size: int) -> None:
        """A masked column has the token id `vocab_size`."""
        super().__init__(buffers, len(token_ids), CpuLogitsScanner())
        self._token_ids = token_ids
        self._target_vocab_size = vocab_size

    def get_argmax(self, row: int) -> int:
        return int(self._token_ids.item(super().get_argmax(row)))

    def get_top_tokens(self, row: int) -> list[tuple[int, float]]:
        return [(self._token_ids.item(column), prob) for column, prob in super().get_top_tokens(row)]

    def get_logits(self, row: int) -> NDArray[np.float32]:
        logits = np.full(self._target_vocab_size + 1, -np.inf, np.float32)
        logits[self._token_ids] = super().get_logits(row)
        return logits[:-1]


class CpuHeadBackend(CpuBackendBase):
    def __init__(self, spec: ModelSpec, artifacts_directory: Path, report_progress: ProgressCallback) -> None:
        assert spec.head_target
        self.config = config = HeadTensors(spec.checkpoint, spec.head_target.open_checkpoint()).config
        super().__init__(spec, config.decoder, artifacts_directory)
        self._hidden_size = config.decoder.hidden_size
        self._column_token_ids = self._map_columns(spec)
        masked_columns = np.flatnonzero(self._column_token_ids == self.limits.vocab_size).tolist()
        masked_columns += range(len(self._column_token_ids), pad_size(len(self._column_token_ids)))

        # Three groups of phases follow each other. Those whose batch has no rows are skipped.
        report_progress("preparing kernels", 0.0)
        builder = PassBuilder(self._weights, allocate_batch(), spec.thread_count, calibration_sums=None)
        self._phase_list = builder.phase_list
        self._query_counts = builder.batch.counts
        self._forward_pass = HeadForwardPass(config, builder, self._kv_caches, spec.max_context, masked_columns)
        self._forward_phase_count = len(self._phase_list.phases)
        self._logits_output = self._make_logits_output(self._forward_pass.top_k_args)
        self._projection_builder = builder.fork()
        self._projection = StateProjection(config.projection, self._projection_builder)
        if config.block and config.block.markov:
            self._markov_builder = builder.fork()
            self._markov_term = MarkovTerm(config.block.markov, self._markov_builder, self._forward_pass)
            self._markov_output = self._make_logits_output(self._markov_term.top_k_args)
        self._start_threads(spec, self._phase_list)

    def project_states(self, tapped_states: NDArray[Any]) -> FloatArray:
        states = np.empty((len(tapped_states), self._hidden_size), np.float32)
        for start in range(0, len(tapped_states), MAX_ROWS):
            chunk = tapped_states[start : start + MAX_ROWS]
            self._projection.inputs[: len(chunk), : self.config.projection.input_size] = chunk
            self._run_group(self._projection_builder, len(chunk))
            states[start : start + MAX_ROWS] = self._projection.outputs[: len(chunk), : self._hidden_size]
        return states

    def forward(self, spans: Sequence[Span]) -> LogitsOutput:
        query_counts = [span.num_logits for span in spans]
        if self.config.block:
            spans, query_counts = zip(*map(split_block, spans), strict=True)  # type: ignore[assignment]
        # The mask token may be an id that the tokenizer does not define.
        self._begin_pass(spans, self.config.decoder.vocab_size)
        rows_per_block = self._block_sizer.get_rows_per_block(sum(query_counts) or MAX_ROWS)
        self._forward_pass.write_inputs(spans, query_counts, rows_per_block)
        self._thread_pool.run_phases(self._phase_list.get_item_counts()[: self._forward_phase_count])
        self._end_pass(spans)
        return self._logits_output

    def get_hidden_states(self) -> FloatArray:
        return self._forward_pass.output_states[: self._query_counts[LOGITS_COUNT], : self._hidden_size]

    def add_markov_term(self, rows: Sequence[int], previous_token_ids: Sequence[int]) -> LogitsOutput:
        # Native code checks no bounds.
        assert 0 < len(rows) == len(previous_token_ids) <= MAX_ROWS
        assert min(rows) >= 0 and max(rows) < self._query_counts[LOGITS_COUNT]
        self._markov_term.write_inputs(rows, previous_token_ids)
        self._run_group(self._markov_builder, len(rows))
        return self._markov_output

    def _run_group(self, builder: PassBuilder, row_count: int) -> None:
        """Run the phases of `builder`, which follow those of the forward pass, on `row_count` rows."""
        builder.batch.counts[ROW_COUNT] = row_count
        item_counts = self._phase_list.get_item_counts()
        item_counts[: self._forward_phase_count] = 0
        self._thread_pool.run_phases(item_counts)
        builder.batch.counts[ROW_COUNT] = 0

    def _map_columns(self, spec: ModelSpec) -> NDArray[np.int64]:
        """Return the token id of each output of `lm_head`, or `limits.vocab_size` if the tokenizer lacks that id."""
        column_count = self.config.decoder.lm_head.output_sizes[0]
        token_ids = np.arange(column_count)
        if self.config.token_offsets:
            token_ids += (
                self._weights.get_bytes(array_names.TOKEN_OFFSETS).view(np.float32)[:column_count].astype(np.int64)
            )
        is_valid = (token_ids >= 0) & (token_ids < self.limits.vocab_size)
        is_valid &= ~np.isin(token_ids, spec.vocabulary.masked_token_ids)
        return np.where(is_valid, token_ids, self.limits.vocab_size)

    def _make_logits_output(self, buffers: TopKArgs) -> CpuLogitsOutput:
        if self.config.token_offsets:
            return ReducedLogitsOutput(buffers, self._column_token_ids, self.limits.vocab_size)
        return CpuLogitsOutput(buffers, self.limits.vocab_size, CpuLogitsScanner())
