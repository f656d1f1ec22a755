"""bf16 weights stored losslessly in 12 bits, for the AVX-512 bf16 dot product. Activations are rounded to bf16.

A weight's high byte, which is its sign and seven bits of its exponent, nearly always has one of 16 values. A panel's
header is the table of those, and its steps hold each weight's low byte and the 4-bit index of its high byte. The few
other weights are outliers: they are zero in the panel, and are listed after the matrix's last panel.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specd.backends.cpu import emit
from specd.backends.cpu.capacity import pad_size
from specd.backends.cpu.emit import (
    F32,
    F32_VECTOR,
    I8_VECTOR,
    I16,
    I32,
    I32_VECTOR,
    I64,
    Builder,
    Value,
    make_constant,
    make_vector_type,
)
from specd.backends.cpu.formats.base import TileStep, TileSums, WeightFormat, split_into_panels
from specd.backends.cpu.formats.floats import convert_to_bf16_bits
from specd.backends.cpu.isa import CACHE_LINE_BYTES, LANE_COUNT, PANEL_WIDTH, VECTOR_BYTES
from specd.backends.jit.declarations import BytePointer, Float32, FloatPointer, ir_intrinsic, kernel_helper

OUTLIER_DTYPE = np.dtype([("input", np.uint32), ("column", np.uint16), ("bits", np.uint16)])
OUTLIER_BYTES = OUTLIER_DTYPE.itemsize
TABLE_SIZE = 16
NOT_IN_TABLE = TABLE_SIZE
SAMPLE_STRIDE = 13  # every 13th weight is counted to find the most frequent high bytes
NEGATIVE_ZERO_BITS = 0x8000
DOT_PRODUCT_INTRINSIC = "llvm.x86.avx512bf16.dpbf16ps.512"


class PackedBFloat16Chunk(NamedTuple):
    panels: NDArray[np.uint8]  # [panel, byte]
    outliers: NDArray[Any]  # of OUTLIER_DTYPE, ordered by panel
    outlier_counts: NDArray[np.intp]  # [panel]


class PackedBFloat16Format(WeightFormat):
    """A step is the low bytes of the weights for two inputs, then their table indices, two in each byte."""

    step_depth = 2
    step_bytes = 3 * VECTOR_BYTES // 2
    header_bytes = VECTOR_BYTES
    memory_bound_rows = 12

    def pack_chunk(self, chunk: NDArray[Any]) -> PackedBFloat16Chunk:
        input_pairs = split_into_panels(convert_to_bf16_bits(chunk).view(np.uint32)).view(np.uint64)
        panel_count = len(input_pairs)
        # [panel, pair of inputs, quarter of a vector, half of the panel, pair of columns]. The kernel's byte
        # interleaving restores the column order.
        reordered = input_pairs.reshape(panel_count, -1, 2, 4, 2).transpose(0, 1, 3, 2, 4)
        bits = np.ascontiguousarray(reordered).view(np.uint16)
        low_bytes = bits.astype(np.uint8).ravel()
        high_bytes = (bits >> 8).astype(np.uint8).ravel()

        table = _choose_table(high_bytes)
        index_by_high_byte = np.full(256, NOT_IN_TABLE, np.uint8)
        index_by_high_byte[table] = range(TABLE_SIZE)
        indices = np.frombuffer(bytearray(high_bytes).translate(index_by_high_byte.tobytes()), np.uint8)
        outlier_offsets = np.flatnonzero(indices == NOT_IN_TABLE)
        low_bytes[outlier_offsets] = 0
        indices[outlier_offsets] = 0

        index_halves = indices.reshape(panel_count, -1, 2, VECTOR_BYTES // 2)
        nibbles = index_halves[:, :, 0] | index_halves[:, :, 1] * np.uint8(16)
        steps = np.concatenate([low_bytes.reshape(panel_count, -1, VECTOR_BYTES), nibbles], axis=2)
        headers = np.tile(table, (panel_count, VECTOR_BYTES // TABLE_SIZE))
        panels = np.concatenate([headers, steps.reshape(panel_count, -1)], axis=1)
        return PackedBFloat16Chunk(panels, *_list_outliers(bits, outlier_offsets))

    def join_chunks(self, packed_chunks: Iterator[PackedBFloat16Chunk]) -> Iterator[NDArray[Any]]:
        """Yield the panels, then the outlier section: int64 byte offsets into that section, then the outliers.

        The outliers of panel i are between offsets i and i + 1.
        """
        outlier_bytes = []
        outlier_counts = [0]
        for chunk in packed_chunks:
            yield chunk.panels
            outlier_bytes.append(chunk.outliers.tobytes())
            outlier_counts += chunk.outlier_counts.tolist()
        offsets = 8 * len(outlier_counts) + OUTLIER_BYTES * np.cumsum(outlier_counts, dtype=np.int64)
        section = offsets.tobytes() + b"".join(outlier_bytes)
        yield np.frombuffer(section.ljust(pad_size(len(section), CACHE_LINE_BYTES), b"\0"), np.uint8)

    def encode_block(self, builder: Builder, block: list[Value], destination: Value) -> None:
        shift = make_constant(I32_VECTOR, 16)
        for index, values in enumerate(block):  # round to nearest, with ties to even
            bits = builder.bitcast(values, I32_VECTOR)
            is_odd = builder.and_(builder.lshr(bits, shift), make_constant(I32_VECTOR, 1))
            biased_bits = builder.add(builder.add(bits, make_constant(I32_VECTOR, 0x7FFF)), is_odd)
            rounded = builder.trunc(builder.lshr(biased_bits, shift), make_vector_type(I16))
            emit.store(builder, rounded, destination, index * VECTOR_BYTES // 2)

    def accumulate_step(self, builder: Builder, step: TileStep, sums: TileSums) -> TileSums:
        half_lane_count = LANE_COUNT // 2
        low_bytes = step.load_weights(builder, I8_VECTOR, 0)
        nibbles = step.load_weights(builder, make_vector_type(I32, half_lane_count), VECTOR_BYTES)
        repeated_nibbles = emit.shuffle(builder, nibbles, [*range(half_lane_count)] * 2)
        indices = builder.lshr(repeated_nibbles, I32_VECTOR([0] * half_lane_count + [4] * half_lane_count))
        high_bytes = emit.look_up_bytes(
            builder, step.header, builder.and_(indices, make_constant(I32_VECTOR, 0x0F0F0F0F))
        )
        weights = [
            builder.bitcast(builder.shuffle_vector(low_bytes, high_bytes, _make_interleave_mask(half)), I32_VECTOR)
            for half in (0, 1)
        ]
        return [
            [
                emit.call(builder, DOT_PRODUCT_INTRINSIC, F32_VECTOR, row_sums[half], weights[half], activations)
                for half in (0, 1)
            ]
            for activations, row_sums in zip(step.splat_inputs(builder, I32), sums, strict=True)
        ]


def _choose_table(high_bytes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return 0, which padding and outliers need, then the most frequent other values of `high_bytes`."""
    counts = np.bincount(high_bytes[::SAMPLE_STRIDE], minlength=256)
    most_frequent = 1 + np.argsort(-counts[1:])[: TABLE_SIZE - 1]
    return np.array([0, *most_frequent], np.uint8)


def _list_outliers(bits: NDArray[np.uint16], offsets: NDArray[np.intp]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Return the outlier records for the flat `offsets` into the reordered `bits`, and their number in each panel."""
    flat_bits = bits.ravel()
    offsets = offsets[flat_bits[offsets] != NEGATIVE_ZERO_BITS]  # it adds nothing to a sum
    panel, input_pair, quarter, half, column, input_in_pair = np.unravel_index(offsets, (*bits.shape[:4], 4, 2))
    fields = [2 * input_pair + input_in_pair, 16 * half + 4 * quarter + column, flat_bits[offsets]]
    return np.rec.fromarrays(fields, OUTLIER_DTYPE), np.bincount(panel, minlength=len(bits))


def _make_interleave_mask(half: int) -> Value:
    """Return the shuffle mask that pairs the low and high bytes of the weights in `half` of the panel."""
    low_indices = [16 * quarter + 8 * half + byte for quarter in range(4) for byte in range(8)]
    mask = [low_index + offset for low_index in low_indices for offset in (0, VECTOR_BYTES)]
    return make_vector_type(I32, VECTOR_BYTES)(mask)


@kernel_helper
def add_outliers(
    section: BytePointer,
    panel_index: int,
    row_count: int,
    inputs: BytePointer,
    input_stride: int,
    outputs: FloatPointer,
    output_stride: int,
) -> None:
    """Add the products of a panel's outliers to its `outputs`, in the same order for every row."""
    start_offset = _load_int64(section + 8 * panel_index)
    end_offset = _load_int64(section + 8 * panel_index + 8)
    for offset in range(start_offset, end_offset, OUTLIER_BYTES):
        record = _load_int64(section + offset)  # the fields of OUTLIER_DTYPE
        weight = _load_bf16(section + offset + 6)
        activation = inputs + 2 * (record & 0xFFFFFFFF)
        output = outputs + (record >> 32) % PANEL_WIDTH
        for row in range(row_count):
            output[row * output_stride] += weight * _load_bf16(activation + row * input_stride)


@ir_intrinsic
def _load_int64(builder: Builder, source: BytePointer) -> int:
    return emit.load(builder, I64, source)  # type: ignore[no-any-return]


@ir_intrinsic
def _load_bf16(builder: Builder, source: BytePointer) -> Float32:
    bits = builder.zext(emit.load(builder, I16, source), I32)
    return builder.bitcast(builder.shl(bits, I32(16)), F32)
