"""The byte-level pre-tokenizers, which a GGUF file identifies only by name.

The patterns are those of the models' own tokenizers. llama.cpp approximates some of them.
"""

from dataclasses import dataclass

from specd.checkpoint.tokenizer import QWEN3_5_SPLIT_PATTERN


@dataclass(frozen=True, slots=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each splits the pieces of the previous one, and keeps the text between its matches
    adds_bos: bool = False  # if the file does not say
    ignores_merges: bool = False  # whether a piece that is a token is encoded as that token, as tiktoken does


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _make_cl100k_pattern(number: str, punctuation: str = r" ?[^\s\p{L}\p{N}]+[\r\n]*") -> str:
    return rf"{_CONTRACTION}|{_WORD_PREFIX}\p{{L}}+|{number}|{punctuation}|{_WHITESPACE}"


def _make_o200k_pattern(number: str, word_suffix: str = "") -> str:
    words = f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+{word_suffix}|{_WORD_PREFIX}{_UPPER}+{_LOWER}*{word_suffix}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_WHITESPACE}"


_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_RIGHT_ALIGNED_DIGITS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CL100K = _make_cl100k_pattern(_THREE_DIGITS)
_QWEN2 = _make_cl100k_pattern(_DIGIT)
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_PUNCTUATION = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_DEEPSEEK_WORD = (
    "\\s?[A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943]+"
)

_PRE_TOKENIZERS_BY_NAMES = {
    ("default",): PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    ("gpt-2", "phi-2", "mpt", "olmo", "a.x-4.0", "mellum", "trillion", "granite-docling"): PreTokenizer((_GPT2,)),
    ("smollm", "starcoder", "refact", "minerva-7b"): PreTokenizer((_DIGIT, _GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0"): PreTokenizer(
        (_CL100K,), adds_bos=True, ignores_merges=True
    ),
    ("smaug-bpe",): PreTokenizer((_CL100K,), ignores_merges=True),  # Llama 3's without the BOS, as in SmolLM3
    ("dbrx",): PreTokenizer((_CL100K,)),
    ("minicpm5",): PreTokenizer((_THREE_DIGITS, _make_cl100k_pattern(r"\p{N}+")), ignores_merges=True),
    ("qwen2", "deepseek-r1-qwen", "megrez", "stablelm2", "f2llmv2"): PreTokenizer((_QWEN2,)),
    ("qwen35",): PreTokenizer((QWEN3_5_SPLIT_PATTERN,)),
    ("seed-coder",): PreTokenizer((_make_cl100k_pattern(_DIGIT, r" ?[^\s\p{L}\p{N}\r\n]+"),)),
    ("tekken", "pixtral"): PreTokenizer((_make_o200k_pattern(_DIGIT),), adds_bos=True, ignores_merges=True),
    ("tekken-num3",): PreTokenizer((_make_o200k_pattern(_RIGHT_ALIGNED_DIGITS),), adds_bos=True, ignores_merges=True),
    ("gpt-4o", "llama4"): PreTokenizer((_make_o200k_pattern(_THREE_DIGITS, f"{_CONTRACTION}?"),), ignores_merges=True),
    ("deepseek-coder",): PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)),
    ("deepseek-llm",): PreTokenizer(
        (r"[\r\n]", _DEEPSEEK_WORD, _DEEPSEEK_PUNCTUATION, r"\s+$", _DEEPSEEK_CJK, r"\p{N}+")
    ),
    ("poro-chat",): PreTokenizer((_BLOOM,)),
    ("viking",): PreTokenizer((_BLOOM, _DIGIT)),
}
PRE_TOKENIZERS = {name: pre_tokenizer for names, pre_tokenizer in _PRE_TOKENIZERS_BY_NAMES.items() for name in names}
