"""Reads rows of packed integers and of scales. Each function returns [row, column], and maps the file only briefly."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from specd.checkpoint.safetensors_file import SafetensorsTensor
from specd.checkpoint.tensors import Indices

WORD_BITS = 32
EXPONENT_DTYPES = ("U8", "F8_E8M0")  # a scale of these is a power of two, stored as its exponent plus EXPONENT_BIAS
EXPONENT_BIAS = 127


def read_rows(tensor: SafetensorsTensor, rows: Indices, row_size: int | None = None) -> NDArray[Any]:
    """Return `rows` of `tensor`, as a matrix with `row_size` columns. The default is the size of its last axis."""
    return tensor.map_array().reshape(-1, row_size or tensor.shape[-1])[rows]


def read_columns(tensor: SafetensorsTensor, columns: Indices) -> NDArray[Any]:
    """Return `tensor.T[columns]`. Copying their range first reads the file in order, which is several times faster."""
    start = columns.min()
    window = tensor.read_slice(slice(None), slice(start, columns.max() + 1))
    return np.ascontiguousarray(window.T[columns - start])


def unpack_codes(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Return the integers of `bits` bits in each row of `words`, which is a bit stream from the lowest bit on."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return packed
    if bits == 4:  # the most common width, at a third of the general cost
        pairs = packed.astype(np.uint16)
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8)

    row_count, byte_count = packed.shape
    groups = np.pad(packed, ((0, 0), (0, -byte_count % bits))).reshape(-1, bits)  # each has 8 codes
    codes = np.empty((len(groups), 8), np.uint8)
    for index in range(8):
        byte_index, shift = divmod(index * bits, 8)
        codes[:, index] = groups[:, byte_index] >> shift
        if shift + bits > 8:
            codes[:, index] |= groups[:, byte_index + 1] << (8 - shift)
    codes &= 2**bits - 1
    return codes.reshape(row_count, -1)[:, : byte_count * 8 // bits]


def unpack_rows(words: NDArray[Any], rows: Indices, bits: int, word_addend: int = 0) -> NDArray[np.uint8]:
    """Return `rows` of the integers in `words`, each of whose columns is a bit stream, after adding `word_addend`."""
    first_run, last_run = rows.min() // WORD_BITS, rows.max() // WORD_BITS  # a run of 32 integers fills `bits` words
    window = words[first_run * bits : (last_run + 1) * bits].astype(np.uint32) + np.uint32(word_addend)
    codes: NDArray[np.uint8] = unpack_codes(window.T, bits).T[rows - first_run * WORD_BITS]
    return codes


def count_words(code_count: int, bits: int) -> int:
    return count_blocks(code_count * bits, WORD_BITS)


def count_blocks(size: int, block_size: int | None) -> int:
    """Return the number of blocks that cover an axis. The last may be partial, and None is the whole axis."""
    return -(-size // (block_size or size))


def decode_exponents(exponents: NDArray[Any]) -> NDArray[np.float32]:
    """Return the values of E8M0 scales."""
    scales: NDArray[np.float32] = np.ldexp(np.float32(1), exponents.astype(np.int32) - EXPONENT_BIAS)
    return scales
