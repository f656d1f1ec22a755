"""Ranking keys: one int64 for a float32 value and its column. The higher value ranks first, then the lower column."""

import triton
import triton.language as tl

from specd.backends.cuda.logits import layout

GROUP_SIZE = tl.constexpr(layout.GROUP_SIZE)
COLUMN_BITS = tl.constexpr(24)
MAX_COLUMN = tl.constexpr((1 << COLUMN_BITS.value) - 1)
NEGATIVE_INFINITY = tl.constexpr(float("-inf"))
MIN_FINITE = tl.constexpr(-3.4028234663852886e38)
NO_KEY = tl.constexpr(-(0x7F800000 << COLUMN_BITS.value) + MAX_COLUMN.value)  # only a key of -inf is not above it


@triton.jit
def make_keys(values, columns):
    bits = values.to(tl.int32, bitcast=True)
    ordered_bits = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # equal for 0.0 and -0.0
    return (ordered_bits.to(tl.int64) << COLUMN_BITS) | (columns ^ MAX_COLUMN).to(tl.int64)


@triton.jit
def get_key_columns(keys):
    return (keys & MAX_COLUMN).to(tl.int32) ^ MAX_COLUMN


@triton.jit
def get_key_values(keys):
    ordered_bits = (keys >> COLUMN_BITS).to(tl.int32)
    magnitudes = tl.abs(ordered_bits).to(tl.float32, bitcast=True)
    return tl.where(ordered_bits < 0, -magnitudes, magnitudes)


@triton.jit
def is_above(values, columns, key):
    """Return `make_keys(values, columns) > key` in 32-bit operations. `key` is that of a number or an infinity."""
    key_value = get_key_values(key)
    return (values > key_value) | ((values == key_value) & (columns < get_key_columns(key)))


@triton.jit
def find_top_keys(keys, ranks, count):
    """Return, for each of `ranks` [1, n], the key of that rank in each row of `keys`. It is NO_KEY from `count` on."""
    top_keys = tl.full((keys.shape[0], ranks.shape[1]), NO_KEY, tl.int64)
    for rank in range(count):
        best_keys = tl.max(keys, 1)[:, None]
        top_keys = tl.where((ranks == rank) & (best_keys > NO_KEY), best_keys, top_keys)
        keys = tl.where(keys == best_keys, NO_KEY, keys)
    return top_keys


@triton.jit
def find_finite_max(values):
    """Return [row, 1]: the maximum of each row, or MIN_FINITE for a row of -inf, so that it can be subtracted."""
    return tl.max(tl.where(values > MIN_FINITE, values, MIN_FINITE), 1)[:, None]
