"""Chooses the format of each module, and reads its rows to the device in chunks."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specd.backends.cuda.device import get_device
from specd.backends.cuda.weights.block_layout import CONVERTED_FORMAT, QUANTIZED_LAYOUTS, BlockLayout, make_block_layout
from specd.backends.native.read_ahead import map_ahead
from specd.backends.native.stored_blocks import BlockFormat, find_block_format
from specd.backends.native.stored_view import StoredView
from specd.checkpoint.tensors import PRECISIONS

# These two bound the host memory that loading takes.
CHUNK_ITEMS = 1 << 22
MAX_READER_THREADS = 8


@dataclass(frozen=True, slots=True)
class ModuleSource:
    """One linear module in the checkpoint, with the format that it takes on the device."""

    weights: Sequence[StoredView]  # by expert
    biases: Sequence[StoredView]  # by expert, or none
    layout: BlockLayout | None  # None for floats
    block_format: BlockFormat | None  # set if the stored codes are kept

    @property
    def output_size(self) -> int:
        return self.weights[0].shape[0]


def plan_module(weights: Sequence[StoredView], biases: Sequence[StoredView], weight_format: str) -> ModuleSource:
    block_format = find_block_format(weights, weight_format, weights[0].shape[1])
    if block_format:
        return ModuleSource(weights, biases, make_block_layout(block_format.encoding), block_format)
    if weight_format == "original" and any(source.dtype not in PRECISIONS for source in weights):
        weight_format = CONVERTED_FORMAT
    return ModuleSource(weights, biases, QUANTIZED_LAYOUTS.get(weight_format), None)


def list_chunks(source: StoredView) -> list[range]:
    """Return the ranges of rows in which `source` is read."""
    row_count, *other_sizes = source.shape
    chunk_rows = max(1, CHUNK_ITEMS // math.prod(other_sizes))
    return [range(start, min(start + chunk_rows, row_count)) for start in range(0, row_count, chunk_rows)]


def stream_chunks(sources: Sequence[StoredView], as_blocks: bool = False) -> Iterator[tuple[int, range, list[Tensor]]]:
    """Yield the index of a source, some of its rows, and their floats or else their codes and factors on the device."""

    def read_chunk(index: int, rows: range) -> list[NDArray[Any]]:
        if not as_blocks:
            return [sources[index].read_rows(rows.start, len(rows))]
        codes, factors = sources[index].read_blocks(rows.start, len(rows))
        return [codes, *factors]

    chunks = [(index, rows) for index, source in enumerate(sources) for rows in list_chunks(source)]
    thread_count = min(MAX_READER_THREADS, len(os.sched_getaffinity(0)))
    results = map_ahead(read_chunk, chunks, thread_count) if len(chunks) > 1 else [read_chunk(*chunks[0])]
    for (index, rows), arrays in zip(chunks, results, strict=True):
        yield index, rows, list(map(upload_array, arrays))


def upload_array(array: NDArray[Any]) -> Tensor:
    """Return `array` on the device. torch does not know NumPy's bfloat16, so it takes the bytes."""
    array_bytes = np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8)
    values = torch.from_numpy(array_bytes).view(getattr(torch, array.dtype.name)).view(array.shape)
    return values.to(get_device().torch_device)
