"""Maps a checkpoint's tensors to the arrays of the packed file, in the order in which a forward pass reads them."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specd.backends.cpu import weight_layout as layout
from specd.backends.cpu.capacity import pad_size
from specd.backends.cpu.formats.registry import NAMED_FORMATS, get_weight_format, make_format_name
from specd.backends.native import array_names
from specd.backends.native.array_sources import (
    MatrixSource,
    VectorSource,
    iterate_streamed_sources,
    name_embedding_tables,
)
from specd.backends.native.head_sources import iterate_head_sources, name_head_tables
from specd.backends.native.head_tensors import HeadTensors
from specd.backends.native.read_ahead import map_ahead
from specd.backends.native.stored_blocks import BlockFormat, find_block_format
from specd.backends.native.stored_view import StoredView
from specd.checkpoint.encoding import BlockEncoding, IntegerWeights
from specd.checkpoint.files import Checkpoint
from specd.checkpoint.readers import open_tensors
from specd.checkpoint.tensors import NUMPY_DTYPES, PRECISIONS, TensorReader
from specd.models.registry import read_model_config
from specd.models.tensor_view import TensorView

Reader = TensorReader | HeadTensors

# A thread packs one chunk at a time, so these two bound the memory that packing uses.
CHUNK_ROWS = 256
MAX_PACKING_THREADS = 8
QUANTIZED_TABLE_DTYPE = "float16"  # its rounding error is an eighth of a step of 8-bit codes, or less


@dataclass(frozen=True, slots=True)
class PackedArray:
    """One array of the packed file: the concatenation of `sources`, each padded with zeros."""

    name: str
    sources: list[StoredView]
    format_name: str  # of a weight format for a matrix; otherwise the NumPy dtype that it is stored as
    smoothing: NDArray[np.float32] | None = None  # [depth]; multiplies the weights of each input
    block_format: BlockFormat | None = None  # set if the stored blocks are packed unchanged

    @property
    def is_matrix(self) -> bool:
        return bool(self.block_format) or self.format_name in NAMED_FORMATS

    def iterate_bytes(self, thread_count: int) -> Iterator[NDArray[np.uint8]]:
        """Yield the stored bytes in consecutive parts, which are packed on up to `thread_count` threads."""
        arrays = self._iterate_packed_chunks(min(thread_count, MAX_PACKING_THREADS))
        for array in get_weight_format(self.format_name).join_chunks(arrays) if self.is_matrix else arrays:
            yield np.ascontiguousarray(array).view(np.uint8)

    def _iterate_packed_chunks(self, thread_count: int) -> Iterator[Any]:
        chunks = ((source, row) for source in self.sources for row in range(0, source.shape[0], CHUNK_ROWS))
        return map_ahead(self._pack_chunk, chunks, thread_count)

    def _pack_chunk(self, source: StoredView, first_row: int) -> Any:
        if self.block_format:
            blocks = _pad_blocks(self.block_format.encoding, source.read_blocks(first_row, CHUNK_ROWS))
            return get_weight_format(self.format_name).pack_chunk(blocks)
        rows = source.read_rows(first_row, CHUNK_ROWS)
        rows = _pad_array(rows, *map(pad_size, rows.shape))
        if self.smoothing is not None:
            rows = rows.astype(np.float32) * self.smoothing
        return get_weight_format(self.format_name).pack_chunk(rows) if self.is_matrix else rows.astype(self.format_name)


def plan_packed_arrays(checkpoint: Checkpoint, weight_format: str) -> list[PackedArray]:
    """Return the arrays of `checkpoint` in `weight_format`."""
    reader = open_tensors(checkpoint)
    model_config = read_model_config(checkpoint, "cpu", reader)
    sources = iterate_streamed_sources(model_config)
    return _plan_arrays(reader, sources, name_embedding_tables(model_config), weight_format)


def plan_head_arrays(head: Checkpoint, target: Checkpoint, weight_format: str) -> list[PackedArray]:
    """Return the arrays of the draft head `head` in `weight_format`, including those that it borrows from `target`."""
    tensors = HeadTensors(head, target)
    return _plan_arrays(tensors, iterate_head_sources(tensors.config), name_head_tables(tensors.config), weight_format)


def _plan_arrays(
    reader: Reader,
    streamed_sources: Iterable[MatrixSource | VectorSource],
    tables: dict[str, TensorView],
    weight_format: str,
) -> list[PackedArray]:
    arrays = []
    for source in streamed_sources:
        if isinstance(source, VectorSource):
            arrays.append(PackedArray(source.name, _open_views(reader, *source.views), "float32"))
        else:
            arrays += _plan_matrix(reader, source, source.get_weight_format(weight_format))
    for name, table in tables.items():
        sources = _open_views(reader, table)
        arrays.append(PackedArray(name, sources, NUMPY_DTYPES.get(sources[0].dtype, QUANTIZED_TABLE_DTYPE)))
    return arrays


def _open_views(reader: Reader, *views: TensorView) -> list[StoredView]:
    return [StoredView(view, reader.get(view.name, *view.stored_shape)) for view in views]


def _plan_matrix(reader: Reader, source: MatrixSource, weight_format: str) -> Iterator[PackedArray]:
    """Yield the biases and the weights of each part: a run of fused modules whose inputs are encoded alike."""
    linear = source.linear
    depth = pad_size(linear.input_size)
    block_formats = [
        find_block_format(_open_views(reader, *linear.repeat_for_experts((view,))), weight_format, depth)
        for view in linear.weights
    ]
    for block_format, run in itertools.groupby(range(len(block_formats)), block_formats.__getitem__):
        module_indices = list(run)
        part = linear.select_modules(module_indices[0], module_indices[-1] + 1)
        name = array_names.get_part_name(source.name, module_indices[0])
        if part.biases:
            biases = _open_views(reader, *part.repeat_for_experts(part.biases))
            yield PackedArray(name + array_names.BIAS_SUFFIX, biases, "float32")
        sources = _open_views(reader, *part.repeat_for_experts(part.weights))
        if block_format:
            yield PackedArray(name, sources, make_format_name(block_format.encoding), block_format=block_format)
        else:
            yield PackedArray(name, sources, _choose_format(sources, weight_format))


def _choose_format(sources: list[StoredView], weight_format: str) -> str:
    if weight_format != "original":
        return weight_format
    formats = {PRECISIONS.get(source.dtype, layout.CONVERTED_FORMAT) for source in sources}
    return formats.pop() if len(formats) == 1 else "fp32"


def _pad_blocks(encoding: BlockEncoding, blocks: IntegerWeights) -> IntegerWeights:
    """Return `blocks` with padded sizes. The factors of the padding are zero, and so its weights are."""
    row_count, depth = map(pad_size, blocks.codes.shape)
    factors = [
        _pad_array(values, row_count, depth // factor.group_size)
        for factor, values in zip(encoding.factors, blocks.factors, strict=True)
    ]
    return IntegerWeights(_pad_array(blocks.codes, row_count, depth), factors)


def _pad_array(array: NDArray[Any], *shape: int) -> NDArray[Any]:
    widths = [(0, padded_size - size) for padded_size, size in zip(shape, array.shape, strict=True)]
    return array if shape == array.shape else np.pad(array, widths)
