"""`specd compile` and the directories that it writes, on the cpu backend."""

import json
import shutil

import pytest

from specd.backends.loader import get_compile_reason
from specd.checkpoint.files import MANIFEST_FILE
from specd.config.settings import ModelSettings
from specd.daemon.planning.plan import create_plan
from tests.cli.in_process import invoke_failing_command
from tests.support.command import CommandProcess, generate_json, get_error_line, run_command, run_generate
from tests.support.models import AUTO_WEIGHTS, edit_json, edit_tensors, get_packed_weight_mtimes

REQUEST_ARGUMENTS = ["--raw", "--max-tokens", 8, "the fox"]
PACKED_WEIGHTS_FILE = "specd-artifacts/weights.bin"


@pytest.fixture(scope="module")
def compiled_pair(tiny_model, unrelated_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("compiled") / "new" / "my pair"
    models = ["--target", tiny_model, "--weights", "int8", "--draft", unrelated_model]
    completed = run_command("compile", *models, "--output", directory)
    assert completed.returncode == 0
    assert f"--target '{directory}' --draft '{directory}'" in completed.stderr
    return directory


@pytest.fixture
def pair_copy(compiled_pair, tmp_path):
    return shutil.copytree(compiled_pair, tmp_path / "copy")


@pytest.fixture(scope="module")
def expected_token_ids(tiny_model):
    """The output of the compiled target's source checkpoint."""
    return generate_json("--target", tiny_model, "--weights", "int8", *REQUEST_ARGUMENTS)["token_ids"]


def get_target_compile_reason(target, **settings):
    return get_compile_reason(create_plan(ModelSettings(target=str(target), **settings)).target)


def test_dry_run_reports_compile_reason_and_concurrent_compiles_build_once(model_copy):
    def get_dry_run_output():
        return run_command("compile", "--dry-run", "--target", model_copy).stdout

    initial_mtimes = get_packed_weight_mtimes(model_copy)
    assert "would compile, since it is not in the cache" in get_dry_run_output()
    assert get_packed_weight_mtimes(model_copy) == initial_mtimes

    commands = [CommandProcess("compile", "--target", model_copy) for _ in range(2)]
    assert [command.finish().returncode for command in commands] == [0, 0]
    mtimes = get_packed_weight_mtimes(model_copy)
    assert len(mtimes.keys() - initial_mtimes.keys()) == 1
    assert "would not compile" in get_dry_run_output()
    assert f"built for weights {AUTO_WEIGHTS}, not int8" in get_target_compile_reason(model_copy, weights="int8")

    assert generate_json("--target", model_copy, *REQUEST_ARGUMENTS)["token_ids"]
    assert get_packed_weight_mtimes(model_copy) == mtimes


def test_copied_directory_serves_as_target_and_draft_with_stored_settings(pair_copy, expected_token_ids):
    result = generate_json("--target", pair_copy, "--draft", pair_copy, *REQUEST_ARGUMENTS)
    assert result["token_ids"] == expected_token_ids
    assert not get_packed_weight_mtimes(pair_copy)


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        (["--weights", "bf16"], "compiled for weights int8, not bf16"),
        (["--backend", "torch", "--weights", "bf16"], "compiled for backend cpu, not torch"),
    ],
)
def test_directory_compiled_for_other_settings_is_rejected(compiled_pair, flags, expected_error):
    assert expected_error in invoke_failing_command("generate", "--target", compiled_pair, *flags, *REQUEST_ARGUMENTS)


DAMAGE_BY_EXPECTED_ERROR = {
    "weights.bin is missing or truncated": lambda directory: (directory / PACKED_WEIGHTS_FILE).write_text("short"),
    f"has no {MANIFEST_FILE}": lambda directory: (directory / MANIFEST_FILE).unlink(),
    "is damaged": lambda directory: (directory / MANIFEST_FILE).write_text("{"),
    "is in format 2": lambda directory: edit_json(directory / MANIFEST_FILE, format=2),
    "only partially compiled": lambda directory: directory.rename(directory.with_name(".target.partial")),
}


@pytest.mark.parametrize("expected_error", DAMAGE_BY_EXPECTED_ERROR)
def test_incomplete_or_unreadable_directory_is_rejected(pair_copy, expected_error):
    DAMAGE_BY_EXPECTED_ERROR[expected_error](pair_copy / "target")
    assert expected_error in invoke_failing_command("generate", "--target", pair_copy, *REQUEST_ARGUMENTS)


def test_directory_from_other_version_is_rebuilt_from_its_checkpoint(pair_copy, expected_token_ids):
    """The manifest is in format 1, as users have it."""
    manifest_path = pair_copy / "target" / MANIFEST_FILE
    size = (pair_copy / "target" / PACKED_WEIGHTS_FILE).write_bytes(b"weights in an obsolete layout")
    manifest = {
        "format": 1,
        "settings": {"backend": "cpu", "weights": "int8"},
        "hardware": {"the instruction set": "neon"},
        "software": {"the weight layout": "0123"},
        "model": json.loads(manifest_path.read_text())["model"],
        "files": {PACKED_WEIGHTS_FILE: size},
    }
    manifest_path.write_text(json.dumps(manifest))

    completed = run_generate("--json", "--target", pair_copy, *REQUEST_ARGUMENTS)

    assert "its directory was built for the instruction set neon, not" in completed.stderr
    assert json.loads(completed.stdout)["token_ids"] == expected_token_ids


def test_artifacts_are_stale_after_one_tensor_changes(pair_copy):
    edit_tensors(pair_copy / "target", lambda tensors: tensors["model.layers.1.self_attn.q_proj.weight"].zero_())
    assert "built for other weights" in get_target_compile_reason(pair_copy)


def test_damaged_artifacts_are_not_used(pair_copy, expected_token_ids):
    path = pair_copy / "target" / PACKED_WEIGHTS_FILE
    path.write_bytes(bytes(path.stat().st_size))

    completed = run_generate("--json", "--target", pair_copy, *REQUEST_ARGUMENTS)

    assert "the artifacts in its directory are damaged" in completed.stderr
    assert json.loads(completed.stdout)["token_ids"] == expected_token_ids


def test_directory_without_draft_is_rejected_as_its_own_draft(pair_copy):
    shutil.rmtree(pair_copy / "draft")
    assert "and no draft" in get_error_line("--target", pair_copy, "--draft", pair_copy, *REQUEST_ARGUMENTS)


def test_compile_replaces_only_its_own_output(pair_copy, model_copy, unrelated_model, tmp_path):
    def get_compile_error(*arguments):
        return get_error_line(*arguments, name="compile")

    (tmp_path / "project/target").mkdir(parents=True)
    for output_directory in (model_copy, tmp_path / "project"):
        error_line = get_compile_error("--target", unrelated_model, "--output", output_directory)
        assert "specd did not compile it" in error_line

    (pair_copy / "draft/notes.txt").write_text("added by the user")
    error_line = get_compile_error("--target", model_copy, "--draft", unrelated_model, "--output", pair_copy)
    assert "notes.txt exists" in error_line

    edit_json(pair_copy / "target/tokenizer_config.json", edited=True)
    assert "tokenizer_config.json exists" in get_compile_error("--target", model_copy, "--output", pair_copy)

    assert run_command("compile", "--target", pair_copy, "--weights", "bf16", "--output", pair_copy).returncode == 0
    assert json.loads((pair_copy / "target" / MANIFEST_FILE).read_text())["settings"]["weights"] == "bf16"
