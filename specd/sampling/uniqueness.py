"""Masks the tokens that would repeat an object's key, or an item of a `uniqueItems` array.

No context-free grammar can do so. The rare repeats that this misses, such as 1 and 1.0, fail the output's validation.
"""

import bisect
from functools import cache

import llguidance
import numpy as np
from numpy.typing import NDArray

from specd.sampling.json_scanner import JsonScanner

_WHITESPACE = (b" ", b"\n")
_NUMBER_TERMINATORS = (b",", b"]", *_WHITESPACE)
_EXTENSION_PROBES = (b"000", b"aaa")
_FREE_TEXT_PROBE = b"\x01"  # reasoning and prose may hold a control character, and JSON may not


class TokenIndex:
    """Finds tokens by their bytes."""

    def __init__(self, tokenizer: llguidance.LLTokenizer) -> None:
        self.token_bytes = [tokenizer.decode_bytes([token_id]) for token_id in range(tokenizer.vocab_size)]
        self.byte_token_ids = {data[0]: token_id for token_id, data in enumerate(self.token_bytes) if len(data) == 1}
        self._sorted_ids = np.array(sorted(range(tokenizer.vocab_size), key=self.token_bytes.__getitem__))
        self._sorted_bytes = sorted(self.token_bytes)

    def find_token_ids(self, prefix: bytes) -> NDArray[np.int64]:
        """Return the tokens that start with `prefix`. No UTF-8 text holds the byte 0xFF."""
        start, end = (bisect.bisect_left(self._sorted_bytes, bound) for bound in (prefix, prefix + b"\xff"))
        return self._sorted_ids[start:end]

    def encode_bytes(self, data: bytes) -> list[int]:
        """Return one token for each byte that has one."""
        return [self.byte_token_ids[byte] for byte in data if byte in self.byte_token_ids]


@cache
def get_token_index(tokenizer: llguidance.LLTokenizer) -> TokenIndex:
    return TokenIndex(tokenizer)


class UniquenessFilter:
    """Consumes the same tokens as `matcher`, which it probes and leaves as it found it."""

    def __init__(self, matcher: llguidance.LLMatcher, index: TokenIndex, scanner: JsonScanner) -> None:
        self._matcher = matcher
        self._index = index
        self._scanners = [scanner]  # the state after the committed tokens, and after each draft token

    def push_token(self, token_id: int) -> None:
        """Scan a token that the matcher has just consumed."""
        previous = self._scanners[-1]
        scanner = previous.scan_bytes(self._index.token_bytes[token_id])
        is_free_text = scanner.in_json and not previous.in_json and self._is_accepted(_FREE_TEXT_PROBE)
        self._scanners.append(previous if is_free_text else scanner)

    def roll_back_tokens(self, token_count: int) -> None:
        del self._scanners[-token_count:]

    def commit_tokens(self) -> None:
        del self._scanners[:-1]

    def mask_repeats(self, allowed: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return `allowed` without the tokens after which a repeat is inevitable, unless that leaves none."""
        scanner = self._scanners[-1]
        narrowed = allowed.copy()
        for prefix, entries in scanner.iterate_repeats():
            for ending in self._find_dead_ends(prefix, entries):
                narrowed[self._index.find_token_ids(ending)] = False
                if not scanner.in_string:
                    narrowed[self._index.find_token_ids(b" " + ending)] = False
        return narrowed if narrowed.any() else allowed

    def _find_dead_ends(self, prefix: bytes, entries: list[bytes]) -> set[bytes]:
        """Return the continuations of `prefix` that can only end as one of `entries`."""
        dead_ends: set[bytes] = set()
        is_bounded = True
        for entry in sorted(entries, key=len, reverse=True):
            ending = entry[len(prefix) :]
            if entry.endswith((b'"', b"]", b"}")):
                dead_ends.add(ending)
                ending = ending[:-1]
            else:
                dead_ends.update(ending + terminator for terminator in _NUMBER_TERMINATORS)
            # If the longest entry can grow freely, so can the others, and no more masks need computing.
            is_bounded = is_bounded and not any(self._is_accepted(ending + probe) for probe in _EXTENSION_PROBES)
            while is_bounded and ending and self._leads_only_to(ending, dead_ends, entry.startswith(b'"')):
                dead_ends.add(ending)
                ending = ending[:-1]
        return dead_ends - {b""}

    def _leads_only_to(self, ending: bytes, dead_ends: set[bytes], is_string: bool) -> bool:
        token_ids = self._index.encode_bytes(ending)
        consumed_count = self._matcher.try_consume_tokens(token_ids)
        allowed = self._matcher.compute_logit_bias() if consumed_count == len(token_ids) else None
        self._matcher.rollback(consumed_count)
        if allowed is None:
            return False
        next_bytes = (bytes([byte]) for byte, token_id in self._index.byte_token_ids.items() if allowed[token_id])
        return all(ending + byte in dead_ends or (byte in _WHITESPACE and not is_string) for byte in next_bytes)

    def _is_accepted(self, data: bytes) -> bool:
        return self._matcher.validate_tokens(self._index.encode_bytes(data)) == len(data)
