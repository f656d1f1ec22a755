"""The codes and factors of each GGUF type, against the values that the gguf package decodes."""

import gguf
import numpy as np
import pytest

from specd.checkpoint.gguf.ggml_encodings import GGML_ENCODINGS
from specd.checkpoint.gguf.ggml_matrix import GgmlMatrix
from specd.checkpoint.tensors import dequantize_blocks

SHAPE = (40, 512)
OFFSET = 96


def make_random_rows(dtype):
    """Return random blocks whose values are finite. The first row has only zero bytes."""
    ggml_type = gguf.GGMLQuantizationType[dtype]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    block_count = np.prod(SHAPE) // block_size
    blocks = np.random.default_rng(0).integers(256, size=(2 * block_count, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        blocks = blocks[np.isfinite(gguf.dequantize(blocks, ggml_type)).all(axis=1)]
    row_bytes = blocks[:block_count].reshape(SHAPE[0], -1)
    row_bytes[0] = 0
    return row_bytes


@pytest.mark.parametrize("dtype", GGML_ENCODINGS)
def test_blocks_have_the_values_that_gguf_decodes(tmp_path, dtype):
    row_bytes = make_random_rows(dtype)
    (tmp_path / "model.gguf").write_bytes(bytes(OFFSET) + row_bytes.tobytes())
    matrix = GgmlMatrix(tmp_path / "model.gguf", OFFSET, dtype, SHAPE)
    rows = np.random.default_rng(1).permutation(SHAPE[0])
    expected = gguf.dequantize(row_bytes, gguf.GGMLQuantizationType[dtype])[rows]

    blocks = matrix.read_blocks(rows)

    assert blocks.codes.dtype == np.uint8
    for factor, values in zip(matrix.encoding.factors, blocks.factors, strict=True):
        np.testing.assert_array_equal(values.astype(factor.dtype).astype(np.float32), values.astype(np.float32))
    np.testing.assert_array_equal(dequantize_blocks(matrix.encoding, blocks), expected)
    np.testing.assert_array_equal(matrix.read_floats(rows), expected)
