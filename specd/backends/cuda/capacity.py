"""The sizes that the backend allocates, which its memory estimate also needs. So this loads no torch or Triton."""

from bisect import bisect_left

from specd.backends.protocol import SNAPSHOT_TAIL_TOKENS

# The row capacities of the CUDA graphs. A pass takes the first that holds its rows, and skips the tiles beyond them.
ROW_BUCKETS = (16, 32, 64, 128, 256, 512, 1024, 2048)
MAX_ROWS = ROW_BUCKETS[-1]
MAX_LOGITS_ROWS = 512
LOGITS_BUCKETS = tuple(capacity for capacity in ROW_BUCKETS if capacity <= MAX_LOGITS_ROWS)
MAX_TREE_TOKENS = 256  # of one span, so also the most that a span leaves uncommitted after a snapshot's tail
MAX_UNCOMMITTED_TOKENS = SNAPSHOT_TAIL_TOKENS + MAX_TREE_TOKENS + MAX_ROWS  # in a slot, during a pass
# Of attention, each for one row and partition. Further spans of a pass compute their partitions in sequence.
MAX_PARTIAL_RESULTS = 8192


def get_bucket(row_count: int) -> int:
    return ROW_BUCKETS[bisect_left(ROW_BUCKETS, row_count)]
