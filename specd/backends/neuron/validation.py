"""The Neuron backends' checks that need no tensor data and neither library."""

from specd.backends.neuron.staging import make_staged_config
from specd.backends.protocol import ModelSpec
from specd.checkpoint.readers import open_tensors
from specd.errors import ModelError
from specd.models.registry import read_model_config


def validate_spec(spec: ModelSpec) -> None:
    """Raise ModelError if a tensor that the model needs is missing or has the wrong shape."""
    make_staged_config(spec)  # rejects a missing lm_head
    tensors = open_tensors(spec.checkpoint)
    try:
        model_config = read_model_config(spec.checkpoint, spec.backend, tensors)
    except ModelError:  # the tensor names are known only for the families in specd.models
        return
    for name, shape in model_config.iterate_tensors():
        tensors.get(name, *shape)
