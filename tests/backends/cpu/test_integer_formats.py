"""The family of integer kernels: the block layouts of other programs, and sums at the limits of their integers.

test_instruction_sets.py also runs this file for the instruction sets that it can force.
"""

import itertools
import json
from contextlib import closing
from functools import reduce

import ml_dtypes  # noqa: F401  (registers the "bfloat16" dtype with NumPy)
import numpy as np
import pytest

from specd.backends.cpu.batch import ROW_COUNT, allocate_batch
from specd.backends.cpu.formats.registry import get_weight_format, make_format_name
from specd.backends.cpu.pass_builder import LinearInput, PassBuilder
from specd.backends.cpu.thread_pool import KernelThreadPool
from specd.backends.cpu.weights import PackedWeights
from specd.checkpoint.encoding import BlockEncoding, Factor, IntegerWeights
from specd.checkpoint.gguf.ggml_encodings import GGML_ENCODINGS
from specd.checkpoint.tensors import dequantize_blocks
from specd.models.config import LinearConfig
from specd.models.tensor_view import TensorView

DEPTH = 1280  # more than one block of unpacked weights
COLUMN_COUNT = 128
HADAMARD_MATRIX = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 6)
# Together, these have every bit field layout and every kind of factor that a reader produces.
ENCODINGS = {dtype: GGML_ENCODINGS[dtype] for dtype in ("Q8_0", "Q5_K", "Q6_K", "Q2_K", "IQ4_XS", "MXFP4")} | {
    "gptq_3_bits": BlockEncoding(3, range(8), (Factor("float32", 128),), zero_point=Factor("uint8", 128)),
    "gptq_8_bits": BlockEncoding(8, range(-128, 128), (Factor("float16", 64),), zero_point=Factor("int8", 64)),
}


def multiply(directory, format_name, chunk, inputs):
    """Return `inputs` times the transposed matrix that `chunk` packs to, computed by the kernels of a linear layer."""
    packed_bytes = get_weight_format(format_name).pack_chunk(chunk).tobytes()
    index = {"matrix": {"format": format_name, "start": 0, "end": len(packed_bytes)}}
    (directory / "weights.bin").write_bytes(packed_bytes)
    (directory / "index.json").write_text(json.dumps(index | {"embeddings": {"start": len(packed_bytes)}}))
    builder = PassBuilder(PackedWeights(directory), allocate_batch(), thread_count=1, calibration_sums=None)
    builder.batch.counts[ROW_COUNT] = len(inputs)
    outputs = np.zeros((len(inputs), COLUMN_COUNT), np.float32)
    config = LinearConfig((TensorView("matrix", (COLUMN_COUNT, DEPTH)),))
    builder.add_linear("matrix", config, LinearInput(inputs.astype(np.float32)), outputs)
    with closing(KernelThreadPool(builder.phase_list.phases, thread_count=1)) as thread_pool:
        thread_pool.run_phases(builder.phase_list.get_item_counts())
    return outputs


def get_max_error(outputs, weights, inputs):
    """Return the largest error of a dot product, as a fraction of the product of its operands' norms."""
    norms = np.outer(np.linalg.norm(inputs, axis=1), np.linalg.norm(weights, axis=1))
    return (np.abs(outputs - inputs @ weights.T) / norms).max()


def make_extreme_patterns():
    """Return [COLUMN_COUNT, DEPTH] of 0, 1 and -1. For any lane size, two equal rows have the largest sum."""
    indices = np.arange(DEPTH)
    masks = [indices % 64 < count for count in (1, 2, 3, 4, 8, 16, 32, 48, 64)]
    masks += [mask & (indices & bit == 0) for mask in masks[4:] for bit in (1, 2, 4)]
    signs = [1, -1, np.where(indices & 1, -1, 1), np.where(indices % 64 == 0, -1, 1), np.where(indices % 64, -1, 1)]
    patterns = [mask * sign for mask, sign in itertools.product(masks, signs)]
    return np.resize(np.array(patterns, np.float64), (COLUMN_COUNT, DEPTH))


@pytest.fixture(params=ENCODINGS)
def block_format(request):
    """Return the name and the encoding of a format whose chunks are IntegerWeights."""
    encoding = ENCODINGS[request.param]
    name = make_format_name(encoding) + " "  # its own name, since cached kernels are found by name
    get_weight_format(name).max_tile_rows = 1  # which shortens the compilation
    return name, encoding


def make_random_factors(encoding):
    generator = np.random.default_rng(1)
    return [
        generator.uniform(-6 if factor.dtype != "uint8" else 1, 7, (COLUMN_COUNT, DEPTH // factor.group_size)).astype(
            factor.dtype
        )
        for factor in encoding.factors
    ]


def test_blocks_are_multiplied_without_changing_their_values(tmp_path, block_format):
    name, encoding = block_format
    codes = np.random.default_rng(0).integers(2**encoding.bits, size=(COLUMN_COUNT, DEPTH), dtype=np.uint8)
    weights = IntegerWeights(codes, make_random_factors(encoding))
    inputs = np.eye(DEPTH)[::7]  # a single activation is quantized exactly

    outputs = multiply(tmp_path, name, weights, inputs)

    np.testing.assert_allclose(outputs, dequantize_blocks(encoding, weights).T[::7], rtol=1e-5, atol=1e-4)


def test_extreme_blocks_and_activations_do_not_overflow(tmp_path, block_format):
    name, encoding = block_format
    patterns = make_extreme_patterns()
    codes = np.where(patterns > 0, np.argmax(encoding.levels), np.argmin(encoding.levels)).astype(np.uint8)
    weights = IntegerWeights(
        codes, [np.full(values.shape, 3, values.dtype) for values in make_random_factors(encoding)]
    )

    outputs = multiply(tmp_path, name, weights, patterns)

    assert get_max_error(outputs, dequantize_blocks(encoding, weights), patterns) < 0.02


@pytest.mark.parametrize("magnitude", [1e-10, 1, 1e12])
@pytest.mark.parametrize(("name", "max_error"), [("int12", 0.004), ("int8", 0.03), ("int4", 0.3)])
def test_extreme_weights_and_activations_do_not_overflow(tmp_path, name, max_error, magnitude):
    weights = (make_extreme_patterns().reshape(-1, 64) @ HADAMARD_MATRIX).reshape(-1, DEPTH)  # the rotation undoes this
    inputs = weights * magnitude

    outputs = multiply(tmp_path, name, weights, inputs)

    assert get_max_error(outputs, weights, inputs) < max_error


@pytest.mark.parametrize(("name", "max_error"), [("int12", 0.00045), ("int8", 0.012), ("int4", 0.09)])
def test_error_on_normal_values_is_bounded_and_independent_of_the_batch(tmp_path, name, max_error):
    weights, inputs = np.random.default_rng(0).standard_normal((2, COLUMN_COUNT, DEPTH))
    expected = inputs @ weights.T

    outputs = multiply(tmp_path, name, weights, inputs)

    assert np.linalg.norm(outputs - expected) < max_error * np.linalg.norm(expected)
    for row_count in range(1, 40):
        np.testing.assert_array_equal(multiply(tmp_path, name, weights, inputs[:row_count]), outputs[:row_count])


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["int12", "int8", "int4"])
def test_non_finite_value_reaches_only_its_row_or_column(tmp_path, name, value):
    weights, inputs = np.random.default_rng(0).standard_normal((2, COLUMN_COUNT, DEPTH))
    weights[3, 70] = inputs[5, 200] = value
    expected = np.ones((COLUMN_COUNT, COLUMN_COUNT), bool)
    expected[5] = expected[:, 3] = False

    np.testing.assert_array_equal(np.isfinite(multiply(tmp_path, name, weights, inputs)), expected)
