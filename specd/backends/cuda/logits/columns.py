"""The mapping between the columns of the logits and token ids."""

import numpy as np
from numpy.typing import NDArray

from specd.backends.protocol import Vocabulary

MASKED = -1


class ColumnMap:
    def __init__(self, token_ids: NDArray[np.int32], vocab_size: int) -> None:
        """`token_ids` has the id of each column, which is below `vocab_size`, or MASKED."""
        self.token_ids = token_ids
        self.vocab_size = vocab_size
        self._columns = np.full(vocab_size + 1, MASKED, np.int32)  # by token id; the last is for all higher ids
        is_unmasked = token_ids != MASKED
        self._columns[token_ids[is_unmasked]] = np.flatnonzero(is_unmasked)

    @classmethod
    def from_vocabulary(
        cls, vocabulary: Vocabulary, column_count: int, column_token_ids: NDArray[np.int64] | None
    ) -> "ColumnMap":
        token_ids = np.arange(column_count) if column_token_ids is None else np.asarray(column_token_ids)
        vocab_size = min(vocabulary.size, column_count) if column_token_ids is None else vocabulary.size
        is_valid = (token_ids >= 0) & (token_ids < vocab_size) & ~np.isin(token_ids, vocabulary.masked_token_ids)
        return cls(np.where(is_valid, token_ids, MASKED).astype(np.int32), vocab_size)

    def get_columns(self, token_ids: NDArray[np.intp]) -> NDArray[np.int32]:
        """Return the column of each of `token_ids`, or MASKED if it has none."""
        return self._columns.take(token_ids, mode="clip")

    def order_by_token(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return `logits` [column] by token id, with -inf for an id that has no column."""
        columns = self._columns[:-1]
        return np.where(columns == MASKED, np.float32(-np.inf), logits[columns])
