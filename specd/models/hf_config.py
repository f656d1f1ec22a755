"""Accessors for the config.json of any causal language model, whether or not its family is in the registry.

They raise KeyError for a missing key and ValueError for an invalid value. `translate_config_errors` turns both into
a ModelError.
"""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from specd.checkpoint.files import Checkpoint
from specd.checkpoint.quantized.config import GGUF_METHOD, get_quantization_method, parse_quantization_config
from specd.errors import ModelError

HFConfig = Mapping[str, Any]

CAUSAL_LM_CLASS_PATTERN = r"(?i)(ForCausalLM|LMHeadModel|ForConditionalGeneration)$"
REMOTE_CODE_MESSAGE = "it requires remote code (auto_map), which specd never runs"
MOE_KEYS = ("num_experts", "num_local_experts", "ffn_config")


def translate_config_errors(backend_name: str, checkpoint: Checkpoint) -> AbstractContextManager[None]:
    """Convert the block's parsing errors to ModelError. A ValueError's text is the reason for the rejection."""
    return reject_on_config_error(checkpoint, f"The {backend_name} backend cannot run {checkpoint.name}")


@contextmanager
def reject_on_config_error(checkpoint: Checkpoint, rejection: str) -> Iterator[None]:
    """Convert the block's parsing errors to a ModelError, in which the reason follows `rejection`."""
    try:
        yield
    except KeyError as error:
        raise ModelError(f"config.json of {checkpoint.name} lacks {error}.") from error
    except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
        raise ModelError(f"{rejection}: {error}.") from error


def validate_causal_lm(hf_config: HFConfig, supports_quantized: bool = False) -> None:
    """Raise ValueError unless `hf_config` describes a causal language model without remote code.

    If the backend `supports_quantized`, the checkpoint may be in any quantized format that specd can read.
    """
    parse_quantization_config(hf_config)
    method = get_quantization_method(hf_config)
    if method and not supports_quantized:
        description = "in GGUF format" if method == GGUF_METHOD else f"already quantized ({method})"
        raise ValueError(
            f"it is {description}, which only the cpu and cuda backends can run. Use --backend cpu, or a copy in "
            "16-bit safetensors"
        )

    class_names = hf_config.get("architectures") or []
    has_other_class = class_names and not re.search(CAUSAL_LM_CLASS_PATTERN, class_names[0])
    if hf_config.get("is_encoder_decoder") or has_other_class:
        name = class_names[0] if class_names else get_model_type(hf_config)
        raise ValueError(f"it is a {name}, not a plain causal language model")

    # Many models that transformers now implements still name the remote code that they were first published with.
    remote_class = (hf_config.get("auto_map") or {}).get("AutoModelForCausalLM")
    if remote_class and remote_class.rpartition(".")[2] not in class_names:
        raise ValueError(REMOTE_CODE_MESSAGE)


def validate_silu_activation(hf_config: HFConfig) -> None:
    activation = hf_config.get("hidden_act", "silu")
    if activation not in ("silu", "swish"):
        raise ValueError(f"its activation is {activation!r}, not silu")


def get_positive_int(hf_config: HFConfig, *keys: str, default: int | None = None) -> int:
    """Return the value of the first of `keys` that is set in `hf_config`, else `default`."""
    key = next((key for key in keys if hf_config.get(key)), keys[0])
    value = hf_config[key] if default is None else (hf_config.get(key) or default)
    if type(value) is not int or value < 1:
        raise ValueError(f"{key} in config.json must be a positive integer, got {value!r}")
    return value


def get_positive_float(hf_config: HFConfig, key: str, default: float | None = None) -> float:
    """Return the value of `key`, or `default` if there is one and the key is absent, null or 0."""
    if default is not None and not hf_config.get(key):
        return default
    value = hf_config[key]
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(f"{key} in config.json must be a positive number, got {value!r}")
    return float(value)


def get_text_config(hf_config: HFConfig) -> HFConfig:
    """Return the language model's section of a multimodal config, else `hf_config` itself."""
    return hf_config.get("text_config") or hf_config


def get_model_type(hf_config: HFConfig) -> str:
    model_type: str = hf_config["model_type"]
    return model_type


def find_model_type(hf_config: HFConfig) -> str | None:
    """Return the model type, or None if `hf_config` has none."""
    return hf_config.get("model_type")


def get_checkpoint_dtype(hf_config: HFConfig) -> str | None:
    """Return the declared dtype of the weights, such as "bfloat16". The tensors' headers may differ from it."""
    dtypes = (config.get(key) for config in (hf_config, get_text_config(hf_config)) for key in ("dtype", "torch_dtype"))
    return next(filter(None, dtypes), None)


def get_vocab_size(hf_config: HFConfig) -> int:
    return get_positive_int(hf_config, "vocab_size")


def get_default_head_dim(hf_config: HFConfig) -> int:
    """Return the hidden size divided by the number of attention heads."""
    hidden_size = get_positive_int(hf_config, "hidden_size", "d_model", "n_embd")
    return hidden_size // get_positive_int(hf_config, "num_attention_heads", "n_heads", "n_head")


def get_head_dim(hf_config: HFConfig) -> int:
    return get_positive_int(hf_config, "head_dim", default=get_default_head_dim(hf_config))


def get_bos_token_id(hf_config: HFConfig) -> int | None:
    token_id = hf_config.get("bos_token_id", get_text_config(hf_config).get("bos_token_id"))
    return token_id if isinstance(token_id, int) else None


def get_eos_token_ids(hf_config: HFConfig) -> list[int]:
    """Return the integers in `eos_token_id`, which is one id or a list. generation_config.json has the same key."""
    value = hf_config.get("eos_token_id")
    candidates = value if isinstance(value, list) else [value]
    # A JSON boolean is an instance of int, but is not valid as one in a message to a worker.
    return [int(token_id) for token_id in candidates if isinstance(token_id, int)]


def has_tied_embeddings(hf_config: HFConfig) -> bool:
    return bool(hf_config.get("tie_word_embeddings"))


def has_qkv_bias(hf_config: HFConfig) -> bool:
    """Return whether the query, key and value projections have biases. Qwen2's always do, without a config key."""
    return get_model_type(hf_config) == "qwen2" or bool(hf_config.get("attention_bias"))


def declares_biases(hf_config: HFConfig) -> bool:
    """Return whether `attention_bias` or `mlp_bias` is set."""
    return bool(hf_config.get("attention_bias") or hf_config.get("mlp_bias"))


def declares_sliding_window(hf_config: HFConfig) -> bool:
    """Return whether `sliding_window` is in effect. Mistral has one by default, and Qwen needs `use_sliding_window`."""
    model_type = get_model_type(hf_config)
    if model_type.startswith("qwen") and not hf_config.get("use_sliding_window"):
        return False
    return bool(hf_config.get("sliding_window", model_type == "mistral"))


def is_moe(hf_config: HFConfig) -> bool:
    """Return whether the model is a mixture of experts."""
    return any(key in hf_config for key in MOE_KEYS)


def has_dense_moe_layers(hf_config: HFConfig) -> bool:
    """Return whether a mixture of experts also has layers with a dense feed-forward block."""
    return bool(hf_config.get("mlp_only_layers")) or hf_config.get("decoder_sparse_step", 1) != 1


def normalizes_expert_weights(hf_config: HFConfig) -> bool:
    """Return whether a mixture of experts scales the routing weights of the selected experts to a sum of 1."""
    if get_model_type(hf_config) == "qwen3_moe" and not hf_config.get("norm_topk_prob"):
        return False
    ffn_config = hf_config.get("ffn_config") or {}
    return bool(ffn_config.get("moe_normalize_expert_weights", 1) == 1)
