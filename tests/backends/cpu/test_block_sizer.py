"""The rows of a pass are split into blocks that fit the attention kernel's scratch and keep all threads busy."""

import itertools

import pytest

from specd.backends.cpu.attention import QUERIES_PER_BLOCK, BlockSizer
from specd.backends.cpu.capacity import MAX_ROWS


def test_block_fits_the_scratch():
    for group_size, thread_count, row_count in itertools.product((1, 7, 71), (1, 2, 64), range(1, MAX_ROWS + 1)):
        rows_per_block = BlockSizer(group_size, 3, thread_count).get_rows_per_block(row_count)
        assert 0 < rows_per_block * group_size <= max(QUERIES_PER_BLOCK, group_size)


@pytest.mark.parametrize(("kv_head_count", "thread_count", "expected_rows"), [(4, 2, 9), (3, 2, 5), (3, 9, 3)])
def test_rows_are_split_only_to_occupy_idle_threads(kv_head_count, thread_count, expected_rows):
    assert BlockSizer(3, kv_head_count, thread_count).get_rows_per_block(9) == expected_rows
