"""Reads the tensors of a checkpoint's safetensors files. A quantized module appears as one `weight` tensor."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from specd.checkpoint.files import Checkpoint
from specd.checkpoint.quantized import awq, compressed_tensors, fp8, gptq, mxfp4
from specd.checkpoint.quantized.config import parse_quantization_config
from specd.checkpoint.quantized.module import StoredModule
from specd.checkpoint.safetensors_file import SafetensorsTensor, read_tensor_headers
from specd.checkpoint.tensors import MappedTensor, StoredTensor, TensorReader
from specd.errors import ModelError

# By quant_method: a function that takes a module's quantized parameters, and returns the tensors that they encode.
WEIGHT_MAPPERS: dict[str, Callable[[StoredModule], list[MappedTensor]]] = {
    "awq": awq.map_weights,
    "gptq": gptq.map_weights,
    "compressed-tensors": compressed_tensors.map_weights,
    "fp8": fp8.map_weights,
    "mxfp4": mxfp4.map_weights,
}


class SafetensorsReader(TensorReader):
    def __init__(self, checkpoint: Checkpoint) -> None:
        tensors: dict[str, SafetensorsTensor] = {}
        for file in checkpoint.list_weight_files():
            tensors |= read_tensor_headers(checkpoint.directory / file, checkpoint.name)
        super().__init__(checkpoint.name, _map_quantized_modules(checkpoint, tensors))


def _map_quantized_modules(checkpoint: Checkpoint, tensors: Mapping[str, SafetensorsTensor]) -> dict[str, StoredTensor]:
    """Return `tensors`, with the parameters of each quantized module replaced by the weights that they encode."""
    try:
        config = parse_quantization_config(checkpoint.config)
    except ValueError as error:
        raise ModelError(f"Cannot read {checkpoint.name}: {error}.") from error

    parameters_by_module: dict[str, dict[str, SafetensorsTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        module_name, _, parameter_name = name.rpartition(".")
        parameters_by_module[module_name][parameter_name] = tensor

    mapped_tensors: dict[str, StoredTensor] = {}
    for module_name, parameters in parameters_by_module.items():
        module = StoredModule(module_name, checkpoint.name, config, parameters)
        weights = WEIGHT_MAPPERS[config.method](module) if config else []
        mapped_tensors |= {tensor.name: tensor for tensor in module.take_remaining_parameters(bool(weights))}
        mapped_tensors |= {tensor.name: tensor for tensor in weights}
    return mapped_tensors
