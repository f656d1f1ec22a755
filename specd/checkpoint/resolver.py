"""Resolves a model name to a local directory, a GGUF file, or a Hugging Face Hub snapshot.

Resolving downloads only the small files, so that a model can be validated before its weights are downloaded.
"""

import json
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub

from specd.checkpoint.files import (
    MANIFEST_FILE,
    PARTIAL_SUFFIX,
    SHARD_INDEX,
    SINGLE_FILE,
    SMALL_FILES,
    Checkpoint,
    resolve_model_path,
)
from specd.checkpoint.gguf import resolver as gguf_resolver
from specd.checkpoint.gguf.file_names import GGUF_SUFFIX, has_only_gguf_weights
from specd.checkpoint.hub_access import access_hub
from specd.checkpoint.hub_reference import LISTINGS_DIRECTORY, HubReference
from specd.checkpoint.layout import validate_complete_model, validate_has_config, validate_not_draft_head
from specd.checkpoint.source import CheckpointSource
from specd.errors import ModelError
from specd.utils.files import expand_user
from specd.utils.system import get_cache_directory, translate_write_errors

HUB_TIMEOUT_SECONDS = 30


def resolve_checkpoint(name: str, role: str = "target") -> CheckpointSource:
    """Return the source of the model `name`: a directory, a GGUF file, or ORG/REPO with optional :TAG and @REVISION."""
    source = _locate_checkpoint(name, role)
    if role == "target":
        validate_not_draft_head(source.checkpoint)
    return source


def _locate_checkpoint(name: str, role: str) -> CheckpointSource:
    directory = find_local_directory(name, role)
    if directory:
        return _open_local_directory(name, directory)
    path = expand_user(name)
    if path.is_file():
        return gguf_resolver.open_gguf_file(name, resolve_model_path(path))
    reference = HubReference.parse(name)
    # A repository's name may end with the suffix too.
    if reference.repository.endswith(GGUF_SUFFIX) and (name.startswith(("/", ".", "~")) or path.parent.is_dir()):
        raise ModelError(f"The model file {name} does not exist.")
    return _resolve_hub_checkpoint(reference)


def find_local_directory(name: str, role: str) -> Path | None:
    """Return the real path of the checkpoint that `name` provides for `role`, or None if `name` is not a directory.

    `specd compile --output` writes a subdirectory for each role. The target's can be the draft of a larger model.
    """
    path = expand_user(name)
    if not name or not path.is_dir():
        return None
    directory = path.resolve()
    if (directory / "config.json").exists():
        return directory
    for compiled_role in (role, "target"):
        subdirectory = directory / compiled_role
        if (subdirectory / "config.json").exists() or (subdirectory / MANIFEST_FILE).exists():
            return subdirectory
        if (directory / f".{compiled_role}{PARTIAL_SUFFIX}").exists():
            raise ModelError(
                f"The {compiled_role} in {directory} is only partially compiled. Wait, or run specd compile again."
            )
    return directory


def _open_local_directory(name: str, directory: Path) -> CheckpointSource:
    files = [path.name for path in directory.iterdir() if path.is_file()]
    if has_only_gguf_weights(files):
        return gguf_resolver.open_gguf_directory(name, directory, files)
    return _open_safetensors_checkpoint(Checkpoint(name, directory))


def _open_safetensors_checkpoint(checkpoint: Checkpoint) -> CheckpointSource:
    files = [path.name for path in checkpoint.directory.iterdir() if path.is_file()]
    validate_has_config(checkpoint.name, files)
    validate_complete_model(checkpoint, files)
    return CheckpointSource(checkpoint)


def _resolve_hub_checkpoint(reference: HubReference) -> CheckpointSource:
    """Resolve a Hugging Face id. A fully cached model needs no network, and so stays at the downloaded revision."""
    name = reference.name
    if hub.constants.HF_HUB_CACHE.startswith("~"):
        raise ModelError(f"There is no home directory to download {name} to. Set HOME, or HF_HOME and XDG_CACHE_HOME.")
    snapshot_directory = reference.find_cached_snapshot()
    if snapshot_directory and not reference.tag and _is_fully_cached(Checkpoint(name, snapshot_directory)):
        return CheckpointSource(Checkpoint(name, snapshot_directory))
    if gguf_path := gguf_resolver.find_recorded_model(reference):
        return gguf_resolver.open_gguf_file(name, gguf_path)
    with access_hub(name):
        return _fetch_hub_checkpoint(reference, snapshot_directory)


def _fetch_hub_checkpoint(reference: HubReference, snapshot_directory: Path | None) -> CheckpointSource:
    """Download the small files, or fall back to `snapshot_directory` if the Hub does not respond with the model."""
    name, repository, revision = reference.name, reference.repository, reference.revision
    try:
        model_info = hub.model_info(repository, revision=revision, timeout=HUB_TIMEOUT_SECONDS)
    except Exception:
        if snapshot_directory:  # another program may have downloaded it, and so left no listing
            with suppress(ModelError):
                if reference.tag:
                    return gguf_resolver.open_cached_gguf_model(reference, snapshot_directory)
                return _open_safetensors_checkpoint(Checkpoint(name, snapshot_directory))
        raise
    files = [sibling.rfilename for sibling in model_info.siblings or ()]
    if reference.tag or has_only_gguf_weights(files):
        return gguf_resolver.fetch_gguf_model(reference, str(model_info.sha), files)
    checkpoint = _download_small_files(name, repository, revision, files)
    return CheckpointSource(checkpoint, repository).fetch_missing_file_sizes()


def _download_small_files(name: str, repository: str, revision: str | None, files: list[str]) -> Checkpoint:
    """Download the small files among the repository's `files`, validate its layout, and return the snapshot."""
    validate_has_config(name, files)
    # Fetching the config by the revision's name records which commit that is. The rest come from that same commit.
    config_path = hub.hf_hub_download(repository, "config.json", revision=revision)
    checkpoint = Checkpoint(name, Path(config_path).parent, published_files=frozenset(files))
    small_files = [file for file in SMALL_FILES if file in files]
    if SINGLE_FILE not in files and SHARD_INDEX in files:
        small_files.append(SHARD_INDEX)
    for file in small_files:
        hub.hf_hub_download(repository, file, revision=checkpoint.directory.name)
    validate_complete_model(checkpoint, files)
    with translate_write_errors(get_cache_directory()):
        listing_path = _get_listing_path(checkpoint)
        listing_path.parent.mkdir(parents=True, exist_ok=True)
        listing_path.write_text(json.dumps([*small_files, *checkpoint.list_weight_files()]))
    return checkpoint


def _get_listing_path(checkpoint: Checkpoint) -> Path:
    """Return the path of the list of the snapshot's required files.

    Without that list, a file that was never downloaded would look like one that the repository does not have.
    """
    return get_cache_directory() / LISTINGS_DIRECTORY / f"{checkpoint.directory.name}.json"


def _is_fully_cached(checkpoint: Checkpoint) -> bool:
    try:
        listed_files = json.loads(_get_listing_path(checkpoint).read_text())
        return all(map(checkpoint.has_file, [*listed_files, *checkpoint.list_weight_files()]))
    except (OSError, ValueError, TypeError):
        return False
