"""Locates the tensors in the zip archive that `torch.save` writes: a pickle, and an uncompressed entry per storage."""

import io
import math
import struct
import zipfile
from typing import NamedTuple

from specd.checkpoint.files import LFS_POINTER_PREFIX, PICKLE_FILE, SINGLE_FILE
from specd.checkpoint.gguf.random_access import RandomAccessFile
from specd.checkpoint.pickled.state_dict import STORAGE_TYPES, TensorView, parse_state_dict
from specd.errors import ModelError

MAX_METADATA_BYTES = 1 << 20  # of the pickle and of the zip directory; a tensor takes about 150 bytes of each
ZIP_MAGIC = b"PK\x03\x04"
PICKLE_MAGIC = b"\x80"
LOCAL_HEADER = struct.Struct("<4s22xHH")  # ZIP_MAGIC, and the lengths of the name and the extra field that follow
CONVERSION_HINT = (
    'In a local copy of the head, convert it with: python -c "import torch, safetensors.torch as st; '
    f"st.save_file(torch.load('{PICKLE_FILE}', 'cpu', weights_only=True), '{SINGLE_FILE}')\""
)


class TensorLocation(NamedTuple):
    """Where the elements of a tensor are in the file, in bytes."""

    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int
    end: int


def locate_tensors(file: RandomAccessFile) -> dict[str, TensorLocation]:
    """Return the tensors of `file`, by name, without reading their values. Raise ModelError unless all are valid."""
    prefix = file.read_range(0, min(file.size, len(LFS_POINTER_PREFIX))) if file.size else b""
    if prefix == LFS_POINTER_PREFIX:
        raise ModelError(f"{file.label} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if prefix.startswith(PICKLE_MAGIC):
        raise ModelError(f"{file.label} is in torch's legacy format, not a zip archive. {CONVERSION_HINT}")
    try:
        archive = _Archive(file)
        if "byteorder" in archive.entries and archive.read_entry("byteorder") != b"little":
            raise ValueError("its byte order is not little-endian")
        views = parse_state_dict(archive.read_entry("data.pkl"))
        return {name: _locate_tensor(name, view, archive) for name, view in views.items()}
    except zipfile.BadZipFile as error:
        raise ModelError(f"{file.label} is truncated or damaged ({error}). Delete it, and fetch it again.") from error
    except (ValueError, NotImplementedError) as error:  # zipfile raises the latter for an unknown version
        raise ModelError(f"Cannot read {file.label}: {error}.") from error


def _locate_tensor(name: str, view: TensorView, archive: "_Archive") -> TensorLocation:
    storage = view.storage
    if storage.class_name not in STORAGE_TYPES or len(view.shape) != len(view.strides):
        raise ValueError(f"{name!r:.100} has an invalid storage class or number of strides")
    dtype, item_size = STORAGE_TYPES[storage.class_name]
    storage_start, storage_bytes = archive.locate_entry(f"data/{storage.key}")
    if storage_bytes != storage.element_count * item_size:
        raise ValueError(
            f"the storage of {name!r:.100} has {storage_bytes} bytes, not {storage.element_count * item_size}"
        )
    element_count = math.prod(view.shape)
    last_index = sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
    extent = last_index + 1 if element_count else 0
    # Strides of 0 would let a small file describe a tensor of any size.
    if view.offset + max(extent, element_count) > storage.element_count:
        raise ValueError(
            f"{name!r:.100} has the offset {view.offset}, the shape {view.shape} and the strides {view.strides}, "
            f"which exceed its storage of {storage.element_count} elements"
        )
    start = storage_start + view.offset * item_size
    strides = tuple(stride * item_size for stride in view.strides)
    return TensorLocation(dtype, view.shape, strides, start, start + extent * item_size)


class _Archive:
    def __init__(self, file: RandomAccessFile) -> None:
        self._size = file.size
        self._label = file.label
        self._stream = _MetadataStream(file)
        with zipfile.ZipFile(self._stream) as archive:
            # All entries are in one directory, which is named after the file that was first written.
            self.entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

    def locate_entry(self, name: str) -> tuple[int, int]:
        """Return the offset and the size of the content of the entry `name`."""
        if name not in self.entries:
            raise ValueError(f"it lacks the entry {name!r:.100}")
        entry = self.entries[name]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ModelError(f"{self._label} has the compressed entry {name!r:.100}. {CONVERSION_HINT}")
        if 0 <= entry.header_offset <= self._size - LOCAL_HEADER.size:
            self._stream.seek(entry.header_offset)
            magic, name_length, extra_length = LOCAL_HEADER.unpack(self._stream.read(LOCAL_HEADER.size))
            offset = self._stream.tell() + name_length + extra_length
            if magic == ZIP_MAGIC and offset + entry.file_size <= self._size:
                return offset, entry.file_size
        raise zipfile.BadZipFile(f"the entry {name!r:.100} has an invalid offset or size")

    def read_entry(self, name: str) -> bytes:
        offset, size = self.locate_entry(name)
        self._stream.seek(offset)
        return self._stream.read(size)


class _MetadataStream(io.RawIOBase):
    """Adapts a local or remote file to zipfile, and limits the size of each read."""

    def __init__(self, file: RandomAccessFile) -> None:
        self._file = file
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file.size}[whence]
        if position < 0:
            raise zipfile.BadZipFile("it is shorter than its zip records")
        self._position = position
        return position

    def read(self, size: int = -1, /) -> bytes:
        remaining_bytes = max(0, self._file.size - self._position)
        size = remaining_bytes if size < 0 else min(size, remaining_bytes)
        if size > MAX_METADATA_BYTES:
            raise ValueError(f"its pickle or zip directory has {size} bytes, but the limit is {MAX_METADATA_BYTES}")
        content = self._file.read_range(self._position, size) if size else b""
        self._position += len(content)
        return content
