"""Identifies a checkpoint's files, so that no output mixes two sets of weights.

Manifests and cache keys store the digests, so their values must not change.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from specd.checkpoint.files import (
    LENGTH_PREFIX_BYTES,
    MAX_HEADER_BYTES,
    PICKLE_FILE,
    SMALL_FILES,
    Checkpoint,
    FileStamp,
    get_file_stamp,
)
from specd.checkpoint.gguf.checkpoint import TENSOR_LIST_FILE, GgufCheckpoint
from specd.checkpoint.gguf.random_access import open_local_file
from specd.checkpoint.pickled.archive import locate_tensors
from specd.utils.hashing import DIGEST_LENGTH, compute_digest, compute_file_checksum
from specd.utils.progress import ProgressCallback
from specd.utils.system import get_cache_directory

DIGESTS_DIRECTORY = "digests"  # in the cache: the content digest of each set of weight files, by their stamp digest
SAMPLE_BYTES = 4096  # of each tensor

FileStamps = dict[Path, FileStamp]


def get_file_stamps(checkpoint: Checkpoint) -> FileStamps:
    """Return a value that changes whenever a file of `checkpoint` is written, replaced, added or removed.

    A Hugging Face snapshot is identified by its path alone: that names a commit, whose files are downloaded later.
    """
    if checkpoint.hub_id:
        return {checkpoint.path: ()}
    stamps: FileStamps = {}
    for path in checkpoint.list_watched_paths():
        with suppress(OSError):
            stamps[path] = get_file_stamp(path)
    return stamps


def have_weights_changed(checkpoint: Checkpoint, old_stamps: FileStamps) -> bool:
    """Return whether the weights or config.json differ from `old_stamps`. A daemon keeps the other files in memory."""
    changes = get_file_stamps(checkpoint).items() ^ old_stamps.items()
    ignored_paths = {checkpoint.directory / file for file in SMALL_FILES if file != "config.json"}
    return any(path not in ignored_paths for path, _ in changes)


def compute_stamp_digest(checkpoint: Checkpoint) -> str:
    """Return a digest of the config and the weight files' metadata. Any write to those files changes it."""
    stamps = [get_file_stamp(checkpoint.directory / file) for file in checkpoint.list_weight_files()]
    return compute_digest(stamps, checkpoint.config)


def compute_sampled_digest(checkpoint: Checkpoint) -> str:
    """Return a digest of the config, the tensor headers and the middle of every tensor.

    A copy of the checkpoint has the same digest, and any training or merging changes it.
    """
    hasher = hashlib.sha256(json.dumps(checkpoint.config, sort_keys=True).encode())
    if isinstance(checkpoint, GgufCheckpoint):
        samples = _iterate_gguf_samples(checkpoint)
    elif checkpoint.is_pickled:
        samples = _iterate_pickled_samples(checkpoint)
    else:
        samples = _iterate_safetensors_samples(checkpoint)
    for sample in samples:
        hasher.update(sample)
    return hasher.hexdigest()[:DIGEST_LENGTH]


def compute_weights_digest(checkpoint: Checkpoint, report_progress: ProgressCallback) -> str:
    """Return a digest of every byte of the weight files."""
    cache_path = get_cache_directory() / DIGESTS_DIRECTORY / compute_stamp_digest(checkpoint)
    # The digest is the link's target, since a link is created atomically.
    with suppress(OSError):
        return str(cache_path.readlink())
    files = checkpoint.list_weight_files()
    checksums = []
    for index, file in enumerate(files):
        report_progress("hashing the weights", index / len(files))
        checksums.append(compute_file_checksum(checkpoint.directory / file))
    weights_digest = compute_digest(checksums)
    with suppress(OSError):  # the next start then hashes them again
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        cache_path.symlink_to(weights_digest)
    return weights_digest


def _iterate_safetensors_samples(checkpoint: Checkpoint) -> Iterator[bytes]:
    for name in checkpoint.list_weight_files():
        # A damaged file is reported when it is loaded.
        with (checkpoint.directory / name).open("rb") as file, suppress(ValueError):
            header_length = int.from_bytes(file.read(LENGTH_PREFIX_BYTES), "little")
            header = file.read(min(header_length, MAX_HEADER_BYTES))
            yield header
            data_start = LENGTH_PREFIX_BYTES + len(header)
            for entry in json.loads(header).values():
                if "data_offsets" in entry:
                    start, end = entry["data_offsets"]
                    yield os.pread(file.fileno(), SAMPLE_BYTES, data_start + (start + end) // 2)


def _iterate_pickled_samples(checkpoint: Checkpoint) -> Iterator[bytes]:
    file = open_local_file(checkpoint.directory / PICKLE_FILE)
    locations = locate_tensors(file)
    yield json.dumps(locations).encode()
    for location in locations.values():
        yield file.read_range((location.start + location.end) // 2, SAMPLE_BYTES)


def _iterate_gguf_samples(checkpoint: Checkpoint) -> Iterator[bytes]:
    tensor_list = checkpoint.read_text(TENSOR_LIST_FILE)
    yield tensor_list.encode()
    entries = json.loads(tensor_list)
    for index, name in enumerate(checkpoint.list_weight_files()):
        with (checkpoint.directory / name).open("rb") as file:
            for *_, shard_index, start, end in entries:
                if shard_index == index:
                    yield os.pread(file.fileno(), SAMPLE_BYTES, (start + end) // 2)
