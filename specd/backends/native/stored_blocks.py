"""Decides which modules keep the quantized blocks that the checkpoint stores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from specd.backends.native.array_sources import keeps_stored_blocks
from specd.backends.native.stored_view import StoredView
from specd.checkpoint.encoding import BlockEncoding


@dataclass(frozen=True, slots=True)
class BlockFormat:
    encoding: BlockEncoding
    input_orders: bytes = b""  # int32 [expert, depth]: the input that each column multiplies, unless all are in order


def find_block_format(sources: Sequence[StoredView], weight_format: str, depth: int) -> BlockFormat | None:
    """Return the format of one module's `sources`, one for each expert, or None if their blocks are not kept.

    `depth` is the number of inputs with the backend's padding.
    """
    matrices = list(filter(None, map(StoredView.find_matrix, sources)))
    encodings = {matrix.encoding for matrix in matrices}
    encoding = encodings.pop() if len(encodings) == 1 and len(matrices) == len(sources) else None
    if not (encoding and keeps_stored_blocks(weight_format, encoding.bits)):
        return None
    stored_orders = [matrix.input_order for matrix in matrices]
    if all(order is None for order in stored_orders):
        return BlockFormat(encoding)
    orders = np.tile(np.arange(depth, dtype=np.int32), (len(matrices), 1))
    for padded_order, order in zip(orders, stored_orders, strict=True):
        if order is not None:
            padded_order[: len(order)] = order
    return BlockFormat(encoding, orders.tobytes())
