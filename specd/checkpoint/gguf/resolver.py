"""Resolves a GGUF model: in a file, a directory, a Hugging Face repository, or the download cache."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from huggingface_hub import constants

from specd.checkpoint.files import resolve_model_path
from specd.checkpoint.gguf.checkpoint import GgufCheckpoint
from specd.checkpoint.gguf.file_names import GGUF_SUFFIX, list_models, list_shards, select_model
from specd.checkpoint.hub_reference import LISTINGS_DIRECTORY, HubReference
from specd.checkpoint.source import CheckpointSource
from specd.errors import ModelError
from specd.utils.hashing import compute_digest
from specd.utils.system import get_cache_directory, translate_write_errors


def open_gguf_file(name: str, path: Path) -> CheckpointSource:
    """Return the model whose only or first file is `path`. Raise ModelError if it is incomplete or invalid."""
    checkpoint = GgufCheckpoint(name, path.parent, first_file=path.name)
    _validate_shards(name, path.name, checkpoint.list_stored_files())
    checkpoint.config  # noqa: B018  (validates the header, unless it has been read before)
    return CheckpointSource(checkpoint)


def open_gguf_directory(name: str, directory: Path, files: list[str]) -> CheckpointSource:
    models = list_models(files)
    if len(models) > 1:
        raise ModelError(f"{name} has several GGUF models. Name one of its files: {', '.join(models)}.")
    return open_gguf_file(name, resolve_model_path(directory / models[0]))


def fetch_gguf_model(reference: HubReference, commit: str, files: list[str]) -> CheckpointSource:
    """Return the model that `reference` selects among the repository's `files`. Only its header is downloaded."""
    file = select_model(reference.repository, filter(_is_inside_repository, files), reference.tag)
    _validate_shards(reference.name, file, files)
    path = reference.get_snapshot_directory(commit) / file
    checkpoint = GgufCheckpoint(reference.name, path.parent, first_file=path.name)
    source = CheckpointSource(checkpoint, reference.repository).fetch_missing_file_sizes()
    if source.missing_file_sizes:
        small_files = checkpoint.generate_files(source.open_file)
        source = replace(source, checkpoint=replace(checkpoint, small_files=small_files))
    _record_selection(reference, commit, file)
    return source


def find_recorded_model(reference: HubReference) -> Path | None:
    """Return the file that `reference` selected before, if all its shards are downloaded.

    A download of another quantization may have moved the revision since, to a commit whose snapshot lacks the file.
    """
    with suppress(OSError, ValueError, TypeError):
        commit, file = json.loads(_get_record_path(reference).read_text())
        for directory in filter(None, [reference.find_cached_snapshot(), reference.get_snapshot_directory(commit)]):
            if all((directory / shard).is_file() for shard in list_shards(file)):
                return Path(directory, file)
    return None


def open_cached_gguf_model(reference: HubReference, snapshot_directory: Path) -> CheckpointSource:
    """Return the model that `reference` selects among the files that any program has downloaded."""
    paths = filter(Path.is_file, snapshot_directory.rglob(f"*{GGUF_SUFFIX}"))
    files = [str(path.relative_to(snapshot_directory)) for path in paths]
    file = select_model(reference.repository, files, reference.tag)
    return open_gguf_file(reference.name, snapshot_directory / file)


def _validate_shards(name: str, file: str, existing_files: Collection[str]) -> None:
    shards = list_shards(file)
    missing_shards = sorted(set(shards).difference(existing_files))
    if missing_shards:
        raise ModelError(f"{name} lacks its shard {missing_shards[0]}. All {len(shards)} must be in one directory.")


def _is_inside_repository(file: str) -> bool:
    return not file.startswith("/") and ".." not in file.split("/")


def _record_selection(reference: HubReference, commit: str, file: str) -> None:
    """Record what `reference` resolved to. huggingface_hub writes no ref for a download by commit."""
    if reference.revision != commit:
        with translate_write_errors(Path(constants.HF_HUB_CACHE), "HF_HOME"):
            _write_text(reference.ref_path, commit)
    with translate_write_errors(get_cache_directory()):
        _write_text(_get_record_path(reference), json.dumps([commit, file]))


def _write_text(path: Path, text: str) -> None:
    """Write `text` unless the file has it already, as the download cache may be read-only."""
    if not path.is_file() or path.read_bytes() != text.encode():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def _get_record_path(reference: HubReference) -> Path:
    key = compute_digest(str(reference.ref_path), (reference.tag or "").upper())
    return get_cache_directory() / LISTINGS_DIRECTORY / f"gguf-{key}.json"
