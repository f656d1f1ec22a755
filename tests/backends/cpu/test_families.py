"""Each model family agrees with transformers on the cpu backend, in every checkpoint layout that transformers loads."""

import re

import numpy as np
import pytest
import torch

from tests.support.families import (
    FAMILY_OPTIONS,
    FULL,
    LAYER_TYPE_CASES,
    SLIDING,
    edit_text_config,
    make_rope_parameters,
)
from tests.support.models import (
    compute_logits,
    compute_reference_logits,
    edit_json,
    edit_tensors,
    make_model,
    make_random_tokens,
)

TOKEN_IDS = make_random_tokens(100)
# With fp16 weights, only attention rounds. The logits have a standard deviation of about 1.
MAX_TOKEN_ERROR = 0.005
LONGROPE_FACTORS = {key: FAMILY_OPTIONS["phi3"]["rope_parameters"][key] for key in ("short_factor", "long_factor")}


def make_case(directory, case_name, dtype=torch.float16, **overrides):
    return make_model(directory, dtype=dtype, **FAMILY_OPTIONS[case_name] | overrides)


def compute_token_errors(logits, expected):
    """Return the RMS error of each token's logits."""
    return np.sqrt(np.mean((logits - expected) ** 2, axis=1))


def assert_logits_close(logits, expected):
    """Assert that 90% of the tokens are within MAX_TOKEN_ERROR. Rounding may route the others to another expert."""
    assert np.isfinite(logits).all()
    assert np.quantile(compute_token_errors(logits, expected), 0.9) < MAX_TOKEN_ERROR


@pytest.fixture
def assert_matches_transformers(backend_factory):
    def assert_matches(directory):
        logits = compute_logits(backend_factory(directory), TOKEN_IDS)
        assert_logits_close(logits, compute_reference_logits(directory, TOKEN_IDS))

    return assert_matches


@pytest.mark.parametrize("case_name", FAMILY_OPTIONS)
def test_logits_match_transformers(tmp_path, backend_factory, case_name):
    directory = make_case(tmp_path, case_name)
    expected = compute_reference_logits(directory, TOKEN_IDS)
    bf16_logits = compute_reference_logits(directory, TOKEN_IDS, torch.bfloat16)
    logits = compute_logits(backend_factory(directory), TOKEN_IDS)

    assert_logits_close(logits, expected)
    assert compute_token_errors(logits, expected).mean() <= compute_token_errors(bf16_logits, expected).mean()


@pytest.mark.parametrize("case_name", LAYER_TYPE_CASES)
def test_error_of_each_weight_format_is_bounded(tmp_path, backend_factory, case_name):
    directory = make_case(tmp_path, case_name, torch.bfloat16)
    expected = compute_reference_logits(directory, TOKEN_IDS)
    bf16_error = np.median(
        compute_token_errors(compute_reference_logits(directory, TOKEN_IDS, torch.bfloat16), expected)
    )

    for weights, max_error_ratio in [("original", 1), ("int12", 0.2), ("int8", 4), ("int4", 24)]:
        logits = compute_logits(backend_factory(directory, weights=weights), TOKEN_IDS)
        assert np.median(compute_token_errors(logits, expected)) <= max_error_ratio * bf16_error, weights


@pytest.mark.parametrize(
    ("case_name", "overrides"),
    [
        ("smollm3", {"attention_bias": True, "mlp_bias": True}),
        ("granitemoeshared", {"shared_intermediate_size": 0, "attention_bias": True}),
        ("granitemoe", {"num_experts_per_tok": 7}),
        ("mixtral", {"num_experts_per_tok": 1}),
        ("gemma3_text", {"attention_bias": True}),
        (
            "gemma4_text, experts",
            {"attention_bias": True, "hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": 301},
        ),
        ("gemma4_unified", {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}),
        ("ministral3", {"sliding_window": 21}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 21, "attention_bias": True}),
        ("gpt_oss", {"attention_bias": False}),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 3, "linear_num_value_heads": 2, "attention_bias": True}),
        ("qwen3_next", {"norm_topk_prob": False, "decoder_sparse_step": 3}),
    ],
)
def test_optional_features_match_transformers(tmp_path, assert_matches_transformers, case_name, overrides):
    assert_matches_transformers(make_case(tmp_path, case_name, **overrides))


@pytest.mark.parametrize("max_context", [64, 65])
def test_longrope_factors_depend_on_max_context_only(tmp_path, backend_factory, max_context):
    # transformers uses the long factors if its input is longer than original_max_position_embeddings, which is 64.
    directory = make_case(tmp_path, "phi3")
    expected = compute_reference_logits(directory, TOKEN_IDS[:max_context])
    assert_logits_close(
        compute_logits(backend_factory(directory, max_context=max_context), TOKEN_IDS[:40]), expected[:40]
    )


@pytest.mark.parametrize(
    ("case_name", "removed_keys", "changes"),
    [
        ("smollm3", ["rope_parameters", "layer_types", "no_rope_layers"], {"no_rope_layer_interval": 2}),
        ("granitemoe", ["rope_parameters"], {"rope_theta": 500, "rope_scaling": None}),
        (
            "phi3",
            ["rope_parameters"],
            {
                "rope_theta": 500.0,
                "partial_rotary_factor": 0.75,
                "rope_scaling": {"type": "longrope"} | LONGROPE_FACTORS,
                "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
            },
        ),
        ("phi3", [], {"rope_parameters": make_rope_parameters("su", partial_rotary_factor=0.75, **LONGROPE_FACTORS)}),
        (
            "gemma3_text",
            ["rope_parameters", "layer_types"],
            {"rope_theta": 2000, "rope_local_base_freq": 100, "rope_scaling": None, "sliding_window_pattern": 3},
        ),
        (
            "gemma3",
            ["rope_parameters", "query_pre_attn_scalar", "rms_norm_eps", "hidden_activation", "tie_word_embeddings"],
            {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        ("gemma4", ["per_layer_config", "rope_parameters"], {"global_head_dim": 40, "num_global_key_value_heads": 1}),
        (
            "gemma4_unified",
            ["per_layer_config", "layer_types"],
            {"global_head_dim": 40, "num_global_key_value_heads": 1},
        ),
        ("ministral", [], {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}),
        ("ministral", ["layer_types"], {"architectures": ["MistralForCausalLM"]}),
        ("mistral3, mistral", ["rope_parameters", "model_type"], {"rope_theta": 500.0}),
        ("qwen3_moe", ["num_local_experts"], {"num_experts": 7}),
        (
            "gpt_oss",
            ["rope_parameters", "layer_types", "swiglu_alpha"],
            {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}},
        ),
        (
            "qwen3_next",
            ["rope_parameters", "layer_types"],
            {"rope_theta": 500, "partial_rotary_factor": 0.75, "rope_scaling": None, "full_attention_interval": 2},
        ),
        ("qwen3_5", ["rope_parameters", "partial_rotary_factor", "layer_types"], {"full_attention_interval": 2}),
    ],
)
def test_transformers_4_keys_and_omitted_keys_are_read(
    tmp_path, assert_matches_transformers, case_name, removed_keys, changes
):
    edit_text_config(make_case(tmp_path, case_name), *removed_keys, **changes)
    assert_matches_transformers(tmp_path)


def stack_experts(tensors):
    """Replace the tensors of each expert with the 3-D `gate_up_proj` and `down_proj` of its layer."""
    first_gate_matches = [re.fullmatch(r"(.*\.experts)\.0\.(gate_proj|w1)\.weight", name) for name in tensors]
    assert any(first_gate_matches)
    for prefix, gate_name in (match.groups() for match in first_gate_matches if match):
        expert_count = sum(name.startswith(f"{prefix}.") for name in tensors) // 3
        names = ("w1", "w3", "w2") if gate_name == "w1" else ("gate_proj", "up_proj", "down_proj")
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{index}.{name}.weight") for index in range(expert_count)])
            for name in names
        )
        tensors[f"{prefix}.gate_up_proj"] = torch.cat([gate, up], dim=1)
        tensors[f"{prefix}.down_proj"] = down


def rename_tensors(directory, replacements):
    """Apply each regular expression in `replacements` to the tensor names."""

    def rename(tensors):
        for pattern, replacement in replacements.items():
            names = [name for name in tensors if re.search(pattern, name)]
            assert names, f"no tensor name matches {pattern}"
            for name in names:
                tensors[re.sub(pattern, replacement, name)] = tensors.pop(name)

    edit_tensors(directory, rename)


@pytest.mark.parametrize(
    ("case_name", "replacements"),
    [("mixtral", {"block_sparse_moe": "mlp"}), ("qwen3_moe", {}), ("qwen3_5_moe", {}), ("qwen3_next", {})],
)
def test_stacked_expert_tensors_are_read(tmp_path, assert_matches_transformers, case_name, replacements):
    edit_tensors(make_case(tmp_path, case_name), stack_experts)
    rename_tensors(tmp_path, replacements)
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize(
    ("case_name", "replacements"),
    [
        ("gemma3", {r"^language_model\.model\.": "model.language_model."}),
        ("mistral3, mistral", {r"^language_model\.model\.": "model.language_model.", r"^language_model\.lm_": "lm_"}),
        ("qwen3_5_text", {r"^model\.": "model.language_model."}),
        (
            "granitemoe",
            {
                r"input_linear\.weight": "experts.gate_up_proj",
                r"output_linear\.weight": "experts.down_proj",
                r"router\.layer": "router",
            },
        ),
    ],
)
def test_alternative_tensor_names_are_read(tmp_path, assert_matches_transformers, case_name, replacements):
    rename_tensors(make_case(tmp_path, case_name), replacements)
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize(
    ("case_name", "unused_names"),
    [
        ("qwen3_5", ["mtp.fc.weight", "mtp.norm.weight", "mtp.layers.0.mlp.down_proj.weight"]),
        ("gemma4_text", ["model.layers.4.self_attn.k_proj.weight", "model.layers.4.self_attn.k_norm.weight"]),
    ],
)
def test_published_tensors_that_transformers_skips_are_ignored(
    tmp_path, assert_matches_transformers, case_name, unused_names
):
    directory = make_case(tmp_path, case_name)
    edit_tensors(directory, lambda tensors: tensors.update({name: torch.ones(3) for name in unused_names}))
    assert_matches_transformers(directory)


@pytest.mark.parametrize("case_name", ["gemma3", "mistral3, ministral3", "qwen3_5"])
@pytest.mark.parametrize("omitted_from", ["outer config", "text config"])
def test_tied_embeddings_are_read_from_either_config(tmp_path, backend_factory, case_name, omitted_from):
    directory = make_case(tmp_path, case_name)
    expected = compute_reference_logits(directory, TOKEN_IDS)
    if omitted_from == "outer config":
        edit_json(directory / "config.json", "tie_word_embeddings")
    else:
        edit_text_config(directory, "tie_word_embeddings")
    assert_logits_close(compute_logits(backend_factory(directory), TOKEN_IDS), expected)
