"""The part of the Backend protocol that manages slots, for a model with several kinds of cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from specd.backends.page_allocator import PAGE_SIZE, round_up_to_pages
from specd.backends.protocol import BackendLimits, ModelSpec, Span
from specd.models.config import ModelConfig


class SlotCache(Protocol):
    """What some of a model's layers keep for each slot: keys and values, or recurrent states."""

    @property
    def needs_snapshots(self) -> bool: ...

    def can_allocate(self, spans: Sequence[Span]) -> bool: ...

    def can_continue(self, slot: int, num_tokens: int) -> bool: ...

    def begin_pass(self, spans: Sequence[Span]) -> None: ...

    def end_pass(self, spans: Sequence[Span]) -> None: ...

    def share_prefix(self, source_slot: int, slot: int, num_tokens: int) -> None: ...

    def compact_tree(self, slot: int, start: int, node_indices: Sequence[int]) -> None: ...

    def free_slot(self, slot: int) -> None: ...


class NativeBackend:
    """A subclass implements `forward`, which runs its kernels between `_begin_pass` and `_end_pass`."""

    def __init__(self, caches: Sequence[SlotCache], limits: BackendLimits) -> None:
        self._caches = caches
        self.limits = replace(limits, needs_snapshots=any(cache.needs_snapshots for cache in caches))

    def can_allocate(self, spans: Sequence[Span]) -> bool:
        return all(cache.can_allocate(spans) for cache in self._caches)

    def get_reusable_length(self, slot: int, num_tokens: int) -> int:
        return num_tokens if all(cache.can_continue(slot, num_tokens) for cache in self._caches) else 0

    def copy_prefix(self, source_slot: int, slot: int, num_tokens: int) -> None:
        assert self.get_reusable_length(source_slot, num_tokens) == num_tokens
        for cache in self._caches:
            cache.share_prefix(source_slot, slot, num_tokens)

    def compact_tree(self, slot: int, start: int, node_indices: Sequence[int]) -> None:
        for cache in self._caches:
            cache.compact_tree(slot, start, node_indices)

    def free_slot(self, slot: int) -> None:
        for cache in self._caches:
            cache.free_slot(slot)

    def _begin_pass(self, spans: Sequence[Span], token_id_limit: int, min_token_id: int = 0) -> list[int]:
        """Validate `spans`, allocate their caches, and return their scheduled tokens."""
        token_ids = [token_id for span in spans for token_id in span.token_ids[span.num_computed_tokens :]]
        # Native code checks no bounds.
        assert 0 < len(token_ids) <= self.limits.max_batched_tokens
        assert min(token_ids) >= min_token_id and max(token_ids) < token_id_limit
        for span in spans:
            assert span.start >= 0 and span.start + len(span.token_ids) <= self.limits.max_context
            assert 0 <= span.num_logits <= span.num_scheduled_tokens
            assert len(span.parent_indices or span.token_ids) == len(span.token_ids) <= self.limits.max_span_tokens
            if span.start == span.num_computed_tokens == 0:
                self.free_slot(span.slot)
            assert self.get_reusable_length(span.slot, span.start) == span.start
        for cache in self._caches:
            cache.begin_pass(spans)
        return token_ids

    def _end_pass(self, spans: Sequence[Span]) -> None:
        for cache in self._caches:
            cache.end_pass(spans)


def create_limits(
    spec: ModelSpec, model_config: ModelConfig, max_rows: int, memory_bound_tokens: int, default_max_draft_tokens: int
) -> BackendLimits:
    """Return the limits of a backend with a paged KV cache, whose forward pass takes up to `max_rows` tokens."""
    return BackendLimits(
        slot_count=spec.slot_count,
        max_context=spec.max_context,
        kv_cache_tokens=round_up_to_pages(spec.kv_cache_tokens),
        page_size=PAGE_SIZE,
        max_batched_tokens=max_rows,
        memory_bound_tokens=memory_bound_tokens,
        vocab_size=min(spec.vocabulary.size, model_config.vocab_size),
        default_max_draft_tokens=default_max_draft_tokens,
        max_span_tokens=max_rows,
    )


def add_expert_fractions(
    limits: BackendLimits, model_config: ModelConfig, expert_bytes: int, streamed_bytes: int
) -> BackendLimits:
    """Return `limits` with the fields of a mixture of experts. `streamed_bytes` counts all matrices."""
    moe = next((layer.moe for layer in model_config.layers if layer.moe), None)
    if moe is None:
        return limits
    selected_fraction = moe.experts_per_token / moe.expert_count
    selected_bytes = selected_fraction * expert_bytes
    weight_fraction = selected_bytes / (selected_bytes + streamed_bytes - expert_bytes)
    return replace(limits, expert_weight_fraction=weight_fraction, selected_expert_fraction=selected_fraction)
