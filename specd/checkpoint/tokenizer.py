"""Loads the tokenizer that a checkpoint's files define together. It tokenizes as transformers 5 does."""

import json
from dataclasses import dataclass
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from specd.checkpoint.files import TOKENIZER_FILES, Checkpoint
from specd.errors import ModelError
from specd.utils.formatting import get_first_line

TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# In the order in which transformers assigns ids to those that are not in the vocabulary.
STANDARD_TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
EXTRA_KEY = "extra_special_tokens"
LEGACY_EXTRA_KEY = "additional_special_tokens"
_END_OF_TEXT = dict.fromkeys(("eos_token", "unk_token"), "<|endoftext|>")
# The constructor defaults of transformers' tokenizer classes, for the tokens that no file names.
CLASS_DEFAULT_TOKENS = {
    "GemmaTokenizer": {f"{kind}_token": f"<{kind}>" for kind in ("bos", "eos", "unk", "pad", "mask")},
    "GPT2Tokenizer": _END_OF_TEXT | {"bos_token": "<|endoftext|>"},
    "GPTNeoXTokenizer": _END_OF_TEXT | {"bos_token": "<|endoftext|>", "pad_token": "<|padding|>"},
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": _END_OF_TEXT | {"pad_token": "<|endoftext|>"},
    "Qwen3_5Tokenizer": _END_OF_TEXT | {"pad_token": "<|endoftext|>"},
}
# The tokenizer class by model type, if tokenizer_config.json names none.
MODEL_TYPE_CLASSES = {
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
    "gpt2": "GPT2Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    **dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_next"), "Qwen2Tokenizer"),
    "qwen3_5_text": "Qwen3_5Tokenizer",
}
# The tokenizer class by model type, whatever tokenizer_config.json names. TokenizersBackend has no defaults.
FORCED_MODEL_TYPE_CLASSES = {
    **dict.fromkeys(("granite", "granitemoe", "granitemoeshared", "phi3"), "TokenizersBackend"),
    **dict.fromkeys(("ministral", "ministral3", "mistral", "mistral3", "mixtral"), "TokenizersBackend"),
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
}
# Unlike Qwen2's, this keeps combining marks in their word. Qwen3.5's tokenizer_config.json names Qwen2Tokenizer, so a
# fine-tuned model may have been saved with Qwen2's pattern in tokenizer.json.
QWEN3_5_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True, slots=True)
class SpecialTokens:
    """Each token is a string, or a mapping with `content` and TOKEN_FLAGS. A named token may be null."""

    named: dict[str, Any]
    unnamed: list[Any]


def load_tokenizer(checkpoint: Checkpoint) -> tokenizers.Tokenizer:
    if not checkpoint.has_file("tokenizer.json"):
        raise ModelError(
            f"{checkpoint.name} has no tokenizer.json. Load its tokenizer in transformers and save it to get one."
        )
    tokenizer_json = checkpoint.read_text("tokenizer.json")
    config = checkpoint.read_json("tokenizer_config.json")
    class_name = _get_class_name(checkpoint)
    try:
        if class_name == "LlamaTokenizer" and checkpoint.config.get("model_type") == "llama":
            tokenizer_json = _apply_llama_prefix_space(tokenizer_json, config)
        tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
        if class_name == "Qwen3_5Tokenizer":
            _apply_qwen3_5_split(tokenizer, config)
        _add_listed_tokens(tokenizer, checkpoint)
    except ModelError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"The tokenizer files of {checkpoint.name} are damaged: {get_first_line(error)}.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def have_identical_tokenizers(checkpoint: Checkpoint, other: Checkpoint) -> bool:
    """Return whether `load_tokenizer` has the same inputs for both. That is much faster than loading one."""

    def read_inputs(source: Checkpoint) -> list[Any]:
        texts = [source.read_text(file) if source.has_file(file) else None for file in TOKENIZER_FILES]
        return [source.config.get("model_type"), *texts]

    return read_inputs(checkpoint) == read_inputs(other)


def read_named_tokens(checkpoint: Checkpoint) -> dict[str, str | None]:
    """Return the text of `bos_token`, `eos_token` and each other token that the files name, or None if it is null."""
    return {name: _get_content(token) for name, token in _read_special_tokens(checkpoint).named.items()}


def get_default_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the named tokens that the checkpoint's tokenizer class in transformers has by default."""
    return CLASS_DEFAULT_TOKENS.get(_get_class_name(checkpoint), {})


def _get_class_name(checkpoint: Checkpoint) -> str:
    """Return the name of the checkpoint's tokenizer class in transformers."""
    model_type = str(checkpoint.config.get("model_type"))
    configured_name = checkpoint.read_json("tokenizer_config.json").get("tokenizer_class")
    class_name = FORCED_MODEL_TYPE_CLASSES.get(model_type) or configured_name or MODEL_TYPE_CLASSES.get(model_type)
    return str(class_name).removesuffix("Fast")


def _read_special_tokens(checkpoint: Checkpoint) -> SpecialTokens:
    """Merge tokenizer_config.json and special_tokens_map.json with the precedence of transformers.

    special_tokens_map.json is ignored if the config has `added_tokens_decoder`. Otherwise it overrides the config,
    except for the config's model-specific tokens and its list of unnamed tokens.
    """
    config = checkpoint.read_json("tokenizer_config.json")
    overrides = {} if "added_tokens_decoder" in config else checkpoint.read_json("special_tokens_map.json")
    if LEGACY_EXTRA_KEY in config and not config.get(EXTRA_KEY):
        config[EXTRA_KEY] = config.pop(LEGACY_EXTRA_KEY)
    model_specific = {
        name: config.pop(name)
        for name, token in list(config.items())
        if name.endswith("_token") and name not in STANDARD_TOKEN_NAMES and isinstance(token, str)
    }
    if isinstance(config.get(EXTRA_KEY), dict):
        model_specific |= config.pop(EXTRA_KEY)
    if isinstance(overrides.get(EXTRA_KEY), list):
        overrides[EXTRA_KEY] = [*(config.get(EXTRA_KEY) or ()), *overrides[EXTRA_KEY]]
    merged = config | overrides
    if isinstance(merged.get(EXTRA_KEY), dict):
        model_specific |= merged.pop(EXTRA_KEY)
    standard = {name: merged[name] for name in STANDARD_TOKEN_NAMES if name in merged}
    others = {name: token for name, token in merged.items() if name.endswith("_token") and _get_content(token)}
    unnamed = merged.get(EXTRA_KEY, merged.get(LEGACY_EXTRA_KEY)) or []
    return SpecialTokens(standard | others | model_specific, unnamed)


def _get_content(token: Any) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _add_listed_tokens(tokenizer: tokenizers.Tokenizer, checkpoint: Checkpoint) -> None:
    """Add the tokens that are listed only outside tokenizer.json, as fine-tuners often do. Each gets the next id."""
    special_tokens = _read_special_tokens(checkpoint)
    named = [token for token in special_tokens.named.values() if _get_content(token)]
    named_contents = set(map(_get_content, named))
    existing = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    tokens_by_id = checkpoint.read_json("tokenizer_config.json").get("added_tokens_decoder")
    if tokens_by_id is None:
        special_contents = set(map(_get_content, (*named, *special_tokens.unnamed)))
        tokens_by_id = {
            token_id: {"content": content, "special": content in special_contents}
            for content, token_id in checkpoint.read_json("added_tokens.json").items()
            if content not in existing
        }
    new_tokens = {}
    for token_id in sorted(tokens_by_id, key=int):
        token = _make_added_token(tokens_by_id[token_id])
        if repr(token) != repr(existing.get(token.content)):  # the config's flags override those in tokenizer.json
            token.special = token.special or token.content in named_contents
            new_tokens[token.content] = token
    known_contents = {*existing, *new_tokens}
    distinct_tokens = {json.dumps(token): token for token in (*named, *special_tokens.unnamed)}
    for listed_token in distinct_tokens.values():  # of two with the same content, the later one's flags apply
        fields = listed_token if isinstance(listed_token, dict) else {"content": listed_token}
        if fields["content"] not in known_contents:
            new_tokens[fields["content"]] = _make_added_token(fields | {"special": True})
    if new_tokens:
        tokenizer.add_tokens(list(new_tokens.values()))


def _make_added_token(fields: dict[str, Any]) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(fields["content"], **{flag: fields[flag] for flag in TOKEN_FLAGS if flag in fields})


def _apply_llama_prefix_space(tokenizer_json: str, config: dict[str, Any]) -> str:
    """Return `tokenizer_json` with the prefix-space scheme of tokenizer_config.json, as LlamaTokenizer applies it."""
    content = json.loads(tokenizer_json)
    if not content["model"].get("byte_fallback"):  # a byte-level tokenizer under that class name
        return tokenizer_json
    if config.get("add_prefix_space") is False:
        prepend_scheme = "never"
    elif config.get("legacy"):
        prepend_scheme = "always"
    else:
        prepend_scheme = "first"
    pre_tokenizer = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": False}
    return json.dumps(content | {"normalizer": None, "pre_tokenizer": pre_tokenizer})


def _apply_qwen3_5_split(tokenizer: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    split = pre_tokenizers.Split(tokenizers.Regex(QWEN3_5_SPLIT_PATTERN), "isolated")
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")), use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
