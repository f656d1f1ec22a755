"""Resolves `--weights auto` for the cpu backend. The daemon imports this, so it loads no NumPy or Numba."""

import os
import platform
from pathlib import Path

from specd.backends.cpu.memory_estimate import estimate_memory
from specd.backends.native.stored_types import is_quantized
from specd.checkpoint.files import Checkpoint
from specd.models.hf_config import get_checkpoint_dtype

CPUINFO_PATH = Path("/proc/cpuinfo")
BF16_DOT_FEATURES = frozenset({"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512bf16"})  # as LLVM names them


def choose_weight_format(checkpoint: Checkpoint, file_bytes: int) -> str:
    """Return "int12" for a 16-bit checkpoint where that is faster than its stored format, and otherwise "original".

    It reads no weight file, so the result is the same before and after a download. The tensors' width follows from
    `file_bytes`, the size of those files, since the dtype that config.json declares may be absent or wrong.
    """
    if platform.machine() != "x86_64" or is_quantized(checkpoint.config):
        return "original"
    # With the bf16 dot instruction, bf16 weights are packed in 12 bits without loss.
    if get_checkpoint_dtype(checkpoint.config) != "float16" and has_bf16_dot():
        return "original"
    stored_bytes = estimate_memory(checkpoint, "original", file_bytes).weight_bytes
    is_16_bit = stored_bytes <= estimate_memory(checkpoint, "bf16", file_bytes).weight_bytes
    return "int12" if is_16_bit else "original"


def choose_draft_weight_format(checkpoint: Checkpoint, file_bytes: int) -> str:
    return "original" if is_quantized(checkpoint.config) else "int8"


def has_bf16_dot() -> bool:
    """Return the value that `isa.BF16_DOT` has in a worker, which inherits NUMBA_CPU_FEATURES."""
    feature_string = os.environ.get("NUMBA_CPU_FEATURES")
    if feature_string is None:
        return _read_host_features() >= BF16_DOT_FEATURES
    return {feature[1:] for feature in feature_string.split(",") if feature.startswith("+")} >= BF16_DOT_FEATURES


def _read_host_features() -> set[str]:
    """Return the feature flags of the first CPU. Linux spells them with underscores, as in avx512_bf16."""
    with CPUINFO_PATH.open(errors="replace") as file:
        flags_line = next((line for line in file if line.startswith("flags")), "")
    return set(flags_line.replace("_", "").split())
