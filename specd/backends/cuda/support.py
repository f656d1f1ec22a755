"""What the cuda backend requires of a machine. The daemon calls this, so it imports no torch or Triton."""

import os
import re
import runpy
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

from specd.backends.registry import get_install_hint

MIN_CAPABILITY = (8, 0)
MIN_VERSIONS = {"torch": (2, 10), "Triton": (3, 6)}  # those of the cuda extra


def is_interpreted() -> bool:
    """Return whether Triton's interpreter runs the kernels, on the CPU."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def find_library_problem() -> str | None:
    """Return what is wrong with the installed torch or Triton and how to fix it, starting with a clause, or None."""
    hint = get_install_hint("cuda")
    missing_names = [name for name in MIN_VERSIONS if not find_spec(name.lower())]
    if missing_names:
        return f"{' and '.join(missing_names)} {'are' if len(missing_names) > 1 else 'is'} not installed. {hint}"
    for name, min_version in MIN_VERSIONS.items():
        try:
            installed_version = version(name)
        except PackageNotFoundError:  # a vendor's build has another distribution name
            continue
        if parse_version(installed_version) < min_version:
            return f"{name} {installed_version} is older than {format_version(min_version)}. {hint}"
    if not is_interpreted():
        torch_spec = find_spec("torch")
        assert torch_spec and torch_spec.origin
        build = runpy.run_path(str(Path(torch_spec.origin).with_name("version.py")))
        if not build["cuda"]:
            return f"torch {build['__version__']} was built without CUDA. Replace it with a CUDA build."
    return None


def describe_old_gpu(name: str, capability: tuple[int, ...]) -> str:
    return (
        f"The cuda backend needs compute capability {format_version(MIN_CAPABILITY)} or later, and the {name} has "
        f"{format_version(capability)}."
    )


def parse_version(text: str) -> tuple[int, ...]:
    """Return the major and minor number in `text`, or an empty tuple if it has no number."""
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def format_version(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))
