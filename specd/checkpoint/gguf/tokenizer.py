"""Generates the tokenizer files, the generation config and the chat templates of a GGUF file from its metadata."""

import logging
from collections.abc import Mapping
from typing import Any

import msgspec

from specd.checkpoint.files import CHAT_TEMPLATE_FILE, TOOL_TEMPLATE_FILE
from specd.checkpoint.gguf.tokenizer_models import build_tokenizer_json
from specd.checkpoint.gguf.tokenizer_vocabulary import GgufVocabulary, get_value, read_vocabulary

TEMPLATE_KEYS = {CHAT_TEMPLATE_FILE: "tokenizer.chat_template", TOOL_TEMPLATE_FILE: "tokenizer.chat_template.tool_use"}
SAMPLING_KEYS = {  # by the name in generation_config.json
    "temperature": "general.sampling.temp",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}

log = logging.getLogger("specd")


def build_tokenizer_files(metadata: Mapping[str, Any]) -> dict[str, bytes]:
    """Return the content of each file by its name. Raise ValueError if the tokenizer is unsupported or malformed."""
    vocabulary = read_vocabulary(metadata)
    contents = {
        "tokenizer.json": build_tokenizer_json(metadata, vocabulary),
        "tokenizer_config.json": _build_tokenizer_config(vocabulary),
        "generation_config.json": _build_generation_config(metadata, vocabulary),
    }
    return {file: msgspec.json.encode(content) for file, content in contents.items()} | _read_templates(metadata)


def _build_tokenizer_config(vocabulary: GgufVocabulary) -> dict[str, Any]:
    """Name only added tokens, because loading makes a named token special. A null overrides a class's default."""
    named_tokens = {
        f"{name}_token": vocabulary.tokens[token_id] if token_id in vocabulary.added_ids else None
        for name, token_id in vocabulary.named_ids.items()
    }
    return {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False, **named_tokens}


def _build_generation_config(metadata: Mapping[str, Any], vocabulary: GgufVocabulary) -> dict[str, Any]:
    config: dict[str, Any] = {"eos_token_id": sorted(vocabulary.end_ids)}
    for name, key in SAMPLING_KEYS.items():
        if key in metadata:
            config[name] = float(f"{get_value(metadata, key, float):.6g}")  # float32 stores 0.7 as 0.699999988
    if "general.sampling.top_k" in metadata:
        config["top_k"] = max(get_value(metadata, "general.sampling.top_k", int), 0)  # llama.cpp disables it with -1
    return config


def _read_templates(metadata: Mapping[str, Any]) -> dict[str, bytes]:
    templates = {}
    for file, key in TEMPLATE_KEYS.items():
        source = get_value(metadata, key, str, "")
        if "{" in source:
            templates[file] = source.encode(errors="surrogateescape")
        elif source:  # llama.cpp also accepts the name of one of its built-in formats
            log.warning("%s is %r, which is not a Jinja template, so it is not used.", key, source[:40])
    return templates
