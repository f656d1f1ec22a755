"""Writes the checkpoints of `make_model` as GGUF files, in the conventions of llama.cpp's converter."""

import json
import re
from collections import defaultdict

import gguf
import numpy as np
import transformers
from safetensors.torch import load_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

ARCHITECTURES = {  # by model_type, where the names differ
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "granitemoeshared": "granitemoe",
    "ministral3": "mistral3",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_5_text": "qwen35",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
}
PERMUTED_ARCHITECTURES = ("granite", "granitemoe", "llama", "mistral3", "smollm3")
HYBRID_ARCHITECTURES = ("qwen35", "qwen35moe", "qwen3next")
CONFIG_KEYS = {  # by metadata key
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "embedding_scale": "embedding_multiplier",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "feed_forward_length": "intermediate_size",
    "final_logit_softcapping": "final_logit_softcapping",
    "logit_scale": "logits_scaling",
    "residual_scale": "residual_multiplier",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.time_step_rank": "linear_num_value_heads",
}
ROPE_KEYS = {
    "attention.temperature_scale": "llama_4_scaling_beta",
    "rope.freq_base": "rope_theta",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "rope.scaling.yarn_truncate": "truncate",
}
# The tensors of a layer that gguf's name map lacks, or that the converter renames before it consults the map.
LAYER_TENSOR_NAMES = {
    "block_sparse_moe.output_linear.weight": "ffn_down_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "eh_proj.weight": "nextn.eh_proj.weight",
    "enorm.weight": "nextn.enorm.weight",
    "hnorm.weight": "nextn.hnorm.weight",
    "shared_head.norm.weight": "nextn.shared_head_norm.weight",
    "layer_scalar": "layer_output_scale.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "router.scale": "ffn_gate_inp.scale",
    "self_attn.sinks": "attn_sinks.weight",
    "shared_mlp.output_linear.weight": "ffn_down_shexp.weight",
}
GATE_UP_NAMES = {  # of the tensors that are split into a gate and an up tensor
    "block_sparse_moe.input_linear.weight": "ffn_{}_exps.weight",
    "mlp.experts.gate_up_proj": "ffn_{}_exps.weight",
    "mlp.experts.gate_up_proj_bias": "ffn_{}_exps.bias",
    "shared_mlp.input_linear.weight": "ffn_{}_shexp.weight",
}
MTP_MODULES = {
    "layers.0": "",
    "fc": "eh_proj.",
    "pre_fc_norm_embedding": "enorm.",
    "pre_fc_norm_hidden": "hnorm.",
    "norm": "shared_head.norm.",
}
EXPERT_PROJECTIONS = {"w1": "gate", "w2": "down", "w3": "up"}
FLOAT32_PATTERN = r"ffn_gate_inp|ssm_conv1d|\.bias"


def write_gguf(checkpoint_directory, path, dtype="F32", modify=None):
    """Write the text model and the tokenizer in `checkpoint_directory` as the GGUF file `path`, and return `path`.

    `dtype` names a type that `gguf.quantize` implements, such as BF16, Q8_0 or Q4_0. A matrix whose number of inputs is
    not a multiple of its block size is stored as F16. `modify(metadata, tensors)` may first change those two dicts.
    """
    metadata, tensors = convert_checkpoint(checkpoint_directory)
    if modify:
        modify(metadata, tensors)
    return write_gguf_content(path, metadata, tensors, dtype)


def convert_checkpoint(directory):
    """Return the metadata and the float32 arrays of the checkpoint's GGUF file, by name."""
    model_config = transformers.AutoConfig.from_pretrained(directory)
    config = model_config.to_dict()
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    config["head_dim"] = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    keys, tensors = _convert_rope(model_config, config)
    keys |= _convert_config(config, architecture)
    tensors |= _convert_tensors(directory, config, architecture)
    if f"blk.{config['num_hidden_layers']}.nextn.eh_proj.weight" in tensors:
        keys |= {"nextn_predict_layers": 1, "block_count": keys["block_count"] + 1}
        keys["attention.recurrent_layers"].append(False)
    metadata = {"general.architecture": architecture}
    metadata |= {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    return metadata | _convert_tokenizer(directory, config), tensors


def write_gguf_content(path, metadata, tensors, dtype="F32", **writer_options):
    """Write a GGUF file, and return `path`. A tensor is a float32 array, or a pair of its bytes and its type's name."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **writer_options)
    for key, value in metadata.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        content, type_name = tensor if isinstance(tensor, tuple) else _encode_tensor(name, tensor, dtype)
        writer.add_tensor(name, content, raw_dtype=gguf.GGMLQuantizationType[type_name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _encode_tensor(name, values, dtype):
    if values.ndim < 2 or re.search(FLOAT32_PATTERN, name):
        dtype = "F32"
    elif values.shape[-1] % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]][0]:
        dtype = "F16"
    return gguf.quantize(np.ascontiguousarray(values), gguf.GGMLQuantizationType[dtype]), dtype


def _convert_tokenizer(directory, config):
    tokenizer = json.loads((directory / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    special_tokens = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    token_types = [gguf.TokenType.CONTROL if token in special_tokens else gguf.TokenType.NORMAL for token in tokens]
    padding = [f"[PAD{token_id}]" for token_id in range(len(tokens), config["vocab_size"])]
    metadata = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + padding,
        "tokenizer.ggml.token_type": list(map(int, token_types + [gguf.TokenType.UNUSED] * len(padding))),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in tokenizer["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": config.get("bos_token_id"),
        "tokenizer.ggml.eos_token_id": config.get("eos_token_id"),
        "tokenizer.chat_template": json.loads((directory / "tokenizer_config.json").read_text()).get("chat_template"),
    }
    return {key: value for key, value in metadata.items() if value is not None}


def _convert_config(config, architecture):
    keys = {key: next(filter(None, map(config.get, names.split())), None) for key, names in CONFIG_KEYS.items()}
    keys["attention.key_length"] = keys["attention.value_length"] = config["head_dim"]
    if architecture in ("gemma3", "gemma4", "gpt-oss", "phi3"):
        keys["attention.sliding_window"] = config["sliding_window"] or 0
    if architecture == "smollm3":
        keys["attention.rope_pattern"] = list(map(bool, config["no_rope_layers"]))
    if architecture in HYBRID_ARCHITECTURES:
        keys["attention.recurrent_layers"] = [kind == "linear_attention" for kind in config["layer_types"]]
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    if architecture == "gemma4":
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config["layer_types"]]
        overrides = {int(index): values for index, values in config["per_layer_config"].items()}
        layers = [config | overrides.get(index, {}) for index in range(config["num_hidden_layers"])]
        keys["attention.head_count_kv"] = [layer["num_key_value_heads"] for layer in layers]
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            keys |= {key: layers[-1]["head_dim"], f"{key}_swa": config["head_dim"]}
    return keys


def _convert_rope(model_config, config):
    """Return the metadata keys and the tensors that describe RoPE."""
    all_parameters = config["rope_parameters"]
    parameters = all_parameters.get("full_attention", all_parameters)
    rope_type = parameters["rope_type"]
    fraction = parameters.get("partial_rotary_factor", 1)
    keys = {key: parameters.get(name) for key, name in ROPE_KEYS.items()}
    keys["rope.freq_base_swa"] = all_parameters.get("sliding_attention", {}).get("rope_theta")
    keys["rope.dimension_count"] = rotary_dim = int(config["head_dim"] * fraction)
    factors = {}
    if rope_type in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope_type, "rope.scaling.factor": parameters["factor"]}
    elif rope_type == "llama3":
        frequencies, _ = ROPE_INIT_FUNCTIONS[rope_type](model_config)
        factors["rope_freqs"] = (
            parameters["rope_theta"] ** -(np.arange(0, rotary_dim, 2) / rotary_dim) / frequencies.numpy()
        )
    elif rope_type == "longrope":
        _, keys["rope.scaling.attn_factor"] = ROPE_INIT_FUNCTIONS[rope_type](model_config)
        factors = {f"rope_factors_{length}": parameters[f"{length}_factor"] for length in ("long", "short")}
    elif rope_type == "proportional":
        pair_count = next(iter(config["per_layer_config"].values()))["head_dim"] // 2
        factors["rope_freqs"] = np.where(np.arange(pair_count) < int(pair_count * fraction), 1, 1e30)
    return keys, {f"{name}.weight": np.array(values, np.float32) for name, values in factors.items()}


def _convert_tensors(directory, config, architecture):
    architecture_id = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    name_map = gguf.get_tensor_name_map(architecture_id, config["num_hidden_layers"] + 1)
    tensors = {}
    experts = defaultdict(dict)
    for name, tensor in (item for path in directory.glob("*.safetensors") for item in load_file(path).items()):
        name = _rename_mtp_tensor(name.replace("language_model.", ""), config["num_hidden_layers"])
        values = _transform_tensor(name, tensor.float().numpy(), config, architecture)
        match = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)
        prefix, local_name = (f"blk.{match[1]}.", match[2]) if match else ("", name)
        if match := re.search(r"experts\.(\d+)\.([a-z\d]+)", local_name):
            experts[f"{prefix}ffn_{EXPERT_PROJECTIONS.get(match[2], match[2])}_exps.weight"][int(match[1])] = values
        elif local_name in GATE_UP_NAMES:
            is_interleaved = architecture == "gpt-oss"
            gate, up = (values[:, ::2], values[:, 1::2]) if is_interleaved else np.split(values, 2, axis=-2)
            tensors |= {
                prefix + GATE_UP_NAMES[local_name].format(part): half for part, half in (("gate", gate), ("up", up))
            }
        elif local_name == "linear_attn.in_proj_qkvz.weight":
            tensors[f"{prefix}attn_qkv.weight"], tensors[f"{prefix}attn_gate.weight"] = _split_qkvz(values, config)
        elif local_name in LAYER_TENSOR_NAMES:
            tensors[prefix + LAYER_TENSOR_NAMES[local_name]] = values
        else:
            gguf_name = name_map.get_name(name, try_suffixes=(".weight", ".bias"))
            assert gguf_name, f"{name} has no name in {architecture}"
            tensors[gguf_name] = values
    return tensors | {name: np.stack([parts[index] for index in sorted(parts)]) for name, parts in experts.items()}


def _rename_mtp_tensor(name, block_index):
    """Return the name of an MTP tensor as a part of one more layer, and any other name unchanged."""
    for module, block_module in MTP_MODULES.items():
        name = name.replace(f"mtp.{module}.", f"model.layers.{block_index}.{block_module}")
    return name


def _transform_tensor(name, values, config, architecture):
    if architecture in PERMUTED_ARCHITECTURES and re.search(r"\.[qk]_proj\.", name):
        halves = values.reshape(-1, 2, config["head_dim"] // 2, *values.shape[1:])
        return np.stack([halves[:, 0], halves[:, 1]], axis=2).reshape(values.shape)
    if architecture == "gpt-oss" and values.ndim == 3:
        return values.transpose(0, 2, 1)
    if architecture in ("gemma3", *HYBRID_ARCHITECTURES) and re.search(r"(?<!linear_attn\.)norm\.weight", name):
        return values + 1
    if name.endswith("A_log"):
        values = -np.exp(values)
    if name.endswith(("conv1d.weight", "shared_expert_gate.weight")):
        values = values.squeeze()
    if architecture.startswith("qwen35") and re.search(r"linear_attn\.(?!norm)", name):
        return (
            _tile_value_heads(values.T, name, config).T
            if "out_proj" in name
            else _tile_value_heads(values, name, config)
        )
    return values


def _tile_value_heads(values, name, config):
    """Reorder the last rows, which are by value head, so that consecutive heads belong to different key heads."""
    head_count = config["linear_num_value_heads"]
    has_channels = re.search("qkv|conv1d", name)
    start = len(values) - head_count * config["linear_value_head_dim"] if has_channels else 0
    heads = np.split(values[start:], head_count)
    heads_per_key = head_count // config["linear_num_key_heads"]
    return np.concatenate(
        [values[:start], *(head for tile in range(heads_per_key) for head in heads[tile::heads_per_key])]
    )


def _split_qkvz(values, config):
    groups = values.reshape(config["linear_num_key_heads"], -1, values.shape[-1])
    key_dim = config["linear_key_head_dim"]
    parts = [groups[:, :key_dim], groups[:, key_dim : 2 * key_dim], *np.split(groups[:, 2 * key_dim :], 2, axis=1)]
    *qkv, z = (part.reshape(-1, values.shape[-1]) for part in parts)
    return np.concatenate(qkv), z
