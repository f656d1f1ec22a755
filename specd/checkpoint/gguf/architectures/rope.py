"""Translates the RoPE keys and the tensors of frequency factors to transformers' `rope_parameters`."""

import math
from typing import Any

from specd.checkpoint.gguf.architectures.mapper import TensorMapper
from specd.checkpoint.gguf.architectures.metadata import ArchitectureMetadata

DEFAULT_THETA = 10_000.0
SCALING_TYPES = ("none", "linear", "yarn", "longrope")
FREQUENCY_FACTORS = "rope_freqs.weight"
LONGROPE_FACTORS = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}
YARN_KEYS = {"beta_fast": "rope.scaling.yarn_beta_fast", "beta_slow": "rope.scaling.yarn_beta_slow"}


def translate_rope(metadata: ArchitectureMetadata, mapper: TensorMapper, head_dim: int) -> dict[str, Any]:
    parameters: dict[str, Any] = {"rope_theta": metadata.get_float("rope.freq_base", DEFAULT_THETA)}
    rotary_dim = metadata.get_size("rope.dimension_count", head_dim)
    if rotary_dim != head_dim:
        parameters["partial_rotary_factor"] = compute_fraction(rotary_dim, head_dim)
    return parameters | _translate_scaling(metadata, mapper, rotary_dim // 2)


def compute_fraction(part: int, total: int) -> float:
    """Return the fraction for which `int(total * fraction)` is `part`."""
    fraction = part / total
    return fraction if int(total * fraction) == part else math.nextafter(fraction, math.inf)


def get_original_context(metadata: ArchitectureMetadata) -> int:
    return metadata.get_count("rope.scaling.original_context_length") or metadata.get_size("context_length")


def read_factors(mapper: TensorMapper, name: str, pair_count: int) -> list[float]:
    """Return the divisor of each pair's frequency."""
    mapper.get_shape(name, pair_count)
    mapper.consume_tensors(name)
    factors = mapper.header.rope_factors[name]
    if not all(0 < factor < math.inf for factor in factors):
        raise ValueError(f"its tensor {name} must have positive numbers")
    return factors


def _translate_scaling(metadata: ArchitectureMetadata, mapper: TensorMapper, pair_count: int) -> dict[str, Any]:
    scaling_type = metadata.find_value("rope.scaling.type") or "linear"
    if scaling_type not in SCALING_TYPES:
        raise metadata.make_error("rope.scaling.type", f"must be one of {', '.join(SCALING_TYPES)}")
    factor = metadata.get_float("rope.scaling.factor", metadata.get_float("rope.scale_linear", 1.0))
    if scaling_type == "yarn":
        return _translate_yarn(metadata, factor)
    if scaling_type == "none":
        factor = 1.0

    if scaling_type == "longrope" or any(map(mapper.has_tensor, LONGROPE_FACTORS.values())):
        tensor_names = LONGROPE_FACTORS
    elif mapper.has_tensor(FREQUENCY_FACTORS):
        # Llama 3's scaling is stored only as its result. LongRoPE with two equal lists expresses any such factors.
        tensor_names = dict.fromkeys(LONGROPE_FACTORS, FREQUENCY_FACTORS)
    else:
        return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}
    factor_lists = {
        key: [factor * value for value in read_factors(mapper, name, pair_count)] for key, name in tensor_names.items()
    }
    original_context = get_original_context(metadata)
    return factor_lists | {
        "rope_type": "longrope",
        "factor": metadata.get_size("context_length") / original_context,
        "original_max_position_embeddings": original_context,
        "attention_factor": metadata.get_float("rope.scaling.attn_factor", 1.0),
    }


def _translate_yarn(metadata: ArchitectureMetadata, factor: float) -> dict[str, Any]:
    growth = 0.1 * math.log(max(factor, 1))
    magnitude = (1 + growth) / (1 + growth * metadata.get_float("rope.scaling.yarn_log_multiplier", 0.0))
    # The converter stores either of two config keys here. `attention_factor` replaces the magnitude. `attn_factor`,
    # which checkpoints set to its reciprocal, has no effect in transformers or in llama.cpp.
    declared_magnitude = metadata.get_float("rope.scaling.yarn_attn_factor", magnitude)
    if not math.isclose(declared_magnitude * magnitude, 1, rel_tol=1e-4):
        magnitude = declared_magnitude
    parameters = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": get_original_context(metadata),
        "attention_factor": magnitude * metadata.get_float("rope.scaling.attn_factor", 1.0),
    }
    if metadata.find_value("rope.scaling.yarn_truncate") is not None:
        parameters["truncate"] = metadata.get_flag("rope.scaling.yarn_truncate", True)
    return parameters | {name: metadata.get_float(key) for name, key in YARN_KEYS.items() if metadata.find_value(key)}
