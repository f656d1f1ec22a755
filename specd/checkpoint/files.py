"""A model directory in the Hugging Face layout."""

import io
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from specd.checkpoint.draft_heads import find_head_kind
from specd.checkpoint.gguf.file_names import find_tag, list_shards
from specd.errors import ModelError
from specd.utils.formatting import get_first_line

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
PICKLE_FILE = "pytorch_model.bin"  # the only weight file of many EAGLE-3 heads
CHAT_TEMPLATE_FILE = "chat_template.jinja"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
PROCESSOR_TEMPLATE_FILE = "chat_template.json"  # some multimodal checkpoints have their chat template only here
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    *TOKENIZER_FILES,
    CHAT_TEMPLATE_FILE,
    TOOL_TEMPLATE_FILE,
    PROCESSOR_TEMPLATE_FILE,
)
MANIFEST_FILE = "specd-manifest.json"  # in a directory that `specd compile` wrote
PARTIAL_SUFFIX = ".partial"  # ends the name of a directory that is still being written

# A safetensors file starts with the length of its JSON header, as a little-endian integer.
LENGTH_PREFIX_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # in either format
GGUF_MAGIC = b"GGUF"
LFS_POINTER_PREFIX = b"version https://git-lfs"
MAX_LINK_COUNT = 40  # as in Linux's path resolution

FileStamp = tuple[int, ...]  # inode, size, mtime and ctime


def get_file_stamp(path: Path) -> FileStamp:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def get_hub_id(directory: Path) -> str | None:
    """Return the repository id if `directory` is a snapshot in the Hugging Face cache, else None."""
    match = re.search(r"/models--([^/]+)/snapshots/[^/]+$", str(directory))
    return match[1].replace("--", "/") if match else None


def find_snapshot_directory(path: Path) -> Path | None:
    """Return the snapshot in the Hugging Face cache that contains `path`."""
    return next(filter(get_hub_id, path.parents), None)


def get_hub_name(path: Path) -> str | None:
    """Return ORG/REPO if `path` is a snapshot in the Hugging Face cache, or ORG/REPO:TAG for a GGUF file in one."""
    snapshot_directory = find_snapshot_directory(path)
    if not snapshot_directory or path.is_dir():
        return get_hub_id(path)
    file = str(path.relative_to(snapshot_directory))
    return f"{get_hub_id(snapshot_directory)}:{find_tag(file) or file}"


def resolve_model_path(path: Path) -> Path:
    """Return the real path of a model's directory or GGUF file.

    A link is kept if it is a shard or a file of a Hugging Face snapshot, since its name locates the other shards and
    its target names the published hash.
    """
    for _ in range(MAX_LINK_COUNT):
        if not os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises if a parent is not accessible)
            break
        path = path.parent.resolve() / path.name
        if not path.is_symlink() or find_snapshot_directory(path) or len(list_shards(path.name)) > 1:
            return path
        path = path.parent / path.readlink()
    return Path(os.path.realpath(path))  # Path.resolve raises on a symbolic link loop


@dataclass(frozen=True)
class Checkpoint:
    """The files of one model. A `file` parameter is a name relative to `directory`."""

    name: str  # as the user gave it
    directory: Path
    small_files: Mapping[str, bytes] | None = field(default=None, compare=False, repr=False)  # set by take_snapshot
    # The names in the repository, if the weights may not be downloaded yet.
    published_files: frozenset[str] = field(default=frozenset(), compare=False, repr=False, kw_only=True)

    @property
    def path(self) -> Path:
        """What identifies the model. One directory may hold several GGUF models."""
        return self.directory

    @property
    def hub_id(self) -> str | None:
        """The repository id, if the files are in the Hugging Face cache."""
        return get_hub_id(self.directory)

    def take_snapshot(self) -> "Checkpoint":
        """Return a checkpoint that serves SMALL_FILES from memory, so that later writes to them do not affect it."""
        return replace(self, small_files={file: self._read_bytes(file) for file in SMALL_FILES if self.has_file(file)})

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.read_json("config.json")

    @property
    def is_pickled(self) -> bool:
        """Whether the weights are read from PICKLE_FILE, which is only so for a draft head without safetensors."""
        has_file = self.published_files.__contains__ if self.published_files else self.has_file
        has_only_pickle = has_file(PICKLE_FILE) and not has_file(SINGLE_FILE) and not has_file(SHARD_INDEX)
        return has_only_pickle and find_head_kind(self.config) is not None

    def has_file(self, file: str) -> bool:
        if self.small_files is not None and file in SMALL_FILES:
            return file in self.small_files
        return (self.directory / file).is_file()

    def read_text(self, file: str) -> str:
        try:
            return io.TextIOWrapper(io.BytesIO(self._read_bytes(file)), "utf-8-sig").read()
        except UnicodeError as error:
            raise ModelError(f"Cannot read {file} of {self.name}: {get_first_line(error)}.") from error

    def read_json(self, file: str) -> dict[str, Any]:
        """Return the JSON object in `file`, or an empty one if the checkpoint has no such file."""
        try:
            content = json.loads(self.read_text(file)) if self.has_file(file) else {}
        except ValueError as error:
            raise ModelError(f"{file} of {self.name} is not valid JSON: {error}.") from error
        if not isinstance(content, dict):
            raise ModelError(f"{file} of {self.name} does not contain a JSON object.")
        return content

    def list_weight_files(self) -> list[str]:
        """Return the names of the weight files, whether or not they exist. Other copies of the weights are omitted."""
        if self.is_pickled:
            return [PICKLE_FILE]
        if self.has_file(SINGLE_FILE) or not self.has_file(SHARD_INDEX):
            return [SINGLE_FILE]
        weight_map = self.read_json(SHARD_INDEX).get("weight_map")
        if not isinstance(weight_map, dict) or not all(Path(str(file)).name == file for file in weight_map.values()):
            raise ModelError(f"{SHARD_INDEX} of {self.name} must map each tensor to a file in the model's directory.")
        return sorted(set(weight_map.values()))

    def list_stored_files(self) -> list[str]:
        """Return the names of the existing files that a copy of the checkpoint needs."""
        return list(filter(self.has_file, (*SMALL_FILES, SHARD_INDEX, *self.list_weight_files())))

    def list_watched_paths(self) -> list[Path]:
        """Return the paths at which a new, changed or removed file changes the model."""
        paths = [self.directory / file for file in (*SMALL_FILES, SHARD_INDEX)]
        return paths + (list(self.directory.glob("*.safetensors")) or [self.directory / PICKLE_FILE])

    def get_export_name(self, file: str) -> str:
        """Return the name of `file` in a compiled directory."""
        return file

    def _read_bytes(self, file: str) -> bytes:
        if self.small_files and file in self.small_files:
            return self.small_files[file]
        try:
            return (self.directory / file).read_bytes()
        except OSError as error:
            raise ModelError(f"Cannot read {file} of {self.name}: {error.strerror}.") from error
