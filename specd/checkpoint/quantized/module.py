"""Validates the parameters of one module of a safetensors checkpoint, from their headers."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from specd.checkpoint.quantized.config import QuantizationConfig, Scheme
from specd.checkpoint.safetensors_file import SafetensorsTensor
from specd.errors import ModelError

# The parameters that a quantized module may have beside its weights. Activations are never quantized by their scales.
OTHER_PARAMETER_PATTERN = r"(.*_)?(bias|activation_scale)|weight_shape|(input|output|k|v|kv)_.*(scale|zero_point)"
# The parameters that identify a quantized module of any method.
QUANTIZED_PARAMETERS = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv", "gate_up_proj_blocks")


@dataclass(frozen=True)
class StoredModule:
    name: str
    model_name: str
    config: QuantizationConfig | None
    parameters: dict[str, SafetensorsTensor]  # those that have not been taken, by their name within the module

    def get_scheme(self) -> Scheme:
        scheme = self.config and self.config.find_scheme(self.name)
        if not scheme:
            raise self.make_error("is quantized, but quantization_config has no scheme for it")
        return scheme

    def take_parameter(self, name: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> SafetensorsTensor:
        """Remove and return the parameter `name`. It must have one of `dtypes`, and one of any `shapes`."""
        if name not in self.parameters:
            raise self.make_error(f"is quantized, but lacks the tensor {name}")
        tensor = self.parameters.pop(name)
        if tensor.dtype not in dtypes:
            raise self.make_error(f"stores {name} as {tensor.dtype}, not as {' or '.join(dtypes)}")
        if shapes and tensor.shape not in shapes:
            raise self.make_error(
                f"has {name} of the shape {tensor.shape}, but its weights and quantization_config imply {shapes[0]}"
            )
        return tensor

    def take_weights(self, name: str, dtypes: Collection[str], *axis_counts: int) -> SafetensorsTensor:
        """Remove and return the parameter whose shape implies those of the others. It has one of `axis_counts`."""
        tensor = self.take_parameter(name, dtypes)
        if len(tensor.shape) not in axis_counts or 0 in tensor.shape:
            raise self.make_error(f"has {name} of the shape {tensor.shape}, not of {axis_counts[0]} non-empty axes")
        return tensor

    def take_remaining_parameters(self, is_quantized: bool) -> list[SafetensorsTensor]:
        """Remove and return all parameters. Raise ModelError for one whose effect on the weights would be lost."""
        for name in self.parameters:
            if name in QUANTIZED_PARAMETERS and not self.config:
                raise self.make_error(
                    f"is quantized ({name}), but config.json has no quantization_config. Add that key, with "
                    "quant_method and the contents of any quantize_config.json"
                )
            if name in QUANTIZED_PARAMETERS or (is_quantized and not re.fullmatch(OTHER_PARAMETER_PATTERN, name)):
                raise self.make_error(f"has the tensor {name}, which its quantization_config does not account for")
        return [self.parameters.pop(name) for name in list(self.parameters)]

    def make_error(self, predicate: str) -> ModelError:
        return ModelError(f"{self.name} of {self.model_name} {predicate}.")
