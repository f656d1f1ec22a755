"""Emits the integer multiply-add of each instruction set. An operand has 32 bits for each column."""

from specd.backends.cpu import emit, isa
from specd.backends.cpu.emit import (
    I8_VECTOR,
    I16,
    I16_VECTOR,
    I32_VECTOR,
    Builder,
    Value,
    make_constant,
    make_vector_type,
)
from specd.backends.cpu.isa import LANE_COUNT

_BYTE_PRODUCTS = {"avx2": "llvm.x86.avx2.pmadd.ub.sw", "avx512": "llvm.x86.avx512.pmaddubs.w.512"}
_WORD_PRODUCTS = {"avx2": "llvm.x86.avx2.pmadd.wd", "avx512": "llvm.x86.avx512.pmaddw.d.512"}


def add_word_products(builder: Builder, sums: Value, weights: Value, inputs: Value) -> Value:
    """Add to each lane of `sums` the dot product of that lane's two int16 of `weights` and of `inputs`."""
    if isa.NAME != "neon" and isa.INT8_DOT:
        # No sum overflows, so this saturating form gives the same result. LLVM splits the other into two instructions.
        return emit.call(builder, f"llvm.x86.avx512.vpdpwssds.{32 * LANE_COUNT}", I32_VECTOR, sums, weights, inputs)
    operands = [builder.bitcast(operand, I16_VECTOR) for operand in (weights, inputs)]
    if isa.NAME != "neon":
        return builder.add(sums, emit.call(builder, _WORD_PRODUCTS[isa.NAME], I32_VECTOR, *operands))
    for parity in (0, 1):
        words = [emit.shuffle(builder, operand, list(range(parity, 8, 2))) for operand in operands]
        sums = builder.add(sums, emit.call(builder, "llvm.aarch64.neon.smull.v4i32", I32_VECTOR, *words))
    return sums


def add_byte_products(builder: Builder, sums: Value, weights: Value, inputs: Value) -> Value:
    """Add to each lane of `sums` the dot product of that lane's four bytes of `weights` and of `inputs`.

    On x86, `weights` are unsigned. Without VNNI, a lane is two 16-bit sums, of the first two and the last two products.
    """
    if isa.NAME != "neon" and isa.INT8_DOT:
        return emit.call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANE_COUNT}", I32_VECTOR, sums, weights, inputs)
    operands = [builder.bitcast(operand, I8_VECTOR) for operand in (weights, inputs)]
    if isa.NAME != "neon":
        products = emit.call(builder, _BYTE_PRODUCTS[isa.NAME], I16_VECTOR, *operands)
        return builder.bitcast(builder.add(builder.bitcast(sums, I16_VECTOR), products), I32_VECTOR)
    if isa.INT8_DOT:
        return emit.call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", I32_VECTOR, sums, *operands)
    products = builder.mul(*(builder.sext(operand, make_vector_type(I16, 16)) for operand in operands))
    pair_sums = builder.add(*(emit.shuffle(builder, products, list(range(parity, 16, 2))) for parity in (0, 1)))
    return builder.add(sums, emit.call(builder, "llvm.aarch64.neon.saddlp.v4i32.v8i16", I32_VECTOR, pair_sums))


def widen_sums(builder: Builder, narrow_sums: Value, multipliers: Value | None) -> Value:
    """Return the sum of each lane's two 16-bit sums, each times the same 16 bits of any `multipliers`."""
    words = [builder.bitcast(narrow_sums, I16_VECTOR)]
    words.append(make_constant(I16_VECTOR, 1) if multipliers is None else builder.bitcast(multipliers, I16_VECTOR))
    return emit.call(builder, _WORD_PRODUCTS[isa.NAME], I32_VECTOR, *words)


def expand_scales(builder: Builder, scales: Value) -> Value:
    """Return the multipliers of `widen_sums` for an int8 in each lane."""
    pairs = emit.shuffle(builder, scales, [index // 2 for index in range(2 * LANE_COUNT)])
    return builder.sext(pairs, I16_VECTOR)
