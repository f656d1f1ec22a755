"""Both Neuron backends, through the real supervisor and sockets."""

import importlib
import os
import shutil
from functools import cache

import pytest
import torch

import specd
from specd.backends.loader import get_compile_reason
from specd.config.settings import ModelSettings
from specd.daemon.planning.plan import create_plan
from specd.utils.progress import ignore_stage_progress
from tests.support.accelerators import (
    NEURON_BACKENDS,
    REAL_NEURON_BACKENDS,
    make_neuron_env,
    make_neuron_param,
    read_standin_log,
    requires_standins,
    use_neuron_in_process,
    write_distribution,
)
from tests.support.command import generate_json, get_error_line, run_command, start_command, wait_until
from tests.support.forced_drafting import create_forced_drafting_env
from tests.support.models import (
    MAX_CONTEXT,
    compute_reference_logits,
    edit_json,
    generate_reference_tokens,
    make_model,
    make_random_tokens,
    train_tokenizer,
)
from tests.support.serving import start_daemon

PROMPTS = [make_random_tokens(length, seed=length) for length in (1, 20, 128, 300, 2, 490)]
MAX_TOKENS = 30
SAMPLING_SETTINGS = {"max_tokens": 40, "temperature": 0.8, "seed": 7, "presence_penalty": 0.5}


@cache
def get_expected_outputs(model_directory):
    """Return the greedy tokens of transformers for each of PROMPTS."""
    return [
        generate_reference_tokens(model_directory, prompt, min(MAX_TOKENS, MAX_CONTEXT - len(prompt)))
        for prompt in PROMPTS
    ]


def make_drafting_neuron_env(standin_directory):
    env = make_neuron_env(standin_directory)
    return env | create_forced_drafting_env(env.get("PYTHONPATH"))


@pytest.fixture(scope="class", params=NEURON_BACKENDS)
def neuron_daemon(request, float32_model, tmp_path_factory):
    standin_directory = tmp_path_factory.mktemp("neuron")
    arguments = ["--backend", request.param, "--target", float32_model, "--draft", float32_model, "--max-sequences", 3]
    with start_daemon(*arguments, env=make_drafting_neuron_env(standin_directory)) as daemon:
        daemon.standin_directory = standin_directory
        daemon.arguments = arguments
        yield daemon


# For the tests of code that both backends share.
on_one_backend = pytest.mark.parametrize(
    "neuron_daemon", [make_neuron_param((REAL_NEURON_BACKENDS or ["neuronx"])[0])], indirect=True
)


class TestSharedDaemon:
    """The class scopes the daemon, so that it releases its NeuronCores before the other tests start."""

    def test_workers_have_separate_cores_ports_and_scratch_directories(self, neuron_daemon):
        target_env = neuron_daemon.get_worker("target").environ()
        draft_env = neuron_daemon.get_worker("draft").environ()
        for name in ("NEURON_RT_VISIBLE_CORES", "NEURON_RT_ROOT_COMM_ID", "MASTER_PORT", "BASE_COMPILE_WORK_DIR"):
            assert target_env[name] != draft_env[name]
        draft_status = neuron_daemon.client.status()["workers"]["draft"]
        assert draft_status["device"] == "neuron"
        assert draft_status["cores"] == draft_env["NEURON_RT_VISIBLE_CORES"]

    def test_concurrent_greedy_outputs_match_transformers(self, neuron_daemon, float32_model):
        results = neuron_daemon.client.generate_many(PROMPTS, max_tokens=MAX_TOKENS)
        assert [result.token_ids for result in results] == get_expected_outputs(float32_model)

    def test_sampled_draft_tokens_are_accepted_and_preserve_output(self, neuron_daemon):
        result = neuron_daemon.client.generate(PROMPTS[1], **SAMPLING_SETTINGS)
        expected = neuron_daemon.client.generate(PROMPTS[1], **SAMPLING_SETTINGS, speculation=False)
        assert result.token_ids == expected.token_ids
        assert result.stats.accepted > 0

    @requires_standins
    def test_cached_prefix_is_extended_only_if_cheaper_than_prefill(self, neuron_daemon):
        prefix = make_random_tokens(200, seed=99)

        def get_cached_tokens_and_graph_calls(suffix_length):
            call_count = len(read_standin_log(neuron_daemon.standin_directory, "calls"))
            result = neuron_daemon.client.generate(prefix + [5] * suffix_length, max_tokens=1)
            new_calls = read_standin_log(neuron_daemon.standin_directory, "calls")[call_count:]
            return result.stats.cached_tokens, [call.split()[0] for call in new_calls]

        assert get_cached_tokens_and_graph_calls(0) == (0, ["prefill"])
        assert get_cached_tokens_and_graph_calls(10) == (200, ["verify", "verify"])
        assert get_cached_tokens_and_graph_calls(100) == (0, ["prefill"])

    def test_second_daemon_reports_that_cores_are_in_use(self, neuron_daemon):
        socket_path = neuron_daemon.socket_path.with_name("second")
        env = make_neuron_env(neuron_daemon.standin_directory)
        completed = run_command("serve", "--socket", socket_path, *neuron_daemon.arguments, env=env)
        assert completed.returncode == 78
        assert "If neuron-ls shows another process" in completed.stderr

    @on_one_backend
    def test_check_passes_on_running_daemon(self, neuron_daemon):
        arguments = ["--socket", neuron_daemon.socket_path, "--max-tokens", 12]
        completed = run_command("check", *arguments, env={"SPECD_BACKEND": "auto"})
        assert completed.returncode == 0, completed.stdout + completed.stderr
        assert "Speculative decoding against plain" in completed.stdout

    @on_one_backend
    def test_killed_target_restarts_without_compiling_and_preserves_output(self, neuron_daemon):
        settings = SAMPLING_SETTINGS | {"max_tokens": 400}
        compile_log = read_standin_log(neuron_daemon.standin_directory, "compiles")
        target_process = neuron_daemon.get_worker("target")

        stream = neuron_daemon.client.stream(PROMPTS[1], **settings)
        next(stream)
        target_process.kill()
        list(stream)
        neuron_daemon.wait_for_restart("target")

        expected = neuron_daemon.client.generate(PROMPTS[1], **settings, speculation=False)
        assert stream.result.token_ids == expected.token_ids
        assert read_standin_log(neuron_daemon.standin_directory, "compiles") == compile_log


@pytest.mark.parametrize("backend", NEURON_BACKENDS)
def test_compiled_greedy_only_model_serves_with_cpu_draft_and_rejects_sampling(backend, float32_model, tmp_path):
    env = make_drafting_neuron_env(tmp_path)
    model_arguments = ["--target", float32_model, "--backend", backend, "--greedy-only"]
    shape_arguments = ["--max-context", 256, "--max-sequences", 5, "--max-draft-tokens", 3]
    completed = run_command("compile", *model_arguments, *shape_arguments, "--output", tmp_path / "compiled", env=env)
    assert completed.returncode == 0
    compile_log = read_standin_log(tmp_path, "compiles")
    compiled_copy = shutil.copytree(tmp_path / "compiled", tmp_path / "copy")

    with start_daemon("--target", compiled_copy, "--draft", float32_model, "--draft-backend", "cpu", env=env) as daemon:
        assert daemon.client.status()["settings"]["backend"] == backend
        results = daemon.client.generate_many(PROMPTS[:3], max_tokens=MAX_TOKENS)
        assert [result.token_ids for result in results] == get_expected_outputs(float32_model)[:3]
        for name, value in (("temperature", 0.5), ("logprobs", 0), ("presence_penalty", 1)):
            with pytest.raises(specd.RequestError, match=f"greedy_only, so it cannot apply {name}"):
                daemon.client.generate([5], **{name: value})

    assert read_standin_log(tmp_path, "compiles") == compile_log
    error_line = get_error_line("--target", compiled_copy, "--max-context", 128, "hi", env=env)
    assert "compiled for max_context 256, not 128" in error_line


@pytest.mark.parametrize(
    ("backend", "family"), [make_neuron_param("neuronx", "llama"), make_neuron_param("nxd", "qwen2")]
)
def test_int8_logprob_is_close_to_original(backend, family, tmp_path):
    config = {"hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 2, "tie_word_embeddings": True}
    model_directory = make_model(tmp_path / "model", family, torch.float32, **config)
    prompt = "the fox"
    reference_logits = compute_reference_logits(model_directory, train_tokenizer().encode(prompt).ids)[-1]
    original_logprob = torch.tensor(reference_logits).log_softmax(dim=0).max().item()
    edit_json(model_directory / "config.json", pad_token_id=-1)

    model_arguments = ["--backend", backend, "--target", model_directory, "--weights", "int8"]
    request_arguments = ["--raw", "--max-tokens", 1, "--logprobs", 5, prompt]
    result = generate_json(*model_arguments, *request_arguments, env=make_neuron_env(tmp_path))

    assert 1e-4 < abs(result["logprobs"][0]["logprob"] - original_logprob) < 0.2


IDLE_TIMEOUT_SECONDS = 2.0
SHORTEN_IDLE_TIMEOUT_CODE = f"""
from specd.daemon.supervision import watchdog

assert watchdog.LOADING_IDLE_TIMEOUT_SECONDS
watchdog.LOADING_IDLE_TIMEOUT_SECONDS = {IDLE_TIMEOUT_SECONDS}
"""


@requires_standins
@pytest.mark.neuron
def test_long_compile_is_not_a_hang_and_killed_compile_is_not_used(float32_model, tmp_path, monkeypatch):
    model_directory = shutil.copytree(float32_model, tmp_path / "model")
    arguments = ["--target", model_directory, "--backend", "neuronx"]
    hook_directory = tmp_path / "hooks"
    hook_directory.mkdir()
    (hook_directory / "sitecustomize.py").write_text(SHORTEN_IDLE_TIMEOUT_CODE)
    env = make_neuron_env(tmp_path)
    env["PYTHONPATH"] += f":{hook_directory}"

    def get_target_compile_reason(**settings):
        with use_neuron_in_process(tmp_path):
            plan = create_plan(ModelSettings(target=str(model_directory), backend="neuronx", **settings))
            return get_compile_reason(plan.target)

    with start_command("compile", *arguments, env=env | {"STANDIN_COMPILE_SECONDS": 60}) as command:
        wait_until(lambda: command.find_processes("-S"))  # the stand-in's compiler process
        command.wait_for_worker("compile").kill()
        completed = command.finish()
    assert completed.returncode == 1
    assert "Its output is in" in completed.stderr
    assert get_target_compile_reason() == "it is not in the cache"

    completed = run_command("compile", *arguments, env=env | {"STANDIN_COMPILE_SECONDS": IDLE_TIMEOUT_SECONDS + 1.5})
    assert completed.returncode == 0
    assert "sitecustomize" not in completed.stderr  # Python reports an error in it, and continues
    assert "A start would not compile" in run_command("compile", "--dry-run", *arguments, env=env).stdout

    assert "was built for max_sequences 4, not 2" in get_target_compile_reason(max_sequences=2)
    monkeypatch.syspath_prepend(write_distribution(tmp_path, "neuronx-cc", "9.9"))
    assert "neuronx-cc None, not 9.9" in get_target_compile_reason()


@requires_standins
@pytest.mark.parametrize("backend", NEURON_BACKENDS)
def test_concurrent_compilers_are_bounded_by_host_memory(backend, float32_model, tmp_path, monkeypatch):
    with use_neuron_in_process(tmp_path):
        spec = create_plan(ModelSettings(target=str(float32_model), backend=backend)).target
        adapter_module = importlib.import_module(f"specd.backends.neuron.{backend}")
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(4)))
        for memory_gib in (6, 50, 700):
            monkeypatch.setattr(
                "specd.backends.neuron.compilers.get_available_memory", lambda gib=memory_gib: gib << 30
            )
            output_directory = tmp_path / str(memory_gib)
            output_directory.mkdir()
            adapter_module.build_artifacts(spec, output_directory, ignore_stage_progress)
    assert read_standin_log(tmp_path, "compiler_counts") == ["1", "3", "4"]
