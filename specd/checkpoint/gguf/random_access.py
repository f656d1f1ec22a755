"""The interface through which a header is read from a local or a remote file. It loads no NumPy."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from specd.errors import ModelError


class RandomAccessFile(NamedTuple):
    label: str  # names it in messages
    size: int
    read_range: Callable[[int, int], bytes]  # (offset, size)


FileOpener = Callable[[Path], RandomAccessFile]


def open_local_file(path: Path) -> RandomAccessFile:
    try:
        with path.open("rb") as file:
            return RandomAccessFile(str(path), os.fstat(file.fileno()).st_size, partial(_read_local_range, path))
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error


def _read_local_range(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        return os.pread(file.fileno(), size, offset)
