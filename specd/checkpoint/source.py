"""A checkpoint whose weight files may still have to be downloaded from the Hugging Face Hub."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name

import huggingface_hub as hub

from specd.checkpoint.files import Checkpoint, find_snapshot_directory
from specd.checkpoint.gguf.checkpoint import GgufCheckpoint
from specd.checkpoint.gguf.random_access import RandomAccessFile, open_local_file
from specd.checkpoint.hub_access import access_hub
from specd.checkpoint.pickled.archive import locate_tensors
from specd.errors import ModelError
from specd.utils.formatting import format_bytes

MAX_CONCURRENT_REQUESTS = 8

FileParts = dict[int, bytes]  # by offset


@dataclass(frozen=True)
class CheckpointSource:
    """A checkpoint, and the weight files that it still needs from the Hub."""

    checkpoint: Checkpoint
    repository: str = ""
    missing_file_sizes: dict[str, int] = field(default_factory=dict)  # in bytes, when the model was resolved

    @property
    def download_bytes(self) -> int:
        return sum(self.missing_file_sizes.values())

    @property
    def weight_bytes(self) -> int:
        """The total size of the weight files, downloaded or not."""
        return sum(
            self.missing_file_sizes.get(file) or (self.checkpoint.directory / file).stat().st_size
            for file in self.checkpoint.list_weight_files()
        )

    def list_absent_files(self) -> list[str]:
        """Return the files of `missing_file_sizes` that have not been downloaded since."""
        return [file for file in self.missing_file_sizes if not self.checkpoint.has_file(file)]

    def fetch_headers(self) -> dict[str, FileParts]:
        """Return the parts of each absent file that are read when the checkpoint's tensors are opened."""
        files = self.list_absent_files()
        parts_by_file: dict[str, FileParts] = {file: {} for file in files}
        with access_hub(self.checkpoint.name):
            if self.checkpoint.is_pickled:
                for file, parts in parts_by_file.items():
                    locate_tensors(self.open_file(self.checkpoint.directory / file, parts))
                return parts_by_file
            if isinstance(self.checkpoint, GgufCheckpoint):
                read_header = resolve_name("specd.checkpoint.gguf.header:read_header")  # loads NumPy
                read_header(self.checkpoint.path, lambda path: self.open_file(path, parts_by_file.get(path.name)))
                return parts_by_file
            with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
                return dict(zip(files, pool.map(self._fetch_safetensors_header, files), strict=True))

    def open_file(self, path: Path, fetched_parts: FileParts | None = None) -> RandomAccessFile:
        """Return the weight file at `path`, or its copy on the Hub. What is fetched is added to `fetched_parts`."""
        if path.name not in self.list_absent_files():
            return open_local_file(path)
        from specd.checkpoint.remote_header import fetch_range  # imports the Hub's HTTP client, which is slow

        def read_range(offset: int, size: int) -> bytes:
            content = fetch_range(self._get_url(path.name), offset, size)
            if fetched_parts is not None:
                fetched_parts[offset] = content
            return content

        return RandomAccessFile(f"{path.name} of {self.repository}", self.missing_file_sizes[path.name], read_range)

    def fetch_missing_file_sizes(self) -> "CheckpointSource":
        """Return this source with the size of each weight file that is not downloaded."""
        sizes = {
            file: hub.get_hf_file_metadata(self._get_url(file), timeout=hub.constants.HF_HUB_ETAG_TIMEOUT).size or 0
            for file in self.checkpoint.list_weight_files()
            if not self.checkpoint.has_file(file)
        }
        return replace(self, missing_file_sizes=sizes)

    def download(self) -> None:
        """Download the missing weight files, with a progress bar if stderr is a terminal."""
        logging.getLogger("specd").info("Downloading %s (%s)", self.checkpoint.name, format_bytes(self.download_bytes))
        with access_hub(self.checkpoint.name, show_progress_bars=os.isatty(2)):
            for file in self.missing_file_sizes:
                repository_path, commit = self._locate_file(file)
                hub.hf_hub_download(self.repository, repository_path, revision=commit)

    def _locate_file(self, file: str) -> tuple[str, str]:
        """Return the path of the checkpoint's `file` in the repository, and the commit."""
        path = self.checkpoint.directory / file
        snapshot_directory = find_snapshot_directory(path)
        assert snapshot_directory
        return str(path.relative_to(snapshot_directory)), snapshot_directory.name

    def _get_url(self, file: str) -> str:
        repository_path, commit = self._locate_file(file)
        return hub.hf_hub_url(self.repository, repository_path, revision=commit)

    def _fetch_safetensors_header(self, file: str) -> FileParts:
        from specd.checkpoint.remote_header import fetch_header  # imports the Hub's HTTP client, which is slow

        header = fetch_header(self._get_url(file), self.missing_file_sizes[file])
        if header is None:
            raise ModelError(
                f"{file} of {self.checkpoint.name} is truncated or is not a safetensors file, as published."
            )
        return {0: header}
