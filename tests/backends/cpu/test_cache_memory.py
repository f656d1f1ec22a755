"""Sliding-window and recurrent layers hold a bounded amount of memory for each slot, which the estimate covers."""

import pytest

from specd.backends.cpu.memory_estimate import estimate_memory
from specd.backends.page_allocator import PAGE_SIZE
from specd.backends.protocol import Span
from specd.checkpoint.files import Checkpoint
from tests.support.models import compute_logits, make_random_tokens

LONG_CONTEXT = 4096


def test_sliding_layers_hold_only_their_window(get_family_model, backend_factory):
    directory = get_family_model("gemma3_text")
    backend = backend_factory(directory, max_context=LONG_CONTEXT, kv_cache_tokens=LONG_CONTEXT)
    compute_logits(backend, make_random_tokens(LONG_CONTEXT), chunk_size=backend.limits.max_batched_tokens)

    sliding_cache, full_cache = backend._caches
    estimate = estimate_memory(Checkpoint("model", directory), "original", file_bytes=0)
    assert sliding_cache.get_first_position(0) == LONG_CONTEXT - PAGE_SIZE
    assert full_cache.get_first_position(0) == 0
    assert sliding_cache.page_count * PAGE_SIZE <= estimate.window_tokens < LONG_CONTEXT / 4
    assert sliding_cache.pages.nbytes <= estimate.window_tokens * estimate.window_bytes_per_token
    assert full_cache.pages.nbytes <= LONG_CONTEXT * (estimate.kv_bytes_per_token - estimate.window_bytes_per_token)


def test_recurrent_layers_keep_one_state_for_any_draft_and_leak_nothing(get_family_model, backend_factory):
    backend = backend_factory(get_family_model("qwen3_5_text"), slot_count=2)
    cache = backend._caches[-1]

    def count_free_blocks():
        return cache._state_pool.free_count, cache._record_pool.free_count

    free_state_count, free_record_count = count_free_blocks()
    compute_logits(backend, make_random_tokens(300))
    backend.forward([Span(0, 300, make_random_tokens(40), commit_length=300)])
    backend.copy_prefix(0, 1, 310)
    convolution_history = 3
    assert count_free_blocks() == (free_state_count - 1, free_record_count - 40 - convolution_history)

    backend.forward([Span(0, 305, [1]), Span(1, 310, [2])])
    assert count_free_blocks()[0] == free_state_count - 2
    for slot in (0, 1):
        backend.free_slot(slot)
    assert count_free_blocks() == (free_state_count, free_record_count)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_rollback_beyond_the_commit_length_is_refused(get_family_model, backend_factory, family):
    backend = backend_factory(get_family_model(family))
    compute_logits(backend, make_random_tokens(300))
    assert [backend.get_reusable_length(0, length) for length in (100, 300)] == [0, 300]
    with pytest.raises(AssertionError):
        backend.forward([Span(0, 100, [1])])
