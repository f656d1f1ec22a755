"""The tokenizer files that are generated from GGUF metadata, as the daemon and llguidance use them."""

import json
from pathlib import Path

import llguidance
import pytest
import tokenizers

from specd.checkpoint.files import Checkpoint
from specd.checkpoint.gguf.tokenizer import build_tokenizer_files
from specd.checkpoint.gguf.tokenizer_patterns import PRE_TOKENIZERS
from specd.checkpoint.tokenizer import load_tokenizer
from specd.daemon.planning.sampling_defaults import read_generation_config
from specd.daemon.text.tokenizer import Tokenizer
from specd.sampling.grammar_tokenizer import get_grammar_tokenizer, register_snapshot

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
BYTE_CHARACTERS = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
MIXED_TEXT = "the  other's  12345\n\n\tnaïve 你好 🦙 </s>"


def create_metadata(model, typed_tokens, **keys):
    """Return metadata with `typed_tokens`, a list of (text, type). `keys` are under tokenizer.ggml."""
    keys |= {
        "model": model,
        "tokens": [text for text, _ in typed_tokens],
        "token_type": [token_type for _, token_type in typed_tokens],
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}


def create_byte_level(*extra_tokens, **keys):
    """Return metadata whose BOS and EOS are 0 and 1. No merge yields its token "other"."""
    texts = [*BYTE_CHARACTERS, "th", "the", "ĠĠ", "other"]
    typed_tokens = [("<|start|>", CONTROL), ("<|stop|>", CONTROL), *((text, NORMAL) for text in texts), *extra_tokens]
    defaults = {"pre": "qwen2", "merges": ["t h", "th e", "Ġ Ġ"], "bos_token_id": 0, "eos_token_id": 1}
    return create_metadata("gpt2", typed_tokens, **defaults | keys)


def create_sentencepiece(*extra_tokens, model="llama", **keys):
    """Return metadata in which "bc" has a higher score than "ab", although its id is higher too."""
    scores = {"▁▁": -1e9, "ab": -3.0, "bc": -2.0, "▁a": -4.0, "<s": -5.0} | dict.fromkeys("▁abc<s>", -9.0)
    typed_tokens = [("<unk>", UNKNOWN), ("<s>", CONTROL), ("</s>", CONTROL)]
    typed_tokens += [(f"<0x{byte:02X}>", BYTE) for byte in range(256)]
    typed_tokens += [*((text, NORMAL) for text in scores), *extra_tokens]
    keys.setdefault("scores", [scores.get(text, 0.0) for text, _ in typed_tokens])
    return create_metadata(model, typed_tokens, **keys)


def create_gemma4(*extra_tokens, **keys):
    return create_sentencepiece(*extra_tokens, model="gemma4", merges=["a b", "b c"], bos_token_id=1, **keys)


def create_checkpoint(metadata, model_type="llama"):
    config = json.dumps({"model_type": model_type}).encode()
    return Checkpoint("model", Path("/nonexistent"), build_tokenizer_files(metadata) | {"config.json": config})


def create_tokenizer(metadata, model_type="llama"):
    return Tokenizer(create_checkpoint(metadata, model_type), 1000)


def get_texts(metadata, token_ids):
    return [metadata["tokenizer.ggml.tokens"][token_id] for token_id in token_ids]


def encode_to_texts(metadata, text):
    return get_texts(metadata, load_tokenizer(create_checkpoint(metadata)).encode(text).ids)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("gpt-2", "I'M  1234.\n", "I|'|M| | 1234|.|\n"),
        ("smollm", "I'M  1234.\n", "I|'|M|  |1|2|3|4|.|\n"),
        (None, "I'M  1234.\n", "I|'|M| | |123|4|.|\n"),
        ("llama-bpe", "I'Mx  1234.\n", "I|'M|x| | |123|4|.\n"),
        ("qwen2", "12 नमस्ते", "1|2| नमस|्त|े"),
        ("qwen35", "12 नमस्ते", "1|2| नमस्ते"),
        ("seed-coder", "12.\n", "1|2|.|\n"),
        ("tekken", "getÉtat's 12;\n/", "get|État|'s| |1|2|;\n/"),
        ("tekken-num3", "12345", "12|345"),
        ("gpt-4o", "getÉtat's 1234", "get|État's| |123|4"),
        ("deepseek-coder", "a 12\n\n  b", "a| |1|2|\n|\n| | b"),
        ("deepseek-llm", "a éè你好 12, ", "a| éè|你好| |12|,| "),
        ("viking", "a-b, c12", "a-b|,| c|1|2"),
    ],
)
def test_pre_tokenizer_splits_text(name, text, expected):
    pre_tokenizer = load_tokenizer(create_checkpoint(create_byte_level(pre=name))).pre_tokenizer
    assert "|".join(text[start:end] for _, (start, end) in pre_tokenizer.pre_tokenize_str(text)) == expected


def test_every_tokenizer_decodes_to_its_input():
    variants = [create_sentencepiece(), create_sentencepiece(("  ", USER_DEFINED), add_space_prefix=False)]
    variants += [create_gemma4(), *(create_byte_level(pre=name) for name in PRE_TOKENIZERS)]
    for metadata in variants:
        tokenizer = create_tokenizer(metadata)
        token_ids = tokenizer.encode_reference(MIXED_TEXT)
        pieces = [tokenizer.get_token_bytes(token_id, index == 0) for index, token_id in enumerate(token_ids)]
        assert b"".join(pieces).decode() == MIXED_TEXT


def test_missing_pre_tokenizer_logs_warning(caplog):
    build_tokenizer_files(create_byte_level(pre=None))
    assert "names no pre-tokenizer" in caplog.text


@pytest.mark.parametrize(
    ("metadata", "text", "expected"),
    [
        (create_byte_level(), "other", "o the r"),
        (create_byte_level(pre="llama-bpe"), "other", "<|start|> other"),
        (create_byte_level(pre="llama-bpe", add_bos_token=False, add_eos_token=True), "the", "the <|stop|>"),
        (create_byte_level(("<think>", USER_DEFINED)), "a<think><|stop|>", "a <think> <|stop|>"),
        (create_byte_level(), "e\u0301", "e Ì ģ"),
        (create_byte_level(**{"normalizer.nfc": True}), "e\u0301", "Ã ©"),
        (create_sentencepiece(), "abcé", "<s> ▁a bc <0xC3> <0xA9>"),
        (create_sentencepiece(), " b</s>b", "<s> ▁▁ b </s> ▁ b"),
        (create_sentencepiece(**{"metaspace.prepend_scheme": "first"}), " b</s>b", "<s> ▁ b </s> b"),
        (create_sentencepiece(add_space_prefix=False, add_bos_token=False), "abc", "a bc"),
        (create_sentencepiece(scores=[-1000.0] * 300), "abc  a", "<s> ▁ ab c ▁ ▁a"),
        (create_sentencepiece(("<|user|>", CONTROL)) | {"general.name": "Phi-3"}, "<|user|>\na", "<s> <|user|> ▁a"),
        (create_sentencepiece(("<|user|>", CONTROL)), "<|user|>\na", "<s> <|user|> ▁ <0x0A> a"),
        (create_gemma4(add_bos_token=False), "abc a", "<s> ab c ▁ a"),
    ],
    ids=lambda value: ascii(value) if isinstance(value, str) else value["tokenizer.ggml.model"],
)
def test_encoding_follows_metadata(metadata, text, expected):
    assert encode_to_texts(metadata, text) == expected.split()


def test_sentencepiece_resolves_equal_scores_from_the_left():
    metadata = create_sentencepiece(("▁▁▁", NORMAL), ("▁▁▁▁", NORMAL), add_space_prefix=False, add_bos_token=False)
    metadata["tokenizer.ggml.scores"][-2:] = [-1e9, -1e9]
    assert encode_to_texts(metadata, " " * 7) == ["▁▁▁▁", "▁▁▁"]


def test_merge_that_resembles_a_file_header_applies():
    texts = ["#version"[:length] for length in range(2, 9)] + ["#versions"]
    merges = [f"{text[:-1]} {text[-1]}" for text in texts]
    metadata = create_byte_level(*((text, NORMAL) for text in texts), merges=merges)
    assert encode_to_texts(metadata, "#versions") == ["#versions"]


def test_chat_has_one_bos_and_keeps_special_tokens_of_messages_as_text():
    metadata = create_sentencepiece(add_space_prefix=False) | {
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}",
        "tokenizer.chat_template.tool_use": "{{ tools | length }} tools",
    }
    tokenizer = create_tokenizer(metadata)
    messages = [{"role": "user", "content": "<s>"}]
    assert get_texts(metadata, tokenizer.encode_chat(messages, {})) == ["<s>", "<s", ">", "</s>"]
    assert get_texts(metadata, tokenizer.encode_raw("<s>a")) == ["<s>", "a"]
    assert tokenizer.render_chat(messages, {"tools": []}) == "0 tools"


def test_name_of_built_in_chat_format_is_not_a_template(caplog):
    assert not create_tokenizer(create_byte_level() | {"tokenizer.chat_template": "chatml"}).has_template
    assert "'chatml', which is not a Jinja template" in caplog.text


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3_5", "gemma3_text"])
def test_loading_adds_no_tokens_and_drops_trailing_padding(model_type):
    padding = [("[PAD262]", UNUSED), ("", NORMAL), ("<|stop|>", CONTROL), ("\udcff", UNUSED)]
    metadata = create_byte_level(*padding, ("<think>", USER_DEFINED), ("[PAD267]", USER_DEFINED), padding_token_id=2)
    tokenizer = create_tokenizer(metadata, model_type)
    assert (tokenizer.vocabulary.size, tokenizer.vocabulary.masked_token_ids) == (267, ())
    assert tokenizer.special_ids == {0, 1, 262, 263, 264, 265}
    assert tokenizer.encode_raw("<think><|stop|>") == [266, 1]


def test_gemma4_delimiters_are_special():
    tokenizer = create_tokenizer(create_gemma4(("<|channel>", USER_DEFINED), ("<think>", USER_DEFINED)))
    assert tokenizer.get_added_token_id("<|channel>") in tokenizer.special_ids
    assert tokenizer.get_added_token_id("<think>") not in tokenizer.special_ids


@pytest.mark.parametrize(
    ("extra_tokens", "keys", "expected"),
    [
        ([("<|im_end|>", NORMAL), ("<|user|>", CONTROL), ("<|fim_pad|>", CONTROL)], {}, ["<|im_end|>", "<|fim_pad|>"]),
        ([("<|over|>", CONTROL)], {"eot_token_id": 262, "eom_token_id": 2**32 - 1}, ["<|over|>"]),
        ([("<|end|>", CONTROL), ("</s>", CONTROL)], {}, ["<|end|>", "</s>"]),
        ([("<|end|>", CONTROL), ("<|return|>", CONTROL), ("<|call|>", CONTROL)], {}, ["<|return|>", "<|call|>"]),
        ([("</s>", NORMAL)], {}, []),
    ],
)
def test_end_tokens(extra_tokens, keys, expected):
    metadata = create_byte_level(*extra_tokens, **keys)
    assert get_texts(metadata, create_tokenizer(metadata).eos_ids) == ["<|stop|>", *expected]


def test_sampling_defaults():
    values = {"temp": 0.699999988079071, "top_k": -1, "top_p": 0.5, "min_p": 0.25, "penalty_repeat": 1.5}
    metadata = create_byte_level() | {f"general.sampling.{name}": value for name, value in values.items()}
    expected = {"temperature": 0.7, "top_k": 0, "top_p": 0.5, "min_p": 0.25, "repetition_penalty": 1.5}
    assert read_generation_config(create_checkpoint(metadata)) == (expected, [])


@pytest.mark.parametrize("create", [create_byte_level, create_sentencepiece, create_gemma4])
def test_grammar_matches_tokens(create, tmp_path):
    metadata = create(("<b>", USER_DEFINED), ("<b", NORMAL), ("[PAD]", CONTROL), add_space_prefix=False)
    checkpoint, tokenizer = create_checkpoint(metadata), create_tokenizer(metadata)
    register_snapshot(str(tmp_path), checkpoint.small_files)
    grammar = llguidance.LLMatcher.grammar_from_regex("abc +é")
    matcher = llguidance.LLMatcher(get_grammar_tokenizer(str(tmp_path), tokenizer.eos_ids), grammar)
    assert matcher.consume_tokens(tokenizer.encode_reference("abc  é"))
    assert matcher.is_accepting()


def test_draft_pairs_with_original_tokenizer_in_both_roles():
    metadata = create_sentencepiece(("   ", USER_DEFINED), ("[PAD272]", UNUSED), add_space_prefix=False)
    generated = create_tokenizer(metadata)

    def create_original(last_token):
        texts = [*metadata["tokenizer.ggml.tokens"][:-2], last_token]
        model = tokenizers.models.BPE({text: token_id for token_id, text in enumerate(texts)}, [])
        files = {"tokenizer.json": tokenizers.Tokenizer(model).to_str().encode()}
        return Tokenizer(Checkpoint("original", Path("/nonexistent"), files), 1000)

    assert generated.has_same_tokens(create_original("▁▁▁"))
    assert create_original("▁▁▁").has_same_tokens(generated)
    assert not generated.has_same_tokens(create_original("▁▁▁▁"))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({}, "has no tokenizer.ggml.model"),
        ({"tokenizer.ggml.model": "no_vocab"}, "no tokens, and its tokenizer model is 'no_vocab'"),
        (create_sentencepiece(model="t5"), "tokenizer model is 't5'"),
        (create_byte_level(pre="future"), "pre-tokenizer 'future'"),
        (create_byte_level(merges=None), "has no tokenizer.ggml.merges"),
        (create_byte_level(merges=["h e"]), "merge 'h e'"),
        (create_byte_level(("the", NORMAL)), "token 262, 'the', repeats token 259"),
        (create_byte_level(("\udcff", NORMAL)), "token 262, .* is not valid UTF-8"),
        (create_byte_level((7, NORMAL)), "tokenizer.ggml.tokens has the wrong type"),
        (create_byte_level(add_bos_token=True, bos_token_id=None), "no tokenizer.ggml.bos_token_id"),
        (create_byte_level(**{"normalizer.lowercase": True}), "tokenizer.ggml.normalizer.lowercase"),
        (create_byte_level(**{"metaspace.prepend_scheme": "first"}), "byte-level BPE does not support"),
        (create_sentencepiece(scores=[0.0]), "scores has 1 values for 271 tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_metadata_names_cause(metadata, message):
    with pytest.raises(ValueError, match=message):
        build_tokenizer_files(metadata)
