"""Dequantizes blocks to float16, in the registers from which a tensor core reads them.

A register holds a pair of adjacent inputs, and four threads share a column. So a word has codes of one thread only,
with the even inputs in its low half. Each instruction then handles a pair, and no value moves between threads.
"""

import triton
import triton.language as tl

from specd.backends.cuda.weights import block_layout

_BLOCK_DEPTH = tl.constexpr(block_layout.BLOCK_DEPTH)
_PANEL_COLUMNS = tl.constexpr(block_layout.PANEL_COLUMNS)
_BIAS_BITS = tl.constexpr(0x64006400)  # CODE_BIAS as two float16. The low 10 bits of each count in units of 1.
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def load_block(panels, columns, LAYOUT: tl.constexpr):
    """Return float16 [column, BLOCK_DEPTH]. `panels` [column, 1] points to a block of each column's panel."""
    column_count: tl.constexpr = columns.shape[0]
    codes = tl.full((column_count, 4, _BLOCK_DEPTH // 8), 0 if LAYOUT.has_table else _BIAS_BITS, tl.int32)
    if LAYOUT.has_table and LAYOUT.bits == 4:
        codes = tl.reshape(_look_up_words(_load_plane(panels, columns, 4, 0), LAYOUT), codes.shape)
    else:
        for index in tl.static_range(4):
            if LAYOUT.bits & (8 >> index):
                codes = _add_plane(codes, panels, columns, 8 >> index, LAYOUT.bits & -(16 >> index))
        if LAYOUT.has_table:
            codes = _merge_bits(_look_up_eight(codes | (codes >> 8), LAYOUT, 0), 0x00FF00FF, _BIAS_BITS)

    word_count: tl.constexpr = LAYOUT.factor_word_count
    group_count: tl.constexpr = _BLOCK_DEPTH // LAYOUT.group_size
    factor_offsets = _PANEL_COLUMNS * 4 * LAYOUT.bits + columns * word_count + tl.arange(0, word_count)[None, :]
    scales, offsets = _split_halves(tl.load(panels + factor_offsets))
    if word_count < group_count:
        scales = tl.reshape(tl.join(scales, offsets), (column_count, group_count))

    codes = tl.reshape(codes, (column_count, 4, _BLOCK_DEPTH // 8 // LAYOUT.adjacent_pairs, LAYOUT.adjacent_pairs))
    even, odd = _split_halves(tl.permute(codes, (0, 2, 1, 3)))
    values = tl.reshape(tl.join(even, odd), (column_count, group_count, LAYOUT.group_size))
    offsets = offsets[:, :, None]
    zero_level = offsets if LAYOUT.has_zero_point else -LAYOUT.zero_level
    levels = _multiply_add(values, 1.0, zero_level)
    weights = _multiply_add(levels, scales[:, :, None], offsets if LAYOUT.has_minimum else 0.0)
    return tl.reshape(weights, (column_count, _BLOCK_DEPTH))


@triton.jit
def _load_plane(panels, columns, BITS: tl.constexpr, FIRST_BIT: tl.constexpr):
    return tl.load(panels + _PANEL_COLUMNS * 4 * FIRST_BIT + columns * (4 * BITS) + tl.arange(0, 4 * BITS)[None, :])


@triton.jit
def _add_plane(codes, panels, columns, BITS: tl.constexpr, FIRST_BIT: tl.constexpr):
    """Return `codes` [column, thread, pair], with BITS more of the code in each half, from FIRST_BIT on."""
    column_count: tl.constexpr = columns.shape[0]
    vector_words: tl.constexpr = min(BITS, 4)
    fields = _shift_fields(_load_plane(panels, columns, BITS, FIRST_BIT), -FIRST_BIT, BITS)
    fields = tl.reshape(fields, (column_count, BITS // vector_words, 4, vector_words * 16 // BITS))
    fields = tl.reshape(tl.permute(fields, (0, 2, 1, 3)), codes.shape)
    return _merge_bits(fields, (((1 << BITS) - 1) << FIRST_BIT) * 0x10001, codes)


@triton.jit
def _shift_fields(words, SHIFT: tl.constexpr, STEP: tl.constexpr):
    """Return `words >> (SHIFT + i * STEP)` for each field i of a half, on new axes.

    With a `tl.arange` of shifts, Triton would move the dequantized weights through shared memory.
    """
    if STEP < 16:
        fields = tl.join(_shift_fields(words, SHIFT, 2 * STEP), _shift_fields(words, SHIFT + STEP, 2 * STEP))
    elif SHIFT < 0:
        fields = words << -SHIFT
    else:
        fields = words >> SHIFT
    return fields


@triton.jit
def _merge_bits(words, mask, others):
    """Return `words & mask | others`. With two constants, the compiler would take two instructions."""
    if _IS_INTERPRETED:
        merged = words & mask | others
    else:
        merged = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [words, tl.cast(mask, tl.int32), others],
            tl.int32, is_pure=True, pack=1,
        )  # fmt: skip
    return merged


@triton.jit
def _multiply_add(values, scales, offsets):
    """Return `tl.fma` of float16. The compiler would take instructions to separate and to join the pairs."""
    scales, offsets = tl.cast(scales, tl.float16), tl.cast(offsets, tl.float16)
    if _IS_INTERPRETED:
        results = tl.fma(values, tl.broadcast_to(scales, values.shape), tl.broadcast_to(offsets, values.shape))
    else:
        results = tl.inline_asm_elementwise(
            "fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [values, scales, offsets], tl.float16, is_pure=True, pack=2
        )
    return results


@triton.jit
def _split_halves(words):
    low, high = words.to(tl.int16), (words >> 16).to(tl.int16)
    return low.to(tl.float16, bitcast=True), high.to(tl.float16, bitcast=True)


@triton.jit
def _look_up_words(words, LAYOUT: tl.constexpr):
    """Return [column, word, 2, 2] for 4-bit codes: each pair's levels plus `zero_level`, as float16."""
    indices, sides = words & 0x77777777, _merge_bits(words >> 1, 0x44444444, 0x32103210)
    even, odd = _look_up_nibbles(indices, sides, LAYOUT), _look_up_nibbles(indices >> 16, sides >> 16, LAYOUT)
    first, second = _select_bytes(even, odd, 0x5140), _select_bytes(even, odd, 0x7362)
    pairs = tl.join(first, second)
    return tl.join(_select_bytes(pairs, _BIAS_BITS, 0x5150), _select_bytes(pairs, _BIAS_BITS, 0x5352))


@triton.jit
def _look_up_nibbles(indices, sides, LAYOUT: tl.constexpr):
    return _select_bytes(_look_up_eight(indices, LAYOUT, 0), _look_up_eight(indices, LAYOUT, 2), sides)


@triton.jit
def _look_up_eight(indices, LAYOUT: tl.constexpr, FIRST_WORD: tl.constexpr):
    return _select_bytes(LAYOUT.table_words[FIRST_WORD], LAYOUT.table_words[FIRST_WORD + 1], indices)


@triton.jit
def _select_bytes(low, high, selectors):
    """Return four of the eight bytes of `low` and `high`, by the low nibbles of `selectors`, which are under 8."""
    low, high = tl.cast(low, tl.int32), tl.cast(high, tl.int32)
    selectors = tl.cast(selectors, tl.int32)
    if _IS_INTERPRETED:
        table = (high.to(tl.int64) << 32) | low.to(tl.uint32).to(tl.int64)
        selected = 0
        for index in tl.static_range(4):
            selected |= ((table >> ((selectors >> 4 * index) & 7) * 8) & 0xFF).to(tl.int32) << 8 * index
    else:
        selected = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], tl.int32, is_pure=True, pack=1
        )
    return selected
