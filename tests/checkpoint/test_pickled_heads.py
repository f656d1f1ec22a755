"""Draft heads whose only weight file is one that torch.save wrote."""

import pickle
import shlex
import shutil
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from specd.backends.artifacts.manifest import read_manifest
from specd.backends.artifacts.store import get_rebuild_reason
from specd.checkpoint.files import PICKLE_FILE, SINGLE_FILE, Checkpoint
from specd.checkpoint.integrity import verify_download
from specd.checkpoint.pickled.archive import MAX_METADATA_BYTES
from specd.checkpoint.readers import open_tensors
from specd.checkpoint.resolver import resolve_checkpoint
from specd.config.settings import ModelSettings
from specd.daemon.planning.plan import create_plan
from specd.daemon.reloader import _prepare_replacement
from specd.errors import ModelError
from tests.cli.in_process import invoke_command, invoke_failing_command
from tests.support.heads import (
    TARGET_LAYER_COUNT,
    compute_head_logits,
    compute_tapped_states,
    load_head,
    load_tapped_target,
    make_head,
)
from tests.support.hub import HUB_MODEL_ID, start_mock_hub
from tests.support.models import make_model, make_random_tokens


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("target"), num_hidden_layers=TARGET_LAYER_COUNT)


@pytest.fixture(scope="module")
def safetensors_head(target, tmp_path_factory):
    directory = tmp_path_factory.mktemp("safetensors-head")
    make_head(target, directory, "eagle3, AngelSlim")
    return directory


@pytest.fixture
def head(safetensors_head, tmp_path):
    directory = tmp_path / "head"
    directory.mkdir()
    shutil.copy(safetensors_head / "config.json", directory)
    torch.save(load_file(safetensors_head / SINGLE_FILE), directory / PICKLE_FILE)
    return directory


@pytest.fixture
def hub(head, tmp_path, monkeypatch):
    with start_mock_hub(head, tmp_path / "downloads") as hub:
        hub.redirect_this_process(monkeypatch)
        yield hub


def open_head(directory):
    return open_tensors(Checkpoint("head", directory))


def make_plan(target, draft="auto"):
    return create_plan(ModelSettings(str(target), str(draft), backend="cpu"))


def edit_weights(head, edit):
    state_dict = torch.load(head / PICKLE_FILE, weights_only=True)
    edit(state_dict)
    torch.save(state_dict, head / PICKLE_FILE)


def rewrite_archive(path, entry_name="", edit=bytes, compression=zipfile.ZIP_STORED):
    """Replace the content of the entry `entry_name` with `edit(content)`."""
    with zipfile.ZipFile(path) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in contents.items():
            archive.writestr(name, edit(content) if name.endswith(f"/{entry_name}") else content)


def test_logits_equal_those_of_the_safetensors_copy(target, safetensors_head, head):
    token_ids = make_random_tokens(30)
    with closing(load_tapped_target(head, target)) as target_backend:
        states = compute_tapped_states(target_backend, token_ids)
    with closing(load_head(head, target)) as actual, closing(load_head(safetensors_head, target)) as expected:
        np.testing.assert_array_equal(
            compute_head_logits(actual, states, token_ids, 20), compute_head_logits(expected, states, token_ids, 20)
        )


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int32, torch.int64])
def test_views_of_a_shared_storage_keep_their_values(head, dtype, protocol):
    matrix = torch.arange(48).reshape(6, 8).to(dtype)
    state_dict = torch.nn.Linear(2, 3).state_dict(keep_vars=True)  # has parameters, and module versions
    state_dict.update(whole=matrix, rows=matrix[2:5], transposed=matrix.T, strided=matrix[1::2, 3::2])
    expected_tensors = dict(state_dict)
    state_dict.update(t2d=torch.tensor([True, False]), scalar=torch.tensor(1.0), empty=torch.zeros(0, 3))
    torch.save(state_dict, head / PICKLE_FILE, pickle_protocol=protocol)
    reader = open_head(head)
    assert list(reader) == list(state_dict)
    for name, expected in expected_tensors.items():
        values = reader.get(name, *expected.shape, allows_integers=True).read_slice(slice(1, None))
        assert values.tolist() == expected[1:].tolist()


@pytest.mark.parametrize("protocol", [2, 4])
def test_other_global_is_rejected_without_being_called(head, protocol):
    marker_path = head / "marker"

    class MarkerWriter:
        def __reduce__(self):
            return shutil.copyfile, (str(head / "config.json"), str(marker_path))

    torch.save({"d2t": MarkerWriter()}, head / PICKLE_FILE, pickle_protocol=protocol)
    with pytest.raises(ModelError, match=r"names 'shutil\.copyfile'"):
        open_head(head)
    assert not marker_path.exists()
    torch.load(head / PICKLE_FILE, weights_only=False)
    assert marker_path.exists()


def edit_pickle(old, new):
    return lambda path: rewrite_archive(path, "data.pkl", lambda content: content.replace(old, new))


def replace_pickle(content):
    return lambda path: rewrite_archive(path, "data.pkl", lambda _: content)


# Each edits a file whose one tensor has the offset 5, the shape (7,) and the strides (3,) in 24 elements.
DEFECTS = {
    "Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "truncated or damaged .File is not a zip": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "truncated or damaged .it is shorter": lambda path: path.write_bytes(b""),
    "'data.pkl' has an invalid offset": lambda path: path.write_bytes(bytes(4) + path.read_bytes()[4:]),
    "not little-endian": lambda path: rewrite_archive(path, "byteorder", lambda _: b"big"),
    "has 92 bytes, not 96": lambda path: rewrite_archive(path, "data/0", lambda content: content[4:]),
    "lacks the entry 'data/9'": edit_pickle(b"\x00\x00\x000", b"\x00\x00\x009"),
    "offset 6, .* exceed its storage of 24": edit_pickle(b"K\x05", b"K\x06"),
    r"shape \(8,\) .* exceed": edit_pickle(b"K\x07", b"K\x08"),
    r"strides \(4,\), which exceed": edit_pickle(b"K\x03", b"K\x04"),
    "not a plain tensor .* >= 0": edit_pickle(b"K\x03", b"J\xff\xff\xff\xff"),
    "number of strides": edit_pickle(b"K\x03\x85", b")"),
    r"strides \(0,\), which exceed": lambda path: torch.save({"a": torch.ones(1).expand(1 << 40)}, path),
    "names 'torch.DoubleStorage'": lambda path: torch.save({"a": torch.ones(2).double()}, path),
    "'negated' is not a plain tensor": lambda path: torch.save({"negated": torch.ones(2)._neg_view()}, path),
    "'model' is not a plain tensor": lambda path: torch.save({"model": {"a": torch.ones(2)}}, path),
    "not a state dict": lambda path: torch.save(torch.ones(2), path),
    "the limit is": replace_pickle(bytes(MAX_METADATA_BYTES + 1)),
    "opcode EMPTY_LIST": replace_pickle(pickle.dumps([])),
    "key that is not a string": replace_pickle(pickle.dumps({(1,): 2})),
    "expected 2147483647 bytes": replace_pickle(b"X\xff\xff\xff\x7f."),
    "malformed": replace_pickle(b"R."),
}


@pytest.mark.parametrize("expected_error", DEFECTS)
def test_defective_file_is_rejected_by_name(head, expected_error):
    torch.save({"a": torch.ones(24)[5::3]}, head / PICKLE_FILE)
    DEFECTS[expected_error](head / PICKLE_FILE)
    with pytest.raises(ModelError, match=expected_error):
        open_head(head)


@pytest.mark.parametrize("expected_error", ["legacy format", "compressed entry"])
def test_unsupported_container_is_rejected_with_a_command_that_converts_it(head, monkeypatch, expected_error):
    is_zip = expected_error == "compressed entry"
    torch.save({"d2t": torch.arange(3)}, head / PICKLE_FILE, _use_new_zipfile_serialization=is_zip)
    if is_zip:
        rewrite_archive(head / PICKLE_FILE, compression=zipfile.ZIP_DEFLATED)
    with pytest.raises(ModelError, match=expected_error) as error:
        open_head(head)
    monkeypatch.chdir(head)
    exec(shlex.split(str(error.value).partition("python -c")[2])[0])
    assert list(open_head(head)) == ["d2t"]


def test_complete_model_needs_safetensors_as_a_draft_too(target, head):
    shutil.copy(target / "config.json", head)
    with pytest.raises(ModelError, match="only pickled weights"):
        resolve_checkpoint(str(head), "draft")


def test_dry_run_validates_tensors_without_downloading_them(target, head, hub):
    arguments = ("serve", "--dry-run", "--target", target, "--draft", HUB_MODEL_ID)
    completed = invoke_command(*arguments)
    assert completed.returncode == 0, completed.stderr
    assert "A start would download" in completed.stdout
    edit_weights(head, lambda state_dict: state_dict.pop("fc.weight"))
    assert "lack the tensor fc.weight" in invoke_failing_command(*arguments)
    (head / PICKLE_FILE).write_bytes((head / PICKLE_FILE).read_bytes()[:-100])
    assert f"{PICKLE_FILE} of {HUB_MODEL_ID} is truncated" in invoke_failing_command(*arguments)
    assert hub.fetched_files == {"config.json"}


def test_download_is_reused_and_verified(target, hub):
    checkpoint = make_plan(target, HUB_MODEL_ID).download_models().draft.checkpoint
    assert hub.fetched_files == {"config.json", PICKLE_FILE}
    hub.commit = "0" * 40  # a request would resolve to another snapshot
    assert resolve_checkpoint(HUB_MODEL_ID, "draft").checkpoint.path == checkpoint.path
    verify_download(checkpoint)
    edit_weights(checkpoint.directory, lambda state_dict: state_dict["fc.weight"].neg_())
    with pytest.raises(ModelError, match="differs from what was published"):
        verify_download(checkpoint)


def test_head_with_both_files_uses_only_safetensors(safetensors_head, head, hub):
    shutil.copy(safetensors_head / SINGLE_FILE, head)
    snapshot_directory = resolve_checkpoint(HUB_MODEL_ID, "draft").checkpoint.directory
    (snapshot_directory / PICKLE_FILE).write_text("downloaded by another program")
    resolve_checkpoint(HUB_MODEL_ID, "draft").download()
    assert hub.fetched_files == {"config.json", SINGLE_FILE}
    assert "fc.weight" in open_head(snapshot_directory)


def test_changed_weights_cause_a_reload_and_a_rebuild(target, head):
    plan = make_plan(target, head)
    load_head(head, target, weights=plan.draft.weights).close()
    assert not _prepare_replacement(plan.requested_settings, plan)
    assert get_rebuild_reason(plan.draft) is None
    edit_weights(head, lambda state_dict: state_dict["fc.weight"].neg_())
    assert _prepare_replacement(plan.requested_settings, plan)
    assert "other weights" in get_rebuild_reason(plan.draft)


def test_compiled_head_is_valid_until_its_weights_change(target, head, tmp_path):
    assert invoke_command("compile", "--target", target, "--draft", head, "--output", tmp_path / "a").returncode == 0
    spec = make_plan(shutil.move(tmp_path / "a", tmp_path / "b")).draft
    assert PICKLE_FILE in read_manifest(Path(spec.path)).file_sizes
    assert get_rebuild_reason(spec) is None
    edit_weights(Path(spec.path), lambda state_dict: state_dict["fc.weight"].neg_())
    assert "other weights" in get_rebuild_reason(spec)
