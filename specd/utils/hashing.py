"""Digests of values and files. Manifests and cache keys store them, so their results must not change."""

import hashlib
import mmap
from contextlib import suppress
from pathlib import Path

import xxhash

DIGEST_LENGTH = 16  # in hexadecimal digits
CHECKSUM_WINDOW_BYTES = 64 << 20


def compute_digest(*parts: object) -> str:
    """Return the truncated SHA-256 of the repr of `parts`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:DIGEST_LENGTH]


def compute_file_checksum(path: Path) -> str:
    """Return the XXH3 hash of the file at `path`, or "" if the file is empty or missing."""
    if not path.is_file() or not path.stat().st_size:
        return ""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
        with suppress(OSError):  # the first reader of a file determines its page size in the page cache
            mapping.madvise(mmap.MADV_HUGEPAGE)
        hasher = xxhash.xxh3_64()
        for start in range(0, len(mapping), CHECKSUM_WINDOW_BYTES):
            hasher.update(memoryview(mapping)[start : start + CHECKSUM_WINDOW_BYTES])
            mapping.madvise(mmap.MADV_DONTNEED, start, CHECKSUM_WINDOW_BYTES)  # so the file is never resident at once
        return hasher.hexdigest()
