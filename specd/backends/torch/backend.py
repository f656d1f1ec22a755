"""Implements the Backend protocol on a transformers model whose only state is a KV cache."""

import inspect
import logging
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from specd.backends.protocol import CPU, CUDA, ModelSpec, Span
from specd.backends.torch.graphs import CudaGraphRunner
from specd.backends.torch.kv_cache import TorchKVCache
from specd.backends.torch.limits import MAX_DECODE_LENGTH, create_limits
from specd.backends.torch.self_test import make_test_sequence, validate_suffix_logits
from specd.backends.torch_logits import TorchLogitsOutput, VocabularyMask
from specd.errors import ModelError
from specd.utils.formatting import get_first_line


class ExecutionMode(Enum):
    """How a forward pass is run. A value is the phrase that follows "runs" in a message."""

    CUDA_GRAPH = "with CUDA graphs"
    BATCHED = "in batches"
    SEQUENTIAL = "one sequence at a time"


EXECUTION_MODES = {  # by device type, fastest first
    CUDA: (ExecutionMode.CUDA_GRAPH, ExecutionMode.BATCHED, ExecutionMode.SEQUENTIAL),
    CPU: (ExecutionMode.BATCHED, ExecutionMode.SEQUENTIAL),
}
MAX_BATCH_SIZE = 32
MAX_GATHER_BYTES = 1 << 28  # of the keys that a batch gathers for one layer
MIN_GRAPH_KV_LENGTH = 256

log = logging.getLogger("specd")


class TorchBackend:
    execution_mode: ExecutionMode

    def __init__(self, spec: ModelSpec, model: Any) -> None:
        self._device = spec.device
        self._model = model
        self._kv_cache = TorchKVCache(spec, model)
        self._forward_parameters = inspect.signature(model.forward).parameters
        self._vocabulary_mask = VocabularyMask(spec.vocabulary, model.config.get_text_config().vocab_size, spec.device)
        self.limits = create_limits(spec, self._vocabulary_mask.vocab_size)
        self._select_execution_mode(spec)

    @torch.no_grad()
    def forward(self, spans: Sequence[Span]) -> TorchLogitsOutput:
        return TorchLogitsOutput(self._compute_logits(spans), self._vocabulary_mask)

    def can_allocate(self, spans: Sequence[Span]) -> bool:
        return self._kv_cache.can_allocate(spans)

    def get_reusable_length(self, slot: int, num_tokens: int) -> int:
        return num_tokens

    def copy_prefix(self, source_slot: int, slot: int, num_tokens: int) -> None:
        self._kv_cache.share_prefix(source_slot, slot, num_tokens)

    def compact_tree(self, slot: int, start: int, node_indices: Sequence[int]) -> None:
        pass  # the tokens of a chain are already contiguous

    def free_slot(self, slot: int) -> None:
        self._kv_cache.free_slot(slot)

    def close(self) -> None:
        pass  # torch's thread pool belongs to the process

    def _compute_logits(self, spans: Sequence[Span]) -> Tensor:
        """Return the requested logits of `spans` in order, with shape [row_count, model_vocab_size]."""
        for span in spans:
            assert span.start + len(span.token_ids) <= self.limits.max_context
            self._kv_cache.allocate(span)
        logits_by_slot: dict[int, Tensor] = {}
        for batch in self._split_into_batches(spans):
            for span, logits in zip(batch, self._run_batch(batch), strict=True):
                logits_by_slot[span.slot] = logits
        return torch.cat([logits_by_slot[span.slot] for span in spans])

    def _split_into_batches(self, spans: Sequence[Span]) -> Iterator[list[Span]]:
        batch: list[Span] = []
        for span in sorted(spans, key=lambda span: span.start):
            if self.execution_mode is ExecutionMode.SEQUENTIAL or len(span.token_ids) > MAX_DECODE_LENGTH:
                yield [span]
                continue
            if batch and not self._can_extend_batch(batch, span):
                yield batch
                batch = []
            batch.append(span)
        if batch:
            yield batch

    def _can_extend_batch(self, batch: list[Span], new_span: Span) -> bool:
        """Return whether `batch` can take `new_span`, which starts no earlier than any of its spans."""
        kv_length = new_span.start + max(len(span.token_ids) for span in (*batch, new_span))
        if kv_length > self.limits.max_context:  # padding would overrun a model's table of position embeddings
            return False
        padded_token_count = _round_up_to_power_of_two(len(batch) + 1) * _round_up_to_power_of_two(kv_length)
        gather_bytes = padded_token_count * self._kv_cache.key_bytes_per_token
        return len(batch) < MAX_BATCH_SIZE and gather_bytes <= MAX_GATHER_BYTES

    def _run_batch(self, spans: list[Span], extra_left_padding: int = 0) -> list[Tensor]:
        """Run `spans` as one padded batch, and return logits of shape [span.num_logits, model_vocab_size] for each."""
        query_length = max(len(span.token_ids) for span in spans)
        max_start = max(span.start for span in spans)
        graph_query_length = _round_up_to_power_of_two(query_length)
        max_graph_query_length = min(MAX_DECODE_LENGTH, self.limits.max_context - max_start)
        if self.execution_mode is ExecutionMode.CUDA_GRAPH and graph_query_length <= max_graph_query_length:
            batch_size = _round_up_to_power_of_two(len(spans))
            kv_length = max(MIN_GRAPH_KV_LENGTH, _round_up_to_power_of_two(max_start + graph_query_length))
            kv_length = min(kv_length, self.limits.max_context)
            packed_inputs = self._kv_cache.pack_inputs(spans, batch_size, graph_query_length, kv_length)
            logits = self._graph_runner.run_graph(packed_inputs, graph_query_length)
            logits_start = 0
        else:
            num_logits = max(1, *(query_length - len(span.token_ids) + span.num_logits for span in spans))
            kv_length = max_start + query_length + extra_left_padding
            packed_inputs = self._kv_cache.pack_inputs(spans, len(spans), query_length, kv_length)
            logits = self._run_model(packed_inputs.to(self._device), query_length, num_logits)
            logits_start = query_length - num_logits

        span_logits = []
        for row, span in enumerate(spans):
            end = len(span.token_ids) - logits_start  # `logits[row, 0]` belongs to `span.token_ids[logits_start]`
            span_logits.append(logits[row, end - span.num_logits : end].clone())
        return span_logits

    def _run_model(self, packed_inputs: Tensor, query_length: int, num_logits: int) -> Tensor:
        """Return the logits of the last `num_logits` columns, with shape [batch_size, num_logits, model_vocab_size]."""
        # transformers is renaming this parameter, one model at a time.
        cache_parameter = "cache" if "cache" in self._forward_parameters else "past_key_values"
        inputs = self._kv_cache.prepare_forward(packed_inputs, query_length)
        arguments = inputs | {cache_parameter: self._kv_cache.hf_cache, "logits_to_keep": num_logits}
        if self.execution_mode is ExecutionMode.SEQUENTIAL:
            # There is no padding in this mode, and some models number their positions from an offset.
            del arguments["position_ids"]
        supported_arguments = {name: value for name, value in arguments.items() if name in self._forward_parameters}
        logits: Tensor = self._model(**supported_arguments, use_cache=True).logits[:, -num_logits:]
        return logits

    @torch.no_grad()
    def _select_execution_mode(self, spec: ModelSpec) -> None:
        """Set `execution_mode` to the fastest mode that passes the self-test, or raise ModelError if none does."""
        last_failure = None
        for mode in EXECUTION_MODES[spec.device]:
            self.execution_mode = mode
            try:
                if mode is ExecutionMode.CUDA_GRAPH:
                    max_graph_tokens = MAX_BATCH_SIZE * MAX_DECODE_LENGTH
                    self._graph_runner = CudaGraphRunner(self._run_model, self._device, max_graph_tokens)
                self._run_self_test()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a model's code can fail in any way on a custom cache
                last_failure = f"Running it {mode.value} failed: {get_first_line(error)}."
                continue
            if last_failure:
                log.warning("%s runs %s, which is slower. %s", spec.name, mode.value, last_failure)
            return
        model_type = self._model.config.model_type
        raise ModelError(
            f"The torch backend cannot run {spec.name}: the state of a {model_type} model cannot be rolled back. "
            f"{last_failure}"
        )

    def _run_self_test(self) -> None:
        """Raise an exception unless `execution_mode` gives the logits that the model gives without a KV cache.

        The test writes a prefix and incorrect draft tokens, rolls those back, and runs the suffix with left padding.
        """
        is_sequential = self.execution_mode is ExecutionMode.SEQUENTIAL
        if not is_sequential and "position_ids" not in self._forward_parameters:
            raise ValueError("the model takes no position_ids, so padding would shift its positions")
        prefix, suffix = make_test_sequence(self.limits)
        suffix_span = Span(0, len(prefix), suffix, num_logits=len(suffix))
        try:
            self._compute_logits([Span(0, 0, prefix + suffix[::-1])])
            if is_sequential:
                actual = self._run_batch([suffix_span])[0]
            else:
                actual = self._run_batch([suffix_span, suffix_span], extra_left_padding=5)[0]
            if self.execution_mode is ExecutionMode.CUDA_GRAPH:
                for query_length in (1, 2, 4, 8):  # so that the first request does not wait for a capture
                    self._compute_logits([Span(0, 0, (prefix + suffix)[:query_length])])
        finally:
            self.free_slot(0)

        if len(self._kv_cache.hf_cache.layers) != self._kv_cache.layer_count:
            raise ValueError("the model keeps state outside the KV cache")
        validate_suffix_logits(self._model, prefix, suffix, actual)


def _round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()
