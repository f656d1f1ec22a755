"""Tests each quantized matrix of the cpu backend: its packed weights and kernels against the checkpoint's tensors."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np

from specd.backends.artifacts.store import open_artifacts
from specd.backends.cpu.batch import ROW_COUNT as ROW_COUNT_INDEX
from specd.backends.cpu.batch import allocate_batch
from specd.backends.cpu.buffers import FloatArray
from specd.backends.cpu.capacity import pad_size
from specd.backends.cpu.formats.registry import get_weight_format
from specd.backends.cpu.isa import PANEL_WIDTH
from specd.backends.cpu.packing import CHUNK_ROWS, PackedArray, plan_packed_arrays
from specd.backends.cpu.pass_builder import LinearInput, PassBuilder
from specd.backends.cpu.thread_pool import KernelThreadPool
from specd.backends.cpu.weights import PackedWeights
from specd.backends.native.array_names import SMOOTHING_SUFFIX
from specd.backends.protocol import ModelSpec
from specd.check.results import MatrixResult
from specd.checkpoint.tensors import PRECISIONS
from specd.models.config import LinearConfig
from specd.models.tensor_view import TensorView
from specd.utils.progress import ignore_stage_progress

ROW_COUNT = 11  # of random inputs: at least one full tile of each instruction set, and a partial one
# Each group of weights is rotated before it is quantized, so the error depends on the format and hardly on the model.
MAX_RELATIVE_ERRORS = {"int8": 0.03, "int4": 0.2}
MAX_STORED_BLOCKS_ERROR = 0.03  # of a matrix that the checkpoint has quantized, where only the inputs are rounded


def measure_matrix_errors(spec: ModelSpec) -> Iterator[MatrixResult]:
    """Yield, for each quantized matrix, the relative error of its product with random inputs."""
    generator = np.random.default_rng(0)
    with open_artifacts(spec, ignore_stage_progress) as directory:
        weights = PackedWeights(directory)
    for array in plan_packed_arrays(spec.checkpoint, spec.weights):
        max_error = MAX_RELATIVE_ERRORS.get(array.format_name)
        if max_error is None and array.is_matrix and any(source.dtype not in PRECISIONS for source in array.sources):
            max_error = MAX_STORED_BLOCKS_ERROR
        if max_error is None:
            continue
        inputs = generator.standard_normal((ROW_COUNT, pad_size(array.sources[0].shape[1])), np.float32)
        if array.block_format and array.block_format.input_orders:  # only the first expert's order is applied here
            expert_count = len(array.block_format.input_orders) // inputs[0].nbytes
            array = replace(array, sources=array.sources[: len(array.sources) // expert_count])
        smoothing = weights.find_bytes(array.name + SMOOTHING_SUFFIX)
        if smoothing is not None:
            inputs *= smoothing.view(np.float32)  # the distribution that the matrix was quantized for
        expected = _multiply_original(array, inputs)
        actual = _multiply_packed(weights, array, inputs, expected.shape[1])
        error = np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), 1e-20)
        yield MatrixResult(array.name, float(np.nan_to_num(error, nan=np.inf)), max_error)


def _multiply_original(array: PackedArray, inputs: FloatArray) -> FloatArray:
    """Return [ROW_COUNT, columns], with each tensor's columns padded as in the packed matrix."""
    products = []
    for tensor in array.sources:
        for first_row in range(0, tensor.shape[0], CHUNK_ROWS):
            rows = tensor.read_rows(first_row, CHUNK_ROWS).astype(np.float32)
            product = inputs[:, : rows.shape[1]] @ rows.T
            products.append(np.pad(product, [(0, 0), (0, pad_size(len(rows)) - len(rows))]))
    return np.concatenate(products, axis=1)


def _multiply_packed(weights: PackedWeights, array: PackedArray, inputs: FloatArray, column_count: int) -> FloatArray:
    """Return [ROW_COUNT, column_count], computed by the kernels of a linear layer. All experts count as one matrix."""
    outputs = np.zeros((ROW_COUNT, column_count), np.float32)
    panel_bytes = get_weight_format(weights.get_format_name(array.name)).get_panel_bytes(inputs.shape[1])
    if len(weights.get_bytes(array.name)) < column_count // PANEL_WIDTH * panel_bytes:  # the kernels check no bounds
        return outputs

    builder = PassBuilder(weights, allocate_batch(), thread_count=1, calibration_sums=None)
    builder.batch.counts[ROW_COUNT_INDEX] = ROW_COUNT
    config = LinearConfig((TensorView(array.name, (column_count, array.sources[0].shape[1])),))
    builder.add_linear(array.name, config, LinearInput(inputs), outputs)
    with closing(KernelThreadPool(builder.phase_list.phases, thread_count=1)) as thread_pool:
        thread_pool.run_phases(builder.phase_list.get_item_counts())
    return outputs
