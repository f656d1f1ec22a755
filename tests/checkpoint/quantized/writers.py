"""Writes random quantized modules, with packing code that shares nothing with the readers.

Each `make_*` function returns a Module of `shape`, which is [output, input].
"""

from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import save_file

from specd.checkpoint.files import Checkpoint
from tests.support.models import edit_json

E2M1_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass
class Module:
    config: dict  # the quantization_config
    parameters: dict  # torch tensors, by their name within the module
    weights: np.ndarray  # the values that they encode


def write_checkpoint(directory, config, modules):
    """Write the parameters of `modules`, which are by name, and return the Checkpoint."""
    tensors = {
        f"{module_name}.{name}": tensor.contiguous().clone()
        for module_name, module in modules.items()
        for name, tensor in module.parameters.items()
    }
    save_file(tensors, directory / "model.safetensors")
    edit_json(directory / "config.json", quantization_config=config)
    return Checkpoint("model", directory)


def make_rng():
    """Return a generator that follows `torch.manual_seed`, so that modules of the same shape differ."""
    return np.random.default_rng(int(torch.randint(2**31, ())))


def pack_words(values, bits):
    """Return each row of `values` as a stream of int32 words, from the lowest bit on."""
    stream = (values[..., None] >> np.arange(bits) & 1).reshape(len(values), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    words = stream.reshape(len(values), -1, 32) @ (1 << np.arange(32))
    return torch.from_numpy(words.astype(np.uint32).view(np.int32))


def make_scales(rng, shape, dtype):
    return torch.from_numpy(rng.uniform(0.5, 1.5, shape) / 64).to(dtype)


def expand_blocks(values, shape, block_shape):
    """Return the value of each weight's block."""
    rows, columns = (np.arange(size) // block for size, block in zip(shape[-2:], block_shape, strict=True))
    return values.double().numpy()[..., rows[:, None], columns]


def make_integers(shape, bits, group_size, is_symmetric, is_reordered, scale_dtype=torch.float16):
    """Return unsigned codes, zero points and scales of [output, group], each input's group, and the weights."""
    rng = make_rng()
    groups = np.arange(shape[1]) // (shape[1] if group_size == -1 else group_size)
    group_shape = (shape[0], groups[-1] + 1)
    groups = rng.permutation(groups) if is_reordered else groups
    codes = rng.integers(2**bits, size=shape)
    zero_points = np.full(group_shape, 2 ** (bits - 1)) if is_symmetric else rng.integers(2**bits, size=group_shape)
    scales = make_scales(rng, group_shape, scale_dtype)
    weights = (codes - zero_points[:, groups]) * scales.double().numpy()[:, groups]
    return codes, zero_points, scales, torch.from_numpy(groups).int(), weights


def make_awq(shape, group_size=32):
    def pack_outputs(values):
        return pack_words(values.T.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(-1, shape[0]), 4)

    codes, zero_points, scales, _, weights = make_integers(shape, 4, group_size, False, False)
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    parameters = {"qweight": pack_outputs(codes), "qzeros": pack_outputs(zero_points), "scales": scales.T}
    return Module(config, parameters, weights)


def make_gptq(shape, bits=4, group_size=32, is_symmetric=True, is_reordered=False, checkpoint_format="gptq"):
    codes, zero_points, scales, groups, weights = make_integers(shape, bits, group_size, is_symmetric, is_reordered)
    packed_zero_points = pack_words(zero_points.T, bits)
    if checkpoint_format == "gptq" and bits == 3:
        packed_zero_points = pack_words((zero_points.T - 1) % 8, bits)
    elif checkpoint_format == "gptq":
        packed_zero_points -= {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits]
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": is_symmetric}
    parameters = {"qweight": pack_words(codes, bits).T, "qzeros": packed_zero_points, "scales": scales.T}
    return Module(config | {"checkpoint_format": checkpoint_format}, parameters | {"g_idx": groups}, weights)


def make_compressed_config(format_name, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": format_name, "config_groups": {"group_0": group}}


def make_compressed_integers(shape, bits=4, group_size=32, is_symmetric=True, is_reordered=False, is_packed=True):
    codes, zero_points, scales, groups, weights = make_integers(
        shape, bits, group_size, is_symmetric, is_reordered, torch.bfloat16
    )
    if is_packed:
        parameters = {"weight_packed": pack_words(codes, bits), "weight_shape": torch.tensor(shape)}
        stored_zero_points = pack_words(zero_points.T, bits).T
    else:
        parameters = {"weight": torch.from_numpy(codes - 2 ** (bits - 1)).char(), "input_scale": torch.ones(1)}
        stored_zero_points = torch.from_numpy(zero_points - 2 ** (bits - 1)).char()
    parameters["weight_scale"] = scales
    if not is_symmetric:
        parameters["weight_zero_point"] = stored_zero_points
    if is_reordered:
        parameters["weight_g_idx"] = groups
    config = make_compressed_config(
        "pack-quantized" if is_packed else "int-quantized",
        num_bits=bits,
        symmetric=is_symmetric,
        strategy="channel" if group_size == -1 else "group",
        group_size=group_size,
    )
    return Module(config, parameters, weights)


def make_fp8(shape, block_shape=None, scales_name="weight_scale_inv", has_exponents=False):
    """`shape` may start with an axis of experts. Without `block_shape`, there is one scale."""
    rng = make_rng()
    values = torch.from_numpy(rng.normal(0, 50, shape)).to(torch.float8_e4m3fn)
    config = {"quant_method": "fp8", "weight_block_size": block_shape}
    block_shape = block_shape or shape
    grid_shape = (*shape[:-2], -(-shape[-2] // block_shape[0]), -(-shape[-1] // block_shape[1]))
    stored_scales = scales = make_scales(rng, grid_shape, torch.float32)
    if has_exponents:
        stored_scales = torch.from_numpy(rng.integers(115, 125, grid_shape)).byte()
        scales = 2 ** (stored_scales.double() - 127)
    weights = values.double().numpy() * expand_blocks(scales, shape, block_shape)
    stored_scales = stored_scales if config["weight_block_size"] else stored_scales.reshape(())
    return Module(config, {"weight": values, scales_name: stored_scales}, weights)


def make_compressed_fp8(shape, strategy):
    block_shape = {"tensor": None, "channel": (1, shape[1]), "block": (16, 64)}[strategy]
    module = make_fp8(shape, block_shape, "weight_scale")
    module.config = make_compressed_config("float-quantized", type="float", strategy=strategy)
    if strategy == "block":
        module.config["config_groups"]["group_0"]["weights"]["block_structure"] = block_shape
    return module


def make_fp4(shape, group_size):
    """Return compressed-tensors' MXFP4 if `group_size` is 32, else its NVFP4."""
    rng = make_rng()
    codes = rng.integers(16, size=shape)
    grid_shape = (*shape[:-1], shape[-1] // group_size)
    parameters = {"weight_packed": torch.from_numpy(codes[..., ::2] + 16 * codes[..., 1::2]).byte()}
    if group_size == 32:
        parameters["weight_scale"] = torch.from_numpy(rng.integers(119, 124, grid_shape)).byte()
        scales = 2 ** (parameters["weight_scale"].double() - 127)
    else:
        parameters["weight_scale"] = torch.from_numpy(rng.uniform(1, 448, grid_shape)).to(torch.float8_e4m3fn)
        parameters["weight_global_scale"] = torch.tensor([3000.0])
        scales = parameters["weight_scale"].double() / 3000
    format_name = "mxfp4-pack-quantized" if group_size == 32 else "nvfp4-pack-quantized"
    config = make_compressed_config(format_name, type="float", num_bits=4, group_size=group_size)
    return Module(config, parameters, E2M1_VALUES[codes] * expand_blocks(scales, shape, (1, group_size)))


def make_gpt_oss_experts(shape):
    """`shape` is [expert, input, output]. The names of the parameters lack the prefix that names the projection."""
    expert_count, input_count, output_count = shape
    module = make_fp4((expert_count, output_count, input_count), 32)
    parameters = {
        "blocks": module.parameters["weight_packed"].reshape(expert_count, output_count, -1, 16),
        "scales": module.parameters["weight_scale"],
    }
    return Module({"quant_method": "mxfp4"}, parameters, module.weights.swapaxes(1, 2))
