"""Parses `quantization_config` of config.json. It raises ValueError, with a clause, for what cannot be read."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec

GGUF_METHOD = "gguf"
UNQUANTIZED_HINT = "Use an unquantized copy, with --weights int8"
COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp8-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
)
CLASS_PATTERNS = {"Embedding": r".*embed_tokens", "Linear": r".*"}  # the modules that a class name targets

Settings = Mapping[str, Any]
Size = Annotated[int, msgspec.Meta(gt=0)]
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Scheme:
    """How the weights of a module are quantized. A scale applies to a block, whose size None is the whole axis."""

    bits: int
    is_float: bool = False
    block_outputs: int | None = 1
    block_inputs: int | None = None
    is_symmetric: bool = True
    has_decremented_zero_points: bool = False  # GPTQ v1 stores each zero point minus 1


@dataclass(frozen=True, slots=True)
class QuantizationConfig:
    """The schemes of a safetensors checkpoint. Its tensors, not the config, tell which modules are unquantized."""

    method: str
    schemes: tuple[tuple[re.Pattern[str], Scheme], ...]  # the first whose pattern matches a module's name applies

    def find_scheme(self, module_name: str) -> Scheme | None:
        return next((scheme for pattern, scheme in self.schemes if pattern.match(module_name)), None)


def get_quantization_method(hf_config: Settings) -> str | None:
    """Return `quant_method`, whether or not it is supported, or None if the checkpoint is unquantized."""
    if hf_config.get("quantization"):
        return "MLX"
    settings = _get_settings(hf_config)
    return str(settings.get("quant_method", "without quant_method")) if settings else None


def parse_quantization_config(hf_config: Settings) -> QuantizationConfig | None:
    """Return None for an unquantized checkpoint, and for GGUF, whose header has the type of each tensor."""
    method = get_quantization_method(hf_config)
    if method is None or method == GGUF_METHOD:
        return None
    if method not in PARSERS:
        raise ValueError(
            f"it is already quantized ({method}), and the supported methods are {', '.join(PARSERS)} and "
            f"{GGUF_METHOD}. {UNQUANTIZED_HINT}"
        )
    schemes = PARSERS[method](_get_settings(hf_config))
    try:
        return QuantizationConfig(method, tuple((re.compile(pattern), scheme) for pattern, scheme in schemes))
    except re.error as error:
        raise ValueError(f"its quantization_config has the invalid pattern {error.pattern!r}: {error}") from error


def get_stored_bits(hf_config: Settings) -> int | None:
    """Return the bits of a weight in the widest scheme, without scales. Return None if unquantized or GGUF."""
    return max((scheme.bits for scheme in _list_schemes(hf_config)), default=None)


def has_fp8_weights(hf_config: Settings) -> bool:
    return any(scheme.is_float and scheme.bits == 8 for scheme in _list_schemes(hf_config))


def _list_schemes(hf_config: Settings) -> list[Scheme]:
    config = parse_quantization_config(hf_config)
    return [scheme for _, scheme in config.schemes] if config else []


def _get_settings(hf_config: Settings) -> Settings:
    text_config = hf_config.get("text_config")
    settings = (
        hf_config.get("quantization_config")
        or hf_config.get("compression_config")  # the key of early compressed-tensors releases
        or (isinstance(text_config, dict) and text_config.get("quantization_config"))
        or {}
    )
    if not isinstance(settings, dict):
        raise ValueError(f"quantization_config in config.json must be an object, got {settings!r}")
    return settings


def _get_value(settings: Settings, key: str, value_type: Any, default: Any = None) -> Any:
    """Return the value of `key`, or `default` if it is absent or null. Either must be of `value_type`."""
    value = default if settings.get(key) is None else settings[key]
    try:
        return msgspec.convert(value, value_type)
    except msgspec.ValidationError as error:
        raise ValueError(f"{key} in quantization_config is invalid: {error}") from error


def _get_choice(settings: Settings, key: str, choices: tuple[T, ...], default: T | None = None) -> T:
    value = default if settings.get(key) is None else settings[key]
    normalized_value = value.lower() if isinstance(value, str) else value
    if normalized_value not in choices:
        supported_values = " or ".join(map(repr, choices))
        raise ValueError(f"{key} in quantization_config is {value!r}, and only {supported_values} is supported")
    return choices[choices.index(normalized_value)]


def _reject_keys(settings: Settings, *keys: str) -> None:
    for key in keys:
        if settings.get(key):
            raise ValueError(f"its quantization_config has {key}, which is not implemented")


def _get_group_size(settings: Settings) -> int | None:
    """Return the number of inputs that share a scale, or None if all do."""
    return None if settings.get("group_size") == -1 else int(_get_value(settings, "group_size", Size))


def _apply_overrides(settings: Settings, parse_scheme: Callable[[Settings], Scheme]) -> list[tuple[str, Scheme]]:
    """Return the schemes of GPTQModel's `dynamic`, then the default. A pattern after "-:" has unquantized modules."""
    overrides: dict[str, Settings] = _get_value(settings, "dynamic", dict[str, dict[str, Any]], {})
    return [
        (pattern.removeprefix("+:"), parse_scheme({**settings, **changes}))
        for pattern, changes in (*overrides.items(), ("", {}))
        if not pattern.startswith("-:")
    ]


def _parse_awq_scheme(settings: Settings) -> Scheme:
    for key in ("version", "format", "checkpoint_format"):
        _get_choice(settings, key, ("gemm",), "gemm")
    _get_choice(settings, "pack_method", ("reorder",), "reorder")
    _reject_keys(settings, "rotation", "adapter")
    if settings.get("backend") == "llm-awq":
        raise ValueError("backend in quantization_config is 'llm-awq', and only AWQ's GEMM layout is supported")
    return Scheme(_get_choice(settings, "bits", (4,), 4), block_inputs=_get_group_size(settings), is_symmetric=False)


def _parse_gptq_scheme(settings: Settings) -> Scheme:
    format_key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    _reject_keys(settings, "is_marlin_format", "rotation", "adapter")
    _get_choice(settings, "pack_dtype", ("int32",), "int32")
    bits = _get_choice(settings, "bits", (2, 3, 4, 8))
    is_v1 = _get_choice(settings, format_key, ("gptq", "gptq_v2"), "gptq") == "gptq"
    quantizer = re.search(r"gptqmodel:[0-6]\.[\w.]*", str(_get_value(settings, "meta", dict, {}).get("quantizer")))
    if quantizer and is_v1 and bits == 3:
        raise ValueError(
            f"{quantizer[0]} wrote it, and releases before 7.0 may store 3-bit zero points in a nonstandard way"
        )
    return Scheme(
        bits,
        block_inputs=_get_group_size(settings),
        is_symmetric=_get_value(settings, "sym", bool, False),
        has_decremented_zero_points=is_v1,
    )


def _parse_fp8(settings: Settings) -> list[tuple[str, Scheme]]:
    _reject_keys(settings, "weight_scale_semantics")  # GPTQModel's FP8 divides by weight_scale_inv
    _get_choice(settings, "expert_dtype", ("fp8",), "fp8")
    block_outputs, block_inputs = _get_value(settings, "weight_block_size", tuple[Size, Size] | None) or (None, None)
    return [("", Scheme(8, is_float=True, block_outputs=block_outputs, block_inputs=block_inputs))]


def _parse_compressed_tensors(settings: Settings) -> list[tuple[str, Scheme]]:
    _reject_keys(settings, "transform_config", "moe_sparsity_config")
    sparsity_format = _get_value(settings, "sparsity_config", dict, {}).get("format", "dense")
    if sparsity_format != "dense":
        raise ValueError(f"its sparsity_config has the format {sparsity_format!r}, which is not implemented")

    schemes_by_target: dict[str, Scheme] = {}
    for group in _get_value(settings, "config_groups", dict[str, dict[str, Any]], {}).values():
        if weights := _get_value(group, "weights", dict, {}):
            _get_choice(group, "format", COMPRESSED_FORMATS, settings.get("format"))
            targets = _get_value(group, "targets", list[str])
            schemes_by_target |= dict.fromkeys(targets, _parse_compressed_scheme(weights))
    distinct_schemes = set(schemes_by_target.values())
    if len(distinct_schemes) == 1:  # the targets may spell a multimodal model's prefixes unlike its tensors
        return [("", distinct_schemes.pop())]
    # The library prefers a name to a pattern, and a pattern to a class.
    targets = sorted(schemes_by_target, key=lambda target: (target in CLASS_PATTERNS, target.startswith("re:"), target))
    return [(_translate_target(target), schemes_by_target[target]) for target in targets]


def _translate_target(target: str) -> str:
    if target.startswith("re:"):
        return target.removeprefix("re:")
    return CLASS_PATTERNS.get(target, f"{re.escape(target)}$")


def _parse_compressed_scheme(weights: Settings) -> Scheme:
    is_float = _get_choice(weights, "type", ("int", "float"), "int") == "float"
    bits = _get_choice(weights, "num_bits", (4, 8) if is_float else tuple(range(2, 9)), 8)
    is_symmetric = _get_choice(weights, "symmetric", (True,) if is_float else (True, False), True)
    default_strategy = "group" if weights.get("group_size") else "tensor"
    strategy = _get_choice(
        weights, "strategy", ("tensor", "channel", "group", "tensor_group", "block"), default_strategy
    )
    if strategy == "block":
        block_outputs, block_inputs = _get_value(weights, "block_structure", tuple[Size, Size])
    else:
        block_outputs = None if strategy == "tensor" else 1
        block_inputs = _get_group_size(weights) if strategy.endswith("group") else None
    return Scheme(bits, is_float, block_outputs, block_inputs, is_symmetric)


PARSERS: dict[str, Callable[[Settings], list[tuple[str, Scheme]]]] = {  # by quant_method
    "awq": lambda settings: _apply_overrides(settings, _parse_awq_scheme),
    "gptq": lambda settings: _apply_overrides(settings, _parse_gptq_scheme),
    "compressed-tensors": _parse_compressed_tensors,
    "fp8": _parse_fp8,
    "mxfp4": lambda settings: [("", Scheme(4, is_float=True, block_inputs=32))],
}
