"""Decides which models each Neuron library runs correctly. The daemon calls this, so it imports neither library.

Both libraries ignore the config keys that they do not implement, and would then generate wrong text without an error.
"""

import os
from dataclasses import replace
from typing import Any

from specd.backends.artifacts.manifest import Platform
from specd.backends.neuron.stacks import NXD_DISTRIBUTION, get_installed_version
from specd.backends.protocol import ModelSpec
from specd.checkpoint.files import Checkpoint
from specd.models.hf_config import (
    HFConfig,
    declares_biases,
    declares_sliding_window,
    get_default_head_dim,
    get_head_dim,
    get_model_type,
    has_dense_moe_layers,
    has_qkv_bias,
    has_tied_embeddings,
    is_moe,
    normalizes_expert_weights,
    translate_config_errors,
    validate_causal_lm,
    validate_silu_activation,
)
from specd.models.memory_estimate import MemoryEstimate, estimate_generic_memory
from specd.models.rope import get_rope_type, validate_full_rotary

GRAPHS_VERSION = 1  # increment it when a change to the adapters changes the graphs
# NxD's text models without a sliding window, for which its use of the config has been reviewed.
NXD_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "dbrx")
DISTRIBUTIONS = {  # by backend: those whose versions the artifacts depend on
    "neuronx": ("transformers-neuronx", "torch-neuronx", "neuronx-cc"),
    "nxd": (NXD_DISTRIBUTION, "neuronx-distributed", "torch-neuronx", "neuronx-cc"),
}
# The growth of int8 weights when attention, which is up to a third of a model, stays in floating point.
UNQUANTIZED_ATTENTION_FACTOR = 1.25


def estimate_neuronx_memory(checkpoint: Checkpoint, weight_format: str, file_bytes: int) -> MemoryEstimate:
    """Return the memory that `checkpoint` needs, or raise ModelError if transformers-neuronx cannot run it."""
    with translate_config_errors("neuronx", checkpoint):
        hf_config = checkpoint.config
        validate_causal_lm(hf_config)
        model_type = get_model_type(hf_config)
        if model_type != "llama":
            raise ValueError(
                f"its architecture is {model_type!r}, and transformers-neuronx verifies draft tokens only for llama"
            )
        validate_silu_activation(hf_config)
        _validate_features(hf_config, supports_llama3_rope=True, supports_biases=False, supports_head_dim=False)
        return estimate_generic_memory(hf_config, weight_format, file_bytes)


def estimate_nxd_memory(checkpoint: Checkpoint, weight_format: str, file_bytes: int) -> MemoryEstimate:
    """Return the memory that `checkpoint` needs, or raise ModelError if NxD Inference cannot run it.

    Only a process that imports the library can tell whether the installed version has the architecture.
    """
    with translate_config_errors("nxd", checkpoint):
        hf_config = checkpoint.config
        _validate_nxd_config(hf_config, weight_format)
        estimate = estimate_generic_memory(hf_config, weight_format, file_bytes)
        weight_bytes = estimate.weight_bytes
        if weight_format == "int8" and has_qkv_bias(hf_config):
            weight_bytes = int(UNQUANTIZED_ATTENTION_FACTOR * weight_bytes)
        return replace(estimate, weight_bytes=weight_bytes, disk_bytes=weight_bytes)  # it stores the sharded weights


def get_platform(spec: ModelSpec) -> Platform:
    assert spec.graph_config
    hardware = {
        "the chip": spec.graph_config.chip,
        "NEURON_LOGICAL_NC_CONFIG": os.environ.get("NEURON_LOGICAL_NC_CONFIG"),
    }
    software: dict[str, Any] = {name: get_installed_version(name) for name in DISTRIBUTIONS[spec.backend]}
    software["NEURON_CC_FLAGS"] = os.environ.get("NEURON_CC_FLAGS")
    software["specd's graphs version"] = GRAPHS_VERSION
    return Platform(hardware, software)


def _validate_nxd_config(hf_config: HFConfig, weight_format: str) -> None:
    validate_causal_lm(hf_config)
    model_type = get_model_type(hf_config)
    if model_type not in NXD_MODEL_TYPES:
        raise ValueError(f"its architecture is {model_type!r}, and the supported ones are {', '.join(NXD_MODEL_TYPES)}")
    if declares_sliding_window(hf_config):
        raise ValueError("it has a sliding window, whose KV cache a rejected draft token would overwrite")
    is_llama = model_type == "llama"
    _validate_features(
        hf_config,
        supports_llama3_rope=is_llama,
        supports_biases=is_llama,
        supports_head_dim=is_llama or model_type.startswith("qwen3"),
    )
    if is_moe(hf_config):
        _validate_experts(hf_config, weight_format)


def _validate_features(
    hf_config: HFConfig, *, supports_llama3_rope: bool, supports_biases: bool, supports_head_dim: bool
) -> None:
    """Raise ValueError if `hf_config` sets a key that the library would ignore for this architecture."""
    rope_type = get_rope_type(hf_config)
    supported_rope_types = ("default", "llama3") if supports_llama3_rope else ("default",)
    if rope_type not in supported_rope_types:
        raise ValueError(f"the library does not support its rope type {rope_type!r} for this architecture")
    validate_full_rotary(hf_config)
    if not supports_biases and declares_biases(hf_config):
        raise ValueError("the library would ignore its biases (attention_bias or mlp_bias)")
    default_head_dim = get_default_head_dim(hf_config)
    if not supports_head_dim and get_head_dim(hf_config) != default_head_dim:
        raise ValueError(f"its head_dim is {get_head_dim(hf_config)}, but the library would use {default_head_dim}")


def _validate_experts(hf_config: HFConfig, weight_format: str) -> None:
    """Raise ValueError for a mixture of experts that NxD Inference would compute incorrectly."""
    if weight_format == "int8" or has_tied_embeddings(hf_config):
        raise ValueError("the library supports neither int8 weights nor tied embeddings for a mixture of experts")
    if has_dense_moe_layers(hf_config):
        raise ValueError("the library would treat its dense layers as mixtures of experts")
    if not normalizes_expert_weights(hf_config):
        raise ValueError("the library would normalize its experts' routing weights, which its config does not")
