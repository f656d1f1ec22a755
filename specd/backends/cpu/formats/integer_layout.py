"""The parameters of an integer format, and what follows from them for this instruction set.

A sum of n products is at most n times the RMS of the levels times the RMS of the activations (Cauchy-Schwarz). The
kernels rely on that bound, so that no sum overflows for any weights and activations. Where bytes are multiplied into
16-bit sums, it determines how many products a lane adds before it is widened.
"""

import math
from dataclasses import dataclass, replace

from specd.backends.cpu import isa
from specd.backends.cpu.capacity import BLOCK_SIZE
from specd.checkpoint.encoding import BlockEncoding, Factor

WORD_CODE_BITS = 12  # such a code is a 16-bit level, and is multiplied with a 16-bit activation


@dataclass(frozen=True, slots=True)
class IntegerLayout(BlockEncoding):
    """An encoding, which may also have WORD_CODE_BITS. Its levels are then a range within int16, and are the codes."""

    is_rotated: bool = False  # whether each BLOCK_SIZE weights were multiplied by a Hadamard matrix
    # The weights promise this for the levels that one lane sums. Without it, every level may be the largest.
    max_level_rms: float = math.inf
    min_input_rms: float = 60  # activations are never scaled to a smaller limit than this, for the sake of longer sums
    # Whether the activations of each 16-bit lane also have an integer scale, which multiplies its sum in the widening.
    has_lane_scales: bool = False

    @property
    def has_words(self) -> bool:
        return self.bits == WORD_CODE_BITS

    @property
    def has_narrow_sums(self) -> bool:
        """Whether products are summed in 16 bits, which x86 does for bytes without VNNI."""
        return not (self.has_words or isa.INT8_DOT or isa.NAME == "neon")

    @property
    def run_scale(self) -> Factor | None:
        """The last scale, if it is an integer. It then multiplies the integer sums, as a part of widening them."""
        *other_scales, scale = self.scales
        return scale if other_scales and scale.dtype == "int8" and not self.zero_point else None

    @property
    def float_scales(self) -> tuple[Factor, ...]:
        return self.scales[:-1] if self.run_scale else self.scales

    @property
    def segment_size(self) -> int:
        """The number of inputs that share `float_scales`, the zero point and one activation scale."""
        return _get_common_size(BLOCK_SIZE, *self.float_scales, self.zero_point)

    @property
    def bias_group_size(self) -> int | None:
        """The number of inputs whose weights have the same constant added, if the layout adds any."""
        return _get_common_size(self.segment_size, *self.minimums) if self.minimums or self.zero_point else None

    @property
    def level_offset(self) -> int:
        """What is added to each level before the multiplication, since x86 multiplies unsigned by signed bytes."""
        return 0 if self.has_words or isa.NAME == "neon" else -min(0, min(self.levels))

    @property
    def run_size(self) -> int:
        """The number of inputs that are summed before widening. With narrow sums, two lanes share them."""
        run_size = _get_common_size(self.segment_size, self.run_scale)
        while self.has_narrow_sums and run_size > 4 and self._get_max_input_rms(run_size // 2) < self.min_input_rms:
            run_size //= 2
        return run_size

    @property
    def lane_size(self) -> int:
        """The number of products in one integer sum."""
        return self.run_size // 2 if self.has_narrow_sums else self.run_size

    @property
    def can_overflow(self) -> bool:
        """Whether the RMS of a lane's levels and activations must be limited. Bytes cannot overflow 32 bits."""
        return self.has_words or self.has_narrow_sums

    @property
    def max_input_rms(self) -> float:
        return self._get_max_input_rms(self.lane_size)

    @property
    def max_pair_sum(self) -> int:
        """The limit for two adjacent activations. x86 saturates their products' sum, which includes `level_offset`."""
        return (2**15 - 1) // (max(self.levels) + self.level_offset)

    def _get_max_input_rms(self, lane_size: int) -> float:
        max_sum = 2**15 - 1 if self.has_narrow_sums else 2**31 - 1
        max_level = max(-min(self.levels), max(self.levels))
        return max_sum / lane_size / min(self.max_level_rms, max_level)


def _get_common_size(max_size: int, *factors: Factor | None) -> int:
    return min([max_size, *(factor.group_size for factor in factors if factor)])


def make_block_layout(encoding: BlockEncoding) -> IntegerLayout:
    """Return the layout for blocks that another program quantized."""
    fields = (encoding.bits, encoding.levels, encoding.scales, encoding.minimums, encoding.zero_point)
    layout = IntegerLayout(*fields, min_input_rms=30)
    # Large levels leave the activations less than seven bits. A scale for each lane restores their precision.
    is_coarse = layout.has_narrow_sums and layout.max_input_rms < 60
    return replace(layout, has_lane_scales=is_coarse and not layout.run_scale)
