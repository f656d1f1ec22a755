"""Tokenizes a fragment of a text, which may start within a word, and start or end within a character."""

import json
import re
from bisect import bisect_left
from functools import lru_cache
from typing import Any

import tokenizers

from specd.checkpoint.token_bytes import TokenBytesDecoder

CACHE_SIZE = 16_384  # fragments of a few tokens
_INVALID_BYTES_PATTERN = re.compile("([\udc80-\udcff]+)")  # as surrogateescape decodes them
# The values of these keys of a normalizer or a pre-tokenizer with which it adds no space before a text.
_NO_PREFIX_OPTIONS = {"prepend": "", "prepend_scheme": "never", "add_prefix_space": False}


class ByteTokenizer:
    """Identifies a token by its bytes. Those of a special token are its text."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        """`tokenizer` is modified, so that it adds no prefix space."""
        for name in ("normalizer", "pre_tokenizer"):
            if component := getattr(tokenizer, name):
                state = json.loads(component.__getstate__(), object_hook=_disable_prefix_space)
                component.__setstate__(json.dumps(state).encode())
                setattr(tokenizer, name, component)
        self._tokenizer = tokenizer
        self.token_bytes = TokenBytesDecoder(tokenizer).decode_vocabulary()  # by id; empty for an id without a token
        # Of two tokens with the same bytes, the first is a byte fallback, which a model seldom generates.
        self.token_ids = {data: token_id for token_id, data in enumerate(self.token_bytes) if data}
        self.special_ids = {
            token_id for token_id, token in tokenizer.get_added_tokens_decoder().items() if token.special
        }
        self._max_token_length = max(map(len, self.token_bytes))
        self._sorted_tokens = sorted(self.token_bytes)
        self.split_bytes = lru_cache(CACHE_SIZE)(self._split_bytes)

    def is_token_prefix(self, data: bytes) -> bool:
        """Return whether a token starts with `data`, or equals it."""
        index = bisect_left(self._sorted_tokens, data)
        return index < len(self._sorted_tokens) and self._sorted_tokens[index].startswith(data)

    def _split_bytes(self, data: bytes) -> tuple[bytes, ...]:
        """Return the tokens that concatenate to `data`. A byte that the vocabulary lacks is returned alone."""
        tokens: list[bytes] = []
        for index, run in enumerate(_INVALID_BYTES_PATTERN.split(data.decode(errors="surrogateescape"))):
            run_bytes = run.encode(errors="surrogateescape")
            token_ids = self._tokenizer.encode(run, add_special_tokens=False).ids if run and index % 2 == 0 else ()
            run_tokens = [self.token_bytes[token_id] for token_id in token_ids]
            # They differ for a part of a character, and where the tokenizer normalizes or drops characters.
            tokens += run_tokens if b"".join(run_tokens) == run_bytes else self._split_by_longest_match(run_bytes)
        return tuple(tokens)

    def _split_by_longest_match(self, data: bytes) -> list[bytes]:
        tokens = []
        start = 0
        while start < len(data):
            token = data[start : start + self._max_token_length]
            while len(token) > 1 and token not in self.token_ids:
                token = token[:-1]
            tokens.append(token)
            start += len(token)
        return tokens


def _disable_prefix_space(state: dict[str, Any]) -> dict[str, Any]:
    return {key: _NO_PREFIX_OPTIONS.get(key, value) for key, value in state.items()}
