"""`read_model_config` describes the supported families as transformers does, and rejects other models by name."""

import json

import pytest
import transformers

from specd.backends.cpu.memory_estimate import estimate_memory
from specd.backends.native.validation import validate_spec
from specd.checkpoint.files import Checkpoint
from specd.errors import ModelError
from specd.models.registry import FAMILIES, read_model_config
from tests.support.families import FAMILY_OPTIONS, FULL, LINEAR, SLIDING, edit_text_config
from tests.support.models import edit_tensors, make_config, make_model, make_spec

MINIMAL_CONFIG = {
    "model_type": "llama",
    "vocab_size": 50,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 32,
}


def read_config(directory, **changes):
    """Return the ModelConfig of MINIMAL_CONFIG with `changes`. A value of `...` omits its key."""
    config = {key: value for key, value in (MINIMAL_CONFIG | changes).items() if value is not ...}
    (directory / "config.json").write_text(json.dumps(config))
    return read_model_config(Checkpoint("model", directory), "cpu")


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"hidden_size": ...}, "config.json of model lacks 'hidden_size'."),
        ({"vocab_size": "many"}, "vocab_size in config.json must be a positive integer, got 'many'."),
        ({"model_type": "gpt2"}, "its architecture is 'gpt2'"),
        ({"architectures": ["LlamaModel"]}, "it is a LlamaModel, not a plain causal language model."),
        ({"quantization_config": {"quant_method": "hqq"}}, "it is already quantized (hqq)"),
        ({"auto_map": {"AutoModelForCausalLM": "code.Model"}}, "it requires remote code (auto_map)"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"num_key_value_heads": 5}, "num_attention_heads 32 is not a multiple of num_key_value_heads 5."),
        ({"head_dim": 7}, "head_dim must be even, got 7."),
        ({"rope_scaling": {"type": "dynamic"}}, "its rope type is 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "(partial_rotary_factor)"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "for each of 3 layers."),
    ],
)
def test_unsupported_config_is_rejected_with_its_cause(tmp_path, changes, expected_message):
    with pytest.raises(ModelError) as raised:
        read_config(tmp_path, **changes)
    assert expected_message in str(raised.value)


def read_edited_config(directory, case_name, changes):
    options = {key: value for key, value in FAMILY_OPTIONS[case_name].items() if key != "distributions"}
    make_config(**options).save_pretrained(directory)
    edit_text_config(directory, **changes)
    return read_model_config(Checkpoint("model", directory), "cpu")


@pytest.mark.parametrize("model_type", FAMILIES)
def test_omitted_keys_have_the_defaults_of_transformers(tmp_path, model_type):
    config = transformers.AutoConfig.for_model(model_type)
    config.save_pretrained(tmp_path)
    expected = read_model_config(Checkpoint("model", tmp_path), "cpu")

    text_config = config.get_text_config()
    sizes = {key: getattr(text_config, key) for key in MINIMAL_CONFIG if hasattr(text_config, key)}
    sparse_config = sizes if text_config is config else {"model_type": model_type, "text_config": sizes}
    (tmp_path / "config.json").write_text(json.dumps(sparse_config))
    assert read_model_config(Checkpoint("model", tmp_path), "cpu") == expected


@pytest.mark.parametrize(
    ("case_name", "key", "value"),
    [
        # These change the computation, and are not implemented.
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma4_unified", "use_bidirectional_attention", "all"),
        ("smollm3", "is_causal", False),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("gemma3_text", "hidden_activation", "relu"),
        ("gemma4", "hidden_activation", "gelu"),
        ("granitemoe", "hidden_act", "relu2"),
        ("qwen3_5", "hidden_act", "gelu_pytorch_tanh"),
        ("gemma3_text", "layer_types", [SLIDING, "chunked_attention", FULL]),
        ("gpt_oss", "layer_types", [LINEAR, FULL]),
        ("qwen3_next", "layer_types", [LINEAR, SLIDING, FULL]),
        ("gemma4_text", "per_layer_config", {"1": {"head_dim": 40, "sliding_window": 5}, "4": {"head_dim": 40}}),
        # These are inconsistent with other keys.
        ("granitemoe", "num_experts_per_tok", 8),
        ("mixtral", "num_experts_per_tok", 0),
        ("mixtral", "num_local_experts", 1),
        ("mixtral", "num_experts", 6),
        ("gpt_oss", "num_local_experts", 0),
        ("qwen3_moe", "num_experts", 8),
        ("qwen3_5_moe", "num_experts_per_tok", 8),
        ("gemma4_text, experts", "top_k_experts", 8),
        ("gemma4_text, experts", "num_experts", None),
        ("gemma4_text", "num_kv_shared_layers", 4),
        ("gemma4_text", "num_kv_shared_layers", 6),
        ("gemma4_text", "vocab_size_per_layer_input", 300),
        ("smollm3", "no_rope_layers", [1, 0]),
        ("qwen3_5_text", "linear_num_value_heads", 5),
        ("gemma4_text", "rope_parameters", {FULL: {"rope_theta": 1e6}, SLIDING: None}),
        # These have the wrong type or range.
        ("granite", "logits_scaling", 0),
        ("granite", "residual_multiplier", "0.2"),
        ("granite", "attention_bias", "false"),
        ("gemma3_text", "query_pre_attn_scalar", -1),
        ("gemma3_text", "final_logit_softcapping", [30]),
        ("gemma4_text", "num_kv_shared_layers", -1),
        ("phi3", "sliding_window", 2.5),
        ("gpt_oss", "swiglu_limit", "7"),
        ("qwen3_moe", "mlp_only_layers", 1),
        ("qwen3_moe", "decoder_sparse_step", 0),
        ("qwen3_next", "norm_topk_prob", "no"),
        ("qwen3_next", "rope_parameters", "yarn"),
        ("gemma3_text", "rope_scaling", "linear"),
        ("gemma4_text", "per_layer_config", {FULL: {"head_dim": 40}}),
        ("gpt_oss", "layer_types", 2),
        ("mixtral", "num_experts_per_tok", True),
    ],
)
def test_invalid_family_key_is_rejected_by_name(tmp_path, case_name, key, value):
    with pytest.raises(ModelError, match=key):
        read_edited_config(tmp_path, case_name, {key: value})


@pytest.mark.parametrize(
    ("case_name", "key", "value"),
    [
        ("phi3", "long_factor", [1.0, 2.0]),
        ("phi3", "short_factor", None),
        ("phi3", "partial_rotary_factor", 1.5),
        ("phi3", "partial_rotary_factor", 0),
        ("gpt_oss", "factor", -8.0),
        ("ministral3", "mscale", "1"),
        ("ministral3", "llama_4_scaling_beta", "0.1"),
    ],
)
def test_invalid_rope_parameter_is_rejected_by_name(tmp_path, case_name, key, value):
    rope_parameters = FAMILY_OPTIONS[case_name]["rope_parameters"] | {key: value}
    with pytest.raises(ModelError, match=key):
        read_edited_config(tmp_path, case_name, {"rope_parameters": rope_parameters})


@pytest.mark.parametrize(
    ("case_name", "tensor_name"),
    [
        ("phi3", "model.layers.1.self_attn.qkv_proj.weight"),
        ("granitemoe", "model.layers.1.block_sparse_moe.input_linear.weight"),
        ("gemma3", "language_model.model.layers.2.post_feedforward_layernorm.weight"),
        ("gemma4", "model.language_model.embed_tokens_per_layer.weight"),
        ("gemma4_text, experts", "model.layers.0.router.per_expert_scale"),
        ("mistral3, mistral", "language_model.lm_head.weight"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.4.w3.weight"),
        ("gpt_oss", "model.layers.1.self_attn.sinks"),
        ("gpt_oss", "model.layers.0.mlp.experts.down_proj_bias"),
        ("qwen3_5_moe", "model.language_model.layers.2.linear_attn.A_log"),
        ("qwen3_next", "model.layers.0.mlp.experts.0.gate_proj.weight"),
        ("qwen3_next", "model.layers.0.linear_attn.conv1d.weight"),
    ],
)
def test_misshapen_or_missing_tensor_is_rejected_by_name(tmp_path, case_name, tensor_name):
    directory = make_model(tmp_path, **FAMILY_OPTIONS[case_name])
    validate_spec(make_spec(directory))

    edit_tensors(directory, lambda tensors: tensors.update({tensor_name: tensors[tensor_name][:-1]}))
    with pytest.raises(ModelError, match=tensor_name):
        validate_spec(make_spec(directory))

    edit_tensors(directory, lambda tensors: tensors.pop(tensor_name))
    with pytest.raises(ModelError, match=tensor_name):
        validate_spec(make_spec(directory))


@pytest.mark.parametrize("key", ["linear_key_head_dim", "linear_value_head_dim"])
def test_unsupported_delta_net_head_size_is_rejected_by_name_before_download(tmp_path, key):
    read_edited_config(tmp_path, "qwen3_5_text", {key: 48})
    with pytest.raises(ModelError, match=key):
        estimate_memory(Checkpoint("model", tmp_path), "original", file_bytes=0)


@pytest.mark.parametrize("case_name", ["granitemoe", "mixtral"])
@pytest.mark.parametrize("expert_count", [4, 8])
def test_expert_count_that_differs_from_the_tensors_is_rejected(tmp_path, case_name, expert_count):
    directory = make_model(tmp_path, **FAMILY_OPTIONS[case_name])
    edit_text_config(directory, num_local_experts=expert_count)
    with pytest.raises(ModelError, match=r"model\.layers\.0\.block_sparse_moe\."):
        validate_spec(make_spec(directory))
