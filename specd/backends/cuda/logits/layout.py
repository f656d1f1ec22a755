"""The sizes and record layouts that the logits kernels share with the host. This loads no torch or Triton."""

from specd.backends.cuda.capacity import MAX_LOGITS_ROWS
from specd.backends.protocol import NUM_TOP_TOKENS

GROUP_SIZE = 128  # adjacent columns, whose maximum lets a search skip them all
MAX_QUERIES = 128  # that one launch of the sampling kernels takes

# The offsets of the 32-bit fields in a row's result. Each field has NUM_TOP_TOKENS entries, the best first. An entry
# with a probability of 0 is unused, and the first probability is not positive if the row has no finite maximum.
TOP_IDS, TOP_PROBS, TOP_LOGPROBS, SELECTED_IDS, SELECTED_PROBS, RESULT_WORDS = range(
    0, 6 * NUM_TOP_TOKENS, NUM_TOP_TOKENS
)


def get_group_count(column_count: int) -> int:
    return -(-column_count // GROUP_SIZE)


def estimate_logits_bytes(column_count: int, max_rows: int = MAX_LOGITS_ROWS) -> int:
    """Return the device memory of a `DeviceLogits`: the logits, two arrays for each query, and about 24 rows more."""
    return 4 * GROUP_SIZE * get_group_count(column_count) * (max_rows + 2 * min(max_rows, MAX_QUERIES) + 24)
