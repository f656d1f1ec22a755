"""The matrix product for each weight format, and its load-time check."""

import ml_dtypes
import numpy as np
import pytest
import torch
import triton

from specd.backends.cuda.checks import linear as linear_check
from specd.backends.cuda.checks.comparison import KernelCheckError, make_random_tensor, make_rows
from specd.backends.cuda.checks.linear import compute_activation, validate_matrices
from specd.backends.cuda.device import allocate_tensor, get_device
from specd.backends.cuda.kernels import linear
from specd.backends.cuda.kernels.linear import ExpertGroups, run_expert_linear, run_linear
from specd.backends.cuda.launch import _is_compiling
from specd.backends.cuda.weights import packing, sources
from specd.backends.cuda.weights.block_layout import make_block_layout
from specd.backends.cuda.weights.loader import WeightLoader
from specd.backends.native import array_names
from specd.checkpoint.encoding import BlockEncoding, Factor, IntegerWeights
from specd.checkpoint.gguf.ggml_encodings import GGML_ENCODINGS
from specd.checkpoint.tensors import MappedTensor, StoredMatrix, TensorReader
from specd.models.config import GELU_TANH, SILU, ActivationConfig, LinearConfig
from specd.models.tensor_view import TensorView
from tests.support.cuda import CUDA_MARKS

pytestmark = CUDA_MARKS

FLOAT_DTYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}
ENCODINGS = GGML_ENCODINGS | {
    "3 bits": BlockEncoding(3, range(8), (Factor("float32", 128),), zero_point=Factor("uint8", 128)),
    "7 bits": BlockEncoding(7, range(-64, 64), (Factor("bfloat16", 128),)),
    "8 bits": BlockEncoding(8, range(-128, 128), (Factor("float16", 16),), zero_point=Factor("int8", 16)),
}
DISTINCT_DTYPES = list({make_block_layout(encoding): dtype for dtype, encoding in ENCODINGS.items()}.values())
WIDE_SIZE = 12288 if get_device().is_gpu else 56  # on a GPU, only a wide matrix has different tiles for its buckets
TOLERANCES = {"BF16": 4e-3, "F32": 2e-6}  # a gated output is rounded to the activation dtype
CLAMPED = ActivationConfig(linear=1.702, up_offset=1.0, limit=0.5)


class RandomMatrix(StoredMatrix):
    def __init__(self, dtype, shape, generator, is_reordered):
        self.dtype, self.shape, self.encoding = dtype, shape, ENCODINGS.get(dtype)
        self.input_order = generator.permutation(shape[1]) if is_reordered else None
        if not self.encoding:
            self._floats = generator.normal(0, 0.05, shape).astype(FLOAT_DTYPES.get(dtype, np.float32))
            return
        self._codes = generator.integers(0, len(self.encoding.levels), shape, np.uint8)
        self._factors = []
        for factor in self.encoding.factors:
            size = shape[0], shape[1] // factor.group_size
            values = generator.integers(1, 8, size) if "int" in factor.dtype else generator.normal(0, 0.003, size)
            self._factors.append(values.astype(factor.dtype))

    def read_blocks(self, rows):
        return IntegerWeights(self._codes[rows], [values[rows] for values in self._factors])

    def read_floats(self, rows):
        return super().read_floats(rows) if self.encoding else self._floats[rows]


class Modules:
    """Random linear modules, one for each of `dtypes`, and their reference product."""

    def __init__(self, dtypes, sizes, depth, expert_count=None, has_bias=False, is_reordered=False):
        generator = np.random.default_rng(0)
        self.tensors = {}

        def add_tensor(name, dtype, shape, is_reordered=False):
            for expert in range(expert_count or 1):
                matrix = RandomMatrix(dtype, (1, *shape)[-2:], generator, is_reordered)
                self.tensors[f"{name}.{expert}"] = MappedTensor(name, matrix.shape, [matrix])
            name += ".{expert}" if expert_count else ".0"
            return TensorView(name, shape) if len(shape) == 2 else TensorView(name, (1, *shape), indices=(0,))

        weights = [add_tensor(f"weight{i}", dtype, (sizes[i], depth), is_reordered) for i, dtype in enumerate(dtypes)]
        biases = [add_tensor(f"bias{i}", "F32", (size,)) for i, size in enumerate(sizes) if has_bias]
        self.config = LinearConfig(tuple(weights), tuple(biases), expert_count)

    def load_matrix(self, weight_format="original", name=array_names.QKV, activation=None):
        self.loader = WeightLoader(TensorReader("model", self.tensors), weight_format)
        return self.loader.load_matrix(name, self.config, activation)

    def multiply_inputs(self, inputs, activation=None, expert=0):
        def read_tensors(kind, count, axis):
            arrays = [self.tensors[f"{kind}{i}.{expert}"].read_slice(slice(None), slice(None)) for i in range(count)]
            return torch.tensor(np.concatenate([array.astype(np.float64) for array in arrays], axis))

        products = inputs.cpu().double() @ read_tensors("weight", len(self.config.weights), 0).T
        if self.config.biases:
            products += read_tensors("bias", len(self.config.biases), 1)
        return compute_activation(activation, *products.chunk(2, 1)) if activation else products


def make_inputs(matrix, row_count=16):
    return make_random_tensor(row_count, matrix.input_size, dtype=matrix.activation_dtype)


def get_error(actual, expected):
    actual = actual.cpu().double()
    return ((actual.sum(0) if actual.dim() == 3 else actual) - expected).norm() / expected.norm()


def measure_error(modules, matrix):
    inputs = make_inputs(matrix)
    outputs = run_linear(matrix, make_rows(16, 11), inputs)
    return get_error(outputs[..., :11, :], modules.multiply_inputs(inputs[:11], matrix.activation))


@pytest.mark.parametrize(("dtype", "activation"), [("BF16", SILU), ("F16", GELU_TANH), ("F32", CLAMPED), ("F32", None)])
def test_float_product_of_unaligned_sizes_matches_reference(dtype, activation, monkeypatch):
    monkeypatch.setattr(sources, "CHUNK_ITEMS", 20 * 301)
    modules = Modules([dtype] * 2, [27, 27], 301, has_bias=True)

    matrix = modules.load_matrix(activation=activation)

    assert matrix.split_count == (1 if activation else 2)
    assert measure_error(modules, matrix) < TOLERANCES.get(dtype, 1e-3)


@pytest.mark.parametrize("dtype", DISTINCT_DTYPES)
def test_stored_blocks_give_the_product_of_their_values(dtype):
    modules = Modules([dtype] * 2, [72, 5], 256)

    matrix = modules.load_matrix()

    assert matrix.parts[0].layout.levels == ENCODINGS[dtype].levels
    assert measure_error(modules, matrix) < 1e-3


@pytest.mark.parametrize("adjacent_pairs", [1, 2])
@pytest.mark.parametrize("dtype", ["Q8_0", "7 bits"])
def test_each_code_order_gives_the_product(dtype, adjacent_pairs, monkeypatch):
    monkeypatch.setattr(packing, "choose_adjacent_pairs", lambda: adjacent_pairs)
    modules = Modules([dtype], [20], 128)

    assert measure_error(modules, modules.load_matrix()) < 1e-3


@pytest.mark.parametrize("activation", [None, CLAMPED])
@pytest.mark.parametrize("dtypes", [("Q4_1", "Q8_0"), ("F16", "Q5_0"), ("Q4_0", "Q4_0")])
def test_fused_modules_may_differ_in_type_and_input_order(dtypes, activation, monkeypatch):
    monkeypatch.setattr(sources, "CHUNK_ITEMS", 30 * 288)
    modules = Modules(dtypes, [43, 43], 288, has_bias=True, is_reordered=True)

    matrix = modules.load_matrix(activation=activation)

    assert len(matrix.parts) == 2
    assert measure_error(modules, matrix) < 1e-3


@pytest.mark.parametrize(("weight_format", "max_error"), [("int8", 0.007), ("int4", 0.088)])
def test_quantization_error_is_small(weight_format, max_error):
    modules = Modules(["BF16"], [100], 301)

    assert max_error / 2 < measure_error(modules, modules.load_matrix(weight_format)) < max_error


@pytest.mark.parametrize(
    ("dtype", "weight_format", "name", "expected_bits"),
    [
        ("BF16", "int4", array_names.LM_HEAD, 8),
        ("BF16", "int4", array_names.ROUTER, None),
        ("Q5_0", "int8", array_names.DOWN, 5),
        ("Q5_0", "int4", array_names.DOWN, 4),
        ("Q5_0", "bf16", array_names.DOWN, None),
        ("FP8", "original", array_names.DOWN, 8),
    ],
)
def test_format_follows_the_setting_and_the_matrix(dtype, weight_format, name, expected_bits, caplog):
    (part,) = Modules([dtype], [8], 64).load_matrix(weight_format, name).parts

    assert (part.layout and part.layout.bits) == expected_bits
    assert (f"Converting the {dtype} weights" in caplog.text) == (dtype != "BF16" and expected_bits != 5)


def test_tied_output_layer_shares_the_table():
    modules = Modules(["BF16"], [50], 64)

    matrix = modules.load_matrix(name=array_names.LM_HEAD)

    assert modules.loader.load_table(modules.config.weights[0]).data_ptr() == matrix.parts[0].weights.data_ptr()


@pytest.mark.parametrize("weight_format", ["original", "int8", "int4"])
def test_row_is_independent_of_its_batch(weight_format):
    matrix = Modules(["BF16"], [WIDE_SIZE], 600).load_matrix(weight_format)
    inputs = make_inputs(matrix, 256)
    expected = run_linear(matrix, make_rows(16, 9), inputs[130:146])
    outputs = allocate_tensor(matrix.split_count, 256, WIDE_SIZE).fill_(7)

    run_linear(matrix, make_rows(256, 139), inputs, outputs)

    assert torch.equal(outputs[:, 130:139], expected[:, :9])
    assert (outputs[:, 139:] == 7).all()


@pytest.mark.parametrize(
    ("dtypes", "is_reordered", "activation"),
    [
        (["F16"] * 2, False, SILU),
        (["MXFP4"] * 2, False, CLAMPED),
        (["Q4_0", "Q8_0"], True, SILU),
        (["Q4_0"], True, None),
    ],
)
def test_each_row_is_multiplied_by_its_expert(dtypes, is_reordered, activation, monkeypatch):
    monkeypatch.setattr(linear, "EXPERT_OCCUPANCY", 1)
    modules = Modules(dtypes, [43] * len(dtypes), 96, expert_count=4, has_bias=True, is_reordered=is_reordered)
    matrix = modules.load_matrix(activation=activation)
    for part in matrix.parts:
        part.tiles[64] = part.tiles[16]  # as after a fallback
    inputs = make_inputs(matrix)
    tiles = [(0, 0, 3), (2, 3, 20), (3, 23, 1), (0, 0, 0), (0, 0, 0)]
    input_rows = torch.arange(24, dtype=torch.int32, device=inputs.device) * 5 % 16
    groups = ExpertGroups(24, 64, torch.tensor(tiles, dtype=torch.int32, device=inputs.device))

    outputs = run_expert_linear(matrix, groups, inputs, input_rows)

    expected = [
        modules.multiply_inputs(inputs[input_rows[start : start + count]], activation, expert)
        for expert, start, count in tiles
    ]
    assert get_error(outputs, torch.cat(expected)) < 1e-3


@pytest.mark.parametrize(("weight_format", "expert_count"), [("original", None), ("int4", 2)])
def test_check_rejects_wrong_weights(weight_format, expert_count, monkeypatch, caplog):
    monkeypatch.setattr(sources, "CHUNK_ITEMS", 8 * 72)
    modules = Modules(["F16"] * 2, [32, 32], 72, expert_count, has_bias=True)
    matrix = modules.load_matrix(weight_format, activation=SILU)
    validate_matrices(modules.loader)
    assert not caplog.text

    matrix.parts[0].weights[-1, -1] = 0

    with pytest.raises(KernelCheckError, match="the matrix qkv differs from torch"):
        validate_matrices(modules.loader)


def test_check_accepts_scales_that_underflow_float16():
    modules = Modules(["7 bits"], [8], 128, expert_count=2)
    modules.tensors["weight0.1"].matrices[0]._factors[0] *= 2.0**-20
    modules.load_matrix()

    validate_matrices(modules.loader)


@pytest.mark.parametrize("defect", ["changes the rounding", "needs too much shared memory"])
def test_check_replaces_an_unusable_tile(defect, monkeypatch, caplog):
    modules = Modules(["BF16"], [WIDE_SIZE], 72)
    matrices = [modules.load_matrix(), modules.loader.load_matrix(array_names.DOWN, modules.config)]
    tiles = dict(matrices[0].parts[0].tiles)

    def run_defective(matrix, rows, inputs):
        outputs = run_linear(matrix, rows, inputs)
        if rows.capacity == 64 and defect == "changes the rounding":
            outputs.view(torch.int32)[0, 63, 29] ^= 1
        elif rows.capacity == 64 and not _is_compiling.get():
            raise triton.OutOfResources(2, 1, "shared memory")
        return outputs

    monkeypatch.setattr(linear_check, "run_linear", run_defective)
    validate_matrices(modules.loader)

    assert f"The tile for 64 rows of the matrix qkv {defect}" in caplog.text
    assert matrices[1].parts[0].tiles[64] == tiles[32] != tiles[64]
    assert matrices[1].parts[0].tiles[2048] == tiles[2048]
