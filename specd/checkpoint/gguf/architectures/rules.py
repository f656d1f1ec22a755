"""Describes as data how one of transformers' tensors follows from the tensors of a GGUF file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# Translates a NumPy array of indices. It uses only operators, so that describing a tensor does not load NumPy.
IndexMap = Callable[[Any], Any]


def keep_indices(indices: Any) -> Any:
    return indices


def make_axis_swap(outer_size: int, inner_size: int, block_size: int = 1, start: int = 0) -> IndexMap:
    """Return the map from indices of the shape [-1, outer_size, inner_size, block_size] to those of its transpose.

    The transpose has the shape [-1, inner_size, outer_size, block_size]. The first `start` indices precede both.
    """

    def swap_axes(indices: Any) -> Any:
        blocks = (indices - start) // block_size % (outer_size * inner_size)
        swapped_blocks = blocks % inner_size * outer_size + blocks // inner_size
        return indices + (indices >= start) * (swapped_blocks - blocks) * block_size

    return swap_axes


@dataclass(frozen=True, slots=True)
class MatrixRule:
    """Row i of the tensor is row `first_row + map_rows(i)` of the concatenated `sources`, as in MappedTensor."""

    shape: tuple[int, ...]
    sources: tuple[str, ...]
    map_rows: IndexMap = keep_indices
    first_row: int = 0
    map_columns: IndexMap | None = None  # from a stored column to the input that it multiplies
    is_transposed: bool = False


@dataclass(frozen=True, slots=True)
class VectorRule:
    """Element i of the flattened tensor is `offset` plus element `first_index + map_indices(i)` of `sources`.

    Those are flattened and concatenated. Without any, every element is `offset`.
    """

    shape: tuple[int, ...]
    sources: tuple[str, ...]
    map_indices: IndexMap = keep_indices
    first_index: int = 0
    offset: float = 0.0
    is_negated_exponential: bool = False  # whether the file stores -exp(x) for the element x
