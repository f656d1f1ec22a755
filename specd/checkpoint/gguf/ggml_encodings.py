"""The encoding that holds the values of each quantized GGUF type exactly. It loads no NumPy."""

from specd.checkpoint.encoding import FP4_LEVELS, MXFP4_ENCODING, BlockEncoding, Factor

_BLOCK_SCALE = (Factor("float16", 32),)
_SUPER_SCALE = Factor("float16", 256)
_K_32 = (_SUPER_SCALE, Factor("int8", 32))
_K_16 = (_SUPER_SCALE, Factor("int8", 16))
# A grid type's scale is its float16 times a power of two, which float16 may be unable to represent.
_GRID_32 = (Factor("float32", 256), Factor("int8", 32))
_GRID_16 = (Factor("float32", 256), Factor("int8", 16))
# Its code is the index of a grid's value, and above that a sign bit. In IQ1, that is the sign of an added eighth.
_IQ1_LEVELS = (-7, 1, 9, 0, -9, -1, 7)
_IQ2_LEVELS = (8, 25, 43, 0, -8, -25, -43)
_IQ3_XXS_LEVELS = (4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62)
_IQ3_S_LEVELS = (*range(1, 16, 2), *range(-1, -16, -2))
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

GGML_ENCODINGS = {
    "Q4_0": BlockEncoding(4, range(-8, 8), _BLOCK_SCALE),
    "Q4_1": BlockEncoding(4, range(16), _BLOCK_SCALE, minimums=_BLOCK_SCALE),
    "Q5_0": BlockEncoding(5, range(-16, 16), _BLOCK_SCALE),
    "Q5_1": BlockEncoding(5, range(32), _BLOCK_SCALE, minimums=_BLOCK_SCALE),
    "Q8_0": BlockEncoding(8, range(-128, 128), _BLOCK_SCALE),
    "Q2_K": BlockEncoding(2, range(4), _K_16, minimums=_K_16),
    "Q3_K": BlockEncoding(3, range(-4, 4), _K_16),
    "Q4_K": BlockEncoding(4, range(16), _K_32, minimums=_K_32),
    "Q5_K": BlockEncoding(5, range(32), _K_32, minimums=_K_32),
    "Q6_K": BlockEncoding(6, range(-32, 32), _K_16),
    "IQ4_NL": BlockEncoding(4, _IQ4_LEVELS, _BLOCK_SCALE),
    "IQ4_XS": BlockEncoding(4, _IQ4_LEVELS, _K_32),
    "MXFP4": MXFP4_ENCODING,
    "NVFP4": BlockEncoding(4, FP4_LEVELS, (Factor("bfloat16", 16),)),
    "TQ1_0": BlockEncoding(2, range(-1, 3), (_SUPER_SCALE,)),
    "TQ2_0": BlockEncoding(2, range(-1, 3), (_SUPER_SCALE,)),
    "IQ1_S": BlockEncoding(3, _IQ1_LEVELS, _GRID_32),
    "IQ1_M": BlockEncoding(3, _IQ1_LEVELS, _GRID_16),
    "IQ2_XXS": BlockEncoding(3, _IQ2_LEVELS, _GRID_32),
    "IQ2_XS": BlockEncoding(3, _IQ2_LEVELS, _GRID_16),
    "IQ2_S": BlockEncoding(3, _IQ2_LEVELS, _GRID_16),
    "IQ3_XXS": BlockEncoding(4, _IQ3_XXS_LEVELS, _GRID_32),
    "IQ3_S": BlockEncoding(4, _IQ3_S_LEVELS, _GRID_32),
}
# These take over a tenth more bits in their encoding than in the file. Most index a grid of vectors.
WIDENED_TYPES = ("Q2_K", "NVFP4", "TQ1_0", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
