"""Loads a checkpoint's tensors to the device."""

import itertools
import logging
import math
from collections.abc import Iterable

import torch
from torch import Tensor

from specd.backends.cuda.device import allocate_tensor
from specd.backends.cuda.kernels.norm import Norm
from specd.backends.cuda.weights.matrix import Matrix, MatrixPart
from specd.backends.cuda.weights.packing import PartPacker
from specd.backends.cuda.weights.sources import ModuleSource, plan_module, stream_chunks
from specd.backends.cuda.weights.tiles import align_split_depth, choose_split_depth, choose_tiles
from specd.backends.native import array_names
from specd.backends.native.array_sources import MatrixSource
from specd.backends.native.head_tensors import HeadTensors
from specd.backends.native.stored_view import StoredView
from specd.checkpoint.tensors import NUMPY_DTYPES, TensorReader
from specd.models.config import ActivationConfig, LinearConfig, NormConfig
from specd.models.tensor_view import TensorView


class WeightLoader:
    def __init__(self, tensors: TensorReader | HeadTensors, weight_format: str) -> None:
        self._tensors = tensors
        self._weight_format = weight_format
        self._tables: dict[TensorView, Tensor] = {}
        self._converted_dtypes: set[str] = set()
        self.activation_dtype = _choose_activation_dtype(tensors, weight_format)
        self.matrices: list[Matrix] = []

    def load_vector(self, view: TensorView) -> Tensor:
        """Return the values of `view` as float32."""
        return self._load_floats(view, torch.float32)

    def load_norm(self, config: NormConfig | None, width: int) -> Norm | None:
        if config is None:
            return None
        gain = self.load_vector(config.weight) if config.weight else allocate_tensor(width).fill_(1)
        return Norm(gain, config.epsilon)

    def load_table(self, view: TensorView) -> Tensor:
        """Return [row, width] in the activation dtype. A float output layer of the same view shares its memory."""
        if view not in self._tables:
            self._tables[view] = self._load_floats(view, self.activation_dtype)
        return self._tables[view]

    def load_matrix(self, name: str, config: LinearConfig, activation: ActivationConfig | None = None) -> Matrix:
        """Load the matrix that array_names calls `name`. With an `activation`, its modules are the gate and up."""
        modules = self._plan_modules(name, config)
        runs = [list(run) for _, run in itertools.groupby(modules, lambda module: (module.layout, module.block_format))]
        is_gated = bool(activation) and len(runs) == 1
        packers = [PartPacker(run, is_gated) for run in runs]
        depth = config.input_size
        if activation or config.expert_count or name in (array_names.LM_HEAD, array_names.MARKOV_PROJECTION):
            split_depth = align_split_depth(depth)
        else:
            widest = max(packers, key=lambda packer: packer.column_count)
            split_depth = choose_split_depth(widest.layout, widest.column_count, depth)

        def load_part(packer: PartPacker) -> MatrixPart:
            if name == array_names.LM_HEAD and len(modules) == 1 and not packer.layout:
                weights = self.load_table(config.weights[0])[None]
            else:
                weights = packer.load_weights(self.activation_dtype)
            split_columns = None if config.expert_count else packer.column_count * -(-depth // split_depth)
            tiles = choose_tiles(packer.layout, self.activation_dtype.itemsize, split_columns)
            return MatrixPart(
                weights, packer.layout, packer.load_bias(), packer.load_input_orders(), packer.column_count,
                packer.output_size, is_gated, tiles,
            )  # fmt: skip

        parts = tuple(map(load_part, packers))
        matrix = Matrix(
            name, modules, parts, depth, self.activation_dtype, split_depth, activation, config.expert_count
        )
        self.matrices.append(matrix)
        return matrix

    def _plan_modules(self, name: str, config: LinearConfig) -> tuple[ModuleSource, ...]:
        allows_int4 = name != array_names.LM_HEAD or isinstance(self._tensors, HeadTensors)
        weight_format = MatrixSource(name, config, allows_int4).get_weight_format(self._weight_format)
        modules = []
        for index in range(len(config.weights)):
            weights, biases = (
                self._open_views(config.repeat_for_experts(views[index : index + 1]))
                for views in (config.weights, config.biases)
            )
            modules.append(plan_module(weights, biases, weight_format))
            self._log_conversion(modules[-1])
        return tuple(modules)

    def _log_conversion(self, module: ModuleSource) -> None:
        """Log the first module of each quantized type whose codes are not kept."""
        dtype = module.weights[0].dtype
        if not (module.block_format or dtype in NUMPY_DTYPES or dtype in self._converted_dtypes):
            self._converted_dtypes.add(dtype)
            format_name = f"int{module.layout.bits}" if module.layout else "bf16"
            logging.getLogger("specd").warning("Converting the %s weights to %s.", dtype, format_name)

    def _open_views(self, views: Iterable[TensorView]) -> list[StoredView]:
        return [StoredView(view, self._tensors.get(view.name, *view.stored_shape)) for view in views]

    def _load_floats(self, view: TensorView, dtype: torch.dtype) -> Tensor:
        values = allocate_tensor(*view.shape, dtype=dtype)
        for _, rows, (chunk,) in stream_chunks(self._open_views([view])):
            values[rows.start : rows.stop] = chunk
        return values


def _choose_activation_dtype(tensors: TensorReader | HeadTensors, weight_format: str) -> torch.dtype:
    """Return float16 if any matrix is quantized, since its mantissa holds a code without a conversion."""
    if weight_format != "original":
        return torch.bfloat16 if weight_format == "bf16" else torch.float16
    if isinstance(tensors, HeadTensors):
        stored_tensors = [tensors.get(name, *shape) for name, shape in tensors.config.iterate_tensors()]
        stored_tensors = [tensor for tensor in stored_tensors if len(tensor.shape) > 1]
    else:
        stored_tensors = list(tensors.list_readable_tensors().values())
    if any(tensor.dtype not in NUMPY_DTYPES for tensor in stored_tensors):
        return torch.float16
    largest = max(stored_tensors, key=lambda tensor: math.prod(tensor.shape))
    dtype: torch.dtype = getattr(torch, NUMPY_DTYPES[largest.dtype])
    return dtype
