"""How quantized weights are stored on the device. The memory estimate needs this, so it loads no torch or Triton.

A block is BLOCK_DEPTH consecutive inputs of one column. Its codes and its factors are in 32-bit words.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from specd.checkpoint.encoding import BlockEncoding

BLOCK_DEPTH = 128
PANEL_COLUMNS = 64  # the blocks of this many columns are adjacent, so a program reads consecutive memory
CODE_BIAS = 1024  # the kernel converts a code to float16 by adding this, which takes only a bitwise OR
CONVERTED_FORMAT = "int8"  # for a quantized matrix that has no BlockEncoding, such as FP8


@dataclass(frozen=True, slots=True)
class BlockLayout:
    """A weight is `scale * (levels[code] - zero_point) - minimum`, with float16 factors for each group of inputs.

    It has at most one of the two offsets. A word of factors is a scale and that offset, or else two groups' scales.
    """

    bits: int
    levels: Sequence[int]
    group_size: int
    has_zero_point: bool = False
    has_minimum: bool = False
    adjacent_pairs: int = 1  # of inputs, that one thread holds. It orders the codes, and affects only the speed.

    @property
    def has_table(self) -> bool:
        return not isinstance(self.levels, range)

    @property
    def table_words(self) -> tuple[int, ...]:
        """The bytes `128 + levels[code]`, as four int32."""
        return struct.unpack("<4i", bytes(128 + level for level in self.levels).ljust(16, b"\0"))

    @property
    def zero_level(self) -> float:
        """The value that the kernel has for the level 0, before it subtracts this."""
        return float(CODE_BIAS + (128 if self.has_table else -self.levels[0]))

    @property
    def plane_bits(self) -> list[int]:
        """The widths of the parts of a code, from its lowest bits on. Each is stored in words of its own."""
        return [bits for bits in (8, 4, 2, 1) if self.bits & bits]

    @property
    def factor_word_count(self) -> int:
        """The number of words that the factors of a block take."""
        return BLOCK_DEPTH // self.group_size // (1 if self.has_zero_point or self.has_minimum else 2)

    @property
    def word_count(self) -> int:
        """The number of words of a block."""
        return self.bits * BLOCK_DEPTH // 32 + self.factor_word_count

    @property
    def bytes_per_weight(self) -> float:
        return 4 * self.word_count / BLOCK_DEPTH


# By the `weights` setting.
QUANTIZED_LAYOUTS = {
    "int8": BlockLayout(8, range(-128, 128), 64),
    "int4": BlockLayout(4, range(16), 64, has_minimum=True),
}


def make_block_layout(encoding: BlockEncoding) -> BlockLayout:
    """Return the layout that has the codes of `encoding`, and the products of its factors."""
    assert not (encoding.zero_point and encoding.minimums)
    max_group_size = BLOCK_DEPTH if encoding.zero_point or encoding.minimums else BLOCK_DEPTH // 2
    group_size = min(max_group_size, *(factor.group_size for factor in encoding.factors))
    return BlockLayout(encoding.bits, encoding.levels, group_size, bool(encoding.zero_point), bool(encoding.minimums))
