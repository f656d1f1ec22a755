"""Finds or builds a model's artifacts: in the cache, or in a compiled directory that the user keeps.

A directory is built under a temporary name and renamed after its manifest is written, so it is complete or absent.
"""

import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from pkgutil import resolve_name

from filelock import FileLock, Timeout
from msgspec.structs import replace

from specd.backends.artifacts.cache import COMPILED_DIRECTORY, CacheEntry, list_entries
from specd.backends.artifacts.manifest import (
    ARTIFACTS_DIRECTORY,
    Manifest,
    Platform,
    get_build_settings,
    read_manifest_if_complete,
    write_manifest,
)
from specd.backends.protocol import ModelSpec
from specd.backends.registry import BACKENDS
from specd.checkpoint.files import MANIFEST_FILE, PARTIAL_SUFFIX, Checkpoint, resolve_model_path
from specd.checkpoint.fingerprint import compute_sampled_digest, compute_stamp_digest
from specd.checkpoint.integrity import verify_download, verify_download_once
from specd.errors import ModelError
from specd.utils.hashing import compute_digest
from specd.utils.progress import ProgressCallback
from specd.utils.system import get_cache_directory, translate_write_errors, validate_disk_space

log = logging.getLogger("specd")


@contextmanager
def open_artifacts(spec: ModelSpec, report_progress: ProgressCallback) -> Iterator[Path]:
    """Yield the directory of valid artifacts for `spec`, after building them in the cache if there are none.

    No other process replaces them before the block ends. For a backend without artifacts, the path is unused.
    """
    needs_artifacts = _needs_artifacts(spec)
    if not needs_artifacts:
        verify_download_once(spec.checkpoint, report_progress)
    if not needs_artifacts or _has_valid_bundled_artifacts(spec):
        yield spec.checkpoint.directory / ARTIFACTS_DIRECTORY
        return
    requested = _make_cache_manifest(spec)
    entry = _get_cache_entry(spec, requested)
    with ExitStack() as stack:
        with translate_write_errors(get_cache_directory()):
            stack.enter_context(_hold_lock(entry.lock_path, report_progress))
            if not _is_valid_build(entry.build_directory, requested):
                _build_cache_entry(spec, entry, requested, report_progress)
        yield entry.build_directory / ARTIFACTS_DIRECTORY


def get_rebuild_reason(spec: ModelSpec) -> str | None:
    """Return why the artifacts of `spec` must be built, as a clause that follows "since", or None if they exist."""
    if _has_valid_artifacts(spec):
        return None
    requested = _make_cache_manifest(spec)
    model_directory = spec.checkpoint.directory
    is_compiled = _is_in_compiled_directory(spec)
    if is_compiled and _is_damaged(model_directory):
        return "the artifacts in its directory are damaged"
    if _is_damaged(_get_cache_entry(spec, requested).build_directory):
        return "its cache entry is damaged"
    bundled_manifest = read_manifest_if_complete(model_directory) if is_compiled else None
    if bundled_manifest:
        differences = bundled_manifest.describe_differences(_make_portable_manifest(spec))
        return f"its directory was built for {'; '.join(differences)}"
    differences_by_entry = [manifest.describe_differences(requested) for manifest in _read_cached_manifests(spec)]
    if differences_by_entry:
        fewest_differences = min(differences_by_entry, key=len)
        return f"its cache entry was built for {'; '.join(fewest_differences)}"
    return "it is not in the cache"


def export_compiled_model(spec: ModelSpec, output_directory: Path, report_progress: ProgressCallback) -> None:
    """Replace `output_directory` with the artifacts of `spec` and a copy of its checkpoint.

    Neuron loads its weights from that copy, and a later version of specd can rebuild the artifacts from it.
    """
    lock_path = output_directory.with_name(f".{output_directory.name}.lock")
    with (
        translate_write_errors(output_directory.parent, "--output"),
        _hold_lock(lock_path, report_progress),
        _write_atomically(output_directory, _make_portable_manifest(spec), mode=0o777) as partial_directory,
    ):
        _copy_checkpoint(spec.checkpoint, partial_directory, report_progress)
        if not _needs_artifacts(spec):
            return
        if _has_valid_artifacts(spec):
            destination = partial_directory / ARTIFACTS_DIRECTORY
            with open_artifacts(spec, report_progress) as artifacts_directory:
                shutil.copytree(artifacts_directory, destination, copy_function=shutil.copyfile)
        else:
            _build_artifacts(spec, partial_directory, report_progress)


def _copy_checkpoint(checkpoint: Checkpoint, destination: Path, report_progress: ProgressCallback) -> None:
    files = checkpoint.list_stored_files()
    size_bytes = sum((checkpoint.directory / file).stat().st_size for file in files)
    validate_disk_space([(destination, size_bytes)], "--output")
    verify_download(checkpoint, report_progress)
    for index, file in enumerate(files):
        report_progress("copying the checkpoint", index / len(files))
        (destination / file).parent.mkdir(exist_ok=True)
        shutil.copyfile(checkpoint.directory / file, destination / checkpoint.get_export_name(file))


def _make_cache_manifest(spec: ModelSpec) -> Manifest:
    """Return the manifest that a cache entry must match. It identifies the checkpoint by its file stamps."""
    entry_point = BACKENDS[spec.backend].get_platform
    platform: Platform = resolve_name(entry_point)(spec) if entry_point else Platform({}, {})
    return Manifest(
        settings=get_build_settings(spec),
        hardware=platform.hardware,
        software=platform.software,
        checkpoint_digest=_compute_checkpoints_digest(spec, compute_stamp_digest),
    )


def _make_portable_manifest(spec: ModelSpec) -> Manifest:
    """Return the manifest that a compiled directory must match. Its checkpoint digest survives copying."""
    return replace(
        _make_cache_manifest(spec), checkpoint_digest=_compute_checkpoints_digest(spec, compute_sampled_digest)
    )


def _compute_checkpoints_digest(spec: ModelSpec, compute_checkpoint_digest: Callable[[Checkpoint], str]) -> str:
    """Return the digest of the checkpoint, which for a draft head also covers the target's."""
    digests = list(map(compute_checkpoint_digest, spec.list_checkpoints()))
    return compute_digest(*digests) if spec.head_target else digests[0]


def _get_cache_entry(spec: ModelSpec, requested: Manifest) -> CacheEntry:
    """Return the entry for the settings and hardware of `requested`. New software or weights overwrite an entry."""
    paths = (spec.path, spec.head_target.path) if spec.head_target else (spec.path,)
    cache_key = compute_digest(*paths, requested.settings, requested.hardware)
    return CacheEntry(get_cache_directory() / COMPILED_DIRECTORY / cache_key)


def _read_cached_manifests(spec: ModelSpec) -> Iterator[Manifest]:
    """Yield the manifest of each complete cache entry for the model and backend of `spec`."""
    model_path = resolve_model_path(Path(spec.path))
    for entry in list_entries():
        if entry.source_path != model_path:
            continue
        manifest = read_manifest_if_complete(entry.build_directory)
        settings = manifest.settings if manifest else {}
        if manifest and settings["backend"] == spec.backend and ("head" in settings) == bool(spec.head_target):
            yield manifest


def _is_in_compiled_directory(spec: ModelSpec) -> bool:
    """Return whether the checkpoint has a manifest for `spec`. That in the directory of an MTP head is the target's."""
    is_mtp_head = spec.head_target and spec.head_target.path == spec.path
    return not is_mtp_head and spec.checkpoint.has_file(MANIFEST_FILE)


def _needs_artifacts(spec: ModelSpec) -> bool:
    return BACKENDS[spec.backend].build_artifacts is not None


def _has_valid_artifacts(spec: ModelSpec) -> bool:
    if not _needs_artifacts(spec) or _has_valid_bundled_artifacts(spec):
        return True
    requested = _make_cache_manifest(spec)
    return _is_valid_build(_get_cache_entry(spec, requested).build_directory, requested)


def _has_valid_bundled_artifacts(spec: ModelSpec) -> bool:
    """Return whether the checkpoint of `spec` is in a compiled directory whose artifacts match `spec`."""
    if not _is_in_compiled_directory(spec):
        return False
    return _is_valid_build(spec.checkpoint.directory, _make_portable_manifest(spec))


def _is_valid_build(directory: Path, requested: Manifest) -> bool:
    manifest = read_manifest_if_complete(directory)
    if manifest is None or manifest.describe_differences(requested):
        return False
    return manifest.verify_checksums(directory)


def _is_damaged(directory: Path) -> bool:
    manifest = read_manifest_if_complete(directory)
    if manifest is None:
        return (directory / MANIFEST_FILE).exists()
    return not manifest.verify_checksums(directory)


def _build_cache_entry(
    spec: ModelSpec, entry: CacheEntry, manifest: Manifest, report_progress: ProgressCallback
) -> None:
    """Build `entry`, replacing its stale artifacts or the partial output of a killed process."""
    if spec.head_target:  # it reads a small part of the target's files, which may take minutes to hash
        for checkpoint in spec.list_checkpoints():
            verify_download_once(checkpoint, report_progress)
    else:
        verify_download(spec.checkpoint, report_progress)
    is_slow = spec.graph_config is not None
    is_unexpected = _is_in_compiled_directory(spec) or _is_damaged(entry.build_directory)
    if is_slow or is_unexpected:
        log.warning("Compiling %s, since %s.", spec.name, get_rebuild_reason(spec))
    _remove_orphaned_entries(current_entry=entry)
    shutil.rmtree(entry.directory, ignore_errors=True)
    entry.directory.mkdir()
    entry.source_link.symlink_to(spec.path)
    with _write_atomically(entry.build_directory, manifest, mode=0o700) as partial_directory:
        _build_artifacts(spec, partial_directory, report_progress)


def _remove_orphaned_entries(current_entry: CacheEntry) -> None:
    """Remove the entries whose model no longer exists, except `current_entry`."""
    for entry in list_entries():
        if entry != current_entry and not os.access(entry.source_link, os.F_OK):
            with suppress(ModelError):  # an entry that cannot be removed must not block another model
                entry.remove()


def _build_artifacts(spec: ModelSpec, parent_directory: Path, report_progress: ProgressCallback) -> None:
    entry_point = BACKENDS[spec.backend].build_artifacts
    assert entry_point
    artifacts_directory = parent_directory / ARTIFACTS_DIRECTORY
    artifacts_directory.mkdir()
    resolve_name(entry_point)(spec, artifacts_directory, report_progress)


@contextmanager
def _hold_lock(lock_path: Path, report_progress: ProgressCallback) -> Iterator[None]:
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_path)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock.acquire(blocking=False))
        except Timeout:
            report_progress("waiting for another process that compiles or loads it", 0.0)
            stack.enter_context(lock)
        yield


@contextmanager
def _write_atomically(directory: Path, manifest: Manifest, mode: int) -> Iterator[Path]:
    """Yield an empty directory. If the block succeeds, write `manifest` there and rename it to `directory`."""
    partial_directory = directory.with_name(f".{directory.name}{PARTIAL_SUFFIX}")
    old_directory = directory.with_name(f".{directory.name}.old")

    def remove_temporary_directories() -> None:
        shutil.rmtree(partial_directory, ignore_errors=True)
        shutil.rmtree(old_directory, ignore_errors=True)

    try:
        remove_temporary_directories()
        partial_directory.mkdir(mode)
        yield partial_directory
        write_manifest(partial_directory, manifest)
        if directory.exists():
            directory.rename(old_directory)
        partial_directory.rename(directory)
    finally:
        remove_temporary_directories()
