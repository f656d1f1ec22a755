"""Verifies downloaded weights against their published hashes. huggingface_hub checks only their size."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from specd.checkpoint.files import Checkpoint, get_hub_name
from specd.checkpoint.fingerprint import compute_stamp_digest
from specd.errors import ModelError
from specd.utils.progress import ProgressCallback, ignore_stage_progress
from specd.utils.system import get_cache_directory

CHECKED_DIRECTORY = "checked"  # in the cache: an empty marker file for each verified download, by its stamp digest
CHUNK_BYTES = 1 << 20
MAX_GIT_BLOB_BYTES = 10 << 20  # a repository may store a file up to this size in git itself, rather than in LFS


def verify_download(checkpoint: Checkpoint, report_progress: ProgressCallback = ignore_stage_progress) -> None:
    """Raise ModelError if `checkpoint` is a Hugging Face snapshot, and a weight file does not match its hash.

    A snapshot's files are symlinks to blobs that are named by their hash. Only that first link is read, because a
    blob may itself link to a shared store with other names.
    """
    hub_name = checkpoint.hub_id and get_hub_name(checkpoint.path)
    if not hub_name:
        return
    files = checkpoint.list_weight_files()
    for index, file in enumerate(files):
        path = checkpoint.directory / file
        published_hash = path.readlink().name if path.is_symlink() else ""
        if not re.fullmatch("[0-9a-f]{64}", published_hash):
            continue
        report_progress("checking the download", index / len(files))
        if not _matches_hash(path, published_hash):
            raise ModelError(
                f"{path.name} of {checkpoint.name} differs from what was published. Delete {path.resolve()}, and a "
                f"start with {hub_name} fetches it again. To use it as it is, copy the model to a directory of its own."
            )


def verify_download_once(checkpoint: Checkpoint, report_progress: ProgressCallback) -> None:
    """Call `verify_download`, unless it has passed since the last write to the weight files."""
    if not checkpoint.hub_id:
        return
    marker_path = get_cache_directory() / CHECKED_DIRECTORY / compute_stamp_digest(checkpoint)
    if marker_path.exists():
        return
    verify_download(checkpoint, report_progress)
    with suppress(OSError):  # the next start then verifies them again
        marker_path.parent.mkdir(parents=True, exist_ok=True)
        marker_path.touch()


def _matches_hash(path: Path, expected_hash: str) -> bool:
    """Return whether `expected_hash` is the SHA-256 of the file, either plain or after git's blob header."""
    size = path.stat().st_size
    if _compute_sha256(path) == expected_hash:
        return True
    return size <= MAX_GIT_BLOB_BYTES and _compute_sha256(path, prefix=b"blob %d\0" % size) == expected_hash


def _compute_sha256(path: Path, prefix: bytes = b"") -> str:
    hasher = hashlib.sha256(prefix)
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            hasher.update(chunk)
    return hasher.hexdigest()
