"""Presents the draft model's logits under the target's token ids.

The sampler then applies the noise, the penalties and the grammar mask of the target's token with the same bytes.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from specd.backends.logits_scanner import LogitsScanner
from specd.backends.protocol import LogitsOutput
from specd.backends.selection import SelectionQuery, TokenSelector, TopTokens
from specd.checkpoint.files import Checkpoint
from specd.checkpoint.tokenizer import load_tokenizer
from specd.draft_proc.translation.byte_tokenizer import ByteTokenizer


class VocabularyMap:
    """A draft token's shared id is the target's id for the same bytes, or else a new id after the target's last."""

    def __init__(self, target: ByteTokenizer, draft: ByteTokenizer) -> None:
        self.target = target
        self.draft = draft
        self.token_bytes = list(target.token_bytes)  # by shared id
        shared_ids = []
        for draft_id, data in enumerate(draft.token_bytes):
            shared_ids.append(target.token_ids.get(data, len(self.token_bytes)))
            if data not in target.token_ids:  # a special token then stands for no text
                self.token_bytes.append(b"" if draft_id in draft.special_ids else data)
        self.shared_ids = np.array(shared_ids)  # by draft id
        self._logits = np.full(len(self.token_bytes), -np.inf, np.float32)

    def map_logits(self, draft_logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return `draft_logits` by shared id. The result is valid until the next call."""
        self._logits[self.shared_ids[: len(draft_logits)]] = draft_logits
        return self._logits

    def map_top_tokens(self, top_tokens: TopTokens) -> TopTokens:
        return [(self.shared_ids.item(token_id), prob) for token_id, prob in top_tokens]

    def map_query(self, query: SelectionQuery) -> SelectionQuery:
        """Return `query`, which is by shared id, for the draft model's logits."""
        return query._replace(mapped_ids=self.shared_ids)

    def extend_mask(self, allowed_mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return a grammar's mask by shared id. It allows the tokens that the target lacks."""
        extended_mask = np.ones(len(self.token_bytes), bool)
        target_size = min(len(allowed_mask), len(self.target.token_bytes))
        extended_mask[:target_size] = allowed_mask[:target_size]
        return extended_mask


def load_vocabulary_map(target: Checkpoint, draft: Checkpoint) -> VocabularyMap:
    return VocabularyMap(ByteTokenizer(load_tokenizer(target)), ByteTokenizer(load_tokenizer(draft)))


class MappedLogitsOutput:
    """The LogitsOutput protocol by shared id."""

    def __init__(self, draft_output: LogitsOutput, vocabulary_map: VocabularyMap) -> None:
        scanner = draft_output.scanner
        self.scanner = scanner if isinstance(scanner, LogitsScanner) else MappedSelector(scanner, vocabulary_map)
        self._draft_output = draft_output
        self._map = vocabulary_map

    def get_argmax(self, row: int) -> int:
        return int(self._map.shared_ids[self._draft_output.get_argmax(row)])

    def get_top_tokens(self, row: int) -> TopTokens:
        return self._map.map_top_tokens(self._draft_output.get_top_tokens(row))

    def get_logits(self, row: int) -> Any:
        return self._map.map_logits(self._draft_output.get_logits(row))


class MappedSelector:
    """The part of the TokenSelector protocol that a Sampler uses, by shared id."""

    def __init__(self, selector: TokenSelector, vocabulary_map: VocabularyMap) -> None:
        self.vocab_size = len(vocabulary_map.token_bytes)
        self._selector = selector
        self._map = vocabulary_map

    def get_prefetched(self, row: int) -> tuple[SelectionQuery, TopTokens] | None:
        prefetched = self._selector.get_prefetched(row)
        return prefetched and (prefetched[0], self._map.map_top_tokens(prefetched[1]))

    def select_tokens(self, row: int, query: SelectionQuery) -> TopTokens:
        return self._map.map_top_tokens(self._selector.select_tokens(row, self._map.map_query(query)))
