"""The instruction set that kernels are generated for. It is Numba's target, so NUMBA_CPU_FEATURES restricts both."""

import platform

from specd.backends.jit.target import get_feature_string
from specd.errors import ModelError

FEATURES = frozenset(feature[1:] for feature in get_feature_string().split(",") if feature.startswith("+"))

# LANE_COUNT is the number of float32 values in a vector register. INT8_DOT and BF16_DOT are whether the processor has a
# dot-product instruction for that type.
if platform.machine() == "aarch64":
    NAME = "neon"
    LANE_COUNT = 4
    REGISTER_COUNT = 32
    INT8_DOT = "dotprod" in FEATURES
elif {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= FEATURES:
    NAME = "avx512"
    LANE_COUNT = 16
    REGISTER_COUNT = 32
    INT8_DOT = "avx512vnni" in FEATURES
elif {"avx2", "fma", "f16c"} <= FEATURES:
    NAME = "avx2"
    LANE_COUNT = 8
    REGISTER_COUNT = 16
    INT8_DOT = "avxvnni" in FEATURES
else:
    raise ModelError("The cpu backend needs an x86-64 processor with AVX2, FMA and F16C, or a 64-bit Arm processor.")

BF16_DOT = NAME == "avx512" and "avx512bf16" in FEATURES

VECTOR_BYTES = 4 * LANE_COUNT
PANEL_WIDTH = 2 * LANE_COUNT  # the number of output columns that a tile computes
CACHE_LINE_BYTES = 64


def describe_instruction_set() -> str:
    """Return the label that manifests store, such as "avx512+bf16+int8". The packed layout depends on each part."""
    parts = [NAME]
    if BF16_DOT:
        parts.append("bf16")
    if INT8_DOT and NAME != "neon":  # Arm has one layout with and without it
        parts.append("int8")
    return "+".join(parts)
