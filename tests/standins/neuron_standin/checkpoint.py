"""Reads a Hugging Face model directory as transformers 4.57 does, which ignores `rope_parameters`."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

EMBEDDING_WEIGHT = "model.embed_tokens.weight"
LM_HEAD_WEIGHT = "lm_head.weight"
CONFIG_DEFAULTS = {
    "hidden_act": "silu",
    "pad_token_id": None,
    "rms_norm_eps": 1e-6,
    "rope_scaling": None,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
FAMILY_DEFAULTS = {"mistral": {"sliding_window": 4096}, "qwen3": {"head_dim": 128}}


def read_config(directory):
    config = json.loads(Path(directory, "config.json").read_text())
    config = CONFIG_DEFAULTS | FAMILY_DEFAULTS.get(config["model_type"], {}) | config
    return config | {"num_key_value_heads": config.get("num_key_value_heads") or config["num_attention_heads"]}


def read_weights(directory):
    if Path(directory, "model.safetensors").is_file():
        files = {"model.safetensors"}
    else:
        shard_index = json.loads(Path(directory, "model.safetensors.index.json").read_text())
        files = set(shard_index["weight_map"].values())
    return {name: tensor for file in files for name, tensor in load_file(Path(directory, file)).items()}


def get_rope_type(rope_scaling):
    return "default" if rope_scaling is None else rope_scaling.get("rope_type", rope_scaling.get("type"))


def get_scale_name(weight_name):
    return weight_name.removesuffix("weight") + "scale"


def cast_weights(weights, dtype):
    """Return `weights` with the floating-point tensors in `dtype`, except for the scales, which stay in float32."""
    return {
        name: tensor.to(dtype) if tensor.is_floating_point() and not name.endswith(".scale") else tensor
        for name, tensor in weights.items()
    }


def quantize_weights(weights, skipped_modules=(), per_channel=True):
    """Return `weights` with an int8 `.weight` and a float32 `.scale` for each linear layer not in `skipped_modules`."""
    quantized_weights = dict(weights)
    for name, weight in weights.items():
        if weight.ndim != 2 or name == EMBEDDING_WEIGHT or any(module in name for module in skipped_modules):
            continue
        max_magnitude = weight.float().abs().amax(dim=1 if per_channel else (0, 1), keepdim=True)
        scale = max_magnitude.clamp(min=1e-12) / 127
        quantized_weights[get_scale_name(name)] = scale
        quantized_weights[name] = (weight / scale).round().to(torch.int8)
    return quantized_weights
