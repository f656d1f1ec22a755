"""Builds tokenizer.json for each tokenizer model of GGUF: byte-level BPE, SentencePiece, and Gemma 4's BPE."""

import logging
import math
import reprlib
from collections.abc import Mapping
from typing import Any

from specd.checkpoint.gguf.tokenizer_patterns import PRE_TOKENIZERS
from specd.checkpoint.gguf.tokenizer_vocabulary import GgufVocabulary, get_token_values, get_value

SPACE_MARKER = "▁"
PHI3_TOKENS_WITHOUT_RSTRIP = ("<unk>", "<s>", "<|endoftext|>")

log = logging.getLogger("specd")


def build_tokenizer_json(metadata: Mapping[str, Any], vocabulary: GgufVocabulary) -> dict[str, Any]:
    model_name = metadata["tokenizer.ggml.model"]
    builders = {"gpt2": _build_byte_level, "llama": _build_sentencepiece, "gemma4": _build_gemma4}
    if model_name not in builders:
        raise ValueError(
            f"its tokenizer model is {reprlib.repr(model_name)}, and the supported ones are {', '.join(builders)}"
        )
    for key in ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces"):
        if metadata.get(f"tokenizer.ggml.{key}"):
            raise ValueError(f"it sets tokenizer.ggml.{key}, which is not implemented")
    content = builders[model_name](metadata, vocabulary)
    return {"version": "1.0", "added_tokens": _list_added_tokens(metadata, vocabulary), **content}


def _build_byte_level(metadata: Mapping[str, Any], vocabulary: GgufVocabulary) -> dict[str, Any]:
    """Like llama.cpp, this ignores add_space_prefix, which the converter copies even where it has no effect."""
    name = get_value(metadata, "tokenizer.ggml.pre", str, "") or "default"
    if name not in PRE_TOKENIZERS:
        raise ValueError(f"its pre-tokenizer {reprlib.repr(name)} (tokenizer.ggml.pre) is not supported")
    if name == "default":
        log.warning(
            "The GGUF file names no pre-tokenizer, so text may be split differently than in training. "
            "A newer conversion of the model has tokenizer.ggml.pre."
        )
    if _get_prepend_scheme(metadata) not in (None, "never"):
        raise ValueError("it sets tokenizer.ggml.metaspace.prepend_scheme, which byte-level BPE does not support")
    pre_tokenizer = PRE_TOKENIZERS[name]
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre_tokenizer.patterns
    ]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "normalizer": _chain_normalizers(metadata, []),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
        "post_processor": _build_post_processor(vocabulary, *_get_affixes(metadata, pre_tokenizer.adds_bos)),
        "decoder": byte_level,
        "model": _build_bpe(vocabulary, _read_merges(metadata, vocabulary), ignore_merges=pre_tokenizer.ignores_merges),
    }


def _build_sentencepiece(metadata: Mapping[str, Any], vocabulary: GgufVocabulary) -> dict[str, Any]:
    merges = _derive_merges(vocabulary, get_token_values(metadata, "tokenizer.ggml.scores", 0.0))
    adds_space = get_value(metadata, "tokenizer.ggml.add_space_prefix", bool, True)
    post_processor = _build_post_processor(vocabulary, *_get_affixes(metadata, adds_bos=True))
    return _build_byte_fallback(metadata, vocabulary, merges, adds_space) | {"post_processor": post_processor}


def _build_gemma4(metadata: Mapping[str, Any], vocabulary: GgufVocabulary) -> dict[str, Any]:
    _, adds_eos = _get_affixes(metadata, adds_bos=True)
    post_processor = _build_post_processor(vocabulary, True, adds_eos)  # early conversions wrongly disable the BOS
    content = _build_byte_fallback(metadata, vocabulary, _read_merges(metadata, vocabulary), adds_space=False)
    return content | {"post_processor": post_processor}


def _build_byte_fallback(
    metadata: Mapping[str, Any], vocabulary: GgufVocabulary, merges: list[str], adds_space: bool
) -> dict[str, Any]:
    """Return a BPE over characters that writes spaces as SPACE_MARKER, and unknown characters as <0xNN> tokens.

    If it `adds_space` and the file has no prepend scheme, the text after each added token gets a space too.
    """
    scheme = _get_prepend_scheme(metadata)
    adds_space = adds_space and scheme != "never"
    normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARKER}]
    pre_tokenizer = None
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": SPACE_MARKER}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if adds_space:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        if scheme:
            pre_tokenizer = {"type": "Metaspace", "replacement": SPACE_MARKER, "prepend_scheme": scheme, "split": False}
        else:
            normalizers.insert(0, {"type": "Prepend", "prepend": SPACE_MARKER})
    unknown_id = vocabulary.named_ids["unk"]
    unknown_token = None if unknown_id is None else vocabulary.tokens[unknown_id]
    return {
        "normalizer": _chain_normalizers(metadata, normalizers),
        "pre_tokenizer": pre_tokenizer,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": _build_bpe(vocabulary, merges, byte_fallback=True, unk_token=unknown_token, fuse_unk=True),
    }


def _get_prepend_scheme(metadata: Mapping[str, Any]) -> str | None:
    scheme: str | None = get_value(metadata, "tokenizer.ggml.metaspace.prepend_scheme", str, None)
    if scheme not in (None, "never", "first", "always"):
        raise ValueError(f"its tokenizer.ggml.metaspace.prepend_scheme {reprlib.repr(scheme)} is not supported")
    return scheme


def _chain_normalizers(metadata: Mapping[str, Any], normalizers: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Return `normalizers` as one, after NFC if the file records that the model's own tokenizer applies it."""
    if get_value(metadata, "tokenizer.ggml.normalizer.nfc", bool, False):
        normalizers = [{"type": "NFC"}, *normalizers]
    return {"type": "Sequence", "normalizers": normalizers} if normalizers else None


def _build_bpe(vocabulary: GgufVocabulary, merges: list[str], **options: Any) -> dict[str, Any]:
    # Merges load faster as strings than as pairs, but the library skips a string that looks like a file's header.
    needs_pairs = any(merge.startswith("#version") for merge in merges)
    stored_merges = [merge.split(" ") for merge in merges] if needs_pairs else merges
    return {"type": "BPE", **options, "vocab": vocabulary.token_ids, "merges": stored_merges}


def _read_merges(metadata: Mapping[str, Any], vocabulary: GgufVocabulary) -> list[str]:
    """Return the file's merges, each of which is two tokens with a space between them."""
    merges: list[str] = get_value(metadata, "tokenizer.ggml.merges", list[str])
    token_ids = vocabulary.token_ids
    for merge in merges:
        left, _, right = merge.partition(" ")
        if " " in right or left not in token_ids or right not in token_ids or left + right not in token_ids:
            raise ValueError(f"its merge {reprlib.repr(merge)} does not join two of its tokens into a third")
    return merges


def _derive_merges(vocabulary: GgufVocabulary, scores: list[float]) -> list[str]:
    """Return the merges that make BPE act as SentencePiece, which joins the pair whose result has the highest score."""
    # Text never reaches BPE with an added token in it, unless the token has SPACE_MARKER where the text has a space.
    scores_by_token = {
        token: scores[token_id]
        for token, token_id in vocabulary.token_ids.items()
        if token_id not in vocabulary.special_ids
        and (token_id not in vocabulary.added_ids or SPACE_MARKER in token)
        and " " not in token
    }
    if len(set(scores_by_token.values())) == 1:
        # A conversion from tokenizer.json has no scores. SentencePiece numbers its tokens by descending score, except
        # that it merges runs of spaces last.
        scores_by_token = {
            token: -index if token.strip(SPACE_MARKER) else -math.inf for index, token in enumerate(scores_by_token)
        }
    # SentencePiece resolves ties from the left, so a run of spaces grows one token. Longer results first do the same.
    tokens = sorted(scores_by_token, key=len, reverse=True)
    tokens.sort(key=scores_by_token.__getitem__, reverse=True)
    return [
        f"{token[:index]} {token[index:]}"
        for token in tokens
        for index in range(len(token) - 1, 0, -1)
        if token[:index] in scores_by_token and token[index:] in scores_by_token
    ]


def _list_added_tokens(metadata: Mapping[str, Any], vocabulary: GgufVocabulary) -> list[dict[str, Any]]:
    # GGUF has no key for rstrip, which Phi-3's added tokens need to drop the newlines of its chat template.
    model_names = f"{metadata.get('general.architecture')} {metadata.get('general.name')}".lower()
    is_phi3 = metadata["tokenizer.ggml.model"] == "llama" and "phi3" in model_names.replace("-", "")
    return [
        {
            "id": token_id,
            "content": vocabulary.tokens[token_id],
            "single_word": False,
            "lstrip": False,
            "rstrip": is_phi3 and vocabulary.tokens[token_id] not in PHI3_TOKENS_WITHOUT_RSTRIP,
            "normalized": False,
            "special": token_id in vocabulary.special_ids,
        }
        for token_id in sorted(vocabulary.added_ids)
    ]


def _get_affixes(metadata: Mapping[str, Any], adds_bos: bool) -> tuple[bool, bool]:
    """Return whether encoding adds the BOS and the EOS. `adds_bos` is the default for a file that does not say."""
    return (
        get_value(metadata, "tokenizer.ggml.add_bos_token", bool, adds_bos),
        get_value(metadata, "tokenizer.ggml.add_eos_token", bool, False),
    )


def _build_post_processor(vocabulary: GgufVocabulary, adds_bos: bool, adds_eos: bool) -> dict[str, Any]:
    special_tokens = {}
    template = [{"Sequence": {"id": "A", "type_id": 0}}]
    for name, is_added, index in (("eos", adds_eos, 1), ("bos", adds_bos, 0)):
        if not is_added:
            continue
        token_id = vocabulary.named_ids[name]
        if token_id is None:
            raise ValueError(f"its tokenizer adds a {name.upper()} token, but has no tokenizer.ggml.{name}_token_id")
        special_tokens[name] = {"id": name, "ids": [token_id], "tokens": [vocabulary.tokens[token_id]]}
        template.insert(index, {"SpecialToken": {"id": name, "type_id": 0}})
    pair_template = [*template, {"Sequence": {"id": "B", "type_id": 1}}]
    return {"type": "TemplateProcessing", "single": template, "pair": pair_template, "special_tokens": special_tokens}
