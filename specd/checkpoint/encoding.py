"""Describes how a quantized matrix stores its weights, whichever program wrote it. It loads no NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


@dataclass(frozen=True, slots=True)
class Factor:
    """An array with one number for each output and each group of `group_size` inputs."""

    dtype: Literal["float32", "float16", "bfloat16", "int8", "uint8"]
    group_size: int  # a power of two from 16 to 256, which divides the number of inputs

    @property
    def item_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2 if self.dtype.endswith("16") else 1


@dataclass(frozen=True, slots=True)
class BlockEncoding:
    """A weight is `product(scales) * (levels[code] - zero_point) - product(minimums)`.

    For example, GGUF's Q4_K has 4-bit codes, and both its scale and its minimum are a float16 for 256 inputs times an
    integer for each 32.
    """

    bits: int  # of a code: 1 to 8
    levels: Sequence[int]  # by code, within int8: a range of 2**bits, or a tuple of up to 16 values
    scales: tuple[Factor, ...]
    minimums: tuple[Factor, ...] = ()
    zero_point: Factor | None = None

    @property
    def factors(self) -> tuple[Factor, ...]:
        return (*self.scales, *self.minimums, *filter(None, [self.zero_point]))

    @property
    def bytes_per_weight(self) -> float:
        return self.bits / 8 + sum(factor.item_bytes / factor.group_size for factor in self.factors)


class IntegerWeights(NamedTuple):
    """Rows of a matrix, in the numbers of a BlockEncoding. Each value is a NumPy array."""

    codes: Any  # [output, input]: uint8 indices into the levels
    factors: Sequence[Any]  # for each of `BlockEncoding.factors`: [output, group], in a dtype that casts to its own


# The E2M1 values of MXFP4 and NVFP4, doubled.
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
MXFP4_ENCODING = BlockEncoding(4, FP4_LEVELS, (Factor("bfloat16", 32),))  # the scale is half of the power of two
