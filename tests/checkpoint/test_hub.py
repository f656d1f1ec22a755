"""Downloading, verifying and reusing models from a mock Hugging Face Hub."""

import hashlib
import shutil
import socket
from contextlib import suppress

import numpy as np
import pytest

from tests.support.command import TIMEOUT_SECONDS, generate_json, get_error_line, run_command, wait_until
from tests.support.hub import HUB_MODEL_ID, start_mock_hub
from tests.support.models import compute_logits, flip_bit
from tests.support.serving import start_daemon

PROMPT = "the fox"
MAX_TOKENS = 8
MODEL_ARGUMENTS = ["--target", HUB_MODEL_ID, "--draft", "none"]  # no test here needs a draft process
REQUEST_ARGUMENTS = ["--max-tokens", MAX_TOKENS, PROMPT]
SHORT_NOTIFY_INTERVAL_HOOK = "from specd.systemd import protocols\nprotocols.NOTIFY_INTERVAL_SECONDS = 0.1\n"


@pytest.fixture
def hub(model_copy, tmp_path):
    with start_mock_hub(model_copy, tmp_path / "downloads") as hub:
        yield hub


def generate_with_command(env):
    return generate_json(*MODEL_ARGUMENTS, *REQUEST_ARGUMENTS, env=env)["token_ids"]


def generate_with_daemon(daemon):
    return daemon.client.generate(PROMPT, max_tokens=MAX_TOKENS).token_ids


def find_blob(hub, file):
    return next(hub.env["HF_HOME"].rglob(f"snapshots/*/{file}")).resolve()


def discard_queued_datagrams(receiver):
    receiver.setblocking(False)
    with suppress(BlockingIOError):
        while True:
            receiver.recv(4096)
    receiver.settimeout(TIMEOUT_SECONDS)


def test_download_skips_other_weight_copies_and_completes_partial_snapshot(hub, daemon):
    other_copies = ["consolidated.safetensors", "original/model.safetensors", "onnx/model.onnx", "pytorch_model.bin"]
    tool_template = "additional_chat_templates/tool_use.jinja"
    for file in (*other_copies, tool_template):
        (hub.directory / file).parent.mkdir(exist_ok=True)
        (hub.directory / file).write_text("not weights")
    expected = generate_with_daemon(daemon)

    assert generate_with_command(hub.env) == expected
    assert tool_template in hub.fetched_files
    assert hub.fetched_files.isdisjoint(other_copies)

    for file in ("tokenizer_config.json", "model.safetensors"):
        find_blob(hub, file).unlink()
    assert generate_with_command(hub.env) == expected


def test_corrupt_download_is_rejected_until_it_is_deleted(hub, tmp_path):
    compile_for_torch = ["compile", "--backend", "torch"]
    with start_daemon(*MODEL_ARGUMENTS, env=hub.env) as daemon:
        expected = generate_with_daemon(daemon)
        assert run_command(*compile_for_torch, *MODEL_ARGUMENTS, env=hub.env).returncode == 0
        blob = find_blob(hub, "model.safetensors")
        flip_bit(blob)
        for command in (
            ["generate", *REQUEST_ARGUMENTS],
            compile_for_torch,
            ["compile", "--output", tmp_path / "compiled"],
            ["check", "--socket", daemon.socket_path],
        ):
            completed = run_command(*command, *MODEL_ARGUMENTS, env=hub.env)
            assert completed.returncode == 1
            assert f"Delete {blob}," in completed.stderr

    blob.unlink()
    assert generate_with_command(hub.env) == expected


def test_blob_with_git_hash_that_links_to_shared_store_is_accepted(model_copy, tmp_path, backend_factory):
    snapshot = shutil.copytree(model_copy, tmp_path / "models--maker--model/snapshots/commit")
    weights_path = snapshot / "model.safetensors"
    content = weights_path.read_bytes()
    stored_path = weights_path.rename(tmp_path / ("f" * 64))
    blob = tmp_path / hashlib.sha256(b"blob %d\0%s" % (len(content), content)).hexdigest()
    blob.symlink_to(stored_path)
    weights_path.symlink_to(blob)

    expected = compute_logits(backend_factory(model_copy), [5, 6])
    assert np.array_equal(compute_logits(backend_factory(snapshot), [5, 6]), expected)


def test_gated_model_is_rejected_without_token_and_loads_with_it(hub):
    hub.token = "hf_secret"
    assert "is gated. Accept its terms" in get_error_line(*MODEL_ARGUMENTS, *REQUEST_ARGUMENTS, env=hub.env)
    assert generate_with_command(hub.env | {"HF_TOKEN": hub.token})


def test_cached_model_starts_offline_and_worker_restart_keeps_its_snapshot(hub, unrelated_model):
    with start_daemon(*MODEL_ARGUMENTS, env=hub.env) as daemon:
        original_token_ids = generate_with_daemon(daemon)
        hub.shutdown()
        hub.socket.close()
        assert generate_with_command(hub.env) == original_token_ids

        (branch_ref,) = hub.env["HF_HOME"].rglob("refs/main")
        new_commit = "b" * 40
        shutil.copytree(unrelated_model, branch_ref.parents[1] / "snapshots" / new_commit)
        branch_ref.write_text(new_commit)
        daemon.get_worker("target").kill()
        assert generate_with_daemon(daemon) == original_token_ids
    assert generate_with_command(hub.env) != original_token_ids


def test_stalled_download_extends_systemd_timeout_and_ends_on_sigterm(hub, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SHORT_NOTIFY_INTERVAL_HOOK)
    hub.weights_unblocked.clear()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(f"\0{hub.commit}")
        env = hub.env | {"NOTIFY_SOCKET": f"@{hub.commit}", "PYTHONPATH": tmp_path}
        with start_daemon(*MODEL_ARGUMENTS, env=env, wait_until_ready=False) as daemon:
            wait_until(lambda: "model.safetensors" in hub.fetched_files)
            discard_queued_datagrams(notify_socket)
            for _ in range(2):
                wait_until(lambda: b"EXTEND_TIMEOUT_USEC" in notify_socket.recv(4096))

            daemon.command.terminate()

            assert daemon.command.wait() == 0
            assert not daemon.socket_path.exists()
