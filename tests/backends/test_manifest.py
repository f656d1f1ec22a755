"""Manifests round-trip in format 1, and an invalid one is a ModelError."""

import json
import os

import pytest

from specd import ModelError
from specd.backends.artifacts.manifest import Manifest, list_user_files, read_manifest, write_manifest
from specd.checkpoint.files import MANIFEST_FILE
from tests.support.models import edit_json

NON_UTF8_NAME = os.fsdecode(b"caf\xe9.txt")


@pytest.fixture
def compiled_directory(tmp_path):
    (tmp_path / "specd-artifacts").mkdir()
    for name in ("specd-artifacts/weights.bin", "model.safetensors", NON_UTF8_NAME):
        (tmp_path / name).write_text("content")
    write_manifest(tmp_path, Manifest(settings={"backend": "cpu"}, hardware={}, software={}, checkpoint_digest="0123"))
    return tmp_path


def test_written_manifest_has_keys_of_format_1(compiled_directory):
    content = json.loads((compiled_directory / MANIFEST_FILE).read_text())

    assert list(content) == ["format", "settings", "hardware", "software", "model", "files", "copied", "checksums"]
    assert content["files"] == {"model.safetensors": 7, "specd-artifacts/weights.bin": 7}
    assert list(content["checksums"]) == ["specd-artifacts/weights.bin"]


def test_non_utf8_file_name_round_trips(compiled_directory):
    assert list(read_manifest(compiled_directory).small_file_digests) == [NON_UTF8_NAME]
    assert list_user_files(compiled_directory) == []


@pytest.mark.parametrize(
    "changes",
    [{"settings": {}}, {"hardware": []}, {"files": {"a": "7"}}, {"unknown": 1}, {NON_UTF8_NAME: 1}],
    ids=ascii,
)
def test_invalid_manifest_is_reported_as_damaged(compiled_directory, changes):
    edit_json(compiled_directory / MANIFEST_FILE, **changes)
    with pytest.raises(ModelError, match="is damaged"):
        read_manifest(compiled_directory)
