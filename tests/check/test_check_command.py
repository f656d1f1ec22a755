"""`specd check` passes a correct deployment, and fails a faulty one."""

import codecs
import json
import re
from pathlib import Path

import pytest

import specd
from specd.batch.rows import ModelIdentity
from specd.check.deployment import DeploymentCheck
from tests.support.command import run_command
from tests.support.families import FAMILY_OPTIONS
from tests.support.models import CORPUS, edit_json, make_model
from tests.support.serving import start_daemon

# In the subprocess that tests quantization, this misreads rope_theta and swaps one quantized matrix for another.
FAULT_INJECTION_HOOK = """
import sys
if "specd.check.quantization" in sys.orig_argv:
    from specd.backends.cpu.weights import PackedWeights
    from specd.models import rope

    def get_bytes(self, name, original=PackedWeights.get_bytes):
        is_swapped = name == "1.output" and self.get_format_name(name) == "int4"
        return original(self, "0.output" if is_swapped else name)

    PackedWeights.get_bytes = get_bytes
    rope.get_rope_parameters = lambda hf_config: {"rope_type": "default", "rope_theta": 10.0}
"""


@pytest.fixture(scope="module")
def int4_daemon(tiny_model):
    with start_daemon("--target", tiny_model, "--draft", "none", "--weights", "int4") as daemon:
        yield daemon


def run_check(daemon, *arguments, **options):
    return run_command("check", "--socket", daemon.socket_path, *arguments, **options)


def test_correct_deployment_passes_and_modified_model_fails_against_its_golden_file(daemon, model_copy, tmp_path):
    golden_path = tmp_path / "golden.json"
    completed = run_check(daemon, "--save", golden_path)
    assert completed.returncode == 0, completed.stderr
    assert "against transformers" in completed.stdout
    assert "must be exact" in completed.stdout
    assert "original weights" not in completed.stdout  # they would have to be packed beside the default ones
    assert completed.stdout.splitlines()[-1].startswith("Passed: 320 tokens")

    # As a Windows editor would save it.
    reformatted_text = json.dumps(json.loads(golden_path.read_text()), indent=1).replace("\n", "\r\n")
    golden_path.write_bytes(codecs.BOM_UTF8 + reformatted_text.encode())
    assert run_check(daemon, "--golden", golden_path).returncode == 0

    edit_json(model_copy / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 100})
    completed = run_command("check", "--target", model_copy, "--draft", "none", "--golden", golden_path)
    assert completed.returncode == 3
    assert "DIVERGES" in completed.stdout
    assert completed.stdout.splitlines()[-1].startswith("Failed")


def test_no_reference_saves_the_outputs_of_the_deployment(daemon, tmp_path):
    golden_path = tmp_path / "golden.json"
    assert run_check(daemon, "--no-reference", "--save", golden_path, "the fox").returncode == 0
    assert "against specd's cpu backend" in run_check(daemon, "--golden", golden_path).stdout


def test_quantization_loss_is_measured_on_a_text(tiny_model, int4_daemon, tmp_path):
    text_path = tmp_path / "text"
    text_path.write_text(CORPUS * 3)

    def measure_kl_divergence(*deployment_arguments):
        completed = run_command("check", *deployment_arguments, "--no-reference", "--text", text_path)
        assert completed.returncode == 0, completed.stderr
        return float(re.search(r"KL divergence (\S+), top-1 agreement", completed.stdout)[1])

    int12_divergence = measure_kl_divergence("--target", tiny_model, "--draft", "none", "--weights", "int12")
    int8_divergence = measure_kl_divergence("--target", tiny_model, "--draft", "none", "--weights", "int8")
    int4_divergence = measure_kl_divergence("--socket", int4_daemon.socket_path)
    assert 0 < int12_divergence < int8_divergence
    assert 10 * int8_divergence < int4_divergence < 1


def test_faults_within_the_int4_tolerance_fail_against_a_golden_file(int4_daemon, tmp_path):
    golden_path = tmp_path / "golden.json"
    assert run_check(int4_daemon, "--no-reference", "--save", golden_path, "--max-tokens", 4).returncode == 0
    assert run_check(int4_daemon, "--golden", golden_path).returncode == 0

    (tmp_path / "sitecustomize.py").write_text(FAULT_INJECTION_HOOK)
    python_path = f"{tmp_path}:{Path(specd.__file__).parents[1]}"
    completed = run_check(int4_daemon, "--golden", golden_path, env={"PYTHONPATH": python_path})

    quantized_output, original_output = completed.stdout.split("The original weights against")
    assert completed.returncode == 3
    assert "IS OVER 1" in original_output
    assert re.findall(r"(\S+) +relative error \S+ IS OVER", quantized_output) == ["1.output"]


def test_int8_kv_cache_has_its_own_fingerprint_and_size_and_is_checked(tiny_model, int4_daemon, tmp_path):
    text_path = tmp_path / "text"
    text_path.write_text(CORPUS)
    arguments = ["--target", tiny_model, "--draft", "none", "--weights", "int4"]
    with start_daemon(*arguments, env={"SPECD_KV_CACHE_DTYPE": "int8"}) as daemon:
        daemon.wait_until(lambda _: "Ready on" in daemon.read_log())  # the status can report that first
        assert "weights int4, KV cache dtype int8" in daemon.read_log()
        assert " as int8) in use" in run_command("status", "--socket", daemon.socket_path).stdout
        status = daemon.client.status()
        completed = run_check(daemon, "--no-reference", "--text", text_path, "--max-tokens", 2, "fox")
    default_status = int4_daemon.client.status()

    assert status["system_fingerprint"] != default_status["system_fingerprint"]
    assert ModelIdentity.from_status(status).setup_digest != ModelIdentity.from_status(default_status).setup_digest
    assert status["kv_cache"]["token_bytes"] < 0.6 * default_status["kv_cache"]["token_bytes"]
    assert completed.returncode == 0, completed.stderr
    assert "with an int8 KV cache, int4 weights" in completed.stdout
    assert "KL divergence" in completed.stdout


def test_status_reports_experts_for_the_check_and_sizes_the_cache_by_its_windows(daemon, tmp_path):
    dense_cache = daemon.client.status()["kv_cache"]
    assert not DeploymentCheck(daemon.client, tolerance=None).has_experts
    assert dense_cache["capacity_bytes"] == dense_cache["capacity_tokens"] * dense_cache["token_bytes"]

    directory = make_model(tmp_path, **FAMILY_OPTIONS["gpt_oss"])
    with start_daemon("--target", directory, "--draft", "none", "--kv-cache-tokens", "100000") as experts_daemon:
        assert DeploymentCheck(experts_daemon.client, tolerance=None).has_experts
        cache = experts_daemon.client.status()["kv_cache"]
        assert 0.5 < cache["capacity_bytes"] / (cache["capacity_tokens"] * cache["token_bytes"]) < 0.7
