"""The types that a checkpoint stores its weights in, known from its config and size alone. It loads no NumPy."""

from dataclasses import dataclass

from specd.checkpoint.encoding import BlockEncoding
from specd.checkpoint.gguf.ggml_encodings import GGML_ENCODINGS
from specd.checkpoint.quantized.config import GGUF_METHOD, get_quantization_method, get_stored_bits, has_fp8_weights
from specd.models.hf_config import HFConfig

FACTOR_BYTES_PER_WEIGHT = 3 / 64  # of quantized safetensors: a 16-bit scale and a zero point for a typical group


@dataclass(frozen=True, slots=True)
class StoredType:
    fraction: float  # of the checkpoint's weights
    bytes_per_weight: float
    code_bits: int | None = None  # set if the kernels can multiply it as it is stored
    is_quantized: bool = False
    encoding: BlockEncoding | None = None  # set if the config tells it


def estimate_stored_types(hf_config: HFConfig, weight_count: int, file_bytes: int) -> list[StoredType]:
    """Return the types of a checkpoint that stores `weight_count` weights in `file_bytes`."""
    if get_quantization_method(hf_config) == GGUF_METHOD:
        counts = hf_config["quantization_config"]["weight_counts"]
        return [_describe_ggml_type(dtype, count / sum(counts.values())) for dtype, count in counts.items()]
    bits = get_stored_bits(hf_config)
    if bits is None:
        return [StoredType(1, 4 if file_bytes >= 4 * weight_count else 2)]
    quantized_bytes = bits / 8 + FACTOR_BYTES_PER_WEIGHT
    fraction = min(1, max(0, (2 - file_bytes / weight_count) / (2 - quantized_bytes)))
    code_bits = None if has_fp8_weights(hf_config) else bits
    return [StoredType(fraction, quantized_bytes, code_bits, is_quantized=True), StoredType(1 - fraction, 2)]


def is_quantized(hf_config: HFConfig) -> bool:
    """Return whether any matrix is quantized. A GGUF file may have only floats."""
    method = get_quantization_method(hf_config)
    if method == GGUF_METHOD:
        return not GGML_ENCODINGS.keys().isdisjoint(hf_config["quantization_config"]["weight_counts"])
    return method is not None


def _describe_ggml_type(dtype: str, fraction: float) -> StoredType:
    encoding = GGML_ENCODINGS.get(dtype)
    if encoding:
        return StoredType(fraction, encoding.bytes_per_weight, encoding.bits, is_quantized=True, encoding=encoding)
    return StoredType(fraction, 4 if dtype == "F32" else 2)
