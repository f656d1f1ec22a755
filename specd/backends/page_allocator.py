"""The page tables of a paged KV cache.

Slots allocate pages from one pool as they grow. Slots with a common prefix share its pages, with copy-on-write.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence

import numpy as np

from specd.backends.block_pool import BlockPool
from specd.backends.protocol import Span

PAGE_SIZE = 64  # in tokens


class PageAllocator(ABC):
    """Reference-counts the pages of each slot. A subclass stores the keys and values."""

    def __init__(self, slot_count: int, max_context: int, kv_cache_tokens: int) -> None:
        self.page_count = _count_pages(kv_cache_tokens)
        self.page_table = np.zeros((slot_count, _count_pages(max_context)), np.int64)  # [slot, position // PAGE_SIZE]
        self._held_indices = [range(0)] * slot_count  # the entries of each slot's page table that are valid
        self._pool = BlockPool(self.page_count)

    @abstractmethod
    def copy_page(self, source_page: int, destination_page: int) -> None:
        """Copy the keys and values of every layer from `source_page` to `destination_page`."""

    def get_first_position(self, slot: int) -> int:
        """Return the first position of `slot` that `release_before` has not released."""
        return self._held_indices[slot].start * PAGE_SIZE

    def can_allocate(self, spans: Sequence[Span]) -> bool:
        """Return whether there are enough free pages to `allocate` all of `spans`."""
        page_count_bound = sum(2 + len(span.token_ids) // PAGE_SIZE for span in spans)
        if page_count_bound <= self._pool.free_count:  # the common case, which needs no exact count
            return True

        new_page_count = 0
        writer_counts: Counter[int] = Counter()  # by page
        for span in spans:
            written_indices = _get_written_indices(span)
            held_pages = self._get_pages(span.slot, written_indices.start, written_indices.stop)
            new_page_count += len(written_indices) - len(held_pages)
            writer_counts.update(held_pages)
        # Each writer copies a shared page, except the one that holds its last reference.
        copy_count = sum(min(count, self._pool.get_reference_count(page) - 1) for page, count in writer_counts.items())
        return new_page_count + copy_count <= self._pool.free_count

    def allocate(self, span: Span) -> None:
        """Give `span.slot` unshared pages at every position that `span` writes."""
        held_indices = self._held_indices[span.slot]
        written_indices = _get_written_indices(span)
        assert held_indices.start <= written_indices.start <= held_indices.stop
        pages = self.page_table[span.slot]
        for index in written_indices:
            if index not in held_indices:
                pages[index] = self._pool.allocate()
            elif self._pool.get_reference_count(shared_page := pages.item(index)) > 1:
                pages[index] = self._pool.allocate()
                self.copy_page(shared_page, pages.item(index))
                self._pool.release([shared_page])
        self._held_indices[span.slot] = range(held_indices.start, max(held_indices.stop, written_indices.stop))

    def release_before(self, slot: int, position: int) -> None:
        """Release the pages of `slot` that hold only tokens before `position`."""
        held_indices = self._held_indices[slot]
        first_index = position // PAGE_SIZE
        if first_index > held_indices.start:
            self._pool.release(self._get_pages(slot, 0, first_index))
            self._held_indices[slot] = range(first_index, held_indices.stop)

    def share_prefix(self, source_slot: int, slot: int, num_tokens: int) -> None:
        """Replace the pages of `slot` with those that hold the first `num_tokens` tokens of `source_slot`."""
        end_index = min(_count_pages(num_tokens), self._held_indices[source_slot].stop)
        pages = self._get_pages(source_slot, 0, end_index)
        self._pool.retain(pages)
        self.free_slot(slot)
        self._held_indices[slot] = range(end_index - len(pages), end_index)
        self.page_table[slot, end_index - len(pages) : end_index] = pages

    def free_slot(self, slot: int) -> None:
        self._pool.release(self._get_pages(slot, 0, self._held_indices[slot].stop))
        self._held_indices[slot] = range(0)

    def _get_pages(self, slot: int, start_index: int, end_index: int) -> list[int]:
        """Return the pages that `slot` holds between these indices of its page table."""
        held_indices = self._held_indices[slot]
        pages: list[int] = self.page_table[
            slot, max(start_index, held_indices.start) : min(end_index, held_indices.stop)
        ].tolist()
        return pages


def round_up_to_pages(num_tokens: int) -> int:
    """Return the capacity, in tokens, of the fewest pages that hold `num_tokens`."""
    return _count_pages(num_tokens) * PAGE_SIZE


def _get_written_indices(span: Span) -> range:
    return range(span.start // PAGE_SIZE, _count_pages(span.start + len(span.token_ids)))


def _count_pages(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)
