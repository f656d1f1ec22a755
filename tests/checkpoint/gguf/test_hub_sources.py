"""Selecting, validating, downloading and reusing the GGUF models of a mock Hugging Face Hub."""

import secrets
import shutil

import pytest

from specd.checkpoint.gguf.header import read_header
from specd.checkpoint.integrity import verify_download
from specd.checkpoint.resolver import resolve_checkpoint
from specd.config.settings import ModelSettings
from specd.daemon.planning.plan import create_plan
from specd.errors import ModelError
from tests.support.hub import HUB_MODEL_ID, start_mock_hub
from tests.support.models import flip_bit

SHARDS = [f"Q8_0/tiny-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
OTHER_FILES = ["tiny-Q4_K.gguf", "tiny-q4_k_m.gguf", "tiny-UD-Q4_K_XL.gguf", "a-F16.gguf", "b-F16.gguf"]


@pytest.fixture
def hub(tmp_path, write_tiny_gguf, monkeypatch):
    """A repository with a split model and a projector. This process downloads from it."""
    directory = tmp_path / "repository"
    write_tiny_gguf(directory / "Q8_0/tiny-Q8_0.gguf", split_max_tensors=12)
    for file in ("mmproj-tiny-Q8_0.gguf", "config.json"):
        (directory / file).write_text("ignored")
    with start_mock_hub(directory, tmp_path / "downloads") as hub:
        hub.redirect_this_process(monkeypatch)
        yield hub


@pytest.fixture
def library_hub(hub, write_tiny_gguf):
    for file in OTHER_FILES:
        write_tiny_gguf(hub.directory / file)
    return hub


def download_model(suffix=""):
    source = resolve_checkpoint(HUB_MODEL_ID + suffix)
    source.download()
    return source.checkpoint


def stop_hub(hub):
    hub.shutdown()
    hub.socket.close()


@pytest.mark.parametrize(
    ("suffix", "expected_files"),
    [
        (":Q4_K", ["tiny-Q4_K.gguf"]),
        (":Q4_K_M@main", ["tiny-q4_k_m.gguf"]),
        ("@main:ud-q4_k_xl", ["tiny-UD-Q4_K_XL.gguf"]),
        (":b-F16.gguf", ["b-F16.gguf"]),
        (":q8_0", SHARDS),
    ],
)
def test_tag_downloads_only_its_files(library_hub, suffix, expected_files):
    download_model(suffix)
    assert library_hub.fetched_files == set(expected_files)


@pytest.mark.parametrize(
    ("suffix", "expected_error"),
    [
        ("", "several quantizations.* of: Q8_0, a-F16.gguf, b-F16.gguf, Q4_K, UD-Q4_K_XL, Q4_K_M.$"),
        (":Q4_K_XL", "no quantization Q4_K_XL.*UD-Q4_K_XL"),
        (":F16", "several F16 models.* of: a-F16.gguf, b-F16.gguf.$"),
    ],
)
def test_ambiguous_or_unknown_tag_lists_the_choices(library_hub, suffix, expected_error):
    with pytest.raises(ModelError, match=expected_error):
        resolve_checkpoint(HUB_MODEL_ID + suffix)


def test_only_model_needs_no_tag_and_is_verified_and_reused_offline(hub):
    path = download_model().path
    stop_hub(hub)
    for suffix in ("", ":Q8_0", f":Q8_0@{hub.commit}"):  # the tags find it as another program's download
        assert resolve_checkpoint(HUB_MODEL_ID + suffix).checkpoint.path == path
    assert create_plan(ModelSettings(target=str(path), backend="cpu")).model_id == f"{HUB_MODEL_ID}:Q8_0"

    checkpoint = resolve_checkpoint(HUB_MODEL_ID).checkpoint
    verify_download(checkpoint)
    flip_bit(path.parents[1] / SHARDS[1])
    with pytest.raises(ModelError, match=r"00002-of-00002\.gguf .* differs from what was published"):
        verify_download(checkpoint)


def test_download_stays_usable_after_another_tag_moves_the_revision(library_hub):
    old_path = download_model(":Q4_K").path
    library_hub.commit = secrets.token_hex(20)
    assert download_model(":Q4_K_M").directory != old_path.parent
    stop_hub(library_hub)
    assert resolve_checkpoint(f"{HUB_MODEL_ID}:Q4_K").checkpoint.path == old_path


def test_safetensors_are_used_unless_there_is_a_tag(hub, tiny_model):
    shutil.copytree(tiny_model, hub.directory, dirs_exist_ok=True)
    assert download_model().list_weight_files() == ["model.safetensors"]
    assert download_model(":Q8_0").path.name == "tiny-Q8_0-00001-of-00002.gguf"


def test_incomplete_model_is_rejected_without_a_download(hub):
    second_shard = hub.directory / SHARDS[1]
    second_shard.write_bytes(second_shard.read_bytes()[:-1000])
    with pytest.raises(ModelError, match=f"{second_shard.name} of {HUB_MODEL_ID} is truncated"):
        resolve_checkpoint(HUB_MODEL_ID)
    second_shard.unlink()
    with pytest.raises(ModelError, match=f"lacks its shard {SHARDS[1]}"):
        resolve_checkpoint(HUB_MODEL_ID)
    assert not hub.fetched_files


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_remote_header_equals_the_local_one(hub, monkeypatch, supports_ranges):
    monkeypatch.setattr("specd.checkpoint.gguf.file_parser.CHUNK_BYTES", 4096)
    hub.supports_ranges = supports_ranges
    source = resolve_checkpoint(HUB_MODEL_ID)
    assert read_header(source.checkpoint.path, source.open_file) == read_header(hub.directory / SHARDS[0])


def test_backend_validates_the_headers_without_a_download(hub):
    plan = create_plan(ModelSettings(target=HUB_MODEL_ID, backend="cpu"), dry_run=True)
    plan.validate_models()
    assert plan.downloads[0].download_bytes == sum((hub.directory / shard).stat().st_size for shard in SHARDS)
    assert not hub.fetched_files
