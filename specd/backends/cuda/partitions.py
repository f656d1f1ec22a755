"""Divides a sequence's pages into the partitions that attention computes separately. It loads no torch or Triton.

They depend on nothing but the page index, so any pass merges the same partial results in the same order. Their sizes
are 1, 1, 2, 2, 3, 3... pages: a short context has enough of them to fill a GPU, and a long one few enough to merge.
"""

from math import isqrt

MAX_PARTITIONS = 1024  # enough for 16 million tokens


def count_partitions(page_count: int) -> int:
    """Return the number of partitions that the first `page_count` pages are in."""
    return isqrt(4 * page_count - 1) if page_count else 0
