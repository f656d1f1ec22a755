"""The stand-ins for the Neuron libraries compute the same logits as transformers, and expose every misuse.

B is the batch size, K the query length of a verify graph, and V the vocabulary size.
"""

import importlib
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.accelerators import STANDIN_PACKAGES, STANDIN_PATH, STANDINS_DIRECTORY, write_distribution
from tests.support.models import compute_reference_logits, edit_json, make_model, make_random_tokens

TOKEN_IDS = make_random_tokens(40)
SLOT_COUNT = 2
VERIFY_LENGTH = 4
MAX_LENGTH = 32
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
NXD_INT8_OPTIONS = {
    "quantized": True,
    "quantized_checkpoints_path": "int8.pt",
    "quantization_type": "per_channel_symmetric",
}
SILENT_MISUSE = "SilentMisuseError"


def list_imported_standins():
    return [name for name in sys.modules if name.partition(".")[0] in STANDIN_PACKAGES]


@pytest.fixture(autouse=True)
def runtime(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("STANDIN_", "NEURON_")):
            monkeypatch.delenv(name)
    monkeypatch.syspath_prepend(STANDINS_DIRECTORY)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STANDIN_LOCKS", str(tmp_path / "locks"))
    monkeypatch.setenv("BASE_COMPILE_WORK_DIR", str(tmp_path / "scratch"))
    for name in list_imported_standins():  # monkeypatch restores the modules that other tests imported
        monkeypatch.delitem(sys.modules, name)
    module = importlib.import_module("neuron_standin.runtime")
    yield module
    module.release_resources()
    for name in list_imported_standins():
        del sys.modules[name]


@pytest.fixture(scope="module")
def expected_logits(tiny_model):
    return compute_reference_logits(tiny_model, TOKEN_IDS)


def import_neuronx():
    return importlib.import_module("transformers_neuronx")


def import_nxd(submodule):
    return importlib.import_module(f"neuronx_distributed_inference.{submodule}")


def make_inputs(starts, query_length):
    """Return token ids and positions of shape [B, query_length], and slots of shape [B].

    `starts` maps each slot to its first position in TOKEN_IDS.
    """
    positions = torch.tensor(list(starts.values()))[:, None] + torch.arange(query_length)
    return torch.tensor(TOKEN_IDS)[positions], positions, torch.tensor(list(starts))


class NeuronxDriver:
    """The methods of both drivers take the `starts` of `make_inputs`, and return logits of shape [B, row_count, V]."""

    def __init__(
        self, directory, verify_length=VERIFY_LENGTH, slot_count=SLOT_COUNT, load=True, neuron_options=None, **options
    ):
        library = import_neuronx()
        batching_config = library.ContinuousBatchingConfig(batch_size_for_shared_caches=slot_count)
        config = library.NeuronConfig(continuous_batching=batching_config, **neuron_options or {})
        defaults = {"batch_size": slot_count, "n_positions": [16, MAX_LENGTH], "context_length_estimate": [8, 16]}
        self.model = library.LlamaForSampling.from_pretrained(directory, neuron_config=config, **defaults | options)
        if verify_length:
            self.model.enable_speculative_decoder(verify_length)
        if load:
            self.model.to_neuron()

    def prefill(self, slot, num_tokens):
        return self.decode({slot: 0}, num_tokens)

    def decode(self, starts, query_length=1):
        return self.model(*make_inputs(starts, query_length))[:, None]

    def verify(self, starts, query_length=VERIFY_LENGTH):
        logits = self.model.speculative_forward(*make_inputs(starts, query_length), speculation_length=query_length)
        return logits.permute(2, 0, 1)


class NxdDriver:
    def __init__(self, directory, verify_length=VERIFY_LENGTH, load=True, **options):
        model_type = json.loads((directory / "config.json").read_text())["model_type"]
        model_class = import_nxd("utils.constants").MODEL_TYPES[model_type]["causal-lm"]
        defaults = {
            "batch_size": SLOT_COUNT,
            "ctx_batch_size": 1,
            "seq_len": MAX_LENGTH,
            "context_encoding_buckets": [8, 16],
        }
        neuron_config = model_class.get_neuron_config_cls()(
            is_continuous_batching=True, enable_bucketing=True, speculation_length=verify_length, **defaults | options
        )
        load_config = import_nxd("utils.hf_adapter").load_pretrained_config(directory)
        self.model = model_class(directory, model_class.get_config_cls()(neuron_config, load_config=load_config))
        if neuron_config.quantized:
            model_class.save_quantized_state_dict(directory, self.model.config)
        if load:
            self.model.compile("artifacts")
            self.model.load("artifacts")

    def prefill(self, slot, num_tokens):
        return self.decode({slot: 0}, num_tokens, attention_mask=torch.ones(1, num_tokens, dtype=torch.long))

    def decode(self, starts, query_length=1, **overrides):
        return self.model(**self.make_arguments(starts, query_length) | overrides).logits

    def verify(self, starts, query_length=VERIFY_LENGTH, **overrides):
        return self.decode(starts, query_length, **overrides)

    def make_arguments(self, starts, query_length):
        token_ids, positions, slots = make_inputs(starts, query_length)
        return {
            "input_ids": token_ids,
            "attention_mask": (torch.arange(max(1, *starts.values())) < positions[:, :1]).long(),
            "position_ids": positions,
            "seq_ids": slots,
            "sampling_params": import_nxd("modules.generation.sampling").prepare_sampling_params(len(starts)),
        }


def prefill_both_slots(driver):
    """Write 9 tokens to slot 0 and 3 tokens to slot 1, and return `driver`."""
    driver.prefill(0, 9)
    driver.prefill(1, 3)
    return driver


def compute_max_error(logits, expected_logits, starts):
    """Return the largest difference between each `logits[i]` and `expected_logits` from position `starts[i]`."""
    expected_rows = [expected_logits[start : start + logits.shape[1]] for start in starts]
    return np.abs(logits.numpy() - expected_rows).max()


def edit_config(directory, **changes):
    edit_json(directory / "config.json", **changes)
    return directory


def compile_and_reload_neuronx(directory, **reload_options):
    compiled_model = NeuronxDriver(directory, load=False).model
    compiled_model.cpu_compile()
    compiled_model.save("graphs")
    driver = NeuronxDriver(directory, load=False, **reload_options)
    driver.model.load("graphs")
    driver.model.to_neuron()
    return driver


@pytest.mark.parametrize(
    ("driver_class", "family", "model_options"),
    [
        (NeuronxDriver, "llama", {"shard_size": "50KB", "tie_word_embeddings": True}),
        (NeuronxDriver, "llama", {"rope_parameters": dict(LLAMA3_ROPE)}),
        (NxdDriver, "llama", {"rope_parameters": dict(LLAMA3_ROPE)}),
        (NxdDriver, "llama", {"head_dim": 16, "attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
        (NxdDriver, "qwen2", {"shard_size": "50KB", "tie_word_embeddings": True}),
        (NxdDriver, "qwen3", {"head_dim": 16}),
        (NxdDriver, "mistral", {"sliding_window": None}),
    ],
)
def test_every_pass_matches_transformers(driver_class, family, model_options, tmp_path):
    directory = make_model(tmp_path / "model", family, **model_options)
    expected = compute_reference_logits(directory, TOKEN_IDS)
    if "rope_parameters" in model_options:  # the libraries read only the keys of transformers 4
        assert compute_max_error(driver_class(directory).prefill(0, 16), expected, [15]) > 0.01
        edit_config(directory, rope_theta=LLAMA3_ROPE["rope_theta"], rope_scaling=LLAMA3_ROPE)
    target = prefill_both_slots(driver_class(directory))
    draft = prefill_both_slots(driver_class(directory, verify_length=0))

    assert compute_max_error(target.verify({0: 9, 1: 3}), expected, [9, 3]) < 1e-4
    assert compute_max_error(target.verify({0: 13, 1: 2}), expected, [13, 2]) < 1e-4
    assert compute_max_error(target.prefill(1, 16), expected, [15]) < 1e-4
    assert compute_max_error(draft.decode({0: 9, 1: 3}), expected, [9, 3]) < 1e-4


def test_int8_logits_are_close_but_not_exact(tiny_model, expected_logits):
    quantization_config = import_neuronx().QuantizationConfig(dequant_dtype="f32")
    neuronx_driver = NeuronxDriver(tiny_model, neuron_options={"quant": quantization_config})
    for driver in (neuronx_driver, NxdDriver(tiny_model, **NXD_INT8_OPTIONS)):
        assert 1e-3 < compute_max_error(driver.prefill(0, 9), expected_logits, [8]) < 0.5


def test_int8_accepts_tied_embeddings_and_biases_in_unconverted_modules(tmp_path):
    directory = make_model(tmp_path / "model", "qwen2", tie_word_embeddings=True, num_key_value_heads=1)
    options = {"modules_to_not_convert": ["lm_head", "self_attn"], "save_sharded_checkpoint": True, "tp_degree": 2}
    logits = NxdDriver(directory, **options, **NXD_INT8_OPTIONS).prefill(0, 9)
    assert compute_max_error(logits, compute_reference_logits(directory, TOKEN_IDS), [8]) < 0.5


def test_greedy_graphs_return_token_ids(tiny_model, expected_logits):
    argmax_ids = expected_logits.argmax(1).tolist()
    expected_token_ids = [argmax_ids[9:13], argmax_ids[3:7]]
    generation_config = import_neuronx().GenerationConfig(do_sample=False)
    sampling_config = import_nxd("models.config").OnDeviceSamplingConfig()
    neuronx = prefill_both_slots(NeuronxDriver(tiny_model, neuron_options={"on_device_generation": generation_config}))
    nxd = prefill_both_slots(NxdDriver(tiny_model, on_device_sampling_config=sampling_config))

    neuronx_output = neuronx.model.speculative_forward(*make_inputs({0: 9, 1: 3}, VERIFY_LENGTH), VERIFY_LENGTH)
    nxd_output = nxd.model(**nxd.make_arguments({0: 9, 1: 3}, VERIFY_LENGTH))

    assert neuronx_output.tolist() == expected_token_ids
    assert nxd_output.tokens.tolist() == expected_token_ids
    assert nxd_output.logits is None


def test_nxd_generation_graph_accepts_position_zero(tiny_model, expected_logits):
    driver = prefill_both_slots(NxdDriver(tiny_model))
    arguments = driver.make_arguments({0: 9, 1: 0}, VERIFY_LENGTH)
    logits = driver.model.get_generation_model()(*arguments.values(), None, None)
    assert compute_max_error(logits, expected_logits, [9, 0]) < 1e-4


def test_artifacts_are_reused_and_calls_are_logged(model_copy, expected_logits, monkeypatch):
    monkeypatch.setenv("STANDIN_COMPILE_LOG", "compiles")
    monkeypatch.setenv("STANDIN_CALL_LOG", "calls")
    monkeypatch.setenv("STANDIN_COMPILE_SECONDS", "0.01")
    neuronx_driver = compile_and_reload_neuronx(model_copy)
    nxd_driver = NxdDriver(model_copy, save_sharded_checkpoint=True, load=False)
    nxd_driver.model.compile("artifacts")
    shutil.rmtree(model_copy)
    nxd_driver.model.load("artifacts")

    for driver in (neuronx_driver, nxd_driver):
        assert compute_max_error(prefill_both_slots(driver).verify({0: 9, 1: 3}), expected_logits, [9, 3]) < 1e-4
    assert len(Path("compiles").read_text().splitlines()) == 2
    assert Path("calls").read_text().splitlines() == ["prefill 9", "prefill 3", "verify 2 4"] * 2


def enable_verify_graph_after_loading(directory):
    driver = prefill_both_slots(NeuronxDriver(directory, verify_length=0))
    driver.model.enable_speculative_decoder(VERIFY_LENGTH)
    driver.verify({0: 9, 1: 3})


def compile_in_daemonic_process(directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(multiprocessing.current_process(), "daemon", True)
        NeuronxDriver(directory)


def load_nxd_artifacts_of_other_config(directory):
    NxdDriver(directory)
    NxdDriver(directory, verify_length=2, load=False).model.load("artifacts")


PROMPT_IDS, PROMPT_POSITIONS, PROMPT_SLOTS = make_inputs({0: 0}, 3)
VALID_STARTS = {0: 1, 1: 1}
OVERRUNNING_STARTS = {0: 1, 1: MAX_LENGTH - VERIFY_LENGTH + 1}
# Each value is the name of the expected exception class, and a function of the path of a model that it may modify.
MISUSES = {
    "tp_degree exceeds core count": ("RuntimeError", lambda path: NeuronxDriver(path, tp_degree=4)),
    "neuronx not loaded": ("ValueError", lambda path: NeuronxDriver(path, load=False).prefill(0, 3)),
    "neuronx config keyword": ("AssertionError", lambda path: import_neuronx().NeuronConfig(quantize=None)),
    "neuronx batching keyword": (
        "AssertionError",
        lambda path: import_neuronx().ContinuousBatchingConfig(max_num_seqs=1, slots=1),
    ),
    "neuronx model keyword": ("TypeError", lambda path: NeuronxDriver(path, n_position=8)),
    "neuronx batch_size": ("AssertionError", lambda path: NeuronxDriver(path, batch_size=[SLOT_COUNT])),
    "neuronx context bucket": ("AssertionError", lambda path: NeuronxDriver(path, context_length_estimate=[64])),
    "neuronx rope": (
        "ValueError",
        lambda path: NeuronxDriver(edit_config(path, rope_scaling={"type": "linear", "factor": 2.0})),
    ),
    "neuronx int4": ("NotImplementedError", lambda path: import_neuronx().QuantizationConfig(quant_dtype="s4")),
    "neuronx mismatched artifacts": ("FileNotFoundError", lambda path: compile_and_reload_neuronx(path, amp="bf16")),
    "neuronx daemonic process": ("AssertionError", compile_in_daemonic_process),
    "neuronx save before compile": (
        "AttributeError",
        lambda path: NeuronxDriver(path, load=False).model.save("graphs"),
    ),
    "neuronx verify graph enabled after load": ("TypeError", enable_verify_graph_after_loading),
    "neuronx long prompt": ("AssertionError", lambda path: NeuronxDriver(path).prefill(0, 17)),
    "neuronx no cache_ids": ("AttributeError", lambda path: NeuronxDriver(path).model(PROMPT_IDS, None, PROMPT_SLOTS)),
    "neuronx flat cache_ids": (
        "AssertionError",
        lambda path: NeuronxDriver(path).model(PROMPT_IDS, PROMPT_POSITIONS[0], PROMPT_SLOTS),
    ),
    "neuronx decode beyond max length": ("StopIteration", lambda path: NeuronxDriver(path).decode({0: MAX_LENGTH})),
    "neuronx verify beyond max length": ("StopIteration", lambda path: NeuronxDriver(path).verify(OVERRUNNING_STARTS)),
    "neuronx prefill from nonzero position": ("AssertionError", lambda path: NeuronxDriver(path).decode({0: 1}, 3)),
    "neuronx dtypes": (
        "RuntimeError",
        lambda path: NeuronxDriver(path).model(PROMPT_IDS[:, :1], PROMPT_POSITIONS[:, :1].int(), PROMPT_SLOTS),
    ),
    "neuronx uncompiled B": ("AssertionError", lambda path: NeuronxDriver(path).verify({0: 1})),
    "neuronx B above K": (
        "AssertionError",
        lambda path: NeuronxDriver(path, verify_length=2, slot_count=3).verify({0: 1, 1: 1, 2: 1}, 2),
    ),
    "neuronx verify longer than K": (
        "RuntimeError",
        lambda path: NeuronxDriver(path).verify(VALID_STARTS, VERIFY_LENGTH + 1),
    ),
    "neuronx K selected from unsorted set": (
        "RuntimeError",
        lambda path: NeuronxDriver(path, verify_length=[2, 4, 8]).verify(VALID_STARTS, 8),
    ),
    "neuronx no K": (
        "AssertionError",
        lambda path: NeuronxDriver(path).model.speculative_forward(*make_inputs(VALID_STARTS, VERIFY_LENGTH)),
    ),
    "neuronx biases": (SILENT_MISUSE, lambda path: NeuronxDriver(make_model(path, attention_bias=True))),
    "neuronx head_dim": ("AssertionError", lambda path: NeuronxDriver(make_model(path, head_dim=16))),
    "neuronx activation": (SILENT_MISUSE, lambda path: NeuronxDriver(edit_config(path, hidden_act="gelu"))),
    "neuronx K is a bucket": (SILENT_MISUSE, lambda path: NeuronxDriver(path, verify_length=16)),
    "neuronx verify at 0": (SILENT_MISUSE, lambda path: NeuronxDriver(path).verify({0: 0, 1: 1})),
    "nxd not loaded": ("RuntimeError", lambda path: NxdDriver(path, load=False).prefill(0, 3)),
    "nxd context bucket": ("AssertionError", lambda path: NxdDriver(path, max_context_length=8)),
    "nxd generation bucket": ("AssertionError", lambda path: NxdDriver(path, token_generation_buckets=[64])),
    "nxd int8 without a path": ("AssertionError", lambda path: NxdDriver(path, quantized=True)),
    "nxd ctx_batch_size": ("AssertionError", lambda path: NxdDriver(path, ctx_batch_size=SLOT_COUNT)),
    "nxd batch buckets": ("ValueError", lambda path: NxdDriver(path, token_generation_batches=[1])),
    "nxd long prompt": ("ValueError", lambda path: NxdDriver(path).prefill(0, 17)),
    "nxd mask beyond largest bucket": ("ValueError", lambda path: NxdDriver(path).verify(OVERRUNNING_STARTS)),
    "nxd decode without decode graph": ("AttributeError", lambda path: NxdDriver(path).decode(VALID_STARTS)),
    "nxd uncompiled query length": (
        "ValueError",
        lambda path: NxdDriver(path, verify_length=0).decode(VALID_STARTS, 2),
    ),
    "nxd default sampling_params": ("ValueError", lambda path: NxdDriver(path).decode({0: 0}, sampling_params=None)),
    "nxd speculation on the CPU": ("NotImplementedError", lambda path: NxdDriver(path, load=False).model.to_cpu()),
    "nxd no positions": ("AttributeError", lambda path: NxdDriver(path).verify(VALID_STARTS, position_ids=None)),
    "nxd keyword": (SILENT_MISUSE, lambda path: NxdDriver(path, trace_tokengen_model=False)),
    "nxd mismatched artifacts": (SILENT_MISUSE, load_nxd_artifacts_of_other_config),
    "nxd K is a bucket": (SILENT_MISUSE, lambda path: NxdDriver(path, verify_length=8)),
    "nxd position 0": (SILENT_MISUSE, lambda path: NxdDriver(path).verify({0: 5, 1: 0})),
    "nxd beyond max length": (
        SILENT_MISUSE,
        lambda path: NxdDriver(path, verify_length=0).decode({0: 1, 1: MAX_LENGTH}),
    ),
    "nxd sliding window": (SILENT_MISUSE, lambda path: NxdDriver(edit_config(path, model_type="mistral"))),
    "nxd tied int8": (
        SILENT_MISUSE,
        lambda path: NxdDriver(edit_config(path, tie_word_embeddings=True), **NXD_INT8_OPTIONS),
    ),
    "nxd int8 with biases": (
        "NotImplementedError",
        lambda path: NxdDriver(make_model(path, "qwen2"), **NXD_INT8_OPTIONS),
    ),
    "nxd indivisible KV head count": ("RuntimeError", lambda path: NxdDriver(path, tp_degree=2)),
}


@pytest.mark.parametrize(("expected_class_name", "misuse_library"), MISUSES.values(), ids=MISUSES)
def test_misuse_raises(expected_class_name, misuse_library, model_copy):
    with pytest.raises(Exception) as error_info:
        misuse_library(model_copy)
    assert error_info.type.__name__ == expected_class_name, error_info.value


ALL_ONES = torch.ones(SLOT_COUNT, 13, dtype=torch.long)


def verify_after_decode_that_omits_slot(driver):
    driver.decode({1: 3})
    return driver.verify({0: 9, 1: 4})


def verify_after_partial_batch(driver):
    driver.verify({1: 3}, input_ids=ALL_ONES[:1, :VERIFY_LENGTH])
    return driver.verify({0: 9, 1: 3})


SILENT_CORRUPTIONS = {  # each function returns logits whose first batch row should start at position 9
    "neuronx decode omits a slot": (NeuronxDriver, verify_after_decode_that_omits_slot),
    "neuronx unsorted batch": (NeuronxDriver, lambda driver: driver.verify({1: 3, 0: 9}).flip(0)),
    "neuronx skipped positions": (NeuronxDriver, lambda driver: driver.verify({0: 9, 1: 9}).flip(0)),
    "nxd no mask": (NxdDriver, lambda driver: driver.verify({0: 9, 1: 3}, attention_mask=None)),
    "nxd mask covers new tokens": (NxdDriver, lambda driver: driver.verify({0: 9, 1: 3}, attention_mask=ALL_ONES)),
    "nxd unsorted batch": (NxdDriver, lambda driver: driver.verify({1: 3, 0: 9}).flip(0)),
    "nxd partial batch": (NxdDriver, verify_after_partial_batch),
}


@pytest.mark.parametrize(("driver_class", "misuse_driver"), SILENT_CORRUPTIONS.values(), ids=SILENT_CORRUPTIONS)
def test_silent_misuse_corrupts_logits(driver_class, misuse_driver, tiny_model, expected_logits):
    logits = misuse_driver(prefill_both_slots(driver_class(tiny_model)))[:1]
    assert logits.isfinite().all()
    assert compute_max_error(logits, expected_logits, [9]) > 0.01


def test_neuronx_short_verify_pads_over_valid_kv_cache(tiny_model, expected_logits):
    driver = prefill_both_slots(NeuronxDriver(tiny_model))
    driver.prefill(0, 16)
    driver.verify({0: 16, 1: 3}, VERIFY_LENGTH - 1)
    assert compute_max_error(driver.decode({0: 16, 1: 3})[:1], expected_logits, [16]) > 0.01


def test_nxd_single_token_prompt_gets_logits_of_padding(tiny_model, expected_logits):
    assert compute_max_error(NxdDriver(tiny_model).prefill(0, 1), expected_logits, [0]) > 0.01
    assert compute_max_error(NxdDriver(tiny_model).prefill(0, 2), expected_logits, [1]) < 1e-4


@pytest.mark.parametrize(("cores", "tp_degree"), [("3-1", 1), ("1,0", 1), ("0,2", 1), ("31-32", 1), ("0-7", 4)])
def test_invalid_placement_is_rejected(cores, tp_degree, runtime, monkeypatch):
    monkeypatch.setenv("STANDIN_INSTANCE", "trn1.32xlarge")
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", cores)
    with pytest.raises(RuntimeError):
        runtime.start_runtime(tp_degree)


@pytest.mark.parametrize(
    "statement", ["start_runtime(1)", "claim_resources('port 4000')", "claim_resources('scratch directory {}')"]
)
def test_claimed_resources_exclude_other_processes_until_released(statement, tiny_model, runtime, monkeypatch):
    def claim_in_subprocess():
        code = "from neuron_standin.runtime import *; " + statement.format(Path("scratch").resolve())
        env = os.environ | {"PYTHONPATH": str(STANDINS_DIRECTORY), "NEURON_RT_VISIBLE_CORES": "1"}
        return subprocess.run([sys.executable, "-S", "-c", code], env=env, capture_output=True, text=True)

    monkeypatch.setenv("NEURON_RT_ROOT_COMM_ID", "127.0.0.1:4000")
    NxdDriver(tiny_model)
    assert "NeuronCore(s) not available" in claim_in_subprocess().stderr
    runtime.release_resources()
    NeuronxDriver(tiny_model, load=False).model.cpu_compile()
    assert claim_in_subprocess().returncode == 0


@pytest.mark.parametrize(("instance", "core_count"), [("inf2.xlarge", 2), ("inf2.24xlarge", 12), ("trn2.48xlarge", 64)])
def test_neuron_ls_describes_instance(instance, core_count, monkeypatch):
    monkeypatch.setenv("STANDIN_INSTANCE", instance)
    monkeypatch.setenv("PATH", STANDIN_PATH)
    chips = json.loads(subprocess.check_output(["neuron-ls", "-j"]))

    assert sum(chip["nc_count"] for chip in chips) == core_count
    assert ("neuroncore_ids" in chips[0]) == instance.startswith("trn2")
    assert subprocess.run(["neuron-ls", "--wide"], capture_output=True).returncode != 0


@pytest.mark.parametrize(("instance", "version"), [("inf2.xlarge", "0.10.18399"), ("trn3.48xlarge", "0.8.16251")])
def test_nxd_rejects_chip_that_its_version_does_not_support(instance, version, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_INSTANCE", instance)
    monkeypatch.syspath_prepend(write_distribution(tmp_path, "neuronx-distributed-inference", version))
    with pytest.raises(RuntimeError, match="cannot compile for"):
        NxdDriver(tiny_model)
