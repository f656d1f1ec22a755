"""Tokenizing fragments, and translating the draft model's predictions into the target's tokens."""

import random

import pytest
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from specd.draft_proc.translation.byte_tokenizer import ByteTokenizer
from specd.draft_proc.translation.trie import TokenTrie
from specd.draft_proc.translation.vocabulary_map import VocabularyMap

WORDS = ["Hawaii", " Hawaii", " is", " island", " 2024", "7", "北京", "欢迎", " 😀", "🦊", ".\n\n", ":\n", "    ", " é"]
CORPUS = ["".join(random.Random(seed).choices(WORDS, k=30)) for seed in range(20)]
TEXT = "Hawaii is 2024 北京欢迎 😀🦊:\n     island 7777.\n\n é"


def train_byte_level(vocab_size, splits_digits=False, add_prefix_space=False):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = [pre_tokenizers.Digits(individual_digits=True)] * splits_digits
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(add_prefix_space)])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": [f"<end{vocab_size}>", "<think>"], "show_progress": False}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=vocab_size, initial_alphabet=alphabet, **options)
    tokenizer.train_from_iterator(CORPUS, trainer)
    return ByteTokenizer(tokenizer)


def build_sentencepiece(uses_normalizer):
    """Return a tokenizer with byte fallback, which adds a prefix space in one of the two ways that checkpoints use."""
    merges = [("▁", "i"), ("▁i", "s"), ("▁", "▁"), ("北", "京"), ("a", "w")]
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁isaw北京", *map("".join, merges)]
    model = tokenizers.models.BPE({token: index for index, token in enumerate(tokens)}, merges, byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    if uses_normalizer:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return ByteTokenizer(tokenizer)


TOKENIZERS = {
    "large": train_byte_level(400),
    "small": train_byte_level(280, splits_digits=True, add_prefix_space=True),
    "normalizer": build_sentencepiece(uses_normalizer=True),
    "metaspace": build_sentencepiece(uses_normalizer=False),
}


def translate_text(trie, text, last_token):
    return trie.translate_covers(trie.find_covers(text), last_token)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_any_fragment_is_split_into_tokens_of_the_vocabulary(name):
    tokenizer = TOKENIZERS[name]
    data = TEXT.encode()
    for start in range(len(data)):
        for fragment in (data[start:], data[:start], data[start : start + 5]):
            tokens = tokenizer.split_bytes(fragment)
            assert b"".join(tokens) == fragment
            assert set(tokens) <= tokenizer.token_ids.keys()


@pytest.mark.parametrize("name", ["normalizer", "metaspace"])
def test_fragment_follows_merge_order_without_prefix_space(name):
    """The longest match would be two spaces, then single letters."""
    assert TOKENIZERS[name].split_bytes(b"a  is") == (b"a", b" ", b" is")


@pytest.mark.parametrize(
    ("target_name", "draft_name"),
    [("large", "small"), ("small", "large"), ("large", "metaspace"), ("normalizer", "large")],
)
def test_correct_draft_yields_each_target_token(target_name, draft_name):
    target, draft = TOKENIZERS[target_name], TOKENIZERS[draft_name]
    target_tokens, draft_tokens = target.split_bytes(TEXT.encode()), draft.split_bytes(TEXT.encode())
    assert len(target_tokens) != len(draft_tokens)
    trie = TokenTrie(0, target, draft)
    node = trie.root
    for data in draft_tokens:
        trie.add_predictions(node, [(data, 1.0)])
        node = node.children[data]
    for index, expected_token in enumerate(target_tokens):
        probs = translate_text(trie, b"".join(target_tokens[:index]), target_tokens[index - 1] if index else b"")
        assert probs[expected_token] == pytest.approx(1.0)


def test_probability_is_divided_between_a_token_and_its_extension():
    trie = TokenTrie(0, TOKENIZERS["large"], TOKENIZERS["metaspace"])
    trie.add_predictions(trie.root, [(b" is", 0.8)])
    node = trie.root.children[b" is"]
    trie.add_predictions(node, [(b"land", 0.75), (b" is", 0.25)])
    assert translate_text(trie, b"", b"") == pytest.approx({b" island": 0.6, b" is": 0.2})

    assert translate_text(trie, b" is", b" is")[b" is"] > 0.9  # once the target has chosen the shorter token


def test_special_token_is_shared_only_under_the_same_text():
    target, draft = TOKENIZERS["large"], TOKENIZERS["small"]
    vocabulary_map = VocabularyMap(target, draft)
    assert vocabulary_map.shared_ids[draft.token_ids[b"<think>"]] == target.token_ids[b"<think>"]
    assert vocabulary_map.token_bytes[vocabulary_map.shared_ids[draft.token_ids[b"<end280>"]]] == b""
