"""Plans with a draft head, and the commands that take one. No test here generates text."""

import shutil

import pytest

from specd import ModelError, SettingError
from specd.backends.artifacts.store import get_rebuild_reason
from specd.config.settings import ModelSettings
from specd.daemon.planning import cpu_policy
from specd.daemon.planning.plan import create_plan
from specd.daemon.reloader import _prepare_replacement
from specd.models.heads.config import STATE_CACHE_BYTES
from tests.cli.in_process import invoke_command, invoke_failing_command
from tests.support.heads import TARGET_LAYER_COUNT, make_head
from tests.support.hub import HUB_MODEL_ID, start_mock_hub
from tests.support.models import VOCAB_SIZE, edit_json, edit_tensors, make_model
from tests.support.nvidia_smi import Gpu, write_nvidia_smi


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("target"), num_hidden_layers=TARGET_LAYER_COUNT)


@pytest.fixture
def head(target, tmp_path):
    make_head(target, tmp_path / "head", "dflash")
    return tmp_path / "head"


@pytest.fixture
def mtp_target(get_family_model, tmp_path):
    make_head(get_family_model("qwen3_5_text"), tmp_path / "mtp", "mtp")
    return tmp_path / "mtp"


def make_plan(target, draft="auto", **settings):
    return create_plan(ModelSettings(str(target), str(draft), **{"backend": "cpu"} | settings))


def test_head_needs_no_tokenizer_and_taps_the_target(target, tmp_path):
    make_head(target, tmp_path, "eagle3")
    assert not (tmp_path / "tokenizer.json").exists()
    plan = make_plan(target, tmp_path)
    assert (plan.target.tapped_layers, plan.target.head_target) == ((2, 4, 5), None)
    assert (plan.draft.tapped_layers, plan.draft.head_target.path) == ((), str(target))
    assert (plan.draft.weights, plan.draft.vocabulary, plan.draft_tokenizer) == ("int8", plan.target.vocabulary, None)


def test_head_weights_and_state_cache_count_as_memory(target, head, monkeypatch):
    monkeypatch.setattr(cpu_policy, "NATIVE_OVERHEAD_BYTES", 0)
    estimate = make_plan(target).target_memory_estimate
    available_bytes = estimate.weight_bytes + 520 * estimate.kv_bytes_per_token
    monkeypatch.setattr(cpu_policy, "get_available_memory", lambda: available_bytes)
    max_context_without_head = make_plan(target).capacity.max_context
    with pytest.raises(ModelError, match="The models need"):
        make_plan(target, head)
    available_bytes += STATE_CACHE_BYTES
    assert make_plan(target, head).capacity.max_context < max_context_without_head


def test_mtp_layers_are_selected_automatically_or_by_name(mtp_target):
    plan = make_plan(mtp_target)
    assert plan.draft_reason == "--draft auto selected mtp. The target has MTP layers."
    assert plan.draft.path == plan.draft.head_target.path == str(mtp_target)
    assert plan.get_resolved_settings()["draft"] == "mtp"
    assert plan.target.tapped_layers
    assert not plan.fallback.target.tapped_layers
    assert make_plan(mtp_target, "mtp").draft == plan.draft
    assert make_plan(mtp_target, mtp_target).draft.head_target is None


def test_incomplete_mtp_layers_are_a_warning_unless_named(mtp_target):
    edit_tensors(mtp_target, lambda tensors: tensors.pop("mtp.norm.weight"))
    plan = make_plan(mtp_target).validate_models()
    assert (plan.draft, plan.target.tapped_layers) == (None, ())
    assert "mtp.norm.weight" in plan.warnings[-1]
    with pytest.raises(ModelError, match=r"mtp\.norm\.weight"):
        make_plan(mtp_target, "mtp").validate_models()


def test_mtp_is_rejected_for_target_without_such_layers(target):
    with pytest.raises(ModelError, match="has no MTP layers"):
        make_plan(target, "mtp")


def test_backend_without_hidden_states_is_rejected_by_name(target, head, mtp_target):
    for arguments in ((target, head), (mtp_target, "mtp")):
        with pytest.raises(SettingError, match="hidden states, which the torch backend does not return"):
            make_plan(*arguments, backend="torch")
    with pytest.raises(SettingError, match="The torch backend cannot run the draft head"):
        make_plan(target, head, draft_backend="torch")


@pytest.mark.parametrize(
    ("key", "head_value", "target_value"),
    [("hidden_size", 144, 72), ("num_target_layers", 36, TARGET_LAYER_COUNT), ("vocab_size", 999, VOCAB_SIZE)],
)
def test_head_of_another_target_is_rejected_before_its_download(
    target, head, tmp_path, monkeypatch, key, head_value, target_value
):
    edit_json(head / "config.json", **{key: head_value})
    with start_mock_hub(head, tmp_path / "downloads") as hub:
        hub.redirect_this_process(monkeypatch)
        message = invoke_failing_command("generate", "--target", target, "--draft", HUB_MODEL_ID, "fox")
    assert {str(head_value), str(target_value)} <= set(message.replace(",", " ").replace(".", " ").split())
    assert hub.fetched_files == {"config.json"}


@pytest.mark.parametrize("is_mtp", [False, True])
def test_dry_run_validates_head_of_target_that_is_not_downloaded(
    target, head, mtp_target, tmp_path, monkeypatch, is_mtp
):
    with start_mock_hub(mtp_target if is_mtp else target, tmp_path / "downloads") as hub:
        hub.redirect_this_process(monkeypatch)
        completed = invoke_command("serve", "--dry-run", "--target", HUB_MODEL_ID, "--draft", "mtp" if is_mtp else head)
    assert completed.returncode == 0, completed.stderr
    assert completed.stdout.count("A start would download") == 1
    assert "with the tapped layers" in completed.stdout
    assert "model.safetensors" not in hub.fetched_files


def test_reload_detects_a_changed_head(target, head):
    plan = make_plan(target, head)
    assert not _prepare_replacement(plan.requested_settings, plan)
    edit_json(head / "config.json", num_target_layers=TARGET_LAYER_COUNT)
    assert _prepare_replacement(plan.requested_settings, plan)


def test_compiled_head_is_valid_in_a_copy_of_its_directory(target, head, tmp_path):
    assert invoke_command("compile", "--target", target, "--draft", head, "--output", tmp_path / "a").returncode == 0
    plan = make_plan(shutil.move(tmp_path / "a", tmp_path / "b"))
    assert plan.draft.head_target.path == str(tmp_path / "b/target")
    assert get_rebuild_reason(plan.draft) is None


def test_compiled_directory_keeps_mtp_layers_in_its_target(mtp_target, tmp_path):
    completed = invoke_command("compile", "--target", mtp_target, "--output", tmp_path / "built")
    assert "--draft mtp" in completed.stderr
    assert not (tmp_path / "built/draft").exists()
    plan = make_plan(tmp_path / "built")
    assert (plan.settings.draft, plan.warnings) == ("mtp", [])


def test_head_runs_on_the_backend_of_its_target(target, head, mtp_target, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(write_nvidia_smi(tmp_path, [Gpu(free_mib=81_000)])))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for plan in (make_plan(target, head, backend="auto"), make_plan(mtp_target, backend="auto")):
        assert (plan.target.backend, plan.draft.backend, plan.draft.weights) == ("cuda", "cuda", "int8")
        assert plan.target.tapped_layers
    assert make_plan(target, head, draft_backend="auto").draft.backend == "cpu"
