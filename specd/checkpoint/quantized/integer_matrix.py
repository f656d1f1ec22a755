"""The matrix that AWQ, GPTQ and the integer formats of compressed-tensors all store, each in its own layout."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specd.checkpoint.encoding import BlockEncoding, Factor, IntegerWeights
from specd.checkpoint.quantized.module import StoredModule
from specd.checkpoint.safetensors_file import SafetensorsTensor
from specd.checkpoint.tensors import NUMPY_DTYPES, Indices, StoredMatrix

MIN_GROUP_SIZE = 16
MAX_GROUP_SIZE = 128  # larger groups repeat their scales, so that most matrices of a model share one encoding


class IntegerMatrix(StoredMatrix):
    """A weight is `scale * (code - zero_point)`, with the scale and the zero point of its output and its input's group.

    The subclasses read codes and zero points as unsigned integers. The columns of a matrix with group indices are
    sorted by group.
    """

    def __init__(
        self, module: StoredModule, method_name: str, shape: tuple[int, int], scale_dtype: str, group_indices_name: str
    ) -> None:
        """Take the optional parameter `group_indices_name`, which has the group of each input, from `module`."""
        self._module = module
        self._scheme = module.get_scheme()
        self.dtype = f"{method_name} int{self._scheme.bits}"
        self.shape = shape
        self._group_size = min(self._scheme.block_inputs or shape[1], shape[1])
        self._midpoint: int = 2 ** (self._scheme.bits - 1)
        self._is_validated = False
        self._group_indices: SafetensorsTensor | None = None
        if group_indices_name in module.parameters:
            self._group_indices = module.take_parameter(group_indices_name, ("I32", "I64"), (shape[1],))

        factor_size = math.gcd(self._group_size, shape[1], MAX_GROUP_SIZE)
        if factor_size >= MIN_GROUP_SIZE:
            self.encoding = BlockEncoding(
                self._scheme.bits,
                range(-self._midpoint, self._midpoint),
                (Factor(NUMPY_DTYPES[scale_dtype], factor_size),),
                zero_point=None if self._scheme.is_symmetric else Factor("int8", factor_size),
            )

    @abstractmethod
    def _read_codes(self, rows: Indices) -> NDArray[np.uint8]:
        """Return [row, input], in the order of the inputs."""

    @abstractmethod
    def _read_scales(self, rows: Indices) -> NDArray[Any]:
        """Return [row, group]."""

    @abstractmethod
    def _read_zero_points(self, rows: Indices) -> NDArray[np.uint8] | None:
        """Return [row, group], or None if a symmetric matrix stores none."""

    def _read_group_indices(self) -> NDArray[Any] | None:
        return self._group_indices.read_slice(slice(None)) if self._group_indices else None

    @property
    def input_order(self) -> Indices | None:  # type: ignore[override]
        """This is read on each access, since the orders of all experts of a large model take hundreds of megabytes."""
        group_indices = self._read_group_indices()
        if group_indices is None or (group_indices[:-1] <= group_indices[1:]).all():
            return None
        return np.argsort(group_indices, kind="stable")

    def read_blocks(self, rows: Indices) -> IntegerWeights:
        assert self.encoding
        return self._read_weights(rows, self.encoding.scales[0].group_size)

    def read_floats(self, rows: Indices) -> NDArray[Any]:
        factor_size = math.gcd(self._group_size, self.shape[1])  # may be too small for an encoding
        codes, (scales, *zero_points) = self._read_weights(rows, factor_size)
        values: NDArray[np.float32] = codes.astype(np.float32).reshape(len(rows), -1, factor_size)
        values -= zero_points[0][..., None].astype(np.float32) + self._midpoint if zero_points else self._midpoint
        values *= scales[..., None].astype(np.float32)
        return values.reshape(len(rows), -1)

    def _read_weights(self, rows: Indices, factor_size: int) -> IntegerWeights:
        """Return `rows` with a scale, and unless symmetric a signed zero point, for each `factor_size` columns."""
        codes = self._read_codes(rows)
        input_order = self.input_order
        if not self._is_validated:
            self._validate_group_indices()
            self._is_validated = True
        if input_order is not None:
            codes = codes.take(input_order, axis=1)

        factors = [self._read_scales(rows)]
        zero_points = self._read_zero_points(rows)
        if zero_points is not None and not self._scheme.is_symmetric:
            factors.append((zero_points - np.uint8(self._midpoint)).view(np.int8))
        elif zero_points is not None and (zero_points != self._midpoint).any():
            raise self._module.make_error("has asymmetric zero points, but quantization_config declares it symmetric")
        groups = np.arange(0, self.shape[1], factor_size) // self._group_size
        return IntegerWeights(codes, [values.take(groups, axis=1) for values in factors])

    def _validate_group_indices(self) -> None:
        group_indices = self._read_group_indices()
        expected_indices = np.arange(self.shape[1]) // self._group_size
        if group_indices is not None and not np.array_equal(np.sort(group_indices), expected_indices):
            raise self._module.make_error(
                f"has an invalid g_idx, which must assign {self._group_size} inputs to each group from 0 to "
                f"{expected_indices[-1]}. Its values range from {group_indices.min()} to {group_indices.max()}"
            )
