"""Types and operations of LLVM IR for the kernel generators. An operation is named after the instruction it emits."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from llvmlite import ir

from specd.backends.cpu import isa
from specd.backends.cpu.isa import LANE_COUNT, VECTOR_BYTES

# llvmlite has no type annotations.
Builder = Any
IrType = Any
Value = Any


class _LazyCgutils:
    """`numba.core.cgutils`, imported on first use, so that loading cached kernels does not import Numba."""

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("numba.core.cgutils"), name)


cgutils = _LazyCgutils()


def make_vector_type(element_type: IrType, lane_count: int = LANE_COUNT) -> IrType:
    return ir.VectorType(element_type, lane_count)


I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F16 = ir.HalfType()
F32 = ir.FloatType()
VOID = ir.VoidType()
# Each of these fills one register.
I8_VECTOR = make_vector_type(I8, VECTOR_BYTES)
I16_VECTOR = make_vector_type(I16, VECTOR_BYTES // 2)
I32_VECTOR = make_vector_type(I32)
F32_VECTOR = make_vector_type(F32)

_BYTE_SHUFFLE_INTRINSICS = {
    "neon": "llvm.aarch64.neon.tbl1.v16i8",
    "avx2": "llvm.x86.avx2.pshuf.b",
    "avx512": "llvm.x86.avx512.pshuf.b.512",
}


def make_constant(vector_type: IrType, value: float) -> Value:
    """Return a constant with `value` in every lane."""
    return vector_type([value] * vector_type.count)


def call(builder: Builder, function_name: str, return_type: IrType, *arguments: Value) -> Value:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, function_name), arguments)


def offset_pointer(builder: Builder, pointer: Value, offset_bytes: int) -> Value:
    """Return a byte pointer to `offset_bytes` after `pointer`."""
    return builder.gep(builder.bitcast(pointer, I8.as_pointer()), [I64(offset_bytes)])


def load(builder: Builder, value_type: IrType, pointer: Value, offset_bytes: int = 0) -> Value:
    address = offset_pointer(builder, pointer, offset_bytes)
    return builder.load(builder.bitcast(address, value_type.as_pointer()), align=1)


def store(builder: Builder, value: Value, pointer: Value, offset_bytes: int = 0) -> None:
    address = offset_pointer(builder, pointer, offset_bytes)
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def prefetch(builder: Builder, address: Value) -> None:
    call(builder, "llvm.prefetch.p0", VOID, address, I32(0), I32(3), I32(1))  # for reading, into L1, as data


def shuffle(builder: Builder, values: Value, lanes: list[int]) -> Value:
    """Return the vector whose lane i is lane `lanes[i]` of `values`."""
    return builder.shuffle_vector(values, values, make_vector_type(I32, len(lanes))(lanes))


def splat(builder: Builder, value: Value) -> Value:
    """Return a vector with the scalar `value` in every lane."""
    first_lane = builder.insert_element(make_vector_type(value.type)(None), value, I32(0))
    return shuffle(builder, first_lane, [0] * LANE_COUNT)


def look_up_bytes(builder: Builder, table: Value, indices: Value) -> Value:
    """Return `table[byte]` for each byte of `indices`, which must be below 16. `table` must repeat every 16 bytes."""
    return call(builder, _BYTE_SHUFFLE_INTRINSICS[isa.NAME], I8_VECTOR, table, builder.bitcast(indices, I8_VECTOR))


def pin_value(builder: Builder, value: Value) -> Value:
    """Return the vector `value` through an empty assembly statement, which LLVM neither reorders nor sees through.

    Otherwise it regroups integer sums into trees, whose partial sums do not fit into the registers.
    """
    constraint = "=w,0" if isa.NAME == "neon" else "=v,0"
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", constraint, [value], side_effect=True)


def align_stack(builder: Builder) -> None:
    """Make LLVM align the current function's stack frame, so that no spilled vector straddles two cache lines."""
    variable = cgutils.alloca_once(builder, I8)
    variable.align = VECTOR_BYTES
    builder.asm(ir.FunctionType(VOID, [variable.type]), "", "r", [variable], side_effect=True)


def switch_on_count(builder: Builder, count: Value, counts: range, emit_case: Callable[[int], None]) -> None:
    """Emit separate code for each value of `count`, which must be among `counts`."""
    end_block = builder.append_basic_block("done")
    switch = builder.switch(count, end_block)
    for case_count in counts:
        case_block = builder.append_basic_block(f"count{case_count}")
        switch.add_case(I64(case_count), case_block)
        builder.position_at_end(case_block)
        emit_case(case_count)
        builder.branch(end_block)
    builder.position_at_end(end_block)


def fold_loop(
    builder: Builder, count: int, emit_body: Callable[[Value, list[Value]], list[Value]], values: list[Value]
) -> list[Value]:
    """Emit a loop that replaces `values` with `emit_body(index, values)`, `count` times, and return the last ones."""
    variables = [cgutils.alloca_once_value(builder, value) for value in values]
    with cgutils.for_range(builder, I64(count)) as loop:
        values = emit_body(loop.index, [builder.load(variable) for variable in variables])
        for value, variable in zip(values, variables, strict=True):
            builder.store(value, variable)
        loop_body = builder.block
    disable_unrolling(builder, loop_body.terminator)
    return [builder.load(variable) for variable in variables]


def disable_unrolling(builder: Builder, back_branch: Value) -> None:
    option = builder.module.add_metadata(["llvm.loop.unroll.disable"])
    loop_id = builder.module.add_metadata([builder.module.get_unique_name("loop"), option])
    loop_id.operands = (loop_id, option)  # LLVM requires a loop's node to have itself as its first operand
    back_branch.set_metadata("llvm.loop", loop_id)


def fma(builder: Builder, left: Value, right: Value, addend: Value) -> Value:
    return call(builder, f"llvm.fma.v{LANE_COUNT}f32", F32_VECTOR, left, right, addend)


def fmax(builder: Builder, bound: Value, value: Value) -> Value:
    """Return the larger operand. A NaN in `value` propagates."""
    return builder.select(builder.fcmp_ordered(">", bound, value), bound, value)


def fmin(builder: Builder, bound: Value, value: Value) -> Value:
    """Return the smaller operand. A NaN in `value` propagates."""
    return builder.select(builder.fcmp_ordered("<", bound, value), bound, value)


def reduce_lanes(builder: Builder, values: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce `values` to a scalar by repeatedly combining its two halves, so that the order is fixed."""
    while values.type.count > 1:
        half_count = values.type.count // 2
        low_half = shuffle(builder, values, list(range(half_count)))
        high_half = shuffle(builder, values, list(range(half_count, 2 * half_count)))
        values = combine(low_half, high_half)
    return builder.extract_element(values, I32(0))


def round_to_nearest(builder: Builder, values: Value) -> tuple[Value, Value]:
    """Return the nearest integers, as float32 and as int32. Unlike a conversion, this is defined for NaN."""
    magic = make_constant(F32_VECTOR, 1.5 * 2**23)  # adding it shifts the fraction out of the mantissa
    shifted = builder.fadd(values, magic)
    as_floats = builder.fsub(shifted, magic)
    as_integers = builder.sub(builder.bitcast(shifted, I32_VECTOR), builder.bitcast(magic, I32_VECTOR))
    return as_floats, as_integers
