"""Teacher-forced scoring of token sequences, for the `loss` and `quantization` subprocesses."""

import json
import sys
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from specd.backends.loader import load_backend
from specd.backends.protocol import Backend, ModelSpec, Span
from specd.utils.progress import ignore_stage_progress

MIN_SHIFTED_LOGIT = -1000  # replaces the -inf of a masked token, which would make a KL divergence NaN


def read_scoring_request() -> tuple[ModelSpec, list[tuple[list[int], int]]]:
    """Read a model spec and passages from stdin. A passage is token ids and the index of the first one to score."""
    request = json.load(sys.stdin)
    return msgspec.convert(request["spec"], ModelSpec), request["passages"]


def load_original_weights(spec: ModelSpec) -> Backend:
    """Load the model of `spec` with neither its weights nor its KV cache quantized."""
    original_spec = msgspec.structs.replace(spec, weights="original", kv_cache_dtype="auto")
    return load_backend(original_spec, ignore_stage_progress)


def iterate_logprobs(backend: Backend, token_ids: Sequence[int], first_index: int) -> Iterator[NDArray[np.float64]]:
    """Yield log-probabilities of shape [vocab_size] for each position of `token_ids` from `first_index` on."""
    input_token_ids = token_ids[:-1]
    chunk_size = backend.limits.max_span_tokens
    for start in range(0, len(input_token_ids), chunk_size):
        chunk = input_token_ids[start : start + chunk_size]
        # The logits at position p predict the token at p + 1.
        num_logits = max(0, min(len(chunk), start + len(chunk) - first_index + 1))
        logits_output = backend.forward([Span(0, start, chunk, num_logits=num_logits)])
        for row in range(num_logits):
            logits = logits_output.get_logits(row)
            shifted_logits = np.maximum(logits.astype(np.float64) - logits.max(), MIN_SHIFTED_LOGIT)
            yield shifted_logits - np.log(np.exp(shifted_logits).sum())
