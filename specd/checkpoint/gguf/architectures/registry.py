"""The architectures that specd can translate, and the steps that they share."""

import math
import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from specd.checkpoint.gguf.architectures import gemma3, gemma4, gpt_oss, granite, llama, phi3, qwen, qwen_hybrid
from specd.checkpoint.gguf.architectures.decoder import Config, Decoder
from specd.checkpoint.gguf.architectures.mapper import TensorMapper
from specd.checkpoint.gguf.architectures.rules import MatrixRule, VectorRule
from specd.checkpoint.gguf.header import GgufHeader

# By general.architecture. Each function adds the rules for the tensors to the decoder's mapper, and returns the config.
ARCHITECTURES: dict[str, Callable[[Decoder], Config]] = {
    "gemma3": gemma3.translate_gemma3,
    "gemma4": gemma4.translate_gemma4,
    "gpt-oss": gpt_oss.translate_gpt_oss,
    "granite": granite.translate_granite,
    "granitemoe": granite.translate_granite,
    "llama": llama.translate_llama,
    "mistral3": llama.translate_mistral3,
    "phi3": phi3.translate_phi3,
    "qwen2": qwen.translate_qwen2,
    "qwen3": qwen.translate_qwen3,
    "qwen35": qwen_hybrid.translate_qwen35,
    "qwen35moe": qwen_hybrid.translate_qwen35_moe,
    "qwen3moe": qwen.translate_qwen3_moe,
    "qwen3next": qwen_hybrid.translate_qwen3_next,
    "smollm3": llama.translate_smollm3,
}
TOKEN_ID_KEYS = {
    "bos_token_id": "tokenizer.ggml.bos_token_id",
    "eos_token_id": "tokenizer.ggml.eos_token_id",
    "pad_token_id": "tokenizer.ggml.padding_token_id",
}
TORCH_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
# These calibrate a runtime that quantizes activations or the KV cache with fixed scales, which specd does not.
CALIBRATION_SUFFIXES = (".input_scale", ".k_scale", ".v_scale")
BLOCK_INDEX_PATTERN = re.compile(r"blk\.([0-9]{1,9})\.")


class Translation(NamedTuple):
    config: Config
    rules: dict[str, MatrixRule | VectorRule]  # by transformers' name
    scale_names: dict[str, str]  # by stored matrix: the tensor with its factor, or with one for each of its experts


def build_config(header: GgufHeader) -> Config:
    """Return the content of config.json. Raise ValueError, with the cause, if the model cannot be translated."""
    return translate_header(header).config


def translate_header(header: GgufHeader, includes_mtp: bool = False) -> Translation:
    architecture = header.metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in ARCHITECTURES:
        raise ValueError(f"its architecture is {architecture!r}, and the supported ones are {', '.join(ARCHITECTURES)}")
    decoder = Decoder(header, architecture)
    config = ARCHITECTURES[architecture](decoder)
    if includes_mtp:
        qwen_hybrid.map_mtp_block(decoder, config)
    scale_names = _consume_scales(decoder.mapper)
    decoder.metadata.validate_unread_keys()
    _validate_unconsumed_tensors(decoder)

    for config_key, key in TOKEN_ID_KEYS.items():
        token_id = header.metadata.get(key)
        config[config_key] = token_id if type(token_id) is int and 0 <= token_id < config["vocab_size"] else None
    weight_counts = _count_weights(decoder.mapper)
    config["dtype"] = TORCH_DTYPES.get(max(weight_counts, key=weight_counts.__getitem__, default=""))
    config["quantization_config"] = {"quant_method": "gguf", "weight_counts": dict(weight_counts)}
    return Translation(config, decoder.mapper.rules, scale_names)


def _consume_scales(mapper: TensorMapper) -> dict[str, str]:
    """Return the names of the factors of NVFP4 matrices, except for those that the architecture has mapped itself."""
    scale_names = {}
    for name, tensor in mapper.header.tensors.items():
        scale_name = name.removesuffix(".weight") + ".scale"
        is_pending = mapper.has_tensor(scale_name) and scale_name not in mapper.consumed_names
        if is_pending and tensor.dtype == "NVFP4" and name in mapper.consumed_names:
            mapper.get_shape(scale_name, math.prod(tensor.shape[:-2]))
            scale_names[name] = scale_name
    mapper.consume_tensors(*scale_names.values())
    return scale_names


def _validate_unconsumed_tensors(decoder: Decoder) -> None:
    for name in decoder.mapper.header.tensors:
        match = BLOCK_INDEX_PATTERN.match(name)
        is_in_mtp_block = match and len(decoder.layers) <= int(match[1]) < decoder.block_count
        if not (name in decoder.mapper.consumed_names or name.endswith(CALIBRATION_SUFFIXES) or is_in_mtp_block):
            raise ValueError(f"it has the tensor {name!r}, which is not implemented")


def _count_weights(mapper: TensorMapper) -> Counter[str]:
    """Return, by type, the number of weights in the stored tensors of two or more axes that the model reads."""
    used_names = {name for rule in mapper.rules.values() for name in rule.sources}
    weight_counts: Counter[str] = Counter()
    for name, tensor in mapper.header.tensors.items():
        if name in used_names and len(tensor.shape) >= 2:
            weight_counts[tensor.dtype] += math.prod(tensor.shape)
    return weight_counts
