"""A GGUF model as a Checkpoint. NumPy is loaded only when its small files must be generated."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name

from specd.checkpoint.files import SMALL_FILES, Checkpoint, find_snapshot_directory, get_file_stamp, get_hub_id
from specd.checkpoint.gguf.file_names import GGUF_SUFFIX, list_shards
from specd.checkpoint.gguf.generated_files import GeneratedFileCache
from specd.checkpoint.gguf.random_access import FileOpener, open_local_file
from specd.errors import ModelError

# Generated beside SMALL_FILES: a JSON list of [name, dtype, shape, shard index, start offset, end offset].
TENSOR_LIST_FILE = "tensors.json"
GENERATED_FILES = (*SMALL_FILES, TENSOR_LIST_FILE)


@dataclass(frozen=True, kw_only=True)
class GgufCheckpoint(Checkpoint):
    """Its SMALL_FILES are generated from the header. Files of those names in `directory` are ignored."""

    first_file: str  # the only file, or the first shard

    @property
    def path(self) -> Path:
        return self.directory / self.first_file

    @property
    def hub_id(self) -> str | None:
        snapshot_directory = find_snapshot_directory(self.path)
        return get_hub_id(snapshot_directory) if snapshot_directory else None

    def has_file(self, file: str) -> bool:
        return self._find_generated_file(file) is not None if file in GENERATED_FILES else super().has_file(file)

    def list_weight_files(self) -> list[str]:
        return list_shards(self.first_file)

    def list_stored_files(self) -> list[str]:
        return list(filter(self.has_file, self.list_weight_files()))

    def list_watched_paths(self) -> list[Path]:
        return [self.directory / file for file in self.list_weight_files()]

    def get_export_name(self, file: str) -> str:
        return file.removesuffix(GGUF_SUFFIX) + GGUF_SUFFIX  # a directory's model is found by its suffix

    def generate_files(self, open_file: FileOpener = open_local_file) -> dict[str, bytes]:
        """Return GENERATED_FILES, without the cache. Raise ModelError if the header is invalid or unsupported."""
        generate_files = resolve_name("specd.checkpoint.gguf.translation:generate_files")
        files: dict[str, bytes] = generate_files(self.name, self.path, open_file)
        return files

    def _read_bytes(self, file: str) -> bytes:
        content = self._find_generated_file(file)
        if content is None:
            raise ModelError(f"The header of {self.name} has no equivalent of {file}.")
        return content

    def _find_generated_file(self, file: str) -> bytes | None:
        if self.small_files is not None and file in SMALL_FILES:
            return self.small_files.get(file)
        try:
            return self._cache.read_file(file)
        except KeyError:
            return self._uncached_files.get(file)

    @cached_property
    def _cache(self) -> GeneratedFileCache:
        try:
            return GeneratedFileCache(self.path, list(map(get_file_stamp, self.list_watched_paths())))
        except OSError as error:
            raise ModelError(f"Cannot read {error.filename}: {error.strerror}.") from error

    @cached_property
    def _uncached_files(self) -> Mapping[str, bytes]:
        files = self.generate_files()
        self._cache.write_files(files)
        return files


def open_checkpoint(name: str, path: Path, small_files: Mapping[str, bytes] | None = None) -> Checkpoint:
    """Return the checkpoint whose `path` attribute is `path`. A GGUF file may still have to be downloaded."""
    if path.is_file() or (path.suffix == GGUF_SUFFIX and not path.is_dir()):
        return GgufCheckpoint(name, path.parent, small_files, first_file=path.name)
    return Checkpoint(name, path, small_files)
