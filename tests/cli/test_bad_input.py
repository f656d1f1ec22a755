"""Invalid input gives one line that names the cause, a non-zero exit status, no traceback and no orphaned process."""

import os
import socket

import pytest
import torch

from tests.cli.in_process import invoke_failing_command
from tests.support.command import get_error_line
from tests.support.hub import HUB_MODEL_ID, start_mock_hub
from tests.support.models import edit_json, edit_tensors, make_model

WEIGHTS_FILE = "model.safetensors"


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ([""], "prompt is empty"),
        ([" \n"], "prompt is empty"),
        (["--raw"], "prompt is empty"),
        (["--prompt-file", "no\nsuch"], r"no\nsuch: No such file"),
        (["--raw", "--max-context", 64, "1" * 70], "has 70 tokens, but max_context is 64"),
        (["--max-context", 513, "hi"], "at most 512"),
        (["--temperature", "nan", "hi"], "--temperature is nan"),
        (["--top-p", 1.5, "hi"], "--top-p is 1.5, but must be from 0 to 1"),
        (["--max-tokens", 0, "hi"], "--max-tokens is 0"),
        (["--seed", 2**64, "hi"], "--seed"),
        (["--top-k", "many", "hi"], "--top-k"),
        (["--stop", "", "hi"], "--stop is empty"),
        (["--weights", "int3", "hi"], "one of: auto, original, bf16, int12, int8"),
        (["--target-cores", 9999, "hi"], "may use only the cores"),
        (["--raw", "--system", "x", "hi"], "--system needs the chat template"),
        (["--draft", "./nowhere", "hi"], "'./nowhere' is neither a directory nor a Hugging Face id"),
    ],
)
def test_invalid_prompt_or_setting_is_rejected(tiny_model, arguments, expected_error):
    assert expected_error in invoke_failing_command("generate", "--target", tiny_model, *arguments)


def test_prompt_argument_that_is_not_utf8_is_rejected(tiny_model):
    assert "not UTF-8" in get_error_line("--target", tiny_model, b"caf\xe9")


@pytest.mark.parametrize(
    ("stdin", "expected_error"),
    [
        pytest.param("hi".encode("utf-16"), "not UTF-8", id="utf-16"),
        pytest.param(b"a " * 10**6, "max_context is 512", id="exceeds-context"),
        pytest.param(b"a" * 8_000_001, "more than 8,000,000", id="exceeds-input-limit"),
    ],
)
def test_invalid_piped_input_is_rejected(tiny_model, stdin, expected_error):
    assert expected_error in get_error_line("--target", tiny_model, stdin=stdin)


@pytest.mark.parametrize(
    ("config_changes", "expected_error"),
    [
        ({"model_type": "gpt2"}, "architecture is 'gpt2'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "gguf. Use an unquantized copy, with --weights"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "requires remote code"),
        ({"model_type": "gemma4_assistant"}, "looks like a Gemma assistant head"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, "is an EAGLE-3 head, not a complete model"),
        ({"medusa_num_heads": 2}, "looks like a Medusa head"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "architecture is 'mistral4'"),
        ({"quantization": {"bits": 4}}, "already quantized (MLX)"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"hidden_size": "72"}, "hidden_size"),
        ({"intermediate_size": 10**11}, "GB of memory"),
        ({"intermediate_size": 64}, "config.json implies (64, 72)"),
    ],
)
def test_unsupported_model_config_is_rejected(model_copy, config_changes, expected_error):
    edit_json(model_copy / "config.json", **config_changes)
    assert expected_error in invoke_failing_command("generate", "--target", model_copy, "--backend", "cpu", "hi")


CORRUPTIONS_BY_ERROR = {
    "lacks its weight file model.safetensors": lambda model: (model / WEIGHTS_FILE).unlink(),
    "is truncated or damaged": lambda model: os.truncate(model / WEIGHTS_FILE, 50_000),
    "Git LFS pointer": lambda model: (model / WEIGHTS_FILE).write_text("version https://git-lfs.github.com/spec/v1\n"),
    "pickled weights": lambda model: (model / WEIGHTS_FILE).rename(model / "pytorch_model.bin"),
    "lack the tensor lm_head.weight": lambda model: edit_tensors(model, lambda tensors: tensors.pop("lm_head.weight")),
    "no tokenizer.json": lambda model: (model / "tokenizer.json").rename(model / "tokenizer.model"),
    "is not a GGUF file": lambda model: (model / WEIGHTS_FILE).rename(model / "model-Q4_K_M.gguf"),
    "Mistral's own format": lambda model: (model / WEIGHTS_FILE).rename(model / "consolidated.safetensors"),
    "LoRA adapter": lambda model: (model / "config.json").rename(model / "adapter_config.json"),
    "is not valid JSON": lambda model: os.truncate(model / "config.json", 20),
    "no chat template. Use --raw": lambda model: (model / "tokenizer_config.json").unlink(),
}


@pytest.mark.parametrize("expected_error", CORRUPTIONS_BY_ERROR)
def test_corrupt_checkpoint_is_rejected(model_copy, expected_error):
    CORRUPTIONS_BY_ERROR[expected_error](model_copy)
    assert expected_error in invoke_failing_command("generate", "--target", model_copy, "hi")


def test_missing_shard_of_draft_model_is_named(tiny_model, tmp_path):
    make_model(tmp_path, dtype=torch.float32, shard_size="100KB")
    shard_path = sorted(tmp_path.glob("model-*"))[1]
    shard_path.unlink()
    assert shard_path.name in invoke_failing_command("generate", "--target", tiny_model, "--draft", tmp_path, "hi")


def test_unknown_model_id_is_rejected(tiny_model, tmp_path):
    with start_mock_hub(tiny_model, tmp_path) as hub:
        assert "was not found" in get_error_line("--target", "maker/missing", "hi", env=hub.env)


def test_unreachable_hub_is_reported(tmp_path):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))  # bound but not listening, so connections are refused
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{closed_port.getsockname()[1]}", "HF_HUB_CACHE": tmp_path}
        assert f"Cannot download {HUB_MODEL_ID}" in get_error_line("--target", HUB_MODEL_ID, "hi", env=env)


@pytest.mark.parametrize(
    ("expected_error", "config_changes"),
    [
        pytest.param("architecture is", {"model_type": "gpt2"}, id="model-type"),
        pytest.param("GB of memory", {"intermediate_size": 10**11}, id="size"),
    ],
)
def test_weights_are_not_downloaded_if_validation_fails(
    tiny_model, model_copy, tmp_path, expected_error, config_changes
):
    edit_json(model_copy / "config.json", **config_changes)
    arguments = ["--target", HUB_MODEL_ID, "--draft", model_copy, "--backend", "cpu", "hi"]
    with start_mock_hub(tiny_model, tmp_path / "home") as hub:
        assert expected_error in get_error_line(*arguments, env=hub.env)
    assert "config.json" in hub.fetched_files
    assert WEIGHTS_FILE not in hub.fetched_files
