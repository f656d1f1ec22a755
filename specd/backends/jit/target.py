"""The processor that native code is generated for. Numba's environment variables override the detected one."""

import ctypes
import os
import platform

from llvmlite import binding

AT_HWCAP = 16
HWCAP_ASIMDDP = 1 << 20


def get_cpu_name() -> str:
    return os.environ.get("NUMBA_CPU_NAME") or str(binding.get_host_cpu_name())


def get_feature_string() -> str:
    """Return the processor's features in LLVM's syntax. LLVM does not detect Arm's dot product instruction."""
    features: str = binding.get_host_cpu_features().flatten()
    return os.environ.get("NUMBA_CPU_FEATURES", f"{features},+dotprod" if _has_arm_dot_product() else features)


def _has_arm_dot_product() -> bool:
    return platform.machine() == "aarch64" and bool(ctypes.CDLL(None).getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
