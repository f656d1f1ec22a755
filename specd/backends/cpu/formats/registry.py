"""The weight formats for this instruction set, by the name that the index of the packed file stores."""

import json
from dataclasses import astuple
from functools import cache, partial

from specd.backends.cpu import isa
from specd.backends.cpu.formats.base import WeightFormat
from specd.backends.cpu.formats.bf16_packed import PackedBFloat16Format
from specd.backends.cpu.formats.floats import BFloat16Format, Float16Format, Float32Format
from specd.backends.cpu.formats.integer_layout import make_block_layout
from specd.backends.cpu.formats.integers import IntegerFormat
from specd.backends.cpu.formats.quantizer import QUANTIZATIONS, quantize_matrix
from specd.checkpoint.encoding import BlockEncoding, Factor

NAMED_FORMATS: dict[str, WeightFormat] = {
    "fp32": Float32Format(),
    "fp16": Float16Format(),
    "bf16": PackedBFloat16Format() if isa.BF16_DOT else BFloat16Format(),
    **{
        name: IntegerFormat(quantization.layout, partial(quantize_matrix, format_name=name))
        for name, quantization in QUANTIZATIONS.items()
    },
}


def make_format_name(encoding: BlockEncoding) -> str:
    """Return the name of the format that multiplies blocks of `encoding` unchanged. It is the encoding as JSON."""
    bits, levels, *factors = astuple(encoding)
    return json.dumps([bits, levels[0] if isinstance(levels, range) else levels, *factors], separators=(",", ":"))


@cache
def get_weight_format(name: str) -> WeightFormat:
    """Return one of NAMED_FORMATS, or the format of a `make_format_name`, which packs chunks of IntegerWeights."""
    if name in NAMED_FORMATS:
        return NAMED_FORMATS[name]
    bits, levels, scales, minimums, zero_point = json.loads(name)
    encoding = BlockEncoding(
        bits,
        range(levels, levels + 2**bits) if isinstance(levels, int) else tuple(levels),
        tuple(Factor(*fields) for fields in scales),
        tuple(Factor(*fields) for fields in minimums),
        zero_point and Factor(*zero_point),
    )
    return IntegerFormat(make_block_layout(encoding), lambda weights: weights)
