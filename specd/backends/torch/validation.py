"""The torch backend's checks that need no tensor data. The model is built on the meta device."""

import inspect
from typing import Any
from unittest import mock

import torch
import transformers

from specd.backends.protocol import CUDA, ModelSpec
from specd.backends.torch.kv_cache import make_cache_layers
from specd.backends.torch.support import has_recurrent_state
from specd.backends.torch_device import validate_gpu_access
from specd.errors import ModelError
from specd.models.hf_config import find_model_type
from specd.utils.formatting import get_first_line


def validate_spec(spec: ModelSpec) -> None:
    validate_environment(spec)
    prefix = f"The torch backend cannot run {spec.name}"
    try:
        config = transformers.AutoConfig.from_pretrained(spec.path, trust_remote_code=False)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except Exception as error:  # a model's constructor can fail in any way on an invalid config
        raise ModelError(f"{prefix}: {get_first_line(error)}.") from error
    if not has_recurrent_state(spec.checkpoint.config):
        make_cache_layers(spec, model.config)
        if inspect.signature(model.forward).parameters.keys().isdisjoint(("cache", "past_key_values")):
            raise ModelError(f"{prefix}: a {config.model_type} model takes no KV cache, so it cannot be rolled back.")
    loading_info = _match_tensors(spec)
    if loading_info:
        validate_loading_info(spec, loading_info)


def validate_environment(spec: ModelSpec) -> None:
    """Raise ModelError unless torch can use the device and transformers has the model type."""
    if spec.device == CUDA:
        validate_gpu_access()
    model_type = find_model_type(spec.checkpoint.config)
    if model_type not in transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise ModelError(
            f"The torch backend cannot run {spec.name}: transformers {transformers.__version__} has no causal language "
            f"model of the type {model_type!r}."
        )


def validate_loading_info(spec: ModelSpec, loading_info: Any) -> None:
    """Raise ModelError for a missing or mismatched tensor, which transformers fills with random values."""
    missing_names = sorted(loading_info["missing_keys"])
    if missing_names:
        raise ModelError(f"The weights of {spec.name} lack the tensor {missing_names[0]}.")
    mismatches = sorted(loading_info["mismatched_keys"])
    if mismatches:
        name, stored_shape, expected_shape = mismatches[0]
        raise ModelError(
            f"{name} of {spec.name} has the shape {tuple(stored_shape)}, but config.json implies "
            f"{tuple(expected_shape)}."
        )


def _match_tensors(spec: ModelSpec) -> Any:
    """Return the loading info of `from_pretrained`, which renames and merges tensors by rules of each model type.

    It requires the accelerate package for any `device_map`, but does not use it for one device. The patch depends on
    transformers' internals, so a failure returns None and leaves the tensors to the worker.
    """
    try:
        with mock.patch("transformers.modeling_utils.check_and_set_device_map", lambda device_map: device_map):
            _, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
                spec.path,
                device_map={"": torch.device("meta")},
                use_kernels=False,
                use_safetensors=True,
                trust_remote_code=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except Exception:
        return None
    return loading_info
