"""The rows of one forward pass as the kernels read them: each row's cache location, and those that it attends to."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specd.backends.cpu.capacity import MAX_ROWS
from specd.backends.jit.declarations import IntPointer
from specd.backends.native.tree_branches import iterate_branches
from specd.backends.protocol import Span

ROW_COUNT, BLOCK_COUNT, SPAN_COUNT, LOGITS_COUNT = range(4)  # indices into `BatchMetadata.counts`


class BatchMetadata(NamedTuple):
    """A row attends to the first `prefix_length` locations of its slot, then to its branch, which ends with itself."""

    counts: IntPointer
    slots: IntPointer  # [row]
    cache_locs: IntPointer  # [row]
    positions: IntPointer  # [row]
    prefix_lengths: IntPointer  # [row]
    branch_locs: IntPointer  # [row, MAX_ROWS]
    lookahead_counts: IntPointer  # [row]; the later positions of its chain that it also attends to, usually none
    block_starts: IntPointer  # the first row of each block of rows that attend together, then the number of rows
    logits_indices: IntPointer  # the rows whose logits are computed


def allocate_batch() -> BatchMetadata:
    sizes = dict.fromkeys(BatchMetadata._fields, MAX_ROWS + 1) | {"branch_locs": MAX_ROWS * MAX_ROWS}
    return BatchMetadata(**{name: np.zeros(size, np.int64) for name, size in sizes.items()})


def fill_batch(batch: BatchMetadata, spans: Sequence[Span], rows_per_block: int) -> None:
    """Overwrite `batch` with the rows of `spans`. A block has up to `rows_per_block` rows, all of one span."""
    block_starts: list[int] = []
    logits_indices: list[int] = []
    end_row = 0
    for span in spans:
        first_row = end_row
        end_row += span.num_scheduled_tokens
        cache_locs = np.arange(span.start + span.num_computed_tokens, span.start + len(span.token_ids))
        batch.slots[first_row:end_row] = span.slot
        batch.cache_locs[first_row:end_row] = cache_locs
        batch.positions[first_row:end_row] = cache_locs
        batch.prefix_lengths[first_row:end_row] = cache_locs + 1
        if span.parent_indices is not None:
            _fill_branches(batch, first_row, span)
        block_starts += range(first_row, end_row, rows_per_block)
        logits_indices += range(end_row - span.num_logits, end_row)
    batch.block_starts[: len(block_starts) + 1] = [*block_starts, end_row]
    batch.logits_indices[: len(logits_indices)] = logits_indices
    batch.counts[ROW_COUNT] = end_row
    batch.counts[BLOCK_COUNT] = len(block_starts)
    batch.counts[SPAN_COUNT] = len(spans)
    batch.counts[LOGITS_COUNT] = len(logits_indices)


def _fill_branches(batch: BatchMetadata, first_row: int, span: Span) -> None:
    """Correct the rows of a tree that do not continue the contiguous prefix. `fill_batch` filled them as a chain."""
    for node_index, prefix_length, branch in iterate_branches(span):
        row = first_row + node_index - span.num_computed_tokens
        batch.prefix_lengths[row] = prefix_length
        batch.positions[row] = prefix_length + len(branch) - 1
        batch.branch_locs[row * MAX_ROWS : row * MAX_ROWS + len(branch)] = branch
