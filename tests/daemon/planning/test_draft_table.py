"""The draft model that `--draft auto` knows for the sizes of published checkpoints."""

import json

import pytest

from specd.checkpoint.files import Checkpoint
from specd.daemon.planning.draft_table import KNOWN_DRAFTS, NoKnownDraftError, count_active_parameters, find_known_draft
from specd.models.registry import read_model_config

SIZE_KEYS = (
    "model_type",
    "vocab_size",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)


def make_config(*values, **other_keys):
    return dict(zip(SIZE_KEYS, values, strict=True)) | other_keys


GEMMA_4_E2B_KEYS = {
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
}
DRAFT_CONFIGS = {
    "SmolLM2-135M-Instruct": make_config("llama", 49_152, 30, 576, 1536, 9, 3, 64),
    "Llama-3.2-1B-Instruct": make_config("llama", 128_256, 16, 2048, 8192, 32, 8, 64),
    "Qwen2.5-Coder-0.5B-Instruct": make_config("qwen2", 151_936, 24, 896, 4864, 14, 2, 64),
    "Qwen2.5-0.5B-Instruct": make_config("qwen2", 151_936, 24, 896, 4864, 14, 2, 64),
    "Qwen3-0.6B": make_config("qwen3", 151_936, 28, 1024, 3072, 16, 8, 128),
    "Qwen3.5-0.8B": make_config("qwen3_5_text", 248_320, 24, 1024, 3584, 8, 2, 256, linear_num_value_heads=16),
    "gemma-3-1b-it": make_config("gemma3_text", 262_144, 26, 1152, 6912, 4, 1, 256),
    "gemma-3-270m-it": make_config("gemma3_text", 262_144, 18, 640, 2048, 4, 1, 256),
    "gemma-4-E2B-it": make_config("gemma4_text", 262_144, 35, 1536, 6144, 8, 1, 256, **GEMMA_4_E2B_KEYS),
    "granite-3.1-1b-a400m-instruct": make_config(
        "granitemoe", 49_155, 24, 1024, 512, 16, 8, 64, num_local_experts=32, num_experts_per_tok=8
    ),
    "Ministral-3-3B-Instruct-2512-BF16": make_config("mistral", 131_072, 26, 3072, 9216, 32, 8, 128),
}
QWEN2_7B = make_config("qwen2", 152_064, 28, 3584, 18_944, 28, 4, 128)
QWEN3_MOE = make_config("qwen3_moe", 151_936, 48, 2048, 6144, 32, 4, 128, moe_intermediate_size=768, num_experts=128)


def write_checkpoint(directory, config):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    return Checkpoint(str(directory), directory)


@pytest.mark.parametrize("draft", KNOWN_DRAFTS, ids=lambda draft: draft.name)
def test_listed_parameter_count_matches_config(tmp_path, draft):
    checkpoint = write_checkpoint(tmp_path, DRAFT_CONFIGS[draft.name.partition("/")[2]])
    parameter_count = count_active_parameters(read_model_config(checkpoint, "cpu"))
    assert parameter_count == pytest.approx(draft.parameter_count, rel=0.01)


@pytest.mark.parametrize(
    ("config", "expected_name"),
    [
        (make_config("llama", 49_152, 24, 2048, 8192, 32, 32, 64), "SmolLM2-135M-Instruct"),
        (make_config("smollm3", 128_256, 36, 2048, 11_008, 16, 4, 128), "SmolLM2-135M-Instruct"),
        (make_config("llama", 128_256 + 32, 32, 4096, 14_336, 32, 8, 128), "Llama-3.2-1B-Instruct"),
        (QWEN2_7B, "Qwen2.5-0.5B-Instruct"),
        (QWEN3_MOE | {"num_experts_per_tok": 8}, "Qwen3-0.6B"),
        (make_config("qwen3_5_text", 248_320, 64, 5120, 17_408, 24, 4, 256), "Qwen3.5-0.8B"),
        (make_config("gemma3_text", 262_208, 34, 2560, 10_240, 8, 4, 256), "gemma-3-270m-it"),
        (make_config("gemma3_text", 262_208, 48, 3840, 15_360, 16, 8, 256), "gemma-3-1b-it"),
        (make_config("granite", 49_159, 40, 2048, 8192, 32, 8, 64), "granite-3.1-1b-a400m-instruct"),
        (
            {"model_type": "mistral3", "text_config": make_config("mistral", 131_072, 40, 5120, 32_768, 32, 8, 128)},
            "Ministral-3-3B-Instruct-2512-BF16",
        ),
    ],
)
def test_draft_is_found_by_config(tmp_path, config, expected_name):
    assert find_known_draft(write_checkpoint(tmp_path, config)).name.partition("/")[2] == expected_name


@pytest.mark.parametrize(("path", "is_coder"), [("My-Coder-7B", True), ("coder/model", False)])
def test_only_the_last_path_component_selects_qwen_coder(tmp_path, path, is_coder):
    assert ("Coder" in find_known_draft(write_checkpoint(tmp_path / path, QWEN2_7B)).name) == is_coder


@pytest.mark.parametrize(
    ("config", "expected_reason"),
    [
        (make_config("llama", 49_152, 32, 960, 2560, 15, 5, 64), "has 362M active parameters, which is less than 5"),
        (make_config("llama", 128_256, 28, 3072, 8192, 24, 8, 128), "has 3.2B active parameters"),
        (QWEN3_MOE | {"num_experts_per_tok": 4}, "has 2.1B active parameters"),
        (make_config("llama", 32_000, 32, 4096, 11_008, 32, 32, 128), "No draft model is known"),
        (make_config("llama", 49_152, 36, 4096, 14_336, 32, 8, 128), "No draft model is known"),  # Granite Code
        ({"model_type": "gpt2"}, "No draft model is known"),
    ],
)
def test_small_or_unknown_target_has_no_draft(tmp_path, config, expected_reason):
    with pytest.raises(NoKnownDraftError, match=expected_reason):
        find_known_draft(write_checkpoint(tmp_path, config))
