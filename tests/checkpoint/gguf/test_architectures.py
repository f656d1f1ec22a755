"""A GGUF file of each architecture describes the same model as the checkpoint from which it was converted."""

import dataclasses
import functools
import math
import re
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from specd.checkpoint.files import Checkpoint
from specd.checkpoint.gguf.architectures.registry import ARCHITECTURES, build_config
from specd.checkpoint.gguf.architectures.tensors import map_tensors
from specd.checkpoint.gguf.header import read_header
from specd.checkpoint.readers import open_tensors
from specd.checkpoint.tensors import TensorReader
from specd.models.config import LinearConfig
from specd.models.registry import FAMILIES, read_model_config
from specd.models.rope import RopeConfig
from specd.models.tensor_view import TensorView
from tests.support import families
from tests.support.families import FAMILY_OPTIONS, FULL, SLIDING, make_rope_parameters
from tests.support.gguf_files import convert_checkpoint, write_gguf_content
from tests.support.models import make_model

LLAMA3_ROPE = make_rope_parameters(
    "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
)
YARN_ROPE = make_rope_parameters(
    "yarn", factor=4.0, original_max_position_embeddings=128, beta_fast=8.0, beta_slow=2.0, attention_factor=1.5
)
# The overrides of FAMILY_OPTIONS replace the values that a GGUF file cannot record.
CASES = {
    "llama": families.COMMON | {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE},
    "mixtral": families.MIXTRAL | {"sliding_window": None},
    "ministral3": families.MINISTRAL3,
    "smollm3": families.SMOLLM3 | {"use_sliding_window": False},
    "granite": families.GRANITE,
    "granitemoe": families.GRANITE_MOE,
    "granitemoeshared": FAMILY_OPTIONS["granitemoeshared"],
    "phi3": families.PHI3,
    "qwen2": families.COMMON | {"family": "qwen2", "rope_parameters": YARN_ROPE, "vocab_size": 320},
    "qwen3": families.COMMON | {"family": "qwen3", "head_dim": 20, "tie_word_embeddings": True},
    "qwen3_moe": families.QWEN3_MOE | {"norm_topk_prob": True},
    "qwen3_next": families.QWEN3_NEXT | {"mlp_only_layers": []},
    "qwen3_5": families.QWEN3_5,
    "qwen3_5_moe": families.QWEN3_5_MOE,
    "gemma3": families.GEMMA3
    | {"query_pre_attn_scalar": 20, "num_hidden_layers": 7, "layer_types": [SLIDING] * 5 + [FULL, SLIDING]},
    "gemma4": families.GEMMA4,
    "gemma4_moe": families.GEMMA4_MOE,
    "gpt_oss": families.GPT_OSS | {"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
}


def read_view(reader, view):
    values = reader.get(view.name, *view.stored_shape).read_slice(*[slice(None)] * len(view.stored_shape))
    values = values[tuple(slice(None) if index is None else index for index in view.indices)].astype(np.float32)
    values = values.T if view.is_transposed else values
    if view.row_ranges:
        values = values[[row for rows in view.row_ranges for row in rows]]
    return (values + view.offset) * view.scale


def flatten_description(value, reader, path=""):
    """Return the numbers and the weights in a ModelConfig by their paths, whichever tensors hold the weights."""
    if isinstance(value, TensorView):
        return {path: read_view(reader, value)}
    if isinstance(value, LinearConfig):
        children = dict(enumerate(value.repeat_for_experts(value.weights + value.biases)))
    elif isinstance(value, RopeConfig):
        children = {"short": np.array(value.get_frequencies(1)), "long": np.array(value.get_frequencies(2**30))}
        children |= {"factor": value.attention_factor, "growth": value.query_scale_growth}
        if value.query_scale_growth or not np.array_equal(children["short"], children["long"]):
            children["original_context"] = value.original_context
    elif dataclasses.is_dataclass(value):
        children = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple):
        children = dict(enumerate(value))
    else:
        return {} if value is None else {path: value}
    flattened_children = (flatten_description(child, reader, f"{path}/{key}") for key, child in children.items())
    return {child_path: leaf for leaves in flattened_children for child_path, leaf in leaves.items()}


def describe_gguf(path):
    header = read_header(path)
    config = build_config(header)
    reader = TensorReader("model", map_tensors(header, path.parent))
    return flatten_description(FAMILIES[config["model_type"]](config, reader), reader)


def assert_same_description(actual, expected):
    assert actual.keys() == expected.keys()
    for path, value in expected.items():
        # A vector may have passed an offset or an exponential in float32.
        assert np.shape(actual[path]) == np.shape(value), path
        assert np.allclose(actual[path], value, rtol=1e-6, atol=1e-6 if np.ndim(value) else 0), path


@dataclasses.dataclass
class ConvertedModel:
    """The content of a GGUF file, which a test may edit, and the description of the original checkpoint."""

    metadata: dict
    tensors: dict
    expected: dict
    path: Path

    def set_keys(self, values):
        """Set keys of the architecture. None removes a key."""
        prefix = self.metadata["general.architecture"]
        metadata = self.metadata | {f"{prefix}.{key}": value for key, value in values.items()}
        self.metadata = {key: value for key, value in metadata.items() if value is not None}

    def fuse_tensors(self, fused_name, *part_names, axis=0):
        """Replace the tensors `part_names` of each layer by their concatenation."""
        for name in list(self.tensors):
            if match := re.fullmatch(rf"(blk\.\d+)\.{part_names[-1]}\.(weight|bias)", name):
                parts = [self.tensors.pop(f"{match[1]}.{part}.{match[2]}") for part in part_names]
                self.tensors[f"{match[1]}.{fused_name}.{match[2]}"] = np.concatenate(parts, axis)

    def write_file(self, dtype="F32"):
        return write_gguf_content(self.path, self.metadata, self.tensors, dtype)

    def build_config(self, dtype="F32"):
        return build_config(read_header(self.write_file(dtype)))

    def read_tensor(self, name):
        tensor = map_tensors(read_header(self.write_file()), self.path.parent)[name]
        return tensor.read_slice(*[slice(None)] * len(tensor.shape))

    def assert_matches_checkpoint(self):
        assert_same_description(describe_gguf(self.write_file()), self.expected)


@pytest.fixture(scope="module")
def convert_once(tmp_path_factory):
    @functools.cache
    def convert(case_name):
        directory = make_model(tmp_path_factory.mktemp(case_name), dtype=torch.float16, **CASES[case_name])
        checkpoint = Checkpoint(case_name, directory)
        reader = open_tensors(checkpoint)
        return *convert_checkpoint(directory), flatten_description(read_model_config(checkpoint, "cpu", reader), reader)

    return convert


@pytest.fixture
def convert_case(convert_once, tmp_path):
    def convert(case_name):
        return ConvertedModel(*map(dict, convert_once(case_name)), tmp_path / "model.gguf")

    return convert


@pytest.mark.parametrize("case_name", CASES)
def test_file_describes_the_original_model(convert_case, case_name):
    convert_case(case_name).assert_matches_checkpoint()


def test_cases_cover_every_architecture(convert_case):
    assert {convert_case(name).metadata["general.architecture"] for name in CASES} == ARCHITECTURES.keys()


@pytest.mark.parametrize(
    ("case_name", "fused_name", "part_names", "axis"),
    [
        ("llama", "attn_qkv", ("attn_q", "attn_k", "attn_v"), 0),
        ("gemma4", "attn_qkv", ("attn_q", "attn_k", "attn_v"), 0),
        ("qwen3_5_moe", "attn_qkv", ("attn_q", "attn_k", "attn_v"), 0),
        ("qwen3_5_moe", "ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"), 1),
        ("qwen3_5", "attn_qkv_gate", ("attn_qkv", "attn_gate"), 0),
        ("qwen3_5", "ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), 0),
    ],
)
def test_fused_tensors_are_split(convert_case, case_name, fused_name, part_names, axis):
    model = convert_case(case_name)
    model.fuse_tensors(fused_name, *part_names, axis=axis)

    assert any(f".{fused_name}." in name for name in model.tensors)
    model.assert_matches_checkpoint()


@pytest.mark.parametrize(
    ("case_name", "keys"),
    [
        ("llama", {"attention.key_length": None, "attention.value_length": None, "rope.dimension_count": None}),
        ("llama", {"expert_count": 0, "expert_used_count": 0, "tensor_data_layout": "Meta AI original pth"}),
        ("llama", {"rope.scaling.type": "none", "rope.scaling.factor": 4.0}),
        ("granite", {"attention.head_count_kv": [3, 3], "rope.scaling.finetuned": True, "ssm.state_size": 128}),
        ("gemma3", {"rope.scaling.type": None, "rope.scaling.factor": None, "rope.scale_linear": 4.0}),
        ("gpt_oss", {"rope.scaling.yarn_truncate": None}),
        ("gpt_oss", {"rope.scaling.yarn_attn_factor": 1 / (1 + 0.1 * math.log(8))}),
        ("qwen3_5", {"attention.recurrent_layers": None, "full_attention_interval": 2}),
    ],
)
def test_keys_of_other_converter_versions_describe_the_same_model(convert_case, case_name, keys):
    model = convert_case(case_name)
    model.set_keys(keys)
    model.assert_matches_checkpoint()


def test_separate_phi3_projections_are_fused(convert_case):
    model = convert_case("phi3")
    for prefix in ("blk.0.attn", "blk.1.attn"):
        parts = np.split(model.tensors.pop(f"{prefix}_qkv.weight"), [72, 96])
        model.tensors |= {f"{prefix}_{name}.weight": part for name, part in zip("qkv", parts, strict=True)}

    model.assert_matches_checkpoint()


def test_early_qwen3_next_input_projection_is_unchanged(convert_case):
    model = convert_case("qwen3_next")
    row_count = sum(len(model.tensors.pop(f"blk.0.{name}.weight")) for name in ("attn_qkv", "attn_gate"))
    weight = model.tensors["blk.0.ssm_in.weight"] = np.arange(row_count * 72, dtype=np.float32).reshape(-1, 72)

    assert np.array_equal(model.read_tensor("model.layers.0.linear_attn.in_proj_qkvz.weight"), weight)


def repeat_first_layer(model, layer_count):
    first_layer = {name: tensor for name, tensor in model.tensors.items() if name.startswith("blk.0.")}
    for index in range(layer_count):
        model.tensors |= {name.replace("blk.0.", f"blk.{index}."): tensor for name, tensor in first_layer.items()}
    model.set_keys({"block_count": layer_count})


def test_smollm3_without_a_pattern_omits_rope_in_every_fourth_layer(convert_case):
    model = convert_case("smollm3")
    repeat_first_layer(model, 9)
    model.set_keys({"attention.rope_pattern": None})

    assert model.build_config()["no_rope_layers"] == [1, 1, 1, 0, 1, 1, 1, 0, 1]


def test_gemma3_with_62_layers_scales_queries_by_the_hidden_size_per_head(convert_case):
    model = convert_case("gemma3")
    repeat_first_layer(model, 62)

    assert model.build_config()["query_pre_attn_scalar"] == 72 // 6


def test_absent_bias_is_zero(convert_case):
    model = convert_case("llama")
    del model.tensors["blk.1.attn_k.bias"], model.tensors["blk.1.attn_output.bias"]
    for path in ("/layers/1/mixer/qkv_proj/4", "/layers/1/mixer/output_proj/1"):
        model.expected[path] = np.zeros_like(model.expected[path])

    model.assert_matches_checkpoint()


def test_multi_token_prediction_block_is_omitted(convert_case):
    model = convert_case("qwen3_5")
    expected_config = model.build_config()
    model.set_keys(
        {"block_count": 4, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, True, False]}
    )
    model.tensors["blk.3.nextn.eh_proj.weight"] = np.ones((72, 144), np.float32)

    assert model.build_config() == expected_config


def test_config_has_the_token_ids_and_the_weight_counts(convert_case):
    model = convert_case("qwen3_5")
    model.metadata |= {"tokenizer.ggml.bos_token_id": 0, "tokenizer.ggml.eos_token_id": 2}
    config = model.build_config("Q8_0")
    weight_counts = config["quantization_config"]["weight_counts"]

    assert (config["bos_token_id"], config["eos_token_id"]) == (0, 2)
    assert weight_counts["Q8_0"] == 2 * 72 * 384  # only out_proj has a multiple of 32 inputs
    assert sum(weight_counts.values()) == sum(tensor.size for tensor in model.tensors.values() if tensor.ndim > 1)


def test_nvfp4_experts_are_multiplied_by_their_scales(convert_case):
    model = convert_case("mixtral")
    random = np.random.default_rng(0)
    blocks = random.integers(0, 0x7F, (5, 72, 36), np.uint8)  # 64 inputs in each row
    scales = random.uniform(0.5, 2, 5).astype(np.float32)
    model.tensors |= {f"blk.1.ffn_{part}_exps.weight": np.ones((5, 64, 72), np.float32) for part in ("gate", "up")}
    model.tensors |= {"blk.1.ffn_down_exps.weight": (blocks, "NVFP4"), "blk.1.ffn_down_exps.scale": scales}
    model.tensors["blk.1.ffn_down_exps.input_scale"] = scales

    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4) * scales[:, None, None]
    assert np.array_equal(model.read_tensor("model.layers.1.mlp.experts.down_proj"), expected)


@pytest.mark.parametrize(
    ("case_name", "keys", "message"),
    [
        ("llama", {"attention.clamp_kqv": 8.0}, "its key 'llama.attention.clamp_kqv' is 8.0, which is not implemented"),
        ("qwen3", {"pooling_type": 3}, "'qwen3.pooling_type' is 3"),
        ("qwen3", {"attention.causal": False}, "'qwen3.attention.causal' is False"),
        ("mixtral", {"expert_gating_func": 2}, "'llama.expert_gating_func' is 2"),
        ("llama", {"context_length": None}, "it lacks the key llama.context_length"),
        ("llama", {"attention.head_count": [9, 3]}, "llama.attention.head_count is [9, 3], but must be one integer"),
        ("llama", {"attention.head_count_kv": 1}, "blk.0.attn_k.weight has the shape (24, 72), but its header implies"),
        ("llama", {"attention.value_length": 16}, "llama.attention.value_length is 16, but only 8 is implemented"),
        ("llama", {"attention.layer_norm_rms_epsilon": "small"}, "is 'small', but must be a positive number"),
        ("llama", {"block_count": 2**31 - 1}, "it lacks the tensor blk.2.attn_norm.weight"),
        ("llama", {"block_count": 1}, "it has the tensor 'blk.1."),
        ("llama", {"nextn_predict_layers": 2}, "but block_count is only 2"),
        ("llama", {"rope.scaling.type": "dynamic"}, "is 'dynamic', but must be one of none, linear, yarn, longrope"),
        ("llama", {"rope.scaling.type": "longrope"}, "it lacks the tensor rope_factors_short.weight"),
        ("llama", {"rope.scaling.type": "yarn"}, "it has the tensor 'rope_freqs.weight'"),
        ("granite", {"rope.scaling.finetuned": False}, "granite.rope.scaling.finetuned is False"),
        ("qwen3_5", {"ssm.group_count": 4}, "be a multiple of ssm.group_count 4"),
        ("qwen3_5", {"attention.recurrent_layers": [True]}, "for each of 3 layers"),
        ("gemma4", {"attention.sliding_window_pattern": [True] * 5}, "the last layer must have full attention"),
    ],
)
def test_untranslatable_key_is_rejected(convert_case, case_name, keys, message):
    model = convert_case(case_name)
    model.set_keys(keys)
    with pytest.raises(ValueError, match=re.escape(message)):
        model.build_config()


@pytest.mark.parametrize(
    ("case_name", "name", "shape", "message"),
    [
        ("qwen2", "output.bias", (320,), "it has the tensor 'output.bias', which is not implemented"),
        ("mixtral", "blk.0.attn_q.bias", (72,), "it has the tensor 'blk.0.attn_q.bias'"),
        ("llama", "blk.0.ffn_up.scale", (1,), "it has the tensor 'blk.0.ffn_up.scale'"),
        ("llama", "rope_freqs.weight", (4,), "rope_freqs.weight must have positive numbers"),
        ("llama", "rope_freqs.weight", (5,), "rope_freqs.weight has the shape (5,), but its header implies (4)"),
        ("mixtral", "blk.0.ffn_up_exps.weight", (5, 39, 72), "ffn_up_exps.weight has the shape (5, 39, 72)"),
    ],
)
def test_untranslatable_tensor_is_rejected(convert_case, case_name, name, shape, message):
    model = convert_case(case_name)
    model.tensors[name] = np.zeros(shape, np.float32)
    with pytest.raises(ValueError, match=re.escape(message)):
        model.build_config()


def test_gemma4_with_other_frequency_factors_is_rejected(convert_case):
    model = convert_case("gemma4")
    model.tensors["rope_freqs.weight"] = np.minimum(model.tensors["rope_freqs.weight"], 8)
    with pytest.raises(ValueError, match="describes another RoPE"):
        model.build_config()


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "mamba"}, "its architecture is 'mamba', and the supported ones are gemma3, gemma4, "),
        ({"prism.hadamard.version": 1}, "its key 'prism.hadamard.version' is 1, which is not implemented"),
    ],
)
def test_unsupported_kind_of_model_is_rejected(convert_case, metadata, message):
    model = convert_case("llama")
    model.metadata |= metadata
    with pytest.raises(ValueError, match=re.escape(message)):
        model.build_config()
