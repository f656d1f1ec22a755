"""The backend and the cores that each model gets, on machines that stand-ins for the vendors' tools describe."""

import json
import os
import re
import shlex

import pytest

from specd import Error
from specd.backends.registry import BackendInfo
from specd.config.settings import ModelSettings
from specd.daemon.planning import cuda_policy
from specd.daemon.planning.plan import create_plan, replace_failed_backend
from specd.errors import KERNEL_FAILURE, ModelError
from tests.support.accelerators import make_neuron_env, requires_standins, write_distribution
from tests.support.command import run_command
from tests.support.known_drafts import register_known_draft
from tests.support.models import VOCAB_SIZE, train_tokenizer, write_sparse_weights
from tests.support.nvidia_smi import Gpu, write_nvidia_smi

pytestmark = requires_standins

MODEL_SIZES = {  # GB of weights, hidden size, layers, attention heads, KV heads
    "135m": (0.27, 576, 30, 9, 3),
    "1b": (2.5, 2048, 16, 32, 8),
    "3b": (6.4, 3072, 28, 24, 8),
    "8b": (16.1, 4096, 32, 32, 8),
    "70b": (141, 8192, 80, 64, 8),
}
OLD_GPU = Gpu(free_mib=32_000, name="Tesla V100", capability="7.0")
GPUS = [Gpu(free_mib=1000), Gpu(free_mib=81_000), Gpu(free_mib=80_990)]


@pytest.fixture(scope="module")
def tokenizer_json():
    return train_tokenizer().to_str()


@pytest.fixture
def write_model(tmp_path, tokenizer_json):
    """A function that writes a checkpoint of one of MODEL_SIZES, with a sparse weight file, and returns its path."""

    def write_model(size, **config_overrides):
        weight_gb, hidden_size, layer_count, head_count, kv_head_count = MODEL_SIZES[size]
        config = {
            "model_type": "llama",
            "dtype": "bfloat16",
            "vocab_size": VOCAB_SIZE,
            "max_position_embeddings": 8192,
            "hidden_size": hidden_size,
            "intermediate_size": 3 * hidden_size,
            "num_hidden_layers": layer_count,
            "num_attention_heads": head_count,
            "num_key_value_heads": kv_head_count,
        }
        directory = tmp_path / size
        directory.mkdir(exist_ok=True)
        (directory / "config.json").write_text(json.dumps(config | config_overrides))
        (directory / "tokenizer.json").write_text(tokenizer_json)
        with (directory / "model.safetensors").open("wb") as file:
            file.truncate(int(weight_gb * 1e9))
        return str(directory)

    return write_model


@pytest.fixture
def plan_on(write_model, monkeypatch, tmp_path):
    """A function that returns the dry-run plan for a machine: a Neuron instance type, "gpu", or None for neither.

    Its keyword arguments are settings, or the variables that restrict the visible devices.
    """
    original_path = os.environ["PATH"]
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(cuda_policy, "find_library_problem", lambda: None)  # the tests' torch may lack CUDA

    def plan_on(machine, target="1b", draft="135m", config_overrides=None, gpus=GPUS, **settings):
        for variable in ("NEURON_RT_VISIBLE_CORES", "CUDA_VISIBLE_DEVICES"):
            if variable in settings:
                monkeypatch.setenv(variable, settings.pop(variable))
            else:
                monkeypatch.delenv(variable, raising=False)
        if machine == "gpu":
            write_nvidia_smi(tmp_path, gpus)
        if machine in ("gpu", None):
            monkeypatch.setenv("PATH", str(tmp_path))
        else:
            monkeypatch.setenv("PATH", original_path)
            for variable, value in make_neuron_env(tmp_path, machine).items():
                monkeypatch.setenv(variable, value)
        settings["target"] = write_model(target, **(config_overrides or {}))
        settings["draft"] = write_model(draft) if draft in MODEL_SIZES else draft
        return create_plan(ModelSettings.parse(settings), dry_run=True)

    return plan_on


def describe_placements(plan):
    """Return "cpu", "GPU N" or the range of NeuronCores for each worker."""
    return [
        "cpu" if placement.device == "cpu" else str(placement).removeprefix("NeuronCores ")
        for _, _, placement in plan.workers
    ]


def parse_printed_environment(text):
    assignments = [shlex.split(line)[0] for line in text.splitlines() if re.match(r"  \w+=", line)]
    return dict(assignment.split("=", 1) for assignment in assignments)


@pytest.mark.parametrize(
    ("machine", "target", "draft", "settings", "expected"),
    [
        ("inf2.xlarge", "3b", "1b", {}, ["0", "1"]),
        ("inf2.xlarge", "3b", "1b", {"draft_backend": "cpu"}, ["0-1", "cpu"]),
        ("inf2.xlarge", "3b", "lookup", {}, ["0-1", "cpu"]),
        ("inf2.xlarge", "3b", "1b", {"draft_cores": "0"}, ["1", "0"]),
        ("inf2.xlarge", "8b", "1b", {"weights": "int8"}, ["0", "1"]),
        ("inf2.xlarge", "1b", "135m", {"backend": "cpu", "draft_backend": "nxd"}, ["cpu", "0"]),
        ("inf2.24xlarge", "8b", "1b", {}, ["0-7", "8-11"]),
        ("inf2.24xlarge", "8b", "135m", {}, ["0-7", "8"]),
        ("inf2.24xlarge", "8b", "1b", {"NEURON_RT_VISIBLE_CORES": "3-8"}, ["4-7", "3"]),
        ("inf2.48xlarge", "3b", "lookup", {}, ["0-23", "cpu"]),
        ("inf2.48xlarge", "70b", "lookup", {}, ["0-23", "cpu"]),  # it fits on no core count that divides its heads
        ("trn1.32xlarge", "70b", "1b", {}, ["0-15", "16-23"]),
        ("trn1.32xlarge", "8b", "1b", {"backend": "neuronx"}, ["0-7", "8-15"]),
        ("trn2.48xlarge", "70b", "1b", {}, ["0-31", "32-39"]),
        (None, "8b", "1b", {"NEURON_RT_VISIBLE_CORES": "4-7"}, ["4-5", "6-7"]),
        ("gpu", "8b", "1b", {}, ["GPU 1", "GPU 2"]),
        ("gpu", "8b", "1b", {"CUDA_VISIBLE_DEVICES": "0,1"}, ["GPU 1", "GPU 1"]),
        ("gpu", "8b", "1b", {"CUDA_VISIBLE_DEVICES": "GPU-2222,7,1"}, ["GPU 2", "GPU 2"]),
        ("gpu", "8b", "1b", {"target_cores": "2", "draft_backend": "cpu"}, ["GPU 2", "cpu"]),
        ("gpu", "135m", "135m", {"CUDA_VISIBLE_DEVICES": "", "backend": "torch"}, ["cpu", "cpu"]),
    ],
)
def test_each_model_is_placed_on_usable_cores(plan_on, machine, target, draft, settings, expected):
    plan = plan_on(machine, target, draft, **settings)
    assert describe_placements(plan) == expected
    assert not [warning for warning in plan.warnings if "CPU" in warning]


@pytest.mark.parametrize(
    ("machine", "target", "settings", "expected_text"),
    [
        ("inf2.xlarge", "8b", {}, "needs 2 of the NeuronCores 0-1"),
        ("inf2.xlarge", "3b", {"target_cores": "0-1"}, "needs 2 of the NeuronCores 0-1"),
        ("inf2.48xlarge", "70b", {}, "needs 24"),
        (
            "gpu",
            "1b",
            {"backend": "torch", "draft_backend": "auto", "gpus": [OLD_GPU], "draft_weights": "int8"},
            "has no int8 weights",
        ),
    ],
)
def test_draft_falls_back_to_cpu_with_warning(plan_on, machine, target, settings, expected_text):
    plan = plan_on(machine, target, **settings)
    assert (plan.draft.backend, plan.draft.weights) == ("cpu", "int8")
    assert any(expected_text in warning and "draft runs on the CPU" in warning for warning in plan.warnings)


@pytest.mark.parametrize(
    ("machine", "settings", "expected_text"),
    [
        ("inf2.24xlarge", {"target_cores": "0-3", "draft_cores": "3"}, "both include the NeuronCores 3"),
        ("inf2.24xlarge", {"target_cores": "0,2"}, "no gaps"),
        ("inf2.24xlarge", {"target_cores": "8-15"}, "only the NeuronCores 0-11"),
        ("inf2.24xlarge", {"target_cores": "0-1", "NEURON_RT_VISIBLE_CORES": "2-5"}, "only the NeuronCores 2-5"),
        ("inf2.24xlarge", {"target_cores": "0-2"}, "on 1 or 2 or 4 or 8 NeuronCores, not 3"),
        ("inf2.24xlarge", {"draft_cores": "10-11"}, "9 attention heads"),
        ("trn1.32xlarge", {"target_cores": "1-8"}, "start at 0, 8, 16, 24"),
        ("trn1.32xlarge", {"target_cores": "0-3"}, "not 4"),
        ("inf2.xlarge", {"NEURON_RT_VISIBLE_CORES": "0-3"}, "only the NeuronCores 0-1"),
        ("inf2.xlarge", {"target": "8b", "draft_backend": "nxd"}, "--draft-backend cpu"),
        ("inf2.xlarge", {"target": "70b"}, "needs 141.71 GB"),
        ("inf2.xlarge", {"max_draft_tokens": 127}, "at most 126"),
        ("inf2.xlarge", {"max_context": 512, "context_buckets": "128, 1024"}, "needs only 512"),
        ("trn2.48xlarge", {"backend": "neuronx"}, "does not run on Trn2"),
        ("trn3.48xlarge", {"backend": "neuronx"}, "does not run on Trn3"),
        (None, {"backend": "nxd"}, "needs NeuronCores, and none were found"),
        ("gpu", {"target_cores": "1-2"}, "one GPU"),
        ("gpu", {"target_cores": "3"}, "only the GPUs 0-2"),
        ("gpu", {"target_cores": "0"}, "of memory on GPU 0"),
        (None, {"backend": "cuda"}, "The cuda backend needs an NVIDIA GPU, and none was found"),
        ("gpu", {"backend": "cuda", "gpus": [OLD_GPU]}, "capability 8.0 or later, and the Tesla V100 has 7.0"),
        ("gpu", {"backend": "cuda", "gpus": [*GPUS, OLD_GPU], "draft_cores": "3"}, "the Tesla V100 has 7.0"),
        ("gpu", {"backend": "cuda", "weights": "int12"}, "The cuda backend has no int12 weights"),
        ("gpu", {"backend": "torch", "weights": "int8"}, "no int8 weights"),
        ("inf2.xlarge", {"backend": "nxd", "weights": "int12"}, "no int12 weights"),
        ("gpu", {"backend": "torch", "kv_cache_dtype": "int8"}, "The torch backend has no --kv-cache-dtype int8"),
        ("inf2.xlarge", {"backend": "nxd", "kv_cache_dtype": "int8"}, "The nxd backend has no --kv-cache-dtype int8"),
    ],
)
def test_impossible_settings_are_rejected_during_planning(plan_on, machine, settings, expected_text):
    with pytest.raises(Error, match=re.escape(expected_text)):
        plan_on(machine, **settings)


@pytest.mark.parametrize(
    ("backend", "config_overrides", "expected_text"),
    [
        ("neuronx", {"model_type": "qwen2"}, "only for llama"),
        ("neuronx", {"head_dim": 128}, "head_dim"),
        ("neuronx", {"attention_bias": True}, "biases"),
        ("neuronx", {"hidden_act": "gelu"}, "activation"),
        ("neuronx", {"rope_parameters": {"rope_type": "linear", "factor": 2}}, "'linear'"),
        ("nxd", {"model_type": "gpt2"}, "architecture is 'gpt2'"),
        ("nxd", {"model_type": "mistral"}, "sliding window"),
        ("nxd", {"model_type": "qwen3", "rope_scaling": {"type": "yarn", "factor": 4}}, "'yarn'"),
        ("nxd", {"model_type": "qwen3_moe", "num_experts": 8}, "normalize"),
    ],
)
def test_config_that_neuron_library_does_not_implement_is_rejected(plan_on, backend, config_overrides, expected_text):
    with pytest.raises(Error, match=expected_text):
        plan_on("inf2.xlarge", config_overrides=config_overrides, backend=backend)


@pytest.mark.parametrize(
    ("machine", "version", "expected_error"),
    [
        ("inf2.xlarge", "0.8.16251+f3ca5575", None),
        ("trn2.48xlarge", "0.8.16251", None),
        ("trn2.48xlarge", "0.10.18399", None),
        ("trn3.48xlarge", "0.10.18399", None),
        ("inf2.xlarge", "0.10.18399", "0.10.18399 is installed.*below 0.9 on Inf2. Install the nxd extra"),
        ("trn1.32xlarge", "0.9.17334", "0.9.17334 is installed.*below 0.9 on Trn1"),
        ("inf2.xlarge", "0.7.15063", "0.8 or later on Inf2"),
        ("trn3.48xlarge", "0.8.16251", "0.9 or later on Trn3. Install the nxd-trn2 extra"),
    ],
)
def test_nxd_version_must_support_the_chip(plan_on, machine, version, expected_error, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write_distribution(tmp_path, "neuronx-distributed-inference", version))
    if expected_error:
        with pytest.raises(Error, match=expected_error):
            plan_on(machine)
    else:
        assert plan_on(machine).target.graph_config.chip == machine[:4]


def test_chip_inferred_from_visible_cores_rejects_no_version(plan_on, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write_distribution(tmp_path, "neuronx-distributed-inference", "0.10.18399"))
    assert plan_on(None, NEURON_RT_VISIBLE_CORES="0-3").target.backend == "nxd"
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn3")
    assert plan_on(None, NEURON_RT_VISIBLE_CORES="0-3").target.graph_config.chip == "trn3"


def test_chip_name_from_the_driver_takes_precedence(plan_on, tmp_path, monkeypatch):
    monkeypatch.setattr("specd.daemon.planning.neuron.detection.DRIVER_SYSFS_DIRECTORY", tmp_path)
    instance_type = tmp_path / "neuron0/info/architecture/instance_type"
    instance_type.parent.mkdir(parents=True)
    instance_type.write_text("Trn3\n")
    assert plan_on(None, "70b", "lookup", NEURON_RT_VISIBLE_CORES="0-7").target.graph_config.chip == "trn3"
    instance_type.write_text("Trn4\n")
    with pytest.raises(Error, match="are Trn4, which specd does not support"):
        plan_on("trn2.48xlarge", backend="nxd")


def test_missing_library_on_trn2_names_its_extra(plan_on):
    assert any("pip install '.[nxd-trn2]'" in warning for warning in plan_on("trn2.48xlarge").warnings)


@pytest.mark.parametrize(("backend", "expected_cores"), [("nxd", "0"), ("neuronx", "0-1")])
def test_only_nxd_needs_tensor_parallel_size_that_shards_kv_heads(plan_on, backend, expected_cores):
    head_counts = {"num_attention_heads": 12, "num_key_value_heads": 3}
    plan = plan_on("inf2.xlarge", draft="lookup", config_overrides=head_counts, backend=backend)
    assert describe_placements(plan)[0] == expected_cores


def test_auto_selects_torch_only_for_architecture_that_cpu_lacks(plan_on):
    assert plan_on(None).target.backend == "cpu"
    assert plan_on(None, draft="lookup", config_overrides={"model_type": "gemma"}).target.backend == "torch"


def test_kv_cache_dtype_applies_only_to_the_target(plan_on):
    plan = plan_on(None, kv_cache_dtype="int8")
    assert (plan.target.kv_cache_dtype, plan.draft.kv_cache_dtype) == ("int8", "auto")


def test_auto_names_torch_extra_if_it_is_not_installed(plan_on, monkeypatch):
    monkeypatch.setattr(BackendInfo, "is_installed", property(lambda info: not info.libraries))
    with pytest.raises(Error, match=r"architecture is 'gemma'.*pip install '\.\[torch\]'"):
        plan_on(None, draft="lookup", config_overrides={"model_type": "gemma"})

    plan = plan_on("gpu", gpus=[OLD_GPU])
    assert plan.target.backend == "cpu"
    assert "The torch backend may run it. Install the torch extra" in plan.warnings[0]


def test_quantized_target_falls_back_from_old_gpu_and_is_rejected_on_neuron(plan_on):
    overrides = {"quantization_config": {"quant_method": "gguf", "weight_counts": {"Q8_0": 1}}}
    assert plan_on("gpu", "135m", "lookup", config_overrides=overrides).target.backend == "cuda"
    plan = plan_on("gpu", "135m", "lookup", config_overrides=overrides, gpus=[OLD_GPU])
    assert (plan.target.backend, plan.target.weights) == ("cpu", "original")
    assert re.search("The target runs on the CPU.*V100.*Use --backend cpu", plan.warnings[0])
    with pytest.raises(Error, match="Use --backend cpu"):
        plan_on("inf2.xlarge", "135m", "lookup", config_overrides=overrides)


def test_target_graphs_do_not_depend_on_draft(plan_on):
    lookup_plan = plan_on("inf2.xlarge", "8b", "lookup")
    draft_model_plan = plan_on("inf2.xlarge", "8b", "1b")

    assert lookup_plan.target.graph_config == draft_model_plan.target.graph_config
    assert lookup_plan.capacity == draft_model_plan.capacity
    assert (lookup_plan.capacity.max_context, lookup_plan.capacity.max_sequences) == (4096, 4)
    assert lookup_plan.target.graph_config.token_buckets == (256, 512, 1024, 2048, 4224)


def test_dry_run_prints_worker_environments_without_neuron_libraries(write_model, tmp_path):
    env = make_neuron_env(tmp_path, "inf2.24xlarge", with_libraries=False)
    target = write_sparse_weights(write_model("8b"))
    draft = write_sparse_weights(write_model("1b"))

    dry_run = run_command("serve", "--dry-run", "--target", target, "--draft", draft, env=env)

    assert dry_run.returncode == 0
    assert "pip install '.[nxd]'" in dry_run.stderr
    target_env, draft_env = map(parse_printed_environment, dry_run.stdout.split("\ndraft:"))
    assert (target_env["NEURON_RT_VISIBLE_CORES"], draft_env["NEURON_RT_VISIBLE_CORES"]) == ("0-7", "8-11")
    for variable in ("NEURON_RT_ROOT_COMM_ID", "BASE_COMPILE_WORK_DIR"):
        assert target_env[variable] != draft_env[variable]
    assert dry_run.stdout.count("A start would compile") == 2

    real_start = run_command("serve", "--socket", tmp_path / "s", "--target", target, "--draft", draft, env=env)

    assert real_start.returncode == 78
    assert "pip install '.[nxd]'" in real_start.stderr


@pytest.mark.parametrize(
    ("machine", "expected"),
    [("inf2.xlarge", ["0-1", "cpu"]), ("inf2.24xlarge", ["0-7", "8"]), ("gpu", ["GPU 1", "GPU 2"])],
)
def test_automatic_draft_leaves_the_target_its_cores(plan_on, write_model, monkeypatch, machine, expected):
    register_known_draft(monkeypatch, write_model("135m"))
    plan = plan_on(machine, "8b", "auto")
    assert plan.draft
    assert describe_placements(plan) == expected
    assert plan.target.graph_config == plan_on(machine, "8b", "lookup").target.graph_config


def test_auto_takes_cuda_with_defaults_for_a_gpu(plan_on):
    plan = plan_on("gpu", "8b", "1b", gpus=[Gpu(free_mib=81_000)])
    assert [(spec.backend, spec.weights) for spec in (plan.target, plan.draft)] == [
        ("cuda", "original"),
        ("cuda", "int8"),
    ]
    assert (plan.warnings, plan.backend_reason) == ([], None)
    assert plan.capacity.max_sequences == 64
    token_bytes = 4096 * (32 + 16 // 2)
    assert 45e9 < plan.capacity.kv_cache_tokens * token_bytes < 60e9


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [({"gpus": [OLD_GPU]}, "the Tesla V100 has 7.0"), ({"config_overrides": {"model_type": "gemma"}}, "'gemma'")],
)
def test_auto_takes_torch_and_says_why(plan_on, options, expected_text):
    plan = plan_on("gpu", draft="lookup", **options)
    assert (plan.target.backend, plan.target.device) == ("torch", "cuda")
    assert expected_text in plan.backend_reason
    assert plan.warnings == [plan.backend_reason]


def test_cuda_backend_avoids_an_old_gpu(plan_on):
    plan = plan_on("gpu", gpus=[OLD_GPU, Gpu(free_mib=16_000)])
    assert (plan.target.backend, describe_placements(plan)) == ("cuda", ["GPU 1", "GPU 1"])


def test_draft_on_the_targets_gpu_does_not_draft_ahead(plan_on):
    assert plan_on("gpu").drafts_ahead
    assert not plan_on("gpu", CUDA_VISIBLE_DEVICES="1").drafts_ahead
    plan = plan_on("gpu", CUDA_VISIBLE_DEVICES="1", draft_ahead="on")
    assert not plan.drafts_ahead
    assert "--draft-ahead on has no effect" in plan.warnings[0]


@pytest.mark.parametrize(
    ("free_mib", "settings", "expected_flags"),
    [
        ([12_000], {}, "--weights int8"),
        ([8000], {}, "--weights int4"),
        ([6500], {"draft_weights": "bf16"}, "--weights int4 --draft-weights int8"),
        ([81_000, 2400], {"draft_weights": "bf16", "draft_cores": "1"}, "--draft-weights int8"),
    ],
)
def test_insufficient_gpu_memory_names_weight_formats_that_fit(plan_on, free_mib, settings, expected_flags):
    gpus = list(map(Gpu, free_mib))
    with pytest.raises(ModelError, match=f"of memory on GPU.* or use {expected_flags}, with which they need"):
        plan_on("gpu", "8b", "1b", gpus=gpus, **settings)
    flags = {name.replace("-", "_"): value for name, value in re.findall(r"--(\S+) (\S+)", expected_flags)}
    assert plan_on("gpu", "8b", "1b", gpus=gpus, **settings | flags).target.backend == "cuda"


@pytest.mark.parametrize(
    ("role", "settings", "expected_backends"),
    [
        ("target", {}, ["torch", "torch"]),
        ("draft", {}, ["cuda", "torch"]),
        ("target", {"weights": "int8"}, ["cpu", "torch"]),
        ("target", {"draft_backend": "cuda"}, ["torch", "cuda"]),
        ("target", {"backend": "cuda"}, None),
        ("draft", {"draft_backend": "cuda"}, None),
        ("target", {"gpus": [OLD_GPU]}, None),
    ],
)
def test_kernel_failure_replaces_only_an_automatic_backend(plan_on, role, settings, expected_backends):
    plan = plan_on("gpu", "135m", "135m", **settings)
    assert replace_failed_backend(plan, role, ModelError("The weights are damaged.")) is None
    replacement = replace_failed_backend(plan, role, ModelError("A kernel is wrong.", KERNEL_FAILURE))
    assert (replacement and [replacement.target.backend, replacement.draft.backend]) == expected_backends
    assert not replacement or "A kernel is wrong." in replacement.backend_reason
