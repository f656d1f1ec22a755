"""Packs the codes of an integer format into vectors, and emits the code that unpacks them.

An operand is a vector of levels as the multiplication takes it: 32 bits for each column of one half of a panel. A unit
is eight operands, which alternate between the halves. It is stored in as many vectors as a code has bits, or in six.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specd.backends.cpu import emit
from specd.backends.cpu.emit import I8_VECTOR, I16_VECTOR, I32_VECTOR, Builder, Value, make_constant
from specd.backends.cpu.formats.base import split_into_panels
from specd.backends.cpu.formats.integer_layout import IntegerLayout
from specd.backends.cpu.isa import LANE_COUNT, VECTOR_BYTES

UNIT_OPERANDS = 8
WORD_SHIFTS = (12, 8, 4)  # the fourth of four 16-bit operands is the sum of the others, shifted left by these
WORD_ROUNDING = 8  # packing moves a 16-bit level by at most this


def count_unit_vectors(layout: IntegerLayout) -> int:
    return 6 if layout.has_words else layout.bits


def pack_codes(codes: NDArray[Any], layout: IntegerLayout) -> NDArray[Any]:
    """Rearrange [column, input] as [panel, unit, stored vector, item]."""
    panels = split_into_panels(codes.view(np.uint32))
    operands = panels.reshape(len(panels), -1, UNIT_OPERANDS, LANE_COUNT)
    operands = np.ascontiguousarray(np.moveaxis(operands, 2, 0))  # NumPy is slow on short inner axes
    if layout.has_words:
        words = operands.view(np.uint16)
        vectors = [*_pack_words(words[:4]), *_pack_words(words[4:])]
    elif layout.bits == 8:  # the operands themselves
        vectors = list(operands.view(np.uint8) + np.uint8((layout.levels[0] + layout.level_offset) % 256))
    else:
        vectors = list(np.zeros((layout.bits, *operands.shape[1:]), np.uint32))
        for operand_index, operand in enumerate(operands):
            for vector_index, shift, mask in _iterate_bit_fields(layout.bits, operand_index):
                vectors[vector_index] |= (operand & mask) << shift
    return np.stack([vector.view(np.uint32) for vector in vectors], axis=2)


def unpack_operand(builder: Builder, layout: IntegerLayout, load_vector: Callable[[int], Value], index: int) -> Value:
    """Return operand `index` of the unit whose stored vectors `load_vector` returns by their index."""
    if layout.has_words:
        first_vector = index // 4 * 3
        if index % 4 < 3:
            return load_vector(first_vector + index % 4)
        words = [builder.bitcast(load_vector(first_vector + offset), I16_VECTOR) for offset in range(3)]
        shifted = [
            builder.shl(word, make_constant(I16_VECTOR, shift)) for word, shift in zip(words, WORD_SHIFTS, strict=True)
        ]
        return builder.bitcast(reduce(builder.add, shifted), I32_VECTOR)

    fields = []
    for vector_index, shift, mask in _iterate_bit_fields(layout.bits, index):
        aligned = builder.lshr(load_vector(vector_index), make_constant(I32_VECTOR, shift))
        fields.append(builder.and_(aligned, make_constant(I32_VECTOR, mask)))
    codes = builder.bitcast(reduce(builder.or_, fields), I8_VECTOR)
    if isinstance(layout.levels, range):
        levels = builder.add(codes, make_constant(I8_VECTOR, layout.levels[0] + layout.level_offset))
    else:
        table = [level + layout.level_offset for level in layout.levels] + [0] * (16 - len(layout.levels))
        levels = emit.look_up_bytes(builder, I8_VECTOR(table * (VECTOR_BYTES // 16)), codes)
    return builder.bitcast(levels, I32_VECTOR)


def _iterate_bit_fields(bits: int, operand_index: int) -> Iterator[tuple[int, int, int]]:
    """Yield the one or two parts of an operand's codes: the stored vector, the left shift, and the mask.

    The mask selects the part from four codes, before the shift. Operands fill each byte of a vector in turn. One that
    does not fit has its low bits in the next vector, where they need no shift.
    """
    vector_index, first_bit = divmod(operand_index * bits, 8)
    low_bits = max(0, first_bit + bits - 8)
    yield vector_index, first_bit - low_bits, (2**bits - 2**low_bits) * 0x01010101
    if low_bits:
        yield vector_index + 1, 0, (2**low_bits - 1) * 0x01010101


def _pack_words(levels: NDArray[np.uint16]) -> list[NDArray[np.uint16]]:
    """Return three operands near `levels[:3]`, whose low nibbles are chosen so that they unpack to near `levels[3]`.

    So the kernel multiplies those three as they are stored, and each of the four still has 12 significant bits.
    """
    remainder = (levels[3] + np.uint16(WORD_ROUNDING)) & np.uint16(0xFFF0)
    words: list[NDArray[np.uint16]] = []
    for index in (2, 1, 0):
        shift = np.uint16(WORD_SHIFTS[index])
        nibbles = (remainder >> shift) & np.uint16(15)
        words.insert(0, ((levels[index] + np.uint16(WORD_ROUNDING) - nibbles) & np.uint16(0xFFF0)) + nibbles)
        remainder -= words[0] << shift
    return words
