"""The rows of one forward pass as the kernels read them: one array of int32, which takes one copy to the device.

It has a header, then ROW_ARRAY_COUNT arrays with an entry for each row of the bucket, then sections of variable size:
page tables, branches, tiles and work items. An offset is an index into the whole array.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from specd.backends.cuda.capacity import MAX_LOGITS_ROWS, MAX_PARTIAL_RESULTS, MAX_ROWS, MAX_TREE_TOKENS, get_bucket
from specd.backends.cuda.device import allocate_tensor
from specd.backends.cuda.launch import Rows
from specd.backends.cuda.partitions import MAX_PARTITIONS, count_partitions
from specd.backends.native.tree_branches import iterate_branches
from specd.backends.page_allocator import PAGE_SIZE, PageAllocator
from specd.backends.protocol import ModelSpec, Span

# Indices into the header, each of 16-byte alignment. A section has two entries: its length and its offset.
ROW_COUNT, LOGITS_COUNT, NARROW_TILES, WIDE_TILES, PREFIX_ITEMS, HEADER_SIZE = range(0, 24, 4)
ROW_ARRAY_COUNT = 5
# A tile is consecutive rows of one span. Its fields are:
# - its first row, its number of rows, and the first row's position;
# - the offset of its slot's page table, [page, cache];
# - its prefix length and the offset of its branch, as in `iterate_branches`;
# - the number of pages that work items compute for it, and the index of the first row's partial results.
TILE_SIZE = 8
MIN_WIDE_ROWS = 129  # a chain this long fills the device with wide tiles


class TileSizes(NamedTuple):
    """The most rows in each kind of tile."""

    narrow: int
    prefix: int  # of a work item, which is one partition of the pages that all rows of a span attend to
    wide: int


@dataclass(frozen=True, slots=True)
class BatchView:
    """The batch on the device, for one run or capture of a bucket's kernels."""

    rows: Rows
    values: Tensor  # the whole array
    token_ids: Tensor
    positions: Tensor
    cache_locs: Tensor
    table_offsets: Tensor
    tile_sizes: TileSizes
    cache_count: int
    max_partial_results: int
    shared_tensors: dict[Any, Tensor] = field(default_factory=dict)  # results that later layers reuse, by their inputs


class Batch:
    def __init__(self, spec: ModelSpec, caches: Sequence[PageAllocator], tile_sizes: TileSizes) -> None:
        self._caches = caches
        self._tile_sizes = tile_sizes
        max_pages = -(-spec.max_context // PAGE_SIZE)
        self._max_partitions = count_partitions(max_pages)
        size_per_row = ROW_ARRAY_COUNT + 2 * TILE_SIZE + MAX_TREE_TOKENS
        size = HEADER_SIZE + MAX_ROWS * size_per_row + MAX_PARTIAL_RESULTS + spec.slot_count * max_pages * len(caches)
        self._host_values = np.zeros(size, np.int32)
        self._values = allocate_tensor(size, dtype=torch.int32).zero_()
        self.logits_indices = self._values[HEADER_SIZE:][:MAX_LOGITS_ROWS]  # the rows whose logits are computed

    def get_logits_rows(self, capacity: int) -> Rows:
        return Rows(capacity, self._values[LOGITS_COUNT:][:1])

    def create_view(self, capacity: int) -> BatchView:
        _, *row_arrays = self._values[HEADER_SIZE:][: ROW_ARRAY_COUNT * capacity].view(ROW_ARRAY_COUNT, capacity)
        token_ids, positions, cache_locs, table_offsets = row_arrays
        return BatchView(
            rows=Rows(capacity, self._values[ROW_COUNT:][:1]),
            values=self._values,
            token_ids=token_ids,
            positions=positions,
            cache_locs=cache_locs,
            table_offsets=table_offsets,
            tile_sizes=self._tile_sizes,
            cache_count=len(self._caches),
            max_partial_results=min(MAX_PARTIAL_RESULTS, capacity * self._max_partitions),
        )

    def upload_spans(self, spans: Sequence[Span], token_ids: Sequence[int]) -> None:
        """Describe `spans`, whose pages are allocated and whose scheduled tokens are `token_ids`."""
        row_count = len(token_ids)
        capacity = get_bucket(row_count)
        writer = _BatchWriter(self._host_values, HEADER_SIZE + ROW_ARRAY_COUNT * capacity, self._tile_sizes)
        for span in spans:
            writer.add_span(span, self._caches)
        assert len(writer.logits_indices) <= MAX_LOGITS_ROWS
        row_arrays = writer.logits_indices, token_ids, writer.positions, writer.cache_locs, writer.table_offsets
        for index, row_array in enumerate(row_arrays):
            start = HEADER_SIZE + index * capacity
            self._host_values[start : start + len(row_array)] = row_array
        writer.write_sections()
        # CUDA stages a copy from pageable memory before the call returns, so the next pass may overwrite the source.
        self._values[: writer.size].copy_(torch.from_numpy(self._host_values[: writer.size]), non_blocking=True)


class _BatchWriter:
    """Writes the page tables and the branches as it meets them, and collects the rest in lists."""

    def __init__(self, values: Any, size: int, tile_sizes: TileSizes) -> None:
        self.size = size
        self.logits_indices: list[int] = []
        self.positions: list[int] = []
        self.cache_locs: list[int] = []
        self.table_offsets: list[int] = []
        self._values = values
        self._tile_sizes = tile_sizes
        self._narrow_tiles: list[int] = []
        self._wide_tiles: list[int] = []
        self._prefix_tiles: list[int] = []
        self._prefix_items: list[int] = []  # each is the index of a prefix tile times MAX_PARTITIONS, plus a partition
        self._partial_count = 0

    def add_span(self, span: Span, caches: Sequence[PageAllocator]) -> None:
        first_row = len(self.positions)
        start, end = span.start + span.num_computed_tokens, span.start + len(span.token_ids)
        row_count = end - start
        table_offset = self._write_page_tables(span.slot, -(-end // PAGE_SIZE), caches)
        branches = list(iterate_branches(span)) if span.parent_indices else []
        chain_count = row_count - len(branches)
        chain_end = start + chain_count
        self.logits_indices += range(first_row + row_count - span.num_logits, first_row + row_count)
        self.positions += range(start, chain_end)
        self.cache_locs += range(start, end)
        self.table_offsets += [table_offset] * row_count

        is_wide = chain_count >= MIN_WIDE_ROWS
        page_count = span.start // PAGE_SIZE
        partition_count = count_partitions(page_count)
        partial_index = self._partial_count
        if is_wide or partial_index + row_count * partition_count > MAX_PARTIAL_RESULTS:
            page_count = partition_count = 0
        self._partial_count += row_count * partition_count

        tile_size = self._tile_sizes.prefix
        for index in range(0, row_count if page_count else 0, tile_size):
            first_item = len(self._prefix_tiles) // TILE_SIZE * MAX_PARTITIONS
            self._prefix_items += range(first_item, first_item + partition_count)
            self._prefix_tiles += (
                first_row + index, min(tile_size, row_count - index), span.start, table_offset,
                span.start, 0, page_count, partial_index + index * partition_count,
            )  # fmt: skip
        tiles = self._wide_tiles if is_wide else self._narrow_tiles
        tile_size = self._tile_sizes.wide if is_wide else self._tile_sizes.narrow
        for index in range(0, chain_count, tile_size):
            tiles += (
                first_row + index, min(tile_size, chain_count - index), start + index, table_offset,
                chain_end, 0, page_count, partial_index + index * partition_count,
            )  # fmt: skip
        branch_locs: list[int] = []
        for index, (_, prefix_length, branch) in enumerate(branches, chain_count):
            position = prefix_length + len(branch) - 1
            self.positions.append(position)
            self._narrow_tiles += (
                first_row + index, 1, position, table_offset,
                prefix_length, self.size + len(branch_locs), page_count, partial_index + index * partition_count,
            )  # fmt: skip
            branch_locs += branch
        if branches:
            assert len(branches) <= MAX_TREE_TOKENS
            self._append_values(branch_locs)

    def write_sections(self) -> None:
        """Write the header, the tiles and the work items. The prefix tiles directly follow the work items."""
        narrow_offset = self.size
        wide_offset = narrow_offset + len(self._narrow_tiles)
        item_offset = wide_offset + len(self._wide_tiles)
        self._append_values(self._narrow_tiles + self._wide_tiles + self._prefix_items + self._prefix_tiles)
        self._values[:HEADER_SIZE] = (
            len(self.positions), 0, 0, 0,
            len(self.logits_indices), 0, 0, 0,
            len(self._narrow_tiles) // TILE_SIZE, narrow_offset, 0, 0,
            len(self._wide_tiles) // TILE_SIZE, wide_offset, 0, 0,
            len(self._prefix_items), item_offset, 0, 0,
        )  # fmt: skip

    def _write_page_tables(self, slot: int, page_count: int, caches: Sequence[PageAllocator]) -> int:
        offset = self.size
        self.size += page_count * len(caches)
        for index, cache in enumerate(caches):
            self._values[offset + index : self.size : len(caches)] = cache.page_table[slot, :page_count]
        return offset

    def _append_values(self, values: list[int]) -> None:
        self._values[self.size : self.size + len(values)] = values
        self.size += len(values)
