"""Writes the modules of one part of a matrix to the device, in the order in which the kernel reads them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from specd.backends.cuda.device import allocate_tensor, get_device
from specd.backends.cuda.weights.block_layout import BLOCK_DEPTH, PANEL_COLUMNS, BlockLayout
from specd.backends.cuda.weights.matrix import GATE_INTERLEAVE
from specd.backends.cuda.weights.quantizer import Blocks, convert_blocks, quantize_weights
from specd.backends.cuda.weights.sources import ModuleSource, stream_chunks, upload_array
from specd.backends.native.stored_view import StoredView


class PartPacker:
    def __init__(self, modules: Sequence[ModuleSource], is_gated: bool) -> None:
        """`modules` have one format. If `is_gated`, they are the gate and the up projection."""
        self._modules = modules
        self._is_gated = is_gated
        self._expert_count = len(modules[0].weights)
        self._depth = modules[0].weights[0].shape[1]
        sizes = [module.output_size for module in modules]
        self.output_size = sizes[0] if is_gated else sum(sizes)
        self.column_count = 2 * _align_size(sizes[0], GATE_INTERLEAVE) if is_gated else sum(sizes)
        self.layout = modules[0].layout
        if self.layout:
            self.layout = replace(self.layout, adjacent_pairs=choose_adjacent_pairs())
            self.column_count = _align_size(self.column_count, PANEL_COLUMNS)

    def load_weights(self, dtype: torch.dtype) -> Tensor:
        """Return `MatrixPart.weights`."""
        sources = [source for module in self._modules for source in module.weights]
        return self._load_blocks(sources, self.layout) if self.layout else self._load_floats(sources, dtype)

    def load_bias(self) -> Tensor | None:
        sources = [source for module in self._modules for source in module.biases]
        return self._load_floats(sources, torch.float32) if sources else None

    def load_input_orders(self) -> Tensor | None:
        block_format = self._modules[0].block_format
        if not (block_format and block_format.input_orders):
            return None
        return upload_array(np.frombuffer(block_format.input_orders, np.int32).reshape(self._expert_count, -1))

    def _load_floats(self, sources: Sequence[StoredView], dtype: torch.dtype) -> Tensor:
        values = allocate_tensor(self._expert_count, self.column_count, *sources[0].shape[1:], dtype=dtype).zero_()
        for index, rows, (chunk,) in stream_chunks(sources):
            values[self._locate_rows(index, rows)] = chunk.to(dtype)
        return values

    def _load_blocks(self, sources: Sequence[StoredView], layout: BlockLayout) -> Tensor:
        shape = (self._expert_count, self.column_count // PANEL_COLUMNS, -(-self._depth // BLOCK_DEPTH))
        words = allocate_tensor(*shape, PANEL_COLUMNS * layout.word_count, dtype=torch.int32).zero_()
        block_format = self._modules[0].block_format
        for index, rows, (values, *factors) in stream_chunks(sources, as_blocks=bool(block_format)):
            if block_format:
                blocks = convert_blocks(layout, block_format.encoding, values, factors)
            else:
                blocks = quantize_weights(layout, values)
            expert, columns = self._locate_rows(index, rows)
            panels, columns = columns // PANEL_COLUMNS, columns % PANEL_COLUMNS
            arrays = _pack_blocks(layout, blocks)
            destinations = words[expert].split([PANEL_COLUMNS * array.shape[2] for array in arrays], 2)
            for destination, array in zip(destinations, arrays, strict=True):
                destination.unflatten(2, (PANEL_COLUMNS, -1))[panels, :, columns] = array
        return words

    def _locate_rows(self, source_index: int, rows: range) -> tuple[int, Tensor]:
        """Return the expert and the columns for `rows` of a source. Those of each module are consecutive."""
        module_index, expert = divmod(source_index, self._expert_count)
        columns = torch.arange(rows.start, rows.stop, device=get_device().torch_device)
        if self._is_gated:
            return expert, columns + (columns // GATE_INTERLEAVE + module_index) * GATE_INTERLEAVE
        return expert, columns + sum(module.output_size for module in self._modules[:module_index])


def choose_adjacent_pairs() -> int:
    """Return `BlockLayout.adjacent_pairs` for the operand layout that Triton uses on this device."""
    return 1 if get_device().capability[0] == 9 else 2


def _pack_blocks(layout: BlockLayout, blocks: Blocks) -> list[Tensor]:
    """Return int32 [column, block, word] for each plane, and for the factors."""
    column_count = len(blocks.codes)
    # [column, block, thread, pair, half]
    codes = blocks.codes.view(column_count, -1, 16 // layout.adjacent_pairs, 4, layout.adjacent_pairs, 2)
    codes = codes.transpose(2, 3).flatten(3, 4)
    arrays = []
    for bits in layout.plane_bits:
        # [column, block, thread, vector, word, field, half], where a thread loads a vector at once
        fields = (codes & ((1 << bits) - 1)).unflatten(3, (-1, min(bits, 4), 16 // bits))
        shifts = torch.arange(0, 16, bits, dtype=torch.int16, device=codes.device)
        halves = (fields << shifts[:, None]).sum(5, dtype=torch.int16)
        arrays.append(halves.transpose(2, 3).flatten(2).contiguous().view(torch.int32))
        codes = codes >> bits if bits < 8 else codes
    factors = blocks.scales if blocks.offsets is None else torch.stack([blocks.scales, blocks.offsets], 2).flatten(1)
    return [*arrays, factors.contiguous().view(torch.int32).view(column_count, -1, layout.factor_word_count)]


def _align_size(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
