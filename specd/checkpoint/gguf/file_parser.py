"""Parses the header of one GGUF file, in bounded time and memory.

`gguf.GGUFReader` creates NumPy arrays for every string and trusts every count, so only its constants are used here.
"""

import math
import struct
from dataclasses import dataclass
from functools import cache
from typing import Any, NoReturn

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from specd.checkpoint.files import GGUF_MAGIC, LFS_POINTER_PREFIX, MAX_HEADER_BYTES
from specd.checkpoint.gguf.random_access import RandomAccessFile
from specd.errors import ModelError

SUPPORTED_VERSIONS = (2, 3)
LEGACY_MAGICS = (b"lmgg", b"fmgg", b"tjgg")  # of GGML, GGMF and GGJT files
CHUNK_BYTES = 1 << 20
MAX_ENTRY_COUNT = 1 << 16  # of metadata keys, and of tensors
MAX_ELEMENT_COUNT = 1 << 22  # in all arrays; Gemma 4's tokenizer has 1.3 million
MAX_NAME_LENGTH = 256
MAX_AXIS_COUNT = 4
MIN_ENTRY_BYTES = 13  # the length of a name, a type and a value of one byte
STRING_LENGTH = struct.Struct("<Q")
STRUCT_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


@dataclass(frozen=True, slots=True)
class TensorEntry:
    name: str
    type_id: int
    shape: tuple[int, ...]  # in NumPy's order
    offset: int  # from the start of the data section


class FileParser:
    """Reads a header in order: the constructor reads `metadata`, and `read_tensor_entries` the rest."""

    def __init__(self, file: RandomAccessFile) -> None:
        self.file = file
        self._buffer = bytearray()  # a prefix of the file
        self._position = 0
        self._element_count = 0
        self._validate_signature()
        self._tensor_count = self._read_entry_count("tensors")
        self.metadata: dict[str, Any] = {}
        for _ in range(self._read_entry_count("metadata keys")):
            key = self._read_name()
            if key in self.metadata:
                self._reject(f"the key {key} occurs twice")
            self.metadata[key] = self._read_value(key)

    def read_tensor_entries(self) -> tuple[list[TensorEntry], int]:
        """Return the tensors, and the offset of the data section. They are decodable, disjoint and within the file."""
        entries = [self._read_tensor_entry() for _ in range(self._tensor_count)]
        alignment = self.metadata.get(gguf.Keys.General.ALIGNMENT, gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
            self._reject(f"{gguf.Keys.General.ALIGNMENT} is {alignment!r:.40}, which is not a power of two")
        data_offset = self._position + -self._position % alignment
        data_size = 0
        for entry in sorted(entries, key=lambda entry: entry.offset):
            if entry.offset < data_size or entry.offset % alignment:
                self._reject(f"the tensor {entry.name} has the offset {entry.offset:,}, which overlaps or is unaligned")
            data_size = entry.offset + self.compute_tensor_bytes(entry)
        if entries and data_offset + data_size > self.file.size:
            self._reject_as_truncated(f"its tensors end at byte {data_offset + data_size:,}")
        return entries, data_offset

    def compute_tensor_bytes(self, entry: TensorEntry) -> int:
        if not _is_decodable(entry.type_id):
            type_names = {member.value: member.name for member in GGMLQuantizationType}
            raise ModelError(
                f"{self.file.label} stores {entry.name} in the tensor type "
                f"{type_names.get(entry.type_id, entry.type_id)}, which the gguf package cannot decode. "
                "Use another quantization, such as Q4_K_M."
            )
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[GGMLQuantizationType(entry.type_id)]
        if 0 in entry.shape or math.prod(entry.shape[-1:]) % block_size:
            self._reject(f"the tensor {entry.name} has the shape {entry.shape}, but blocks of {block_size} weights")
        return math.prod(entry.shape) // block_size * block_bytes

    def _validate_signature(self) -> None:
        label = self.file.label
        if not self.file.size:
            raise ModelError(f"{label} is empty. Download it again.")
        self._fill_buffer(min(self.file.size, len(LFS_POINTER_PREFIX)))
        if self._buffer.startswith(LFS_POINTER_PREFIX):
            raise ModelError(f"{label} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        magic = bytes(self._buffer[: len(GGUF_MAGIC)])
        if magic in LEGACY_MAGICS:
            raise ModelError(f"{label} is in the GGML format, which preceded GGUF. Use a GGUF file of the model.")
        if magic != GGUF_MAGIC:
            raise ModelError(
                f"{label} is not a GGUF file: its magic number is {magic!r}. Provide a GGUF file, or a directory with "
                "config.json and safetensors weights."
            )
        _, version = self._read_numbers("I", 2)
        if int.from_bytes(version.to_bytes(4, "little"), "big") in (1, *SUPPORTED_VERSIONS):
            raise ModelError(f"{label} is a big-endian GGUF file. Use the little-endian one.")
        if version not in SUPPORTED_VERSIONS:
            raise ModelError(f"{label} has GGUF version {version}, but only versions 2 and 3 are supported.")

    def _read_entry_count(self, noun: str) -> int:
        count = self._read_integer("Q")
        if count * MIN_ENTRY_BYTES > self.file.size:
            self._reject_as_truncated(f"its header declares {count:,} {noun}")
        if count > MAX_ENTRY_COUNT:
            self._reject(f"its header declares {count:,} {noun}, and the limit is {MAX_ENTRY_COUNT:,}")
        return count

    def _read_name(self) -> str:
        """Return a key or a tensor's name, which is short and printable, so that messages can include it."""
        position = self._position
        name = self._read_strings(1)[0]
        if not name or len(name) > MAX_NAME_LENGTH or not name.isprintable():
            self._reject(f"the name at byte {position:,} is {name[:40]!r}")
        return name

    def _read_value(self, key: str) -> Any:
        value_type = self._read_integer("I")
        if value_type != GGUFValueType.ARRAY:
            return self._read_elements(key, value_type, 1)[0]
        element_type, count = self._read_integer("I"), self._read_integer("Q")
        if element_type == GGUFValueType.ARRAY:
            raise ModelError(f"{self.file.label} has nested arrays in {key}, which are not supported.")
        if count > self.file.size - self._position:
            self._reject_as_truncated(f"its header declares {count:,} elements in {key}")
        self._element_count += count
        if self._element_count > MAX_ELEMENT_COUNT:
            self._reject(f"its arrays up to {key} exceed the limit of {MAX_ELEMENT_COUNT:,} elements")
        return self._read_elements(key, element_type, count)

    def _read_elements(self, key: str, value_type: int, count: int) -> list[Any]:
        if value_type == GGUFValueType.STRING:
            return self._read_strings(count)
        if value_type not in STRUCT_CODES:
            self._reject(f"{key} has the unknown value type {value_type}")
        return list(self._read_numbers(STRUCT_CODES[GGUFValueType(value_type)], count))

    def _read_tensor_entry(self) -> TensorEntry:
        name = self._read_name()
        axis_count = self._read_integer("I")
        if axis_count > MAX_AXIS_COUNT:
            self._reject(f"the tensor {name} has {axis_count:,} axes")
        shape = self._read_numbers("Q", axis_count)[::-1]
        return TensorEntry(name, self._read_integer("I"), shape, self._read_integer("Q"))

    def _read_integer(self, struct_code: str) -> int:
        return int(self._read_numbers(struct_code, 1)[0])

    def _read_numbers(self, struct_code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{struct_code}")
        start, self._position = self._position, self._position + layout.size
        self._fill_buffer(self._position)
        return layout.unpack_from(self._buffer, start)

    def _read_strings(self, count: int) -> list[str]:
        """Return the next `count` strings. Bytes that are not UTF-8 become lone surrogates."""
        buffer, end = self._buffer, self._position
        strings = []
        for _ in range(count):
            start = end + STRING_LENGTH.size
            if start > len(buffer):
                self._fill_buffer(start)
            end = start + STRING_LENGTH.unpack_from(buffer, end)[0]
            if end > len(buffer):
                self._fill_buffer(end)
            strings.append(buffer[start:end].decode(errors="surrogateescape"))
        self._position = end
        return strings

    def _fill_buffer(self, min_size: int) -> None:
        """Extend the buffer to at least `min_size` bytes. It doubles, so a remote header takes few requests."""
        size = len(self._buffer)
        if min_size <= size:
            return
        if min_size > MAX_HEADER_BYTES and min_size <= self.file.size:
            self._reject(f"its header exceeds the limit of {MAX_HEADER_BYTES:,} bytes")
        if min_size <= self.file.size:
            new_size = min(max(min_size, 2 * size, CHUNK_BYTES), self.file.size, MAX_HEADER_BYTES)
            self._buffer += self.file.read_range(size, new_size - size)
        if len(self._buffer) < min_size:
            self._reject_as_truncated(f"its header extends to at least byte {min_size:,}")

    def _reject_as_truncated(self, clause: str) -> NoReturn:
        raise ModelError(
            f"{self.file.label} is truncated or damaged: it has {self.file.size:,} bytes, but {clause}. "
            "Download it again."
        )

    def _reject(self, clause: str) -> NoReturn:
        raise ModelError(f"{self.file.label} is damaged: {clause}. Download it again.")


@cache
def _is_decodable(type_id: int) -> bool:
    try:
        tensor_type = GGMLQuantizationType(type_id)
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[tensor_type][1], np.uint8), tensor_type)
    except (ValueError, NotImplementedError):
        return False
    return True
