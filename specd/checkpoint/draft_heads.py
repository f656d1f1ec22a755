"""Recognizes the config of a draft head, which drafts from the target's hidden states and is not a complete model."""

import re
from collections.abc import Mapping
from typing import Any

EAGLE3, DFLASH, DSPARK = "eagle3", "dflash", "dspark"  # as `speculators_model_type` spells them
KIND_DESCRIPTIONS = {EAGLE3: "an EAGLE-3", DFLASH: "a DFlash", DSPARK: "a DSpark"}
KINDS_BY_CLASS = {
    "LlamaForCausalLMEagle3": EAGLE3,  # SpecForge
    "Eagle3LlamaForCausalLM": EAGLE3,  # AngelSlim
    "Eagle3Qwen3ForCausalLM": EAGLE3,
    "Qwen3Eagle3Model": EAGLE3,  # DeepSpec
    "DFlashDraftModel": DFLASH,  # z-lab and SpecForge
    "QwenDFlashDraftModel": DFLASH,  # AngelSlim
    "DSparkDraftModel": DSPARK,  # SpecForge
    "Qwen3DSparkModel": DSPARK,  # DeepSpec
}
HEAD_CLASS_PATTERN = r"(?i)eagle|dflash|dspark|DraftModel$|Speculator$"
SPECFORGE_TRAINING_TYPE = "specforge_draft"


def get_class_name(config: Mapping[str, Any]) -> str:
    """Return the first of `architectures`, or "" if there is none."""
    class_names = config.get("architectures")
    return str(class_names[0]) if class_names and isinstance(class_names, list) else ""


def find_head_kind(config: Mapping[str, Any]) -> str | None:
    """Return the key of KIND_DESCRIPTIONS for `config`, or None unless it describes a supported head."""
    if config.get("model_type") == SPECFORGE_TRAINING_TYPE:
        return None
    if "speculators_model_type" in config:
        kind = str(config["speculators_model_type"])
        return kind if kind in KIND_DESCRIPTIONS else None
    class_name = get_class_name(config)
    if class_name == "LlamaForCausalLM" and "draft_vocab_size" in config:  # as EAGLE's authors publish theirs
        return EAGLE3
    return KINDS_BY_CLASS.get(class_name)


def describe_unsupported_head(config: Mapping[str, Any], has_tokenizer: bool) -> str | None:
    """Return a phrase such as "a Medusa head" if `config` describes a head that specd cannot run, else None."""
    if find_head_kind(config):
        return None
    if "medusa_num_heads" in config:
        return "a Medusa head"
    if config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant"):
        return "a Gemma assistant head"
    if config.get("model_type") == SPECFORGE_TRAINING_TYPE:
        return "a head in SpecForge's training format (specforge export --converter sglang converts it)"
    if "speculators_model_type" in config:
        return f"a head with speculators_model_type {config['speculators_model_type']!r}"
    if re.search(HEAD_CLASS_PATTERN, get_class_name(config)):
        return f"a head of the class {get_class_name(config)!r}"
    is_bare_layer = config.get("num_hidden_layers") == 1 and not has_tokenizer
    return "an EAGLE-1 or EAGLE-2 head" if is_bare_layer else None
