"""Caches the files that are generated from a GGUF header, so that a repeated start parses none and loads no NumPy.

Each model has one zip archive, whose checksums reveal damage. Its comment is the version of the generating inputs.
"""

import os
import tempfile
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from specd.utils.hashing import compute_digest, compute_file_checksum
from specd.utils.system import get_cache_directory

GENERATED_DIRECTORY = "gguf"  # in the cache
CODE_DIRECTORY = Path(__file__).parents[1]  # the package that has all of the generating code


class GeneratedFileCache:
    def __init__(self, model_path: Path, file_stamps: object) -> None:
        self._archive_path = _get_archive_path(model_path)
        self._version = compute_digest(file_stamps, _compute_code_digest()).encode()

    def read_file(self, file: str) -> bytes | None:
        """Return the content of `file`, or None if the model has none. Raise KeyError on a cache miss."""
        try:
            with zipfile.ZipFile(self._archive_path) as archive:
                if archive.comment == self._version + _compute_names_digest(archive):
                    return archive.read(file) if file in archive.namelist() else None
        except Exception as error:  # zipfile raises many types for a damaged archive
            raise KeyError(file) from error
        raise KeyError(file)

    def write_files(self, files: Mapping[str, bytes]) -> None:
        """Replace the archive atomically. If the cache is not writable, the next start generates the files again."""
        directory = self._archive_path.parent
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
                partial_path = Path(temporary_directory, self._archive_path.name)
                with zipfile.ZipFile(partial_path, "w") as archive:
                    for file, content in files.items():
                        archive.writestr(zipfile.ZipInfo(file), content)
                    archive.comment = self._version + _compute_names_digest(archive)
                partial_path.replace(self._archive_path)


def remove_generated_files(model_path: Path) -> None:
    with suppress(OSError):
        _get_archive_path(model_path).unlink()


def _get_archive_path(model_path: Path) -> Path:
    return get_cache_directory() / GENERATED_DIRECTORY / f"{compute_digest(os.fspath(model_path))}.zip"


def _compute_names_digest(archive: zipfile.ZipFile) -> bytes:
    """Return a digest of the members' names, which the archive's own checksums do not cover."""
    return compute_digest(archive.namelist()).encode()


@cache
def _compute_code_digest() -> str:
    return compute_digest([compute_file_checksum(path) for path in sorted(CODE_DIRECTORY.rglob("*.py"))])
