"""Checks the matrix products against the checkpoint's values, and keeps only the tiles that give the same bits."""

import logging
from collections.abc import Hashable, Sequence

import torch
import triton
from torch import Tensor

from specd.backends.cuda.capacity import ROW_BUCKETS
from specd.backends.cuda.checks.comparison import KernelCheckError, make_random_tensor, make_rows, validate_close
from specd.backends.cuda.kernels.linear import EXPERT_TILE_ROWS, ExpertGroups, run_expert_linear, run_linear
from specd.backends.cuda.launch import compile_only
from specd.backends.cuda.weights.loader import WeightLoader
from specd.backends.cuda.weights.matrix import Matrix
from specd.backends.cuda.weights.quantizer import dequantize_weights, quantize_weights
from specd.backends.cuda.weights.sources import ModuleSource, list_chunks, upload_array
from specd.backends.cuda.weights.tiles import Tile
from specd.models.config import ActivationConfig

# float16 rounds smaller weights and scales to subnormals or 0. An unused expert may have only such weights.
MIN_WEIGHT_RMS = 1e-3


def validate_matrices(loader: WeightLoader) -> None:
    """Check one matrix of each shape and format, and replace any tile of those that is unusable.

    Raise KernelCheckError if a product is wrong. Call this before a pass is compiled or captured.
    """
    groups: dict[Hashable, list[Matrix]] = {}
    for matrix in loader.matrices:
        groups.setdefault(_get_signature(matrix), []).append(matrix)
    with compile_only():
        for matrix, *_ in groups.values():
            for bucket in {_get_tiles(matrix, bucket): bucket for bucket in _list_buckets(matrix)[::-1]}.values():
                _multiply_rows(matrix, _make_inputs(matrix), bucket)
    for matrices in groups.values():
        inputs = _make_inputs(matrices[0])
        try:
            outputs = _multiply_rows(matrices[0], inputs, len(inputs))
        except triton.OutOfResources as error:
            raise KernelCheckError(f"The kernel for the matrix {matrices[0].name} does not fit: {error}") from error
        _validate_values(matrices[0], inputs, outputs)
        _select_tiles(matrices, inputs, outputs)


def compute_activation(config: ActivationConfig, gate: Tensor, up: Tensor) -> Tensor:
    """The reference for `apply_activation`."""
    gate, up = gate.clamp(max=config.limit), up.clamp(-config.limit, config.limit)
    return gate * torch.sigmoid(config.linear * gate + config.cubic * gate**3) * (up + config.up_offset)


def _get_signature(matrix: Matrix) -> Hashable:
    parts = [(part.layout, part.output_size, part.bias is None, part.input_orders is None) for part in matrix.parts]
    return matrix.input_size, matrix.split_depth, matrix.activation, matrix.expert_count, *parts


def _list_buckets(matrix: Matrix) -> Sequence[int]:
    return EXPERT_TILE_ROWS if matrix.expert_count else ROW_BUCKETS


def _get_tiles(matrix: Matrix, bucket: int) -> tuple[Tile, ...]:
    return tuple(part.tiles[bucket] for part in matrix.parts)


def _make_inputs(matrix: Matrix) -> Tensor:
    return make_random_tensor(_list_buckets(matrix)[0], matrix.input_size, dtype=matrix.activation_dtype)


def _multiply_rows(matrix: Matrix, inputs: Tensor, bucket: int) -> Tensor:
    """Return [split, row, output] for `inputs` repeated to `bucket` rows. Of experts, it uses the last."""
    inputs = inputs.repeat(bucket // len(inputs), 1)
    if matrix.expert_count:
        tiles = torch.tensor([[matrix.expert_count - 1, 0, bucket]], dtype=torch.int32, device=inputs.device)
        input_rows = torch.arange(bucket, dtype=torch.int32, device=inputs.device) if matrix.activation else None
        outputs = run_expert_linear(matrix, ExpertGroups(bucket, bucket, tiles), inputs, input_rows)
    else:
        outputs = run_linear(matrix, make_rows(bucket, bucket), inputs)
    return outputs[None] if matrix.activation else outputs


def _validate_values(matrix: Matrix, inputs: Tensor, outputs: Tensor) -> None:
    """Compare the outputs of the first and the last chunk of each module."""
    columns: list[int] = []
    products = []
    first_column = 0
    for module in matrix.modules:
        chunks = list_chunks(module.weights[-1])
        for rows in dict.fromkeys([chunks[0], chunks[-1]]):
            columns += range(first_column + rows.start, first_column + rows.stop)
            products.append(_multiply_reference(module, rows, inputs))
        first_column += module.output_size
    expected = torch.cat(products, 1)
    if matrix.activation:
        expected = compute_activation(matrix.activation, *expected.chunk(2, 1))
        expected = expected.to(inputs.dtype)  # an overflow is not the kernel's error
    actual = outputs.float().sum(0)[:, columns[: expected.shape[1]]]
    min_norm = MIN_WEIGHT_RMS * (matrix.input_size * expected.numel()) ** 0.5
    # All rows count as one, since a row of a narrow matrix may be close to 0.
    validate_close(f"the matrix {matrix.name}", actual.reshape(1, -1), expected.reshape(1, -1), inputs.dtype, min_norm)


def _multiply_reference(module: ModuleSource, rows: range, inputs: Tensor) -> Tensor:
    weights = upload_array(module.weights[-1].read_rows(rows.start, len(rows)))
    if module.layout and not module.block_format:
        weights = dequantize_weights(module.layout, quantize_weights(module.layout, weights))[:, : inputs.shape[1]]
    products = inputs.float() @ weights.float().T
    return products + upload_array(module.biases[-1].read_rows(rows.start, len(rows))) if module.biases else products


def _select_tiles(matrices: Sequence[Matrix], inputs: Tensor, expected: Tensor) -> None:
    """Give each bucket whose tiles do not reproduce `expected` those of the previous bucket."""
    matrix = matrices[0]
    buckets = _list_buckets(matrix)
    usable_tiles = _get_tiles(matrix, buckets[0])
    is_usable = {usable_tiles: True}
    for bucket in buckets:
        tiles = _get_tiles(matrix, bucket)
        if tiles not in is_usable:
            defect = _find_defect(matrix, inputs, bucket, expected)
            is_usable[tiles] = not defect
            if defect:
                logging.getLogger("specd").warning(
                    "The tile for %d rows of the matrix %s %s, so a smaller one is used.", bucket, matrix.name, defect
                )
        if is_usable[tiles]:
            usable_tiles = tiles
        for similar_matrix in matrices:
            for part, tile in zip(similar_matrix.parts, usable_tiles, strict=True):
                part.tiles[bucket] = tile


def _find_defect(matrix: Matrix, inputs: Tensor, bucket: int, expected: Tensor) -> str | None:
    try:
        actual = _multiply_rows(matrix, inputs, bucket)
    except triton.OutOfResources as error:
        return f"needs too much {error.name}"
    actual_bytes = actual.view(torch.uint8).unflatten(1, (-1, len(inputs)))
    return None if (actual_bytes == expected.view(torch.uint8)[:, None]).all() else "changes the rounding"
