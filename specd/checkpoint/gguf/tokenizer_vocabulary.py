"""Reads the tokens in a GGUF file's metadata, and determines which are special and which end generation."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

# Values of tokenizer.ggml.token_type.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5
TOKEN_KEY_NAMES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "mask": "mask"}
SENTENCEPIECE_DEFAULT_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# A file has one EOS id, so llama.cpp recognizes the other tokens that end generation by their text.
END_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>"),
    *("</s>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<\uff5cend▁of▁sentence\uff5c>"),
    # These end the file that a code model is completing.
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
)
END_TOKEN_KEY_NAMES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Special in Gemma 4's own tokenizer. The converter marks them as user-defined so that llama.cpp prints them.
GEMMA4_SPECIAL_TOKENS = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
)
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")  # stands for a byte that is not valid UTF-8


@dataclass(frozen=True, slots=True)
class GgufVocabulary:
    tokens: list[str]  # by id, without the padding at the end
    token_ids: dict[str, int]  # by text
    named_ids: dict[str, int | None]  # by the keys of TOKEN_KEY_NAMES
    end_ids: set[int]  # of the tokens that end generation
    special_ids: set[int]
    added_ids: set[int]  # of the tokens that are matched before the text is split. It includes `special_ids`.


def get_value(metadata: Mapping[str, Any], key: str, value_type: Any, default: Any = msgspec.UNSET) -> Any:
    """Return `metadata[key]`, or `default` if it is absent. Raise ValueError unless it has `value_type`."""
    if key not in metadata:
        if default is msgspec.UNSET:
            raise ValueError(f"its metadata has no {key}")
        return default
    try:
        return msgspec.convert(metadata[key], value_type)
    except msgspec.ValidationError as error:
        raise ValueError(f"its {key} has the wrong type: {error}") from error


def get_token_values(metadata: Mapping[str, Any], key: str, default: float) -> list[Any]:
    """Return the array `key`, which has a number of the type of `default` for each token."""
    token_count = len(metadata["tokenizer.ggml.tokens"])
    value_type = list[int] if isinstance(default, int) else list[float]
    values: list[Any] = get_value(metadata, key, value_type, [default] * token_count)
    if len(values) < token_count:
        raise ValueError(f"its {key} has {len(values)} values for {token_count} tokens")
    return values[:token_count]


def read_vocabulary(metadata: Mapping[str, Any]) -> GgufVocabulary:
    model_name = get_value(metadata, "tokenizer.ggml.model", str)
    tokens = list(get_value(metadata, "tokenizer.ggml.tokens", list[str], []))
    if not tokens:
        raise ValueError(f"it has no tokens, and its tokenizer model is {reprlib.repr(model_name)}")
    token_types = get_token_values(metadata, "tokenizer.ggml.token_type", NORMAL)
    token_ids = _index_tokens(tokens, token_types)

    def get_token_id(key_name: str) -> int | None:
        default = SENTENCEPIECE_DEFAULT_IDS.get(key_name, -1) if model_name == "llama" else -1
        token_id: int = get_value(metadata, f"tokenizer.ggml.{key_name}_token_id", int, default)
        return token_id if 0 <= token_id < len(tokens) else None  # some files store -1 for "none"

    end_ids = _find_end_ids(token_ids, token_types)
    end_ids |= {token_id for token_id in map(get_token_id, END_TOKEN_KEY_NAMES) if token_id is not None}
    special_ids = end_ids | {token_id for token_id in token_ids.values() if token_types[token_id] in (UNKNOWN, CONTROL)}
    if model_name == "gemma4":
        special_ids |= {token_ids[token] for token in GEMMA4_SPECIAL_TOKENS if token in token_ids}
    added_ids = special_ids | {token_id for token_id in token_ids.values() if token_types[token_id] == USER_DEFINED}
    named_ids = {name: get_token_id(key_name) for name, key_name in TOKEN_KEY_NAMES.items()}
    return GgufVocabulary(tokens, token_ids, named_ids, end_ids, special_ids, added_ids)


def _index_tokens(tokens: list[str], token_types: list[int]) -> dict[str, int]:
    """Return the id of each token's text. Remove the padding at the end of `tokens`, and rename other textless ones.

    The `tokenizers` library needs consecutive ids with distinct, valid text. So inner padding becomes a control token,
    as does a token that decodes to nothing and whose text is empty, repeated or invalid.
    """
    while len(tokens) > 1 and tokens[-1] == f"[PAD{len(tokens) - 1}]":
        tokens.pop()
    has_invalid_text = _SURROGATE_PATTERN.search("".join(tokens))
    token_ids: dict[str, int] = {}
    for token_id, token in enumerate(tokens):
        is_invalid = has_invalid_text and _SURROGATE_PATTERN.search(token)
        if is_invalid or token in token_ids:
            if token_types[token_id] not in (UNKNOWN, CONTROL, UNUSED):
                cause = "is not valid UTF-8" if is_invalid else f"repeats token {token_ids[token]}"
                raise ValueError(f"its token {token_id}, {reprlib.repr(token)}, {cause}")
            token = ""
        if not token or (token.startswith("[PAD") and token == f"[PAD{token_id}]"):
            token = tokens[token_id] = f"[PAD{token_id}]"
            token_types[token_id] = CONTROL
        token_ids[token] = token_id
    return token_ids


def _find_end_ids(token_ids: Mapping[str, int], token_types: list[int]) -> set[int]:
    end_tokens = {token for token in END_TOKENS if token in token_ids}
    if {"<|return|>", "<|call|>"} <= end_tokens:  # in gpt-oss, <|end|> separates the messages of one response
        end_tokens.discard("<|end|>")
    if "</s>" in end_tokens and token_types[token_ids["</s>"]] != CONTROL:  # an HTML tag in Qwen and Gemma
        end_tokens.discard("</s>")
    return {token_ids[token] for token in end_tokens}
