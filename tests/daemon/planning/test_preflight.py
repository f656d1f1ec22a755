"""A model that a worker would reject is rejected before its weights are downloaded, and by --dry-run."""

import os

import pytest
import torch
from huggingface_hub import constants

from specd import ModelError
from specd.backends.protocol import GraphConfig, ModelSpec, Vocabulary
from specd.backends.validation import validate_spec
from specd.checkpoint.remote_header import fetch_header
from tests.support.accelerators import requires_standins, use_neuron_in_process
from tests.support.command import get_error_line
from tests.support.hub import HUB_MODEL_ID, start_mock_hub
from tests.support.models import VOCAB_SIZE, edit_json, edit_tensors, make_model

WEIGHTS_FILE = "model.safetensors"
SHARDABLE_CONFIG = {"hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 2, "pad_token_id": 0}


def make_spec(directory, backend, graph_config=None):
    return ModelSpec(
        backend=backend,
        name="model",
        path=str(directory),
        weights="original",
        vocabulary=Vocabulary(VOCAB_SIZE),
        max_context=128,
        slot_count=1,
        kv_cache_tokens=128,
        thread_count=1,
        graph_config=graph_config,
    )


def remove_norm(directory):
    edit_tensors(directory, lambda tensors: tensors.pop("model.norm.weight"))


def convert_to_int8(directory):
    edit_tensors(directory, lambda tensors: tensors.update({name: tensors[name].to(torch.int8) for name in tensors}))


FAULTS = {  # by the text of the error that each one causes
    "lack the tensor model.norm.weight": remove_norm,
    "config.json implies": lambda directory: edit_json(directory / "config.json", intermediate_size=64),
    "is stored as I8": convert_to_int8,
    "truncated or damaged": lambda directory: os.truncate(directory / WEIGHTS_FILE, 50_000),
}


@pytest.mark.parametrize("backend", ["cpu", "cuda", "torch"])
@pytest.mark.parametrize("expected_text", FAULTS)
def test_faulty_weights_are_rejected(model_copy, backend, expected_text):
    validate_spec(make_spec(model_copy, backend))
    FAULTS[expected_text](model_copy)
    with pytest.raises(ModelError, match=expected_text):
        validate_spec(make_spec(model_copy, backend))


@pytest.mark.parametrize(
    ("config_overrides", "expected_text"),
    [
        ({"model_type": "unreleased"}, "no causal language model of the type 'unreleased'"),
        ({"model_type": "deepseek_v32"}, "cache layers are not supported"),
        ({"model_type": "openai-gpt"}, "takes no KV cache"),
        ({"hidden_act": "unreleased"}, "unreleased"),
    ],
)
def test_torch_rejects_a_config_that_it_cannot_run(model_copy, config_overrides, expected_text):
    edit_json(model_copy / "config.json", **config_overrides)
    with pytest.raises(ModelError, match=expected_text):
        validate_spec(make_spec(model_copy, "torch"))


def test_torch_accepts_tensors_that_transformers_merges(tmp_path):
    spec = make_spec(make_model(tmp_path, "mixtral", num_local_experts=4, **SHARDABLE_CONFIG), "torch")
    validate_spec(spec)
    remove_norm(tmp_path)
    with pytest.raises(ModelError, match="lack the tensor"):
        validate_spec(spec)


@requires_standins
@pytest.mark.parametrize("backend", ["nxd", "neuronx"])
def test_neuron_rejects_missing_tensors_and_architectures(tmp_path, backend):
    directory = make_model(tmp_path / "model", **SHARDABLE_CONFIG)
    graph_config = GraphConfig(
        chip="inf2",
        tensor_parallel_size=1,
        max_draft_tokens=3,
        greedy_only=False,
        context_buckets=(128,),
        token_buckets=(128,),
    )
    spec = make_spec(directory, backend, graph_config)
    with use_neuron_in_process(tmp_path):
        validate_spec(spec)
        remove_norm(directory)
        with pytest.raises(ModelError, match=r"lack the tensor model\.norm\.weight"):
            validate_spec(spec)
        if backend == "nxd":
            edit_json(directory / "config.json", model_type="mixtral")
            with pytest.raises(ModelError, match="this version of NxD"):
                validate_spec(spec)


@pytest.mark.parametrize(("command", "argument"), [("generate", "hi"), ("compile", "--dry-run")])
def test_hub_model_is_rejected_without_a_download(tmp_path, command, argument):
    directory = make_model(tmp_path / "model", shard_size="100KB")
    edit_json(directory / "config.json", num_hidden_layers=3)
    with start_mock_hub(directory, tmp_path / "downloads") as hub:
        hub.token = "hf_secret"
        env = hub.env | {"HF_TOKEN": hub.token}
        message = get_error_line("--target", HUB_MODEL_ID, argument, name=command, env=env)
    assert f"The weights of {HUB_MODEL_ID} lack the tensor model.layers.2." in message
    assert not any(file.endswith(".safetensors") for file in hub.fetched_files)


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_header_is_fetched_and_compared_with_the_file_size(model_copy, tmp_path, monkeypatch, supports_ranges):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    content = (model_copy / WEIGHTS_FILE).read_bytes()
    with start_mock_hub(model_copy, tmp_path / "downloads") as hub:
        hub.supports_ranges = supports_ranges
        base_url = f"{hub.env['HF_ENDPOINT']}/{HUB_MODEL_ID}/resolve/main"
        header = fetch_header(f"{base_url}/{WEIGHTS_FILE}", len(content))
        assert header == content[: 8 + int.from_bytes(content[:8], "little")]
        assert fetch_header(f"{base_url}/{WEIGHTS_FILE}", len(content) - 1) is None
        assert fetch_header(f"{base_url}/config.json", (model_copy / "config.json").stat().st_size) is None
