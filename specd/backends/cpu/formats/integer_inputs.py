"""Quantizes activations for an integer format: to 8 bits, or to about 14 for its 16-bit levels."""

from functools import reduce

from specd.backends.cpu import emit
from specd.backends.cpu.emit import F32, I8, I16, I32, Builder, Value, make_vector_type
from specd.backends.cpu.formats import butterflies
from specd.backends.cpu.formats.integer_layout import IntegerLayout
from specd.backends.cpu.isa import LANE_COUNT


class InputEncoding:
    """The byte offsets in one encoded segment, which starts with its integers."""

    def __init__(self, layout: IntegerLayout) -> None:
        self._layout = layout
        self.item_bytes = 2 if layout.has_words else 1
        self.scale_offset = layout.segment_size * self.item_bytes  # float32
        # For each run, the 32 bits that its sums start from. They cancel the layout's `level_offset`.
        self.initial_sums_offset = self.scale_offset + 4
        run_bytes = 4 * (layout.segment_size // layout.run_size)
        self.lane_scales_offset = self.initial_sums_offset + run_bytes * bool(layout.level_offset)  # two int16 by run
        # For each group with a bias, a float32: the sum of its quantized activations.
        self.totals_offset = self.lane_scales_offset + run_bytes * layout.has_lane_scales
        self.total_count = layout.segment_size // layout.bias_group_size if layout.bias_group_size else 0
        self.segment_bytes = self.totals_offset + 4 * self.total_count

    def encode_segment(self, builder: Builder, segment: list[Value], destination: Value) -> None:
        layout = self._layout
        lane_scales = None
        if layout.has_lane_scales:
            scale, lane_scales = butterflies.compute_lane_scales(builder, segment, layout)
            self._store_lane_values(builder, lane_scales, destination, self.lane_scales_offset)
            quotients = list(map(builder.fdiv, segment, butterflies.multiply_group(builder, lane_scales, scale)))
        else:
            max_item = 2 ** (8 * self.item_bytes - 1) - 1
            scale = butterflies.compute_min_scale(
                builder, segment, layout, max_item, layout.max_input_rms, layout.max_pair_sum
            )
            quotients = butterflies.multiply_group(builder, segment, builder.fdiv(F32(1), scale))
        emit.store(builder, scale, destination, self.scale_offset)

        rounded = []
        item_type = make_vector_type(I16 if layout.has_words else I8)
        for index, values in enumerate(quotients):
            as_floats, as_integers = emit.round_to_nearest(builder, values)
            emit.store(
                builder, builder.trunc(as_integers, item_type), destination, index * LANE_COUNT * self.item_bytes
            )
            rounded.append(as_floats)
        if layout.level_offset:  # in 16 bits these sums wrap around, and the products undo that
            sums = butterflies.sum_lanes(builder, rounded, layout)
            sums = butterflies.multiply_group(builder, sums, F32(-layout.level_offset))
            self._store_lane_values(builder, sums, destination, self.initial_sums_offset)
        if lane_scales:
            rounded = list(map(builder.fmul, rounded, lane_scales))
        for index in range(self.total_count):
            vector_count = len(rounded) // self.total_count
            group = rounded[index * vector_count : (index + 1) * vector_count]
            total = emit.reduce_lanes(builder, reduce(builder.fadd, group), builder.fadd)
            emit.store(builder, builder.fmul(total, scale), destination, self.totals_offset + 4 * index)

    def _store_lane_values(self, builder: Builder, group: list[Value], destination: Value, offset_bytes: int) -> None:
        """Store 32 bits for each run: an integer for each of its lanes, which `group` has for each input."""
        layout = self._layout
        integers = [emit.round_to_nearest(builder, values)[1] for values in group]
        for first_input in range(0, layout.segment_size, layout.run_size):
            vector_index, lane = divmod(first_input, LANE_COUNT)
            run_offset = offset_bytes + 4 * (first_input // layout.run_size)
            for byte_offset in (0, 2) if layout.has_narrow_sums else (0,):
                value = builder.extract_element(integers[vector_index], I32(lane + byte_offset))
                value = builder.trunc(value, I16) if layout.has_narrow_sums else value
                emit.store(builder, value, destination, run_offset + byte_offset)
