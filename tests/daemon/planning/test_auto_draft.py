"""`--draft auto` selects a draft, and falls back to n-gram lookup if that cannot be fetched, fitted or loaded."""

import json
import logging
import shutil
import socket
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

import specd
from specd.config.settings import ModelSettings
from specd.daemon.planning import cpu_policy, draft_download
from specd.daemon.planning.plan import create_plan
from specd.daemon.reloader import _prepare_replacement
from tests.cli.in_process import invoke_command
from tests.support.hub import HUB_MODEL_ID, start_mock_hub
from tests.support.known_drafts import register_known_draft
from tests.support.models import edit_json, edit_tensors

WEIGHTS_FILE = "model.safetensors"
SELECTED_LOOKUP = "--draft auto selected lookup."


@pytest.fixture
def hub(unrelated_model, tmp_path, monkeypatch):
    """A Hub that has the automatic draft. This process downloads from it."""
    register_known_draft(monkeypatch, HUB_MODEL_ID)
    with start_mock_hub(shutil.copytree(unrelated_model, tmp_path / "repository"), tmp_path / "downloads") as hub:
        hub.redirect_this_process(monkeypatch)
        yield hub


def make_plan(target, **settings):
    return create_plan(ModelSettings(target=str(target), backend="cpu", **settings))


def assert_fallback(plan, cause):
    assert (plan.settings.draft, plan.draft, plan.downloads) == ("lookup", None, [])
    assert plan.draft_placement
    assert plan.draft_reason.startswith(SELECTED_LOOKUP)
    assert cause in plan.draft_reason
    assert plan.draft_reason in plan.warnings


def test_unknown_family_gets_lookup_and_no_warning(tiny_model):
    plan = make_plan(tiny_model)
    assert plan.draft_reason == f"{SELECTED_LOOKUP} No draft model is known for the target's family."
    assert plan.warnings == []
    assert make_plan(tiny_model, draft_weights="int4").warnings == [
        "--draft-weights has no effect without a draft model."
    ]
    assert make_plan(tiny_model, draft="lookup").draft_reason is None


def test_known_draft_is_downloaded_and_reported_and_then_needs_no_hub(hub, tiny_model):
    expected_reason = f"--draft auto selected {HUB_MODEL_ID}. It is the known draft model for tiny."
    assert expected_reason in invoke_command("serve", "--dry-run", "--target", tiny_model).stdout
    assert WEIGHTS_FILE not in hub.fetched_files

    with specd.launch(target=tiny_model, threads=1) as client:
        status = client.status()
        assert (status["settings"]["draft"], status["draft_reason"]) == (HUB_MODEL_ID, expected_reason)
        assert expected_reason in invoke_command("status", "--socket", client.socket).stdout
        for draft in ("auto", HUB_MODEL_ID):
            invoke_command("generate", "--socket", client.socket, "--draft", draft, "--max-tokens", 1, "fox")
        assert client.status()["totals"]["requests"] == 2

    hub.token = "hf_secret"
    assert make_plan(tiny_model).download_models().draft.name == HUB_MODEL_ID


def test_gated_draft_is_a_warning_unless_named(hub, tiny_model):
    hub.token = "hf_secret"
    assert_fallback(make_plan(tiny_model), "is gated")
    with pytest.raises(specd.ModelError, match="is gated"):
        make_plan(tiny_model, draft=HUB_MODEL_ID)


def test_offline_mode_falls_back(hub, tiny_model, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    plan = make_plan(tiny_model)
    assert_fallback(plan, f"Cannot download {HUB_MODEL_ID}: HF_HUB_OFFLINE is set")
    assert plan.draft_reason.count(HUB_MODEL_ID) == 1


def test_failed_weight_download_is_a_warning_unless_named(hub, tiny_model):
    hub.forbidden_files.add(WEIGHTS_FILE)
    plan = make_plan(tiny_model)
    assert plan.draft
    assert_fallback(plan.download_models(), "HTTP 403")
    with pytest.raises(specd.ModelError, match="HTTP 403"):
        make_plan(tiny_model, draft=HUB_MODEL_ID).downloads[0].download()


@pytest.mark.filterwarnings("ignore:Not enough free disk space")
def test_full_disk_falls_back(hub, tiny_model, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert_fallback(make_plan(tiny_model), "Free disk space")


def test_stalled_weight_download_falls_back_after_library_timeout(hub, tiny_model, monkeypatch):
    plan = make_plan(tiny_model)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.05)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the library's delay between retries
    hub.weights_unblocked.clear()
    assert_fallback(plan.download_models(), "timed out")


def test_unresponsive_hub_times_out_and_is_not_retried_by_next_start(hub, tiny_model, monkeypatch):
    monkeypatch.setattr(draft_download, "METADATA_TIMEOUT_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        hub.env["HF_ENDPOINT"] = f"http://127.0.0.1:{listener.getsockname()[1]}"
        hub.redirect_this_process(monkeypatch)
        assert_fallback(make_plan(tiny_model), "timed out after 0.3 s")
        assert_fallback(make_plan(tiny_model), "is not retried")
        monkeypatch.setattr(draft_download, "RETRY_DELAY_SECONDS", 0)
        assert_fallback(make_plan(tiny_model), "timed out after 0.3 s")


def test_draft_that_fails_to_load_falls_back(tiny_model, model_copy, monkeypatch, caplog):
    edit_tensors(model_copy, lambda tensors: tensors.pop("model.norm.weight"))
    register_known_draft(monkeypatch, model_copy)
    with specd.launch(target=tiny_model, threads=1) as client:
        assert len(client.generate("fox", max_tokens=4).token_ids) == 4
        status = client.status()
    assert (status["settings"]["draft"], status["workers"]["draft"]["state"]) == ("lookup", "ready")
    assert "lack the tensor model.norm.weight" in status["draft_reason"]
    assert ("specd", logging.WARNING, status["draft_reason"]) in caplog.record_tuples


class TestMemory:
    """The draft is a copy of the target, so it halves a context that the memory limits."""

    @pytest.fixture
    def limit_memory(self, model_copy, monkeypatch):
        """A function that leaves memory for both models, and for a number of tokens of one of them."""
        edit_json(model_copy / "config.json", max_position_embeddings=10**6)
        register_known_draft(monkeypatch, model_copy)
        monkeypatch.setattr(cpu_policy, "NATIVE_OVERHEAD_BYTES", 0)
        estimate = make_plan(model_copy).target_memory_estimate

        def limit_memory(token_count):
            available_bytes = 2 * estimate.weight_bytes + token_count * estimate.kv_bytes_per_token
            monkeypatch.setattr(cpu_policy, "get_available_memory", lambda: available_bytes)

        return limit_memory

    def test_draft_must_not_shorten_default_context_much(self, model_copy, limit_memory):
        limit_memory(20_000)
        assert_fallback(make_plan(model_copy), "would shorten the context from")
        assert make_plan(model_copy, max_context=8000).draft
        limit_memory(2 * 10**6)
        assert 750_000 < make_plan(model_copy).draft.max_context < 10**6

    def test_draft_must_fit_beside_requested_context(self, model_copy, limit_memory):
        limit_memory(20_000)
        plan = make_plan(model_copy, max_context=15_000)
        assert_fallback(plan, "--max-context is 15,000")
        assert not _prepare_replacement(plan.requested_settings, plan)  # although a reload ignores the free memory


def test_compiled_directory_provides_the_only_candidate(tiny_model, unrelated_model, tmp_path, monkeypatch):
    register_known_draft(monkeypatch, unrelated_model)
    directory = tmp_path / "built"
    assert invoke_command("compile", "--target", tiny_model, "--output", directory).returncode == 0
    assert make_plan(directory).draft.path == str(directory / "draft")
    assert_fallback(make_plan(directory, draft_weights="int4"), "was compiled for weights int8")

    manifest_path = directory / "draft/specd-manifest.json"
    edit_json(manifest_path, settings=json.loads(manifest_path.read_text())["settings"] | {"degree": 1}, software={})
    assert_fallback(make_plan(directory), "another chip or SDK")

    shutil.rmtree(directory / "draft")
    plan = make_plan(directory)
    assert (plan.draft, plan.warnings) == (None, [])
    assert "compiled directory has no draft" in plan.draft_reason
