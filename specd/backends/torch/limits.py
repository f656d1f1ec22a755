"""The limits of a model on the torch backend."""

from specd.backends.page_allocator import PAGE_SIZE, round_up_to_pages
from specd.backends.protocol import CPU, CUDA, BackendLimits, ModelSpec

# By device type.
MAX_BATCHED_TOKENS = {CUDA: 1024, CPU: 256}
MEMORY_BOUND_TOKENS = {CUDA: 64, CPU: 4}
MAX_PROMPT_LOGITS = {CUDA: 256, CPU: 64}  # a row takes up to 12 bytes for each token of the vocabulary

MAX_DECODE_LENGTH = 16  # spans up to this length are padded into one batch. Longer ones are prefill, and run alone.


def create_limits(spec: ModelSpec, vocab_size: int) -> BackendLimits:
    return BackendLimits(
        slot_count=spec.slot_count,
        max_context=spec.max_context,
        kv_cache_tokens=round_up_to_pages(spec.kv_cache_tokens),
        page_size=PAGE_SIZE,
        max_batched_tokens=MAX_BATCHED_TOKENS[spec.device],
        memory_bound_tokens=MEMORY_BOUND_TOKENS[spec.device],
        vocab_size=vocab_size,
        default_max_draft_tokens=MAX_DECODE_LENGTH - 1,
        max_span_tokens=MAX_BATCHED_TOKENS[spec.device],
        supports_trees=False,
        max_logits_rows=MAX_PROMPT_LOGITS[spec.device],
    )
