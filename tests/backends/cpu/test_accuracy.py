"""The cpu backend agrees with transformers, on checkpoints in the layouts in which they are published."""

import numpy as np
import pytest
import torch

from specd.backends.protocol import Span, Vocabulary
from tests.support.models import (
    TINY_CONFIG,
    VOCAB_SIZE,
    compute_logits,
    compute_reference_logits,
    edit_json,
    edit_tensors,
    make_model,
    make_random_tokens,
    stack_logits,
)

TOKEN_IDS = make_random_tokens(150)
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
MODEL_OPTIONS = {
    "llama": {},
    "llama, tied and sharded": {"tie_word_embeddings": True, "shard_size": "20KB"},
    "llama, biases": {"attention_bias": True, "mlp_bias": True},
    "llama, multi-head attention": {"num_key_value_heads": 9},
    "llama, ignored window": {"sliding_window": 16},
    "llama 3 rope": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0} | LLAMA3},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 10_000.0, "factor": 4.0}},
    "mistral, sliding window": {"family": "mistral", "sliding_window": 40, "head_dim": 20},
    "mistral, no window": {"family": "mistral", "sliding_window": None},
    "qwen2": {"family": "qwen2", "sliding_window": 16, "use_sliding_window": False},
    "qwen2, one sliding layer": {
        "family": "qwen2",
        "sliding_window": 16,
        "use_sliding_window": True,
        "max_window_layers": 1,
    },
    "qwen2, yarn": {"family": "qwen2", "rope_parameters": {"rope_type": "yarn", "rope_theta": 1000.0} | YARN},
    "qwen3": {"family": "qwen3", "head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 1},
    "qwen3, biases and one sliding layer": {
        "family": "qwen3",
        "attention_bias": True,
        "sliding_window": 16,
        "use_sliding_window": True,
        "max_window_layers": 1,
    },
}


def compute_rms_error(logits, expected):
    return np.sqrt(np.mean((logits - expected) ** 2))


def assert_matches_transformers(backend, directory, max_error_ratio=1.0):
    """Assert that the error against float32 is at most `max_error_ratio` times that of transformers in bf16."""
    expected = compute_reference_logits(directory, TOKEN_IDS)
    bf16_error = compute_rms_error(compute_reference_logits(directory, TOKEN_IDS, torch.bfloat16), expected)
    assert compute_rms_error(compute_logits(backend, TOKEN_IDS), expected) <= max_error_ratio * bf16_error


@pytest.mark.parametrize("model_name", MODEL_OPTIONS)
def test_logit_error_is_at_most_that_of_transformers_in_bf16(tmp_path, backend_factory, model_name):
    directory = make_model(tmp_path, **MODEL_OPTIONS[model_name])
    assert_matches_transformers(backend_factory(directory), directory)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_fp16_and_fp32_weights_are_not_rounded_to_bf16(tmp_path, backend_factory, dtype):
    directory = make_model(tmp_path, dtype=dtype)
    assert_matches_transformers(backend_factory(directory), directory, max_error_ratio=0.1)


@pytest.mark.parametrize(("weights", "max_error_ratio"), [("int12", 0.2), ("int8", 4), ("int4", 24)])
def test_quantization_error_is_bounded(tiny_model, backend_factory, weights, max_error_ratio):
    assert_matches_transformers(backend_factory(tiny_model, weights=weights), tiny_model, max_error_ratio)


def test_nan_embedding_during_int4_calibration_does_not_affect_other_tokens(model_copy, backend_factory):
    edit_tensors(model_copy, lambda tensors: tensors["model.embed_tokens.weight"][0].fill_(torch.nan))
    assert np.isfinite(compute_logits(backend_factory(model_copy, weights="int4"), [5, 6, 7])).all()


def test_bf16_weights_with_rare_exponents_are_preserved(model_copy, backend_factory):
    def replace_lm_head(tensors):
        torch.manual_seed(0)
        weights = torch.randn(VOCAB_SIZE, TINY_CONFIG["hidden_size"])
        row_scales = 4.0 ** torch.randint(-12, 12, (VOCAB_SIZE, 1))
        tensors["lm_head.weight"] = (weights * row_scales).bfloat16()

    edit_tensors(model_copy, replace_lm_head)
    logits = compute_logits(backend_factory(model_copy), TOKEN_IDS)
    expected = compute_reference_logits(model_copy, TOKEN_IDS)
    assert (np.linalg.norm(logits - expected, axis=0) < 0.03 * np.linalg.norm(expected, axis=0)).all()


@pytest.mark.parametrize(
    "scaling",
    [{"rope_type": "llama3"} | LLAMA3, {"type": "yarn"} | YARN, {"type": "yarn", "attention_factor": 1} | YARN, None],
)
def test_rope_parameters_are_read_in_the_transformers_4_layout(model_copy, backend_factory, scaling):
    config_path = model_copy / "config.json"
    edit_json(config_path, "rope_parameters", "dtype", rope_theta=500.0, rope_scaling=scaling, head_dim=None)
    assert_matches_transformers(backend_factory(model_copy), model_copy)


@pytest.mark.parametrize(
    ("model_name", "removed_keys"),
    [
        ("qwen2, one sliding layer", ["layer_types"]),
        ("llama, multi-head attention", ["num_key_value_heads", "head_dim"]),
    ],
)
def test_keys_that_older_configs_omit_are_derived(tmp_path, backend_factory, model_name, removed_keys):
    directory = make_model(tmp_path, **MODEL_OPTIONS[model_name])
    edit_json(directory / "config.json", *removed_keys)
    assert_matches_transformers(backend_factory(directory), directory)


def test_mixed_dtypes_load_and_unused_tensors_and_files_are_ignored(model_copy, backend_factory):
    def modify_tensors(tensors):
        for name in ("model.norm.weight", "model.layers.0.self_attn.k_proj.weight"):
            tensors[name] = tensors[name].float() * 1.001
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)

    edit_tensors(model_copy, modify_tensors)
    (model_copy / "consolidated.safetensors").write_text("not weights")
    assert_matches_transformers(backend_factory(model_copy), model_copy)


def test_stored_lm_head_overrides_tied_embeddings(tiny_model, model_copy, backend_factory):
    edit_json(model_copy / "config.json", tie_word_embeddings=True)
    expected = compute_logits(backend_factory(tiny_model), TOKEN_IDS)
    assert np.array_equal(compute_logits(backend_factory(model_copy), TOKEN_IDS), expected)


def test_ids_without_a_token_are_masked(tiny_model, backend_factory):
    backend = backend_factory(tiny_model, vocabulary=Vocabulary(VOCAB_SIZE - 20, masked_token_ids=(7,)))
    logits = compute_logits(backend, [1, 2, 3])
    assert logits.shape == (3, VOCAB_SIZE - 20)
    assert np.flatnonzero(np.isinf(logits[2])).tolist() == [7]


def test_top_token_is_the_lowest_id_of_a_tie_and_has_its_probability(model_copy, backend_factory):
    edit_tensors(model_copy, lambda tensors: tensors["lm_head.weight"][150:300].copy_(tensors["lm_head.weight"][:150]))
    logits_output = backend_factory(model_copy).forward([Span(0, 0, TOKEN_IDS, num_logits=len(TOKEN_IDS))])
    logits = stack_logits(logits_output, len(TOKEN_IDS))
    rows = range(len(TOKEN_IDS))

    assert [logits_output.get_argmax(row) for row in rows] == logits.argmax(-1).tolist()
    top_probs = [logits_output.get_top_tokens(row)[0][1] for row in rows]
    assert np.allclose(top_probs, torch.tensor(logits).softmax(-1).max(-1).values)
