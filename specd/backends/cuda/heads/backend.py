"""The HeadBackend protocol over the CUDA graphs of a draft head."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from specd.backends.cuda.backend import CudaBackendBase
from specd.backends.cuda.capacity import ROW_BUCKETS, get_bucket
from specd.backends.cuda.checks.logits import validate_logits
from specd.backends.cuda.checks.model import validate_blocks
from specd.backends.cuda.checks.row_copy import validate_row_copy
from specd.backends.cuda.heads.input_states import TAPPED_DTYPE
from specd.backends.cuda.heads.markov import MAX_MARKOV_ROWS
from specd.backends.cuda.heads.model import AutoregressiveModel, BlockModel, HeadModel
from specd.backends.cuda.logits.output import DeviceLogitsOutput
from specd.backends.cuda.logits.transfers import Download
from specd.backends.cuda.weights.loader import WeightLoader
from specd.backends.native.head_spans import split_block
from specd.backends.native.head_tensors import HeadTensors
from specd.backends.protocol import ModelSpec, Span
from specd.utils.progress import ProgressCallback


class CudaHeadBackend(CudaBackendBase):
    model: HeadModel

    def __init__(self, spec: ModelSpec, report_progress: ProgressCallback) -> None:
        """Raise KernelCheckError if the kernels are wrong on this device."""
        assert spec.head_target
        tensors = HeadTensors(spec.checkpoint, spec.head_target.open_checkpoint())
        self.config = config = tensors.config
        vocab_size = min(spec.vocabulary.size, config.decoder.vocab_size)
        spec = msgspec.structs.replace(spec, vocabulary=msgspec.structs.replace(spec.vocabulary, size=vocab_size))
        model_class = BlockModel if config.block else AutoregressiveModel
        model = model_class(config, spec, WeightLoader(tensors, spec.weights), report_progress)
        super().__init__(spec, model, report_progress)
        self._projection_graphs = self._graphs.capture_buckets(model.input_states.run_projection, ROW_BUCKETS)
        if model.markov_term:
            self._markov_graphs = self._graphs.capture_buckets(model.markov_term.run_kernels, [MAX_MARKOV_ROWS])
        self._logits_count = 0
        report_progress("checking kernels", 0.0)
        validate_blocks(model, self.limits)
        validate_row_copy(config.decoder.hidden_size, model.loader.activation_dtype)
        if model.markov_term:
            validate_logits(model.markov_term.logits)

    def project_states(self, tapped_states: NDArray[Any]) -> NDArray[Any]:
        """Only mark the states as the target's. `forward` projects those of all spans in one launch."""
        return tapped_states.astype(TAPPED_DTYPE)

    def forward(self, spans: Sequence[Span]) -> DeviceLogitsOutput:
        if self.config.block:
            spans = [split_block(span)[0] for span in spans]
        # The mask token may be an id that the tokenizer does not define.
        token_ids = self._begin_pass(spans, self.config.decoder.vocab_size)
        if tapped_count := self.model.input_states.upload_spans(spans):
            self._projection_graphs[get_bucket(tapped_count)]()
        output = self._launch_pass(spans, token_ids)
        self._logits_count = sum(span.num_logits for span in spans)
        if isinstance(self.model, AutoregressiveModel):
            self._output_states = Download(self.model.output_states[: self._logits_count].view(torch.int32))
        return output.wait()

    def get_hidden_states(self) -> NDArray[np.float32]:
        self._output_states.wait()
        return self._output_states.floats

    def add_markov_term(self, rows: Sequence[int], previous_token_ids: Sequence[int]) -> DeviceLogitsOutput:
        markov_term = self.model.markov_term
        assert markov_term and min(rows) >= 0 and max(rows) < self._logits_count  # the kernels check no bounds
        markov_term.upload_inputs(rows, previous_token_ids)
        markov_term.logits.begin_pass()
        self._markov_graphs[MAX_MARKOV_ROWS]()
        return markov_term.logits.enqueue_rows(len(rows)).wait()
