"""The cuda backend's checks that need no tensor data."""

from specd.backends.cuda.support import is_interpreted
from specd.backends.native import validation
from specd.backends.protocol import ModelSpec
from specd.backends.torch_device import validate_gpu_access


def validate_spec(spec: ModelSpec) -> None:
    if not is_interpreted():
        validate_gpu_access()
    validation.validate_spec(spec)
