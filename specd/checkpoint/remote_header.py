"""Reads parts of a weight file on the Hugging Face Hub, such as its header, without downloading its tensors."""

import io
import json
from contextlib import suppress
from typing import Any

from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from specd.checkpoint.files import LENGTH_PREFIX_BYTES, MAX_HEADER_BYTES


def fetch_header(url: str, file_size: int) -> bytes | None:
    """Return a safetensors length prefix and header, or None if they do not describe a file of `file_size` bytes."""
    if file_size < LENGTH_PREFIX_BYTES:
        return None
    length_prefix = fetch_range(url, 0, LENGTH_PREFIX_BYTES)
    header_size = LENGTH_PREFIX_BYTES + int.from_bytes(length_prefix, "little")
    if header_size > min(file_size, MAX_HEADER_BYTES):
        return None
    header = fetch_range(url, 0, header_size)
    try:
        entries = json.loads(header[LENGTH_PREFIX_BYTES:])
        data_ends = [entry["data_offsets"][1] for name, entry in entries.items() if name != "__metadata__"]
        return header if header_size + max(data_ends, default=0) == file_size else None
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def fetch_range(url: str, offset: int, size: int) -> bytes:
    """Return `size` bytes from `offset` on. The range must be within the file, and not empty."""
    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + size - 1}"}
    if offset:
        with suppress(_BufferFullError):  # only a mirror that ignores the Range header sends more than `size`
            buffer = _BoundedBuffer(size + 1)
            http_get(url, buffer, headers=headers, expected_size=size)
            return buffer.getvalue()
        headers["Range"] = f"bytes=0-{offset + size - 1}"
    buffer = _BoundedBuffer(size, skipped_bytes=offset)
    with suppress(_BufferFullError):
        http_get(url, buffer, headers=headers)
    return buffer.getvalue()[:size]


class _BufferFullError(Exception):
    """Ends a transfer. A mirror that ignores the Range header would otherwise send the entire file."""


class _BoundedBuffer(io.BytesIO):
    def __init__(self, capacity: int, skipped_bytes: int = 0) -> None:
        super().__init__()
        self._bytes_to_skip = skipped_bytes
        self._capacity = capacity

    def write(self, data: Any, /) -> int:
        super().write(data[self._bytes_to_skip :])
        self._bytes_to_skip = max(0, self._bytes_to_skip - len(data))
        if self.tell() >= self._capacity:
            raise _BufferFullError
        return len(data)
