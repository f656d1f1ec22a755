"""The family of integer formats: one kernel generator for every IntegerLayout."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specd.backends.cpu import emit, isa
from specd.backends.cpu.capacity import BLOCK_SIZE, pad_size
from specd.backends.cpu.emit import (
    F16,
    F32,
    F32_VECTOR,
    I8,
    I16,
    I32,
    I32_VECTOR,
    I64,
    Builder,
    Value,
    make_vector_type,
)
from specd.backends.cpu.formats import dot_products, integer_codes
from specd.backends.cpu.formats.base import TileStep, TileSums, WeightFormat, split_into_panels
from specd.backends.cpu.formats.butterflies import rotate_group
from specd.backends.cpu.formats.integer_codes import UNIT_OPERANDS
from specd.backends.cpu.formats.integer_inputs import InputEncoding
from specd.backends.cpu.formats.integer_layout import IntegerLayout
from specd.backends.cpu.isa import CACHE_LINE_BYTES, LANE_COUNT, PANEL_WIDTH, VECTOR_BYTES
from specd.checkpoint.encoding import Factor, IntegerWeights

UNIT_INPUT_BYTES = 4 * UNIT_OPERANDS // 2  # of the activations that one unit of codes multiplies
MAX_UNROLLED_UNITS = 2  # of a run; unrolling four is 5% slower in prefill
FACTOR_TYPES = {"float32": F32, "float16": F16, "bfloat16": I16, "int8": I8, "uint8": I8}

FactorLoader = Callable[[int, int, int], Value]  # (index of the factor, input within the segment, half of the panel)


class IntegerFormat(WeightFormat):
    """A step is the factors of groups above BLOCK_SIZE, then its blocks: units of codes, and the other factors."""

    def __init__(
        self, layout: IntegerLayout, convert_chunk: Callable[[Any], IntegerWeights], is_unpacked: bool = False
    ) -> None:
        """`convert_chunk` returns the codes and factors of the argument of `pack_chunk`."""
        self.needs_unpacking = layout.bits != 8 and not is_unpacked
        self.layout = layout
        self._convert_chunk = convert_chunk
        self._encoding = InputEncoding(layout)
        self._unit_size = UNIT_INPUT_BYTES // self._encoding.item_bytes
        self._unit_bytes = VECTOR_BYTES * (
            integer_codes.count_unit_vectors(layout) if self.needs_unpacking else UNIT_OPERANDS
        )
        self.step_depth = max(BLOCK_SIZE, *(factor.group_size for factor in layout.factors))
        self.input_step_bytes = self.step_depth // layout.segment_size * self._encoding.segment_bytes
        self._block_count = self.step_depth // BLOCK_SIZE
        self._code_bytes = BLOCK_SIZE // self._unit_size * self._unit_bytes  # of a block
        self._factor_offsets = []  # within the step or the block
        header_end, block_end = 0, self._code_bytes
        for factor in layout.factors:
            group_bytes = PANEL_WIDTH * factor.item_bytes
            if _is_in_block(factor):
                self._factor_offsets.append(block_end)
                block_end += BLOCK_SIZE // factor.group_size * group_bytes
            else:
                self._factor_offsets.append(header_end)
                header_end += self.step_depth // factor.group_size * group_bytes
        self._step_header_bytes = pad_size(header_end, VECTOR_BYTES)
        self._block_bytes = pad_size(block_end, VECTOR_BYTES)
        self.step_bytes = self._step_header_bytes + self._block_count * self._block_bytes
        if isa.REGISTER_COUNT == 16 and layout.has_narrow_sums and not layout.is_rotated:
            self.max_tile_rows = 5  # their factors make six rows spill, which is up to 15% slower on Zen 3
        # This scales the value for 16-bit floats by the size of a weight, and by the speed of the arithmetic.
        speedup = (2 if isa.INT8_DOT else 1.4) * (1 if layout.has_words else 1.7)
        self.memory_bound_rows = min(self.max_tile_rows, round(self.memory_bound_rows * layout.bits / 16 * speedup))

    def pack_chunk(self, chunk: Any) -> NDArray[Any]:
        codes, factors = self._convert_chunk(chunk)
        steps = np.zeros((len(codes) // PANEL_WIDTH, codes.shape[1] // self.step_depth, self.step_bytes), np.uint8)
        blocks = steps[:, :, self._step_header_bytes :].reshape(*steps.shape[:2], self._block_count, self._block_bytes)

        def write_part(destination: NDArray[np.uint8], offset: int, part: NDArray[Any]) -> None:
            part_bytes = part.view(np.uint8).reshape(*destination.shape[:-1], -1)
            destination[..., offset : offset + part_bytes.shape[-1]] = part_bytes

        write_part(blocks, 0, integer_codes.pack_codes(codes, self.layout))
        for factor, offset, values in zip(self.layout.factors, self._factor_offsets, factors, strict=True):
            panels = split_into_panels(values.astype(factor.dtype, copy=False))
            write_part(blocks if _is_in_block(factor) else steps, offset, panels)
        return steps

    def make_unpacked(self) -> "IntegerFormat":
        """Return the format that `unpack_step` writes, whose units are their operands."""
        unpacked = IntegerFormat(self.layout, self._convert_chunk, is_unpacked=True)
        unpacked.max_tile_rows = self.max_tile_rows
        return unpacked

    def unpack_step(self, builder: Builder, source: Value, destination: Value) -> None:
        """Emit code that unpacks the codes of the step at `source`, and copies its factors."""
        unpacked = self.make_unpacked()
        _copy_vectors(builder, source, destination, self._step_header_bytes)

        def unpack_block(block_index: Value, _: list[Value]) -> list[Value]:
            block_source = self._locate_block(builder, source, block_index)
            block_destination = unpacked._locate_block(builder, destination, block_index)
            for _unit in range(BLOCK_SIZE // self._unit_size):
                offsets = range(0, self._unit_bytes, VECTOR_BYTES)
                vectors = [emit.load(builder, I32_VECTOR, block_source, offset) for offset in offsets]
                for index in range(UNIT_OPERANDS):
                    operand = integer_codes.unpack_operand(builder, self.layout, vectors.__getitem__, index)
                    emit.store(builder, operand, block_destination, index * VECTOR_BYTES)
                block_source = emit.offset_pointer(builder, block_source, self._unit_bytes)
                block_destination = emit.offset_pointer(builder, block_destination, unpacked._unit_bytes)
            _copy_vectors(builder, block_source, block_destination, self._block_bytes - self._code_bytes)
            return []

        emit.fold_loop(builder, self._block_count, unpack_block, [])

    def encode_block(self, builder: Builder, block: list[Value], destination: Value) -> None:
        if self.layout.is_rotated:
            block = rotate_group(builder, block)
        vector_count = self.layout.segment_size // LANE_COUNT
        for index in range(len(block) // vector_count):
            segment = block[index * vector_count : (index + 1) * vector_count]
            segment_destination = emit.offset_pointer(builder, destination, index * self._encoding.segment_bytes)
            self._encoding.encode_segment(builder, segment, segment_destination)

    def accumulate_step(self, builder: Builder, step: TileStep, sums: TileSums) -> TileSums:
        segment_size = self.layout.segment_size
        _emit_prefetches(step, self._step_header_bytes)

        def add_block(block_index: Value, flat_sums: list[Value]) -> list[Value]:
            _emit_prefetches(step, self._block_bytes - self._code_bytes)
            block = step.advance(builder, block_index, 0, self.get_input_row_bytes(BLOCK_SIZE))
            block = replace(block, weights=self._locate_block(builder, step.weights, block_index))
            for first_input in range(0, BLOCK_SIZE, segment_size):
                code_bytes = self._code_bytes * segment_size // BLOCK_SIZE
                segment = block.advance(
                    builder, I64(first_input // segment_size), code_bytes, self._encoding.segment_bytes
                )
                load_factor = partial(self._load_factor, builder, step.weights, block_index, first_input)
                flat_sums = self._add_segment(builder, segment, load_factor, flat_sums)
            return flat_sums

        flat_sums = emit.fold_loop(builder, self._block_count, add_block, [value for row in sums for value in row])
        return [flat_sums[index : index + 2] for index in range(0, len(flat_sums), 2)]

    def _locate_block(self, builder: Builder, step: Value, block_index: Value) -> Value:
        first_block = emit.offset_pointer(builder, step, self._step_header_bytes)
        return builder.gep(first_block, [builder.mul(block_index, I64(self._block_bytes))])

    def _load_factor(
        self,
        builder: Builder,
        step: Value,
        block_index: Value,
        segment_start: int,
        index: int,
        input_index: int,
        half: int,
    ) -> Value:
        """Return the vector of `layout.factors[index]` for `input_index` within the segment, in its stored type."""
        factor = self.layout.factors[index]
        if _is_in_block(factor):
            start = self._locate_block(builder, step, block_index)
            group_index = I64((segment_start + input_index) // factor.group_size)
        else:
            start = step
            is_single = factor.group_size == self.step_depth
            group_index = I64(0) if is_single else builder.udiv(block_index, I64(factor.group_size // BLOCK_SIZE))
        group = builder.gep(start, [builder.mul(group_index, I64(PANEL_WIDTH * factor.item_bytes))])
        offset = self._factor_offsets[index] + half * LANE_COUNT * factor.item_bytes
        return emit.load(builder, make_vector_type(FACTOR_TYPES[factor.dtype]), group, offset)

    def _add_segment(
        self, builder: Builder, segment: TileStep, load_factor: FactorLoader, sums: list[Value]
    ) -> list[Value]:
        """Return `sums` plus the products of `segment`. Sums are by row, and then by half of the panel."""
        layout, encoding = self.layout, self._encoding

        def load_product(first_index: int, count: int, input_index: int, half: int) -> Value:
            factors = list(enumerate(layout.factors))[first_index:][:count]
            values = [
                _convert_factor(builder, load_factor(index, input_index, half), factor) for index, factor in factors
            ]
            return reduce(builder.fmul, values) if values else emit.make_constant(F32_VECTOR, 0.0)

        def load_bias(input_index: int, half: int) -> Value:
            minimum = load_product(len(layout.scales), len(layout.minimums), input_index, half)
            if layout.zero_point:
                minimum = emit.fma(builder, scales[half], load_product(-1, 1, input_index, half), minimum)
            return builder.fneg(minimum)

        integer_sums = self._sum_run(builder, segment, load_factor, 0)
        for run_index in range(1, layout.segment_size // layout.run_size):
            run_sums = self._sum_run(builder, segment, load_factor, run_index)
            integer_sums = [emit.pin_value(builder, value) for value in map(builder.add, integer_sums, run_sums)]
        scales = [load_product(0, len(layout.float_scales), 0, half) for half in (0, 1)]
        bias_starts = range(0, layout.segment_size, layout.bias_group_size) if layout.bias_group_size else ()
        biases = [[load_bias(input_index, half) for input_index in bias_starts] for half in (0, 1)]
        new_sums = []
        for row, inputs in enumerate(segment.inputs):
            offsets = [encoding.scale_offset, *range(encoding.totals_offset, encoding.segment_bytes, 4)]
            input_scale, *totals = (emit.splat(builder, emit.load(builder, F32, inputs, offset)) for offset in offsets)
            for half in (0, 1):
                products = builder.sitofp(integer_sums[2 * row + half], F32_VECTOR)
                new_sum = emit.fma(builder, products, builder.fmul(scales[half], input_scale), sums[2 * row + half])
                for bias, total in zip(biases[half], totals, strict=True):
                    new_sum = emit.fma(builder, bias, total, new_sum)
                new_sums.append(emit.pin_value(builder, new_sum))
        return new_sums

    def _sum_run(self, builder: Builder, segment: TileStep, load_factor: FactorLoader, run_index: int) -> list[Value]:
        """Return the scaled 32-bit sums of one run, which is several units or a part of one."""
        layout = self.layout
        run_bytes = layout.run_size * self._encoding.item_bytes
        first_unit, first_byte = divmod(run_index * run_bytes, UNIT_INPUT_BYTES)
        input_offsets = range(first_byte, min(first_byte + run_bytes, UNIT_INPUT_BYTES), 4)

        def add_unit(unit_index: Value, sums: list[Value]) -> list[Value]:
            unit = segment.advance(
                builder, builder.add(unit_index, I64(first_unit)), self._unit_bytes, UNIT_INPUT_BYTES
            )
            return self._add_unit(builder, unit, input_offsets, sums)

        row_sums = [emit.make_constant(I32_VECTOR, 0)] * len(segment.inputs)
        if layout.level_offset:
            row_sums = list(segment.splat_inputs(builder, I32, self._encoding.initial_sums_offset + 4 * run_index))
        sums = [initial_sum for initial_sum in row_sums for _ in (0, 1)]
        unit_count = max(1, run_bytes // UNIT_INPUT_BYTES)
        if unit_count > MAX_UNROLLED_UNITS:
            sums = emit.fold_loop(builder, unit_count, add_unit, sums)
        else:
            for unit_index in range(unit_count):
                sums = add_unit(I64(unit_index), sums)

        return self._scale_run(builder, segment, load_factor, run_index, sums)

    def _scale_run(
        self, builder: Builder, segment: TileStep, load_factor: FactorLoader, run_index: int, sums: list[Value]
    ) -> list[Value]:
        """Return the `sums` of a run in 32 bits, times the integer scales of the weights or of the activations."""
        layout = self.layout
        if layout.has_lane_scales:
            row_scales = segment.splat_inputs(builder, I32, self._encoding.lane_scales_offset + 4 * run_index)
            multipliers = (scales for scales in row_scales for _ in (0, 1))
            return list(map(partial(dot_products.widen_sums, builder), sums, multipliers))
        if not layout.run_scale:
            return [dot_products.widen_sums(builder, value, None) for value in sums] if layout.has_narrow_sums else sums
        scales = [load_factor(len(layout.float_scales), run_index * layout.run_size, half) for half in (0, 1)]
        if not layout.has_narrow_sums:
            return list(map(builder.mul, sums, itertools.cycle([builder.sext(half, I32_VECTOR) for half in scales])))
        scales = [dot_products.expand_scales(builder, half) for half in scales]
        return list(map(partial(dot_products.widen_sums, builder), sums, itertools.cycle(scales)))

    def _add_unit(self, builder: Builder, unit: TileStep, input_offsets: range, sums: list[Value]) -> list[Value]:
        """Return `sums` plus the products of `unit` with the 32 bits of activations at each of `input_offsets`."""
        add_products = dot_products.add_word_products if self.layout.has_words else dot_products.add_byte_products
        load_vector = cache(lambda index: unit.load_weights(builder, I32_VECTOR, index * VECTOR_BYTES))
        load_operand = (
            partial(integer_codes.unpack_operand, builder, self.layout, load_vector)
            if self.needs_unpacking
            else load_vector
        )
        sums = list(sums)
        for input_offset in input_offsets:
            weights = [load_operand(input_offset // 2 + half) for half in (0, 1)]
            for row, inputs in enumerate(unit.splat_inputs(builder, I32, input_offset)):
                for half in (0, 1):
                    new_sums = add_products(builder, sums[2 * row + half], weights[half], inputs)
                    sums[2 * row + half] = emit.pin_value(builder, new_sums)
        return sums


def _is_in_block(factor: Factor) -> bool:
    return factor.group_size <= BLOCK_SIZE


def _copy_vectors(builder: Builder, source: Value, destination: Value, byte_count: int) -> None:
    for offset in range(0, byte_count, VECTOR_BYTES):
        emit.store(builder, emit.load(builder, I32_VECTOR, source, offset), destination, offset)


def _emit_prefetches(step: TileStep, byte_count: int) -> None:
    for _ in range(0, byte_count, CACHE_LINE_BYTES):
        step.emit_prefetch()


def _convert_factor(builder: Builder, values: Value, factor: Factor) -> Value:
    """Return the stored `values` of `factor` as float32."""
    if factor.dtype == "bfloat16":
        bits = builder.shl(builder.zext(values, I32_VECTOR), emit.make_constant(I32_VECTOR, 16))
        return builder.bitcast(bits, F32_VECTOR)
    converters = {"int8": builder.sitofp, "uint8": builder.uitofp}
    return converters.get(factor.dtype, builder.fpext)(values, F32_VECTOR)
