"""The checks of a native backend that need no tensor data."""

from specd.backends.native.head_tensors import HeadTensors
from specd.backends.protocol import ModelSpec
from specd.checkpoint.readers import open_tensors
from specd.models.registry import read_model_config


def validate_spec(spec: ModelSpec) -> None:
    """Raise ModelError if the config or the tensor headers of `spec` show that it cannot be loaded."""
    if spec.head_target:
        tensors = HeadTensors(spec.checkpoint, spec.head_target.open_checkpoint())
        for name, shape in tensors.config.iterate_tensors():
            tensors.get(name, *shape)
        return
    reader = open_tensors(spec.checkpoint)
    for name, shape in read_model_config(spec.checkpoint, spec.backend, reader).iterate_tensors():
        reader.get(name, *shape)
