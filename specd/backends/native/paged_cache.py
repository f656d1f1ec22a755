"""The page tables of the layers that have one shape and one window.

In a chain, a token's cache location equals its position. The branches of a tree are at later locations, until
`compact_tree` moves the accepted branch to its positions.
"""

from abc import abstractmethod
from collections.abc import Sequence

from specd.backends.native.cache_shapes import KVShape
from specd.backends.page_allocator import PageAllocator
from specd.backends.protocol import ModelSpec, Span


class PagedCache(PageAllocator):
    def __init__(self, shape: KVShape, layer_indices: list[int], spec: ModelSpec, max_uncommitted_tokens: int) -> None:
        token_count = spec.kv_cache_tokens
        if max_slot_tokens := shape.get_max_slot_tokens(max_uncommitted_tokens):
            token_count = min(token_count, spec.slot_count * max_slot_tokens)
        super().__init__(spec.slot_count, spec.max_context, token_count)
        self.layer_indices = layer_indices
        self._window_size = shape.window_size or spec.max_context
        self.needs_snapshots = self._window_size < spec.max_context

    @abstractmethod
    def move_tokens(self, slot: int, moves: list[tuple[int, int]]) -> None:
        """Copy keys and values within `slot`, for each pair of a source and a destination cache location in turn."""

    def begin_pass(self, spans: Sequence[Span]) -> None:
        for span in spans:
            self.allocate(span)

    def end_pass(self, spans: Sequence[Span]) -> None:
        """Release the pages that are behind the window of every token that can still be computed."""
        for span in spans if self.needs_snapshots else ():
            self.release_before(span.slot, span.get_commit_length() + 1 - self._window_size)

    def can_continue(self, slot: int, num_tokens: int) -> bool:
        return self.get_first_position(slot) <= max(0, num_tokens + 1 - self._window_size)

    def compact_tree(self, slot: int, start: int, node_indices: Sequence[int]) -> None:
        if moves := [(start + index, start + offset) for offset, index in enumerate(node_indices) if index != offset]:
            self.move_tokens(slot, moves)
