"""SafetensorsReader presents each quantized format as the weights that it encodes, and rejects inconsistent files."""

import os
from functools import partial

import numpy as np
import pytest
import torch

from specd.checkpoint.safetensors_reader import SafetensorsReader
from specd.checkpoint.tensors import dequantize_blocks
from specd.errors import ModelError
from tests.checkpoint.quantized.writers import (
    Module,
    make_awq,
    make_compressed_fp8,
    make_compressed_integers,
    make_fp4,
    make_fp8,
    make_gpt_oss_experts,
    make_gptq,
    write_checkpoint,
)

SHAPE = (104, 192)
MODULE_NAME = "model.layers.0.mlp.up_proj"
UNORDERED_ROWS = np.array([99, 35, 36, 70, 35, 103, 41])
BLOCK_FORMATS = {
    "awq": make_awq,
    "awq per channel": partial(make_awq, group_size=-1),
    **{
        f"{checkpoint_format} int{bits} {'sym' if is_symmetric else 'asym'}": partial(
            make_gptq, bits=bits, is_symmetric=is_symmetric, checkpoint_format=checkpoint_format
        )
        for checkpoint_format in ("gptq", "gptq_v2")
        for bits in (2, 3, 4, 8)
        for is_symmetric in (True, False)
    },
    "gptq with g_idx": partial(make_gptq, is_symmetric=False, is_reordered=True),
    "gptq with a partial group": partial(make_gptq, group_size=128, is_reordered=True),
    "gptq with groups of 48": partial(make_gptq, group_size=48),
    "packed int4": make_compressed_integers,
    "packed int4 asym with g_idx": partial(make_compressed_integers, is_symmetric=False, is_reordered=True),
    "packed int5 asym": partial(make_compressed_integers, bits=5, is_symmetric=False),
    "packed int8 per channel": partial(make_compressed_integers, bits=8, group_size=-1),
    "unpacked int8 asym": partial(make_compressed_integers, bits=8, group_size=-1, is_symmetric=False, is_packed=False),
    "unpacked int4": partial(make_compressed_integers, is_packed=False),
    "mxfp4": partial(make_fp4, group_size=32),
    "nvfp4": partial(make_fp4, group_size=16),
}
FLOAT_FORMATS = {
    "gptq with groups of 24": partial(make_gptq, group_size=24, is_symmetric=False, is_reordered=True),
    "fp8 with partial blocks": partial(make_fp8, block_shape=(32, 128)),
    "fp8 with exponents": partial(make_fp8, block_shape=(8, 32), has_exponents=True),
    "fp8 per tensor": make_fp8,
    "fp8 with weight_scale": partial(make_fp8, scales_name="weight_scale"),
    **{f"compressed {name}": partial(make_compressed_fp8, strategy=name) for name in ("tensor", "channel", "block")},
}


@pytest.fixture(autouse=True)
def seed_writers():
    torch.manual_seed(0)


def open_tensor(directory, module, name="weight"):
    reader = SafetensorsReader(write_checkpoint(directory, module.config, {MODULE_NAME: module}))
    return reader.get(f"{MODULE_NAME}.{name}", *module.weights.shape)


def read_all(tensor):
    return tensor.read_slice(*[slice(None)] * len(tensor.shape))


def assert_equal_weights(weights, expected):
    np.testing.assert_allclose(weights, expected, rtol=3e-7)


@pytest.mark.parametrize("format_name", BLOCK_FORMATS | FLOAT_FORMATS)
def test_slices_have_the_encoded_weights(tmp_path, format_name):
    module = (BLOCK_FORMATS | FLOAT_FORMATS)[format_name](SHAPE)
    tensor = open_tensor(tmp_path, module)

    assert_equal_weights(read_all(tensor), module.weights)
    assert_equal_weights(tensor.read_slice(slice(37, 101, 3), slice(5, 70)), module.weights[37:101:3, 5:70])
    assert (tensor.matrices[0].encoding is None) == (format_name in FLOAT_FORMATS)


@pytest.mark.parametrize("format_name", BLOCK_FORMATS)
def test_blocks_have_the_encoded_weights(tmp_path, format_name):
    module = BLOCK_FORMATS[format_name](SHAPE)
    (matrix,) = open_tensor(tmp_path, module).matrices

    blocks = matrix.read_blocks(UNORDERED_ROWS)

    for factor, values in zip(matrix.encoding.factors, blocks.factors, strict=True):
        assert factor.group_size in (16, 32, 64)
        assert np.array_equal(values.astype(factor.dtype), values)
    columns = slice(None) if matrix.input_order is None else matrix.input_order
    assert_equal_weights(dequantize_blocks(matrix.encoding, blocks), module.weights[UNORDERED_ROWS][:, columns])


def test_symmetric_matrix_in_group_order_needs_no_zero_points_or_input_order(tmp_path):
    (matrix,) = open_tensor(tmp_path, make_gptq(SHAPE)).matrices
    assert matrix.encoding.zero_point is None
    assert matrix.input_order is None


def test_unset_group_indices_are_ignored(tmp_path):
    module = make_compressed_integers(SHAPE)
    module.parameters["weight_g_idx"] = torch.full(SHAPE[1:], -1, dtype=torch.int32)
    assert_equal_weights(read_all(open_tensor(tmp_path, module)), module.weights)


def test_gpt_oss_experts_are_transposed(tmp_path):
    module = make_gpt_oss_experts((3, 64, 40))
    module.parameters = {f"gate_up_proj_{name}": tensor for name, tensor in module.parameters.items()}
    module.parameters["gate_up_proj_bias"] = torch.ones(3, 40)
    tensor = open_tensor(tmp_path, module, "gate_up_proj")

    assert_equal_weights(read_all(tensor), module.weights)
    assert_equal_weights(tensor.read_slice(slice(2, 3), slice(None), slice(1, 9)), module.weights[2:, :, 1:9])


def test_stacked_fp8_experts_have_their_own_scales(tmp_path):
    module = make_fp8((3, 40, 64), block_shape=(32, 32))
    module.parameters = {name.replace("weight", "down_proj"): tensor for name, tensor in module.parameters.items()}
    assert_equal_weights(read_all(open_tensor(tmp_path, module, "down_proj")), module.weights)


def build_gptq_overrides():
    modules = [make_gptq(SHAPE), make_gptq(SHAPE, 8, 64, is_symmetric=False), make_gptq(SHAPE, bits=2)]
    dynamic = {
        "-:lm_head": {},
        r"+:.*experts\.1\.": {"bits": 8, "group_size": 64, "sym": False},
        r".*experts\.[12]\.": {"bits": 2},
    }
    return modules[0].config | {"dynamic": dynamic}, modules


def build_compressed_groups():
    modules = [make_compressed_integers(SHAPE), make_compressed_fp8(SHAPE, "channel"), make_fp4(SHAPE, 16)]
    targets = ["Linear", "language_model.model.layers.0.experts.1.up_proj", r"re:.*experts\.[12]\."]
    groups = {
        target: module.config["config_groups"]["group_0"] | {"targets": [target], "format": module.config["format"]}
        for target, module in zip(targets, modules, strict=True)
    }
    return modules[0].config | {"config_groups": groups, "format": "mixed-precision"}, modules


@pytest.mark.parametrize("build_modules", [build_gptq_overrides, build_compressed_groups])
def test_each_module_is_read_with_its_own_scheme(tmp_path, build_modules):
    config, experts = build_modules()
    modules = {f"language_model.model.layers.0.experts.{index}.up_proj": module for index, module in enumerate(experts)}
    modules["lm_head"] = Module({}, {"weight": torch.eye(*SHAPE).half()}, np.eye(*SHAPE))

    reader = SafetensorsReader(write_checkpoint(tmp_path, config, modules))

    assert reader.precision == "fp16"
    for name, module in modules.items():
        assert_equal_weights(read_all(reader.get(f"{name}.weight", *SHAPE)), module.weights)


def test_file_with_only_a_header_passes_validation(tmp_path):
    module = make_gptq(SHAPE, is_reordered=True)
    checkpoint = write_checkpoint(tmp_path, module.config, {MODULE_NAME: module})
    path = tmp_path / "model.safetensors"
    content = path.read_bytes()
    os.truncate(path, 8 + int.from_bytes(content[:8], "little"))
    os.truncate(path, len(content))

    (matrix,) = SafetensorsReader(checkpoint).get(f"{MODULE_NAME}.weight", *SHAPE).matrices

    assert matrix.encoding.bits == 4
    assert matrix.input_order is None


@pytest.mark.parametrize(
    ("make_module", "changes", "expected_message"),
    [
        (make_awq, {"scales": None}, "is quantized, but lacks the tensor scales."),
        (make_awq, {"scales": torch.ones(3, 104)}, "scales of the shape (3, 104), but its weights and quantization"),
        (make_awq, {"qweight": torch.ones(192, 13).short()}, "stores qweight as I16, not as I32."),
        (make_awq, {"qweight": torch.ones(192).int()}, "has qweight of the shape (192,), not of 2 non-empty axes."),
        (make_awq, {"pre_quant_scale": torch.ones(192)}, "has the tensor pre_quant_scale, which its quantization"),
        (make_gptq, {"g_idx": torch.arange(192).int() // 32 + 1}, "from 0 to 5. Its values range from 1 to 6."),
        (make_gptq, {"g_idx": torch.arange(192).int() % 7 % 6}, "must assign 32 inputs to each group"),
        (make_gptq, {"g_idx": torch.zeros(100).int()}, "has g_idx of the shape (100,)"),
        (make_gptq, {"qzeros": torch.ones(6, 13).int()}, "asymmetric zero points, but quantization_config declares"),
        (make_fp8, {"weight_scale_inv": None}, "lacks the tensor weight_scale_inv."),
        (make_fp8, {"weight_scale_inv": torch.ones(2, 2)}, "weight_scale_inv of the shape (2, 2)"),
        (make_fp8, {"weight": torch.ones(SHAPE)}, "has the tensor weight_scale_inv, which its quantization"),
        (BLOCK_FORMATS["packed int5 asym"], {"weight_zero_point": None}, "lacks the tensor weight_zero_point."),
        (BLOCK_FORMATS["unpacked int4"], {"weight": torch.full(SHAPE, 8).char()}, "exceed the 4 bits of its scheme."),
        (BLOCK_FORMATS["nvfp4"], {"weight_packed": torch.ones(104, 90).byte()}, "180 inputs and group_size 16"),
    ],
)
def test_inconsistent_module_is_rejected_with_its_cause(tmp_path, make_module, changes, expected_message):
    module = make_module(SHAPE)
    module.parameters = {name: tensor for name, tensor in (module.parameters | changes).items() if tensor is not None}

    with pytest.raises(ModelError) as raised:
        read_all(open_tensor(tmp_path, module))

    assert str(raised.value).startswith(f"{MODULE_NAME} of model ")
    assert expected_message in str(raised.value)


@pytest.mark.parametrize(
    ("config", "expected_message"),
    [
        (None, r"is quantized \(qweight\), but config.json has no quantization_config"),
        ({"quant_method": "bitsandbytes"}, r"Cannot read model: it is already quantized \(bitsandbytes\)"),
        ({"quant_method": "fp8"}, "has the tensor qweight, which its quantization_config does not account for"),
    ],
)
def test_tensors_of_another_method_than_the_config_are_rejected(tmp_path, config, expected_message):
    with pytest.raises(ModelError, match=expected_message):
        SafetensorsReader(write_checkpoint(tmp_path, config, {MODULE_NAME: make_gptq(SHAPE)}))
