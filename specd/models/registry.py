"""The model families that specd can describe layer by layer.

To add one, write a module in `families` and list it in FAMILIES. Its DEFAULTS are the values that transformers
assumes for the keys that a config omits.
"""

from collections.abc import Callable, Container

from specd.checkpoint.files import Checkpoint
from specd.models.config import ModelConfig
from specd.models.families import (
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    granite_moe,
    llama,
    ministral3,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    smollm3,
)
from specd.models.hf_config import (
    REMOTE_CODE_MESSAGE,
    HFConfig,
    find_model_type,
    translate_config_errors,
    validate_causal_lm,
)

FAMILIES: dict[str, Callable[[HFConfig, Container[str]], ModelConfig]] = {  # by model_type
    "gemma3_text": gemma3.parse_config,
    "gemma4_text": gemma4.parse_config,
    "gemma4_unified_text": gemma4.parse_unified_config,
    "gpt_oss": gpt_oss.parse_config,
    "granite": granite.parse_config,
    "granitemoe": granite_moe.parse_config,
    "granitemoeshared": granite_moe.parse_config,
    "llama": llama.parse_config,
    "ministral": mistral.parse_config,
    "ministral3": ministral3.parse_config,
    "mistral": mistral.parse_config,
    "mixtral": mixtral.parse_config,
    "phi3": phi3.parse_config,
    "qwen2": qwen2.parse_config,
    "qwen3": qwen3.parse_config,
    "qwen3_5_moe_text": qwen3_5_moe.parse_config,
    "qwen3_5_text": qwen3_5.parse_config,
    "qwen3_moe": qwen3_moe.parse_config,
    "qwen3_next": qwen3_next.parse_config,
    "smollm3": smollm3.parse_config,
}
# By the model_type of a multimodal model: the default model_type of its text_config.
TEXT_MODEL_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
TIED_BY_DEFAULT = ("gemma3", "gemma4", "gemma4_unified", "mistral3")
# Their publisher ships code that transformers has since adopted. In another family, such code may compute anything.
TYPES_WITH_ADOPTED_CODE = ("phi3",)


def read_model_config(checkpoint: Checkpoint, backend_name: str, tensor_names: Container[str] = ()) -> ModelConfig:
    """Return the description of `checkpoint`. Raise a ModelError that names `backend_name` if it is unsupported.

    To read tensors through the result, pass the checkpoint's `tensor_names`, which tell the layouts of a family apart.
    """
    with translate_config_errors(backend_name, checkpoint):
        hf_config = checkpoint.config
        validate_causal_lm(hf_config, supports_quantized=backend_name in ("cpu", "cuda"))
        text_config = get_text_model_config(hf_config)
        model_type = find_model_type(text_config)
        if model_type not in FAMILIES:
            supported_types = ", ".join(sorted({name.removesuffix("_text") for name in (*FAMILIES, *TEXT_MODEL_TYPES)}))
            raise ValueError(f"its architecture is {model_type!r}, and the supported ones are {supported_types}")
        _validate_model_class(hf_config)
        if text_config.get("is_causal", True) is False:
            raise ValueError("is_causal is false, and bidirectional attention is not implemented")
        return FAMILIES[model_type](text_config, tensor_names)


def get_text_model_config(hf_config: HFConfig) -> HFConfig:
    """Return the config of the language model, which a multimodal checkpoint nests."""
    model_type = find_model_type(hf_config)
    if model_type not in TEXT_MODEL_TYPES:
        return hf_config
    if not isinstance(hf_config["text_config"], dict):
        raise ValueError(f"text_config in config.json must be an object, got {hf_config['text_config']!r}")
    text_config = {"model_type": TEXT_MODEL_TYPES[model_type], **hf_config["text_config"]}
    if model_type == "gemma3":  # transformers applies the cap only in the text-only class
        text_config["final_logit_softcapping"] = None
    if hf_config.get("tie_word_embeddings", model_type in TIED_BY_DEFAULT):
        text_config["tie_word_embeddings"] = True
    return text_config


def _validate_model_class(hf_config: HFConfig) -> None:
    """Raise ValueError if the checkpoint is for another class than the one that transformers has for its type."""
    model_type = hf_config["model_type"]
    family_name = model_type.removesuffix("_text").replace("_", "")
    expected_names = {f"{family_name}forcausallm", f"{family_name}forconditionalgeneration"}
    if model_type == "ministral":  # this type was split from mistral, whose class name its configs may keep
        expected_names.add("mistralforcausallm")
    class_names = hf_config.get("architectures")
    if class_names and expected_names.isdisjoint(name.lower().replace("_", "") for name in class_names):
        raise ValueError(f"it is a {class_names[0]}, not a plain causal language model")
    if "AutoModelForCausalLM" in (hf_config.get("auto_map") or ()) and model_type not in TYPES_WITH_ADOPTED_CODE:
        raise ValueError(REMOTE_CODE_MESSAGE)
