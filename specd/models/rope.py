"""Rotary position embeddings (RoPE): their parameters in config.json, and the frequencies that those specify."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from specd.models.hf_config import HFConfig, get_positive_float, get_positive_int, get_text_config

DEFAULT_THETA = 10_000.0
POSITIVE_PARAMETERS = ("factor", "attention_factor", "partial_rotary_factor", "low_freq_factor", "high_freq_factor")
NON_NEGATIVE_PARAMETERS = ("mscale", "mscale_all_dim", "beta_fast", "beta_slow")  # 0 means unset
PARTIAL_ROTARY_MESSAGE = "it rotates only a part of each head (partial_rotary_factor)"


@dataclass(frozen=True, slots=True)
class RopeConfig:
    """Pair i rotates the dimensions i and `len(frequencies) + i` of a head. Any later dimensions are not rotated."""

    frequencies: tuple[float, ...]  # in radians per position, for each pair
    attention_factor: float  # multiplies the cosines and sines
    max_context: int
    original_context: int  # that the model was trained with, before any scaling
    long_frequencies: tuple[float, ...] | None = None  # LongRoPE's, for a context beyond `original_context`
    query_scale_growth: float = 0.0  # a query is multiplied by 1 + this * log(1 + position // original_context)

    def get_frequencies(self, max_context: int) -> tuple[float, ...]:
        """Return the frequencies for all positions of a deployment, so that no logit depends on a sequence's length."""
        is_long = max_context > self.original_context
        return self.long_frequencies if self.long_frequencies and is_long else self.frequencies


def get_rope_parameters(hf_config: HFConfig) -> dict[str, Any]:
    """Return the RoPE parameters in the layout of transformers 5, whichever version wrote `hf_config`.

    The result always has "rope_type" and "rope_theta". The latter is None if it is not set.
    """
    section_key = "rope_scaling" if hf_config.get("rope_scaling") else "rope_parameters"
    declared = hf_config.get(section_key) or {}
    if not isinstance(declared, Mapping):
        raise ValueError(f"{section_key} in config.json must be an object, got {declared!r}")
    parameters = {"rope_theta": hf_config.get("rope_theta")}
    parameters |= {key: value for key, value in declared.items() if value is not None}
    parameters["rope_type"] = parameters.get("rope_type") or parameters.get("type") or "default"
    return parameters


def get_rope_type(hf_config: HFConfig) -> str:
    rope_type: str = get_rope_parameters(hf_config)["rope_type"]
    return rope_type


def get_rope_theta(hf_config: HFConfig) -> float | None:
    theta: float | None = get_rope_parameters(hf_config)["rope_theta"]
    return theta


def validate_full_rotary(hf_config: HFConfig) -> None:
    """Raise ValueError if `partial_rotary_factor` leaves some of a head's dimensions unrotated."""
    factor = hf_config.get("partial_rotary_factor") or get_rope_parameters(hf_config).get("partial_rotary_factor")
    if factor and factor != 1:
        raise ValueError(PARTIAL_ROTARY_MESSAGE)


def get_longrope_threshold(hf_config: HFConfig) -> int | None:
    """Return the length beyond which LongRoPE switches frequencies, or None if the model has no such length."""
    text_config = get_text_config(hf_config)
    parameters = get_rope_parameters(text_config)
    if parameters["rope_type"] not in ("longrope", "su"):
        return None
    key = "original_max_position_embeddings"
    return text_config.get(key) or parameters.get(key)


def convert_to_legacy_rope(hf_config: HFConfig) -> dict[str, Any]:
    """Return a copy of `hf_config` with `rope_theta` and `rope_scaling`, which is the layout of transformers 4."""
    converted = {key: value for key, value in hf_config.items() if key != "rope_parameters"}
    parameters = get_rope_parameters(hf_config)
    theta = parameters.pop("rope_theta")
    if theta:
        converted["rope_theta"] = theta
    converted["rope_scaling"] = None if parameters["rope_type"] == "default" else parameters
    return converted


def parse_rope_config(hf_config: HFConfig, head_dim: int, allows_partial: bool) -> RopeConfig:
    """Return the scaled frequencies for heads of `head_dim`. Raise ValueError for an unsupported rope type.

    `allows_partial` is whether the family's attention implements `partial_rotary_factor`.
    """
    max_context = get_positive_int(hf_config, "max_position_embeddings")
    parameters = {"partial_rotary_factor": hf_config.get("partial_rotary_factor"), **get_rope_parameters(hf_config)}
    rope_type = parameters["rope_type"]
    if rope_type not in _SCALING_FUNCTIONS:
        raise ValueError(f"its rope type is {rope_type!r}, and the supported ones are {', '.join(_SCALING_FUNCTIONS)}")
    theta = parameters["rope_theta"] = get_positive_float(parameters, "rope_theta", default=DEFAULT_THETA)
    context_key = "original_max_position_embeddings"
    context_source = hf_config if hf_config.get(context_key) else parameters
    original_context = get_positive_int(context_source, context_key, default=max_context)

    for key in POSITIVE_PARAMETERS:
        if parameters.get(key) is not None:
            get_positive_float(parameters, key)
    for key in NON_NEGATIVE_PARAMETERS:
        get_positive_float(parameters, key, default=0.0)

    fraction = get_positive_float(parameters, "partial_rotary_factor", default=1.0)
    rotary_dim = head_dim if rope_type == "proportional" else int(head_dim * fraction)
    if rotary_dim != head_dim and not allows_partial:
        raise ValueError(PARTIAL_ROTARY_MESSAGE)
    if fraction > 1 or rotary_dim % 2 or not rotary_dim:
        raise ValueError(f"partial_rotary_factor {fraction} must select an even number of the {head_dim} dimensions")
    frequencies = tuple(theta ** (-index / rotary_dim) for index in range(0, rotary_dim, 2))
    return _SCALING_FUNCTIONS[rope_type](RopeConfig(frequencies, 1.0, max_context, original_context), parameters)


def _interpolate_frequencies(rope: RopeConfig, factor: float, ramp: Sequence[float]) -> RopeConfig:
    """Move frequency i towards itself divided by `factor`, by the fraction `ramp[i]` clamped to [0, 1]."""
    frequencies = tuple(
        frequency * (1 + min(max(fraction, 0), 1) * (1 / factor - 1))
        for frequency, fraction in zip(rope.frequencies, ramp, strict=True)
    )
    return replace(rope, frequencies=frequencies)


def _apply_linear_scaling(rope: RopeConfig, parameters: Mapping[str, Any]) -> RopeConfig:
    return _interpolate_frequencies(rope, parameters["factor"], [1.0] * len(rope.frequencies))


def _apply_llama3_scaling(rope: RopeConfig, parameters: Mapping[str, Any]) -> RopeConfig:
    low_factor = parameters["low_freq_factor"]
    high_factor = parameters["high_freq_factor"]
    rotation_counts = [rope.original_context * frequency / math.tau for frequency in rope.frequencies]
    ramp = [(high_factor - rotation_count) / (high_factor - low_factor) for rotation_count in rotation_counts]
    return _interpolate_frequencies(rope, parameters["factor"], ramp)


def _apply_yarn_scaling(rope: RopeConfig, parameters: Mapping[str, Any]) -> RopeConfig:
    pair_count = len(rope.frequencies)
    original_context = rope.original_context
    factor = parameters.get("factor") or rope.max_context / original_context

    def find_pair_index(rotation_count: float) -> float:
        """Return the fractional index of the pair that rotates `rotation_count` times in the original context."""
        log_theta = math.log(parameters["rope_theta"])
        return pair_count * math.log(original_context / (rotation_count * math.tau)) / log_theta

    ramp_start = find_pair_index(parameters.get("beta_fast") or 32)
    ramp_end = find_pair_index(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        ramp_start = math.floor(ramp_start)
        ramp_end = math.ceil(ramp_end)
    ramp_start = max(ramp_start, 0)
    ramp_end = min(ramp_end, 2 * pair_count - 1)
    ramp = [(pair_index - ramp_start) / (ramp_end - ramp_start or 0.001) for pair_index in range(pair_count)]
    attention_factor = parameters.get("attention_factor", _compute_yarn_attention_factor(factor, parameters))
    return replace(
        _interpolate_frequencies(rope, factor, ramp),
        attention_factor=float(attention_factor),  # JSON may have an integer, which a kernel would misread
        max_context=max(rope.max_context, int(original_context * factor)),
    )


def _compute_yarn_attention_factor(factor: float, parameters: Mapping[str, Any]) -> float:
    def compute_magnitude(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(factor, 1))

    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return compute_magnitude(parameters["mscale"]) / compute_magnitude(parameters["mscale_all_dim"])
    return compute_magnitude(1)


def _apply_longrope_scaling(rope: RopeConfig, parameters: Mapping[str, Any]) -> RopeConfig:
    def divide_frequencies(key: str) -> tuple[float, ...]:
        factors = parameters[key]
        if not isinstance(factors, list) or len(factors) != len(rope.frequencies) or not min(factors) > 0:
            raise ValueError(f"{key} must be a list of {len(rope.frequencies)} positive numbers")
        return tuple(frequency / factor for frequency, factor in zip(rope.frequencies, factors, strict=True))

    factor = get_positive_float(parameters, "factor", default=rope.max_context / rope.original_context)
    default_attention_factor = math.sqrt(1 + math.log(max(factor, 1)) / math.log(rope.original_context))
    return replace(
        rope,
        frequencies=divide_frequencies("short_factor"),
        long_frequencies=divide_frequencies("long_factor"),
        attention_factor=get_positive_float(parameters, "attention_factor", default_attention_factor),
    )


def _apply_proportional_scaling(rope: RopeConfig, parameters: Mapping[str, Any]) -> RopeConfig:
    """Rotate only the first pairs. Unlike partial RoPE, this keeps their frequencies and their dimensions."""
    rotated_count = int(len(rope.frequencies) * get_positive_float(parameters, "partial_rotary_factor", default=1.0))
    factor = get_positive_float(parameters, "factor", default=1.0)
    frequencies = (
        frequency / factor if pair < rotated_count else 0.0 for pair, frequency in enumerate(rope.frequencies)
    )
    return replace(rope, frequencies=tuple(frequencies))


_SCALING_FUNCTIONS: dict[str, Callable[[RopeConfig, Mapping[str, Any]], RopeConfig]] = {
    "default": lambda rope, parameters: rope,
    "linear": _apply_linear_scaling,
    "llama3": _apply_llama3_scaling,
    "longrope": _apply_longrope_scaling,
    "proportional": _apply_proportional_scaling,
    "yarn": _apply_yarn_scaling,
}
