"""Splits the blocks of each quantized GGUF type into the codes and the factors of its encoding.

Each splitter takes bytes of shape [block, byte], and returns the codes and then the factors, by block.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from specd.checkpoint.encoding import IntegerWeights
from specd.checkpoint.gguf.ggml_encodings import GGML_ENCODINGS

Bytes = NDArray[Any]  # of uint8


def split_blocks(dtype: str, row_bytes: Bytes) -> IntegerWeights:
    """Return the rows of shape [row, byte], of a type in GGML_ENCODINGS."""
    block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]][1]
    blocks = row_bytes.reshape(-1, block_bytes)
    codes, *factors = _SPLITTERS[dtype](blocks)
    row_count = len(row_bytes)
    return IntegerWeights(codes.reshape(row_count, -1), [values.reshape(row_count, -1) for values in factors])


def _unpack_fields(data: Bytes, bits: int, run_bytes: int) -> Bytes:
    """Return the fields of `bits` in `data`: of each `run_bytes` bytes, first all lowest fields, then the next."""
    word_bytes = min(run_bytes, 8)  # NumPy is faster on wide items
    words = np.ascontiguousarray(data).view(f"u{word_bytes}")
    mask = words.dtype.type(int.from_bytes(bytes([2**bits - 1]) * word_bytes, "little"))
    runs = [((words >> words.dtype.type(shift)) & mask).view(f"V{run_bytes}") for shift in range(0, 8, bits)]
    return np.stack(runs, axis=-1).view(np.uint8).reshape(len(data), -1)


def _join_fields(low_fields: Bytes, high_fields: Bytes, low_bits: int) -> Bytes:
    return low_fields + high_fields * np.uint8(2**low_bits)


def _read_half(blocks: Bytes, offset: int) -> NDArray[np.float16]:
    return blocks[:, offset : offset + 2].view(np.float16)


def _split_legacy(blocks: Bytes, has_minimum: bool, has_fifth_bit: bool) -> list[NDArray[Any]]:
    codes = _unpack_fields(blocks[:, -16:], 4, 16)
    if has_fifth_bit:
        codes = _join_fields(codes, np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little"), 4)
    return [codes, _read_half(blocks, 0), *([-_read_half(blocks, 2)] if has_minimum else [])]


def _split_q8_0(blocks: Bytes) -> list[NDArray[Any]]:
    return [blocks[:, 2:] ^ np.uint8(128), _read_half(blocks, 0)]


def _split_q2_k(blocks: Bytes) -> list[NDArray[Any]]:
    codes = _unpack_fields(blocks[:, 16:80], 2, 32)
    return [codes, _read_half(blocks, 80), blocks[:, :16] & 15, _read_half(blocks, 82), blocks[:, :16] >> 4]


def _split_q3_k(blocks: Bytes) -> list[NDArray[Any]]:
    codes = _join_fields(_unpack_fields(blocks[:, 32:96], 2, 32), _unpack_fields(blocks[:, :32], 1, 32), 2)
    scales = _join_fields(_unpack_fields(blocks[:, 96:104], 4, 8), _unpack_fields(blocks[:, 104:108], 2, 4), 4)
    return [codes, _read_half(blocks, 108), scales.view(np.int8) - 32]


def _split_q4_k(blocks: Bytes, has_fifth_bit: bool) -> list[NDArray[Any]]:
    codes = _unpack_fields(blocks[:, -128:], 4, 32)
    if has_fifth_bit:
        codes = _join_fields(codes, _unpack_fields(blocks[:, 16:48], 1, 32), 4)
    scales, minimums = gguf.quants.Q4_K.get_scale_min(blocks[:, 4:16])
    return [codes, _read_half(blocks, 0), scales, _read_half(blocks, 2), minimums]


def _split_q6_k(blocks: Bytes) -> list[NDArray[Any]]:
    codes = _join_fields(_unpack_fields(blocks[:, :128], 4, 64), _unpack_fields(blocks[:, 128:192], 2, 32), 4)
    return [codes, _read_half(blocks, 208), blocks[:, 192:208].view(np.int8)]


def _split_iq4_xs(blocks: Bytes) -> list[NDArray[Any]]:
    scales = _join_fields(_unpack_fields(blocks[:, 4:8], 4, 1), _unpack_fields(blocks[:, 2:4], 2, 1), 4)
    return [_unpack_fields(blocks[:, 8:], 4, 16), _read_half(blocks, 0), scales.view(np.int8) - 32]


def _split_mxfp4(blocks: Bytes) -> list[NDArray[Any]]:
    scales = gguf.quants.MXFP4.e8m0_to_fp32_half(blocks[:, :1])
    return [_unpack_fields(blocks[:, 1:], 4, 16), scales.astype(ml_dtypes.bfloat16)]


def _split_nvfp4(blocks: Bytes) -> list[NDArray[Any]]:
    scales = gguf.quants.NVFP4.ue4m3_to_fp32(blocks[:, :4])
    return [_unpack_fields(blocks[:, 4:], 4, 8), scales.astype(ml_dtypes.bfloat16)]


def _split_tq1_0(blocks: Bytes) -> list[NDArray[Any]]:
    unscaled_blocks = blocks.copy()
    _read_half(unscaled_blocks, 52)[:] = 1
    levels = gguf.dequantize(unscaled_blocks, gguf.GGMLQuantizationType.TQ1_0)
    return [(levels + 1).astype(np.uint8), _read_half(blocks, 52)]


def _split_tq2_0(blocks: Bytes) -> list[NDArray[Any]]:
    return [_unpack_fields(blocks[:, :64], 2, 32), _read_half(blocks, 64)]


@cache
def _get_grid_codes(dtype: str) -> NDArray[Any]:
    """Return each vector of the type's grid as one integer, whose bytes are the indices of its values."""
    quantization = getattr(gguf.quants, dtype)
    quantization.init_grid()
    codes = np.searchsorted(quantization.grid_map, quantization.grid).astype(np.uint8)
    return np.asarray(codes.view(f"u{codes.shape[-1]}")).ravel()


def _look_up_grid(dtype: str, indices: NDArray[Any], sign_bytes: Bytes) -> Bytes:
    """Return the codes of the grid's vectors at `indices`. A byte of `sign_bytes` has the signs of eight codes."""
    codes = _get_grid_codes(dtype).take(indices).view(np.uint8).reshape(len(indices), -1)
    signs = np.unpackbits(np.ascontiguousarray(sign_bytes), bitorder="little").reshape(codes.shape)
    return _join_fields(codes, signs, GGML_ENCODINGS[dtype].bits - 1)


def _unpack_words(words: NDArray[Any], bits: int) -> NDArray[Any]:
    """Return the lowest four fields of `bits` in each of `words`."""
    fields = (words[:, :, None] >> np.arange(0, 4 * bits, bits, dtype=words.dtype)) & (2**bits - 1)
    return np.reshape(fields, (len(words), -1))


def _add_parity(signs: NDArray[Any]) -> Bytes:
    """Return the sign bytes for fields of seven signs. The eighth makes the number of negative values even."""
    return np.asarray(np.frombuffer(gguf.quants.IQ2_XXS.ksigns, np.uint8)[signs])


def _join_indices(low_bytes: Bytes, high_fields: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(low_bytes + (high_fields.astype(np.uint16) << 8))


def _make_grid_scales(super_scale: NDArray[np.float16], divisor: int, fields: NDArray[Any]) -> list[NDArray[Any]]:
    return [super_scale.astype(np.float32) / divisor, 2 * fields + 1]


def _split_iq1_s(blocks: Bytes) -> list[NDArray[Any]]:
    words = blocks[:, 34:].view(np.uint16)
    sign_bytes = np.repeat((words >> 15).astype(np.uint8) * np.uint8(255), 4, axis=1)
    codes = _look_up_grid("IQ1_S", _join_indices(blocks[:, 2:34], _unpack_words(words, 3)), sign_bytes)
    return [codes, *_make_grid_scales(_read_half(blocks, 0), 8, (words >> 12) & 7)]


def _split_iq1_m(blocks: Bytes) -> list[NDArray[Any]]:
    nibbles = _unpack_fields(blocks[:, 32:48], 4, 1)
    codes = _look_up_grid("IQ1_M", _join_indices(blocks[:, :32], nibbles & 7), (nibbles >> 3) * np.uint8(255))
    words = blocks[:, 48:].view(np.uint16)  # each has four scales, and then a nibble of the float16
    super_scale = ((words >> 12) << np.arange(0, 16, 4, dtype=np.uint16)).sum(axis=1, keepdims=True, dtype=np.uint16)
    return [codes, *_make_grid_scales(super_scale.view(np.float16), 8, _unpack_words(words, 3))]


def _split_iq2_xxs(blocks: Bytes) -> list[NDArray[Any]]:
    words = blocks[:, 2:].view(np.uint32)
    indices = np.ascontiguousarray(words[:, ::2]).view(np.uint8)
    codes = _look_up_grid("IQ2_XXS", indices, _add_parity(_unpack_words(words[:, 1::2], 7)))
    return [codes, *_make_grid_scales(_read_half(blocks, 0), 8, words[:, 1::2] >> 28)]


def _split_iq2_xs(blocks: Bytes) -> list[NDArray[Any]]:
    words = blocks[:, 2:66].view(np.uint16)
    codes = _look_up_grid("IQ2_XS", words & 511, _add_parity(words >> 9))
    return [codes, *_make_grid_scales(_read_half(blocks, 0), 8, _unpack_fields(blocks[:, 66:], 4, 1))]


def _split_iq2_s(blocks: Bytes) -> list[NDArray[Any]]:
    indices = _join_indices(blocks[:, 2:34], _unpack_fields(blocks[:, 66:74], 2, 1))
    codes = _look_up_grid("IQ2_S", indices, blocks[:, 34:66])
    return [codes, *_make_grid_scales(_read_half(blocks, 0), 8, _unpack_fields(blocks[:, 74:], 4, 1))]


def _split_iq3_xxs(blocks: Bytes) -> list[NDArray[Any]]:
    words = blocks[:, 66:].view(np.uint32)
    codes = _look_up_grid("IQ3_XXS", blocks[:, 2:66], _add_parity(_unpack_words(words, 7)))
    return [codes, *_make_grid_scales(_read_half(blocks, 0), 4, words >> 28)]


def _split_iq3_s(blocks: Bytes) -> list[NDArray[Any]]:
    indices = _join_indices(blocks[:, 2:66], _unpack_fields(blocks[:, 66:74], 1, 1))
    codes = _look_up_grid("IQ3_S", indices, blocks[:, 74:106])
    return [codes, *_make_grid_scales(_read_half(blocks, 0), 1, _unpack_fields(blocks[:, 106:], 4, 1))]


_SPLITTERS: dict[str, Callable[[Bytes], list[NDArray[Any]]]] = {
    "Q4_0": partial(_split_legacy, has_minimum=False, has_fifth_bit=False),
    "Q4_1": partial(_split_legacy, has_minimum=True, has_fifth_bit=False),
    "Q5_0": partial(_split_legacy, has_minimum=False, has_fifth_bit=True),
    "Q5_1": partial(_split_legacy, has_minimum=True, has_fifth_bit=True),
    "Q8_0": _split_q8_0,
    "Q2_K": _split_q2_k,
    "Q3_K": _split_q3_k,
    "Q4_K": partial(_split_q4_k, has_fifth_bit=False),
    "Q5_K": partial(_split_q4_k, has_fifth_bit=True),
    "Q6_K": _split_q6_k,
    "IQ4_NL": partial(_split_legacy, has_minimum=False, has_fifth_bit=False),
    "IQ4_XS": _split_iq4_xs,
    "MXFP4": _split_mxfp4,
    "NVFP4": _split_nvfp4,
    "TQ1_0": _split_tq1_0,
    "TQ2_0": _split_tq2_0,
    "IQ1_S": _split_iq1_s,
    "IQ1_M": _split_iq1_m,
    "IQ2_XXS": _split_iq2_xxs,
    "IQ2_XS": _split_iq2_xs,
    "IQ2_S": _split_iq2_s,
    "IQ3_XXS": _split_iq3_xxs,
    "IQ3_S": _split_iq3_s,
}
