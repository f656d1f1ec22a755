"""The manifest, which records what a model's artifacts were built for.

Users keep compiled directories, so a change to its keys or values needs a migration. It goes through the json module,
because msgspec's own codec rejects the lone surrogates that a file name may contain.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from specd.backends.protocol import ModelSpec
from specd.checkpoint.files import MANIFEST_FILE, PICKLE_FILE
from specd.checkpoint.gguf.file_names import GGUF_SUFFIX
from specd.errors import ModelError
from specd.utils.formatting import get_first_line
from specd.utils.hashing import compute_digest, compute_file_checksum

MANIFEST_FORMAT = 1
ARTIFACTS_DIRECTORY = "specd-artifacts"  # beside MANIFEST_FILE
SETTING_LABELS = {"degree": "a core count of"}  # for the stored keys that are not the name of a setting
RECOMPILE_HINT = "Copy it again, or run specd compile again."

StructT = TypeVar("StructT", bound=msgspec.Struct)


class Platform(msgspec.Struct, frozen=True):
    """The hardware and software that artifacts are valid for. The keys are stored, and appear in messages."""

    hardware: dict[str, Any]
    software: dict[str, Any]


class Manifest(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The content of MANIFEST_FILE. File names are relative to its directory."""

    format_version: int = msgspec.field(default=MANIFEST_FORMAT, name="format")
    settings: dict[str, Any]  # the result of `get_build_settings`
    hardware: dict[str, Any]
    software: dict[str, Any]
    checkpoint_digest: str = msgspec.field(name="model")
    # The weight files and the artifacts.
    file_sizes: dict[str, int] = msgspec.field(default_factory=dict, name="files")
    # The checkpoint's other files, which the user may edit.
    small_file_digests: dict[str, str] = msgspec.field(default_factory=dict, name="copied")
    artifact_checksums: dict[str, str] = msgspec.field(default_factory=dict, name="checksums")

    def __post_init__(self) -> None:
        if "backend" not in self.settings:
            raise ValueError("settings has no backend")

    def verify_checksums(self, directory: Path) -> bool:
        """Return whether the artifacts in `directory` are undamaged. A corrupt weight gives wrong text silently."""
        checksums = self.artifact_checksums.items()
        return all(compute_file_checksum(directory / file) == expected for file, expected in checksums)

    def describe_differences(self, requested: "Manifest") -> list[str]:
        """Return a phrase for each difference from `requested`, to follow "it was built for"."""
        differences = describe_setting_differences(self.settings, requested.settings)
        differences += _describe_differences(self.hardware | self.software, requested.hardware | requested.software)
        if self.checkpoint_digest != requested.checkpoint_digest:
            differences.append("other weights or another config.json")
        return differences


class _ManifestVersion(msgspec.Struct):
    """The one key that a manifest of any format has."""

    format: int


class _ManifestFileLists(msgspec.Struct):
    """The keys of a manifest that list the files which specd wrote."""

    files: dict[str, Any]
    copied: dict[str, Any]


def get_build_settings(spec: ModelSpec) -> dict[str, Any]:
    """Return the settings that the artifacts of `spec` depend on. Their order is part of the cache key."""
    settings: dict[str, Any] = {"backend": spec.backend, "weights": spec.weights}
    if spec.head_target:
        settings["head"] = True
    graph_config = spec.graph_config
    if graph_config:
        settings |= {
            "degree": graph_config.tensor_parallel_size,
            "max_context": spec.max_context,
            "max_sequences": spec.slot_count,
            "max_draft_tokens": graph_config.max_draft_tokens,
            "greedy_only": graph_config.greedy_only,
            "context_buckets": list(graph_config.context_buckets),
            "token_buckets": list(graph_config.token_buckets),
        }
    return settings


def describe_setting_differences(built: Mapping[str, Any], requested: Mapping[str, Any]) -> list[str]:
    """Return a phrase such as "weights int8, not bf16" for each setting in `requested` that differs in `built`."""
    if built.get("backend") != requested["backend"]:  # any other difference follows from this one
        requested = {"backend": requested["backend"]}
    return _describe_differences(built, requested)


def read_manifest(directory: Path) -> Manifest | None:
    """Return the manifest of `directory`, or None if the directory has neither a manifest nor artifacts.

    Raise ModelError if the manifest is missing or invalid, or if a file that it lists is missing or has another size.
    """
    path = directory / MANIFEST_FILE
    incomplete_prefix = f"The compiled model {directory} is incomplete"
    if not path.exists():
        if (directory / ARTIFACTS_DIRECTORY).exists():
            raise ModelError(f"{incomplete_prefix}: it has no {MANIFEST_FILE}. {RECOMPILE_HINT}")
        return None
    try:
        content = _read_json(path)
        version = _convert_json(content, _ManifestVersion).format
        if version != MANIFEST_FORMAT:
            raise ModelError(
                f"{path} is in format {version}, and this specd reads format {MANIFEST_FORMAT}. Upgrade specd."
            )
        manifest = _convert_json(content, Manifest)
    except ValueError as error:
        raise ModelError(f"{path} is damaged ({get_first_line(error)}). {RECOMPILE_HINT}") from error
    for file, size in manifest.file_sizes.items():
        if not (directory / file).is_file() or (directory / file).stat().st_size != size:
            raise ModelError(f"{incomplete_prefix}: {file} is missing or truncated. {RECOMPILE_HINT}")
    return manifest


def read_manifest_if_complete(directory: Path) -> Manifest | None:
    """Return the result of `read_manifest`, or None if it fails."""
    try:
        return read_manifest(directory)
    except (ModelError, OSError):
        return None


def write_manifest(directory: Path, manifest: Manifest) -> None:
    """Flush the files in `directory` to disk, then write `manifest` with their sizes and checksums."""
    file_sizes = {}
    small_file_digests = {}
    artifact_checksums = {}
    for path in sorted(path for path in directory.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            os.fsync(file.fileno())
        name = str(path.relative_to(directory))
        is_artifact = path.is_relative_to(directory / ARTIFACTS_DIRECTORY)
        if is_artifact:
            artifact_checksums[name] = compute_file_checksum(path)
        if is_artifact or name == PICKLE_FILE or path.suffix in (".safetensors", GGUF_SUFFIX):
            file_sizes[name] = path.stat().st_size
        else:
            small_file_digests[name] = compute_digest(path.read_bytes())
    manifest = msgspec.structs.replace(
        manifest, file_sizes=file_sizes, small_file_digests=small_file_digests, artifact_checksums=artifact_checksums
    )
    (directory / MANIFEST_FILE).write_text(json.dumps(msgspec.to_builtins(manifest), indent=2))


def list_user_files(directory: Path) -> list[str]:
    """Return the relative names of the files that the user added to the compiled `directory`, or edited there.

    Raise OSError or ValueError if it has no readable manifest.
    """
    file_lists = _convert_json(_read_json(directory / MANIFEST_FILE), _ManifestFileLists)
    user_files = []
    for path in sorted(directory.rglob("*")):
        name = str(path.relative_to(directory))
        if path.is_dir() and not path.is_symlink():
            continue
        if name == MANIFEST_FILE or name in file_lists.files or path.is_relative_to(directory / ARTIFACTS_DIRECTORY):
            continue
        if name not in file_lists.copied or file_lists.copied[name] != compute_digest(path.read_bytes()):
            user_files.append(name)
    return user_files


def _describe_differences(built: Mapping[str, Any], requested: Mapping[str, Any]) -> list[str]:
    return [
        f"{SETTING_LABELS.get(key, key)} {built.get(key)}, not {requested_value}"
        for key, requested_value in requested.items()
        if built.get(key) != requested_value
    ]


def _read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8-sig"))


def _convert_json(content: Any, struct_type: type[StructT]) -> StructT:
    """Return the parsed JSON `content` as a `struct_type`. Raise ValueError if its structure does not match."""
    try:
        return msgspec.convert(content, struct_type)
    except msgspec.ValidationError as error:  # not a ValueError in every version of msgspec
        raise ValueError(str(error)) from error
