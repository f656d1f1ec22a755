"""The Backend protocol over the CUDA graphs of a model."""

from collections.abc import Sequence
from dataclasses import replace

from specd.backends.cuda.capacity import (
    LOGITS_BUCKETS,
    MAX_LOGITS_ROWS,
    MAX_ROWS,
    MAX_TREE_TOKENS,
    ROW_BUCKETS,
    get_bucket,
)
from specd.backends.cuda.checks.invariance import validate_invariance
from specd.backends.cuda.checks.linear import validate_matrices
from specd.backends.cuda.checks.model import validate_blocks
from specd.backends.cuda.graphs import GraphSet
from specd.backends.cuda.launch import compile_only
from specd.backends.cuda.logits.output import DeviceLogitsOutput
from specd.backends.cuda.model import CudaModel
from specd.backends.cuda.tapped_rows import TappedRows
from specd.backends.cuda.weights.loader import WeightLoader
from specd.backends.native.backend import NativeBackend, add_expert_fractions, create_limits
from specd.backends.protocol import NUM_TOP_TOKENS, ModelSpec, Span
from specd.checkpoint.readers import open_tensors
from specd.models.registry import read_model_config
from specd.utils.progress import ProgressCallback

MEMORY_BOUND_TOKENS = 64  # on an H100, they take 1.2 times as long as one token
DEFAULT_MAX_DRAFT_TOKENS = 63


class CudaBackendBase(NativeBackend):
    """Compiles and captures the passes of `model`. A subclass may override its launches, and implements `forward`."""

    def __init__(self, spec: ModelSpec, model: CudaModel, report_progress: ProgressCallback) -> None:
        self.model = model
        limits = create_limits(spec, model.config, MAX_ROWS, MEMORY_BOUND_TOKENS, DEFAULT_MAX_DRAFT_TOKENS)
        limits = replace(limits, max_tree_tokens=MAX_TREE_TOKENS, max_logits_rows=MAX_LOGITS_ROWS)
        matrices = model.loader.matrices
        expert_bytes = sum(matrix.byte_count for matrix in matrices if matrix.expert_count)
        streamed_bytes = sum(matrix.byte_count for matrix in matrices)
        super().__init__(model.caches, add_expert_fractions(limits, model.config, expert_bytes, streamed_bytes))

        report_progress("preparing kernels", 0.0)
        validate_matrices(model.loader)
        with compile_only():
            model.launch_all_kernels()
        self._graphs = GraphSet()
        self._layer_graphs = self._graphs.capture_buckets(model.run_layers, ROW_BUCKETS)
        self._lm_head_graphs = self._graphs.capture_buckets(model.run_lm_head, LOGITS_BUCKETS)

    def close(self) -> None:
        """The backend has no threads."""

    def _launch_pass(self, spans: Sequence[Span], token_ids: Sequence[int]) -> DeviceLogitsOutput:
        """Enqueue the pass of `spans`, after `_begin_pass`. The layers go first, since the device waits for them."""
        model = self.model
        for cache in model.kv_caches:
            cache.launch_moves()
        model.batch.upload_spans(spans, token_ids)
        self._layer_graphs[get_bucket(len(token_ids))]()
        model.logits.begin_pass()
        if logits_count := sum(span.num_logits for span in spans):
            self._lm_head_graphs[get_bucket(logits_count)]()
        output = model.logits.enqueue_results(spans)
        self._end_pass(spans)
        return output


class CudaBackend(CudaBackendBase):
    def __init__(self, spec: ModelSpec, report_progress: ProgressCallback) -> None:
        """Raise KernelCheckError if the kernels are wrong on this device, or are not batch-invariant."""
        tensors = open_tensors(spec.checkpoint)
        config = read_model_config(spec.checkpoint, "cuda", tensors)
        model = CudaModel(config, spec, WeightLoader(tensors, spec.weights), report_progress)
        super().__init__(spec, model, report_progress)
        self._row_count = 0
        report_progress("checking kernels", 0.0)
        validate_blocks(model, self.limits)
        validate_invariance(self)

    def forward(self, spans: Sequence[Span]) -> DeviceLogitsOutput:
        return self.launch_forward(spans).wait()

    def launch_forward(self, spans: Sequence[Span]) -> DeviceLogitsOutput:
        token_ids = self._begin_pass(spans, self.limits.vocab_size, min_token_id=-MAX_LOGITS_ROWS * NUM_TOP_TOKENS)
        self._row_count = len(token_ids)
        return self._launch_pass(spans, token_ids)

    def get_hidden_states(self) -> TappedRows:
        return TappedRows(self.model.taps[: self._row_count])
