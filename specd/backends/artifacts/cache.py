"""Lists and removes the entries of specd's cache directory. `store.py` creates them."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from specd.backends.artifacts.manifest import read_manifest_if_complete
from specd.checkpoint.files import MANIFEST_FILE, find_snapshot_directory, get_hub_id, get_hub_name, resolve_model_path
from specd.checkpoint.fingerprint import DIGESTS_DIRECTORY
from specd.checkpoint.gguf.file_names import matches_tag
from specd.checkpoint.gguf.generated_files import GENERATED_DIRECTORY, remove_generated_files
from specd.checkpoint.hub_reference import HubReference
from specd.checkpoint.integrity import CHECKED_DIRECTORY
from specd.errors import ModelError
from specd.utils.formatting import get_first_line
from specd.utils.system import get_cache_directory, translate_write_errors

# Subdirectories of the cache.
COMPILED_DIRECTORY = "compiled"
KERNELS_DIRECTORY = "kernels"


@dataclass(frozen=True, slots=True)
class CacheEntry:
    """The artifacts of one model, for one combination of settings and hardware."""

    directory: Path

    @property
    def lock_path(self) -> Path:
        """The lock file that a process holds while it builds or loads the entry."""
        return self.directory.with_suffix(".lock")

    @property
    def build_directory(self) -> Path:
        """The directory that has the manifest and the artifacts."""
        return self.directory / "built"

    @property
    def source_link(self) -> Path:
        """The symbolic link to the model's directory or GGUF file."""
        return self.directory / "source"

    @property
    def source_path(self) -> Path:
        try:
            return resolve_model_path(self.source_link)
        except FileNotFoundError:  # another process removed the entry during the call
            return self.source_link

    @property
    def model_name(self) -> str:
        return get_hub_name(self.source_path) or str(self.source_path)

    def belongs_to(self, model: str) -> bool:
        """Return whether `model` names this entry's model. A repository or a directory covers all its GGUF models."""
        path = self.source_path
        is_gguf = os.path.isfile(path)  # noqa: PTH113  (Path.is_file raises if a parent is not accessible)
        directory = path.parent if is_gguf else path
        if Path(model).is_absolute():
            may_be_compiled = not is_gguf or (directory / MANIFEST_FILE).exists()
            return Path(model) in (path, directory) or (may_be_compiled and Path(model) == directory.parent)
        reference = HubReference.parse(model)
        snapshot_directory = (find_snapshot_directory(path) if is_gguf else None) or directory
        if get_hub_id(snapshot_directory) != reference.repository:
            return False
        return not reference.tag or matches_tag(str(path.relative_to(snapshot_directory)), reference.tag)

    def read_settings(self) -> dict[str, Any] | None:
        """Return the settings that the entry was built for, or None if it is incomplete."""
        manifest = read_manifest_if_complete(self.build_directory)
        return manifest.settings if manifest else None

    def remove(self) -> bool:
        """Remove the entry and return True, or return False if another process is building or loading it.

        A worker that has already loaded the entry keeps its memory mapping.
        """
        with translate_write_errors(get_cache_directory()), suppress(Timeout), FileLock(self.lock_path, timeout=0):
            remove_generated_files(self.source_path)
            _remove_directory(self.directory)
            return True
        return False


def list_entries() -> list[CacheEntry]:
    paths = sorted(get_cache_directory().glob(f"{COMPILED_DIRECTORY}/*"), key=str)
    return [CacheEntry(path) for path in paths if path.suffix != ".lock" and path.is_dir()]


def find_entries(model: str) -> list[CacheEntry]:
    """Return the entries of `model`, or raise ModelError if it has none.

    `model` is a Hugging Face id, or the absolute path of a model or of a compiled pair of models.
    """
    entries = [entry for entry in list_entries() if entry.belongs_to(model)]
    if not entries:
        raise ModelError(f"The cache has no entry for {model}. Run specd cache to list its entries.")
    return entries


def remove_shared_directories() -> None:
    """Remove the subdirectories of the cache that belong to no entry."""
    for name in (KERNELS_DIRECTORY, CHECKED_DIRECTORY, DIGESTS_DIRECTORY, GENERATED_DIRECTORY):
        _remove_directory(get_cache_directory() / name)


def get_size_bytes(directory: Path) -> int:
    """Return the total size of everything below `directory`, without following symbolic links."""
    size_bytes = 0
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError):  # another process may be writing here
            size_bytes += path.lstat().st_size
    return size_bytes


def _remove_directory(directory: Path) -> None:
    try:
        with suppress(FileNotFoundError):
            shutil.rmtree(directory)
    except OSError as error:
        cause = get_first_line(error.strerror or error)
        raise ModelError(f"Cannot remove {directory}: {cause}. Delete it manually.") from error
