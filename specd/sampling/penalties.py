"""Penalties and logit bias for one sequence, at a cost for each token that does not grow with its length."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specd.backends.selection import Adjustments
from specd.sampling.params import SamplingParams


class Penalties:
    """The repetition penalty as transformers defines it; then presence, frequency and bias as OpenAI does."""

    def __init__(self, params: SamplingParams, vocab_size: int) -> None:
        """Ignore token ids from `vocab_size` on, since a draft model's vocabulary may be smaller than the target's."""
        self._params = params
        self._num_counted_tokens = 0
        self._is_seen = np.zeros(vocab_size, bool)  # in the prompt or the output
        self._output_counts = np.zeros(vocab_size, np.int32)
        biases = [(token_id, bias) for token_id, bias in params.logit_bias if token_id < vocab_size]
        self.biased_token_ids = np.array([token_id for token_id, _ in biases], np.intp)
        self._bias = np.zeros(vocab_size, np.float32)
        self._bias[self.biased_token_ids] = [bias for _, bias in biases]
        self._is_adjusted = self._bias != 0  # biased or seen
        self._adjustments: Adjustments | None = None

    def update_counts(self, token_ids: Sequence[int]) -> None:
        """Count those of `token_ids`, the prompt and the output, that were appended since the last call."""
        for position in range(self._num_counted_tokens, len(token_ids)):
            token_id = token_ids[position]
            if token_id < len(self._is_seen):
                self._is_seen[token_id] = self._is_adjusted[token_id] = True
                self._adjustments = None
                if position >= self._params.num_prompt_tokens:
                    self._output_counts[token_id] += 1
        self._num_counted_tokens = len(token_ids)

    def apply_to_all(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return a penalized copy of `logits`, of shape [vocab_size]."""
        token_ids = np.flatnonzero(self._is_adjusted)
        penalized = logits.copy()
        penalized[token_ids] = self.apply_to_tokens(logits[token_ids], token_ids)
        return penalized

    def apply_to_tokens(
        self, logits: NDArray[np.float32], token_ids: NDArray[np.intp], draft_token_ids: Sequence[int] = ()
    ) -> NDArray[np.float32]:
        """Return the penalized `logits` of `token_ids`, as if `draft_token_ids` were appended to the output."""
        counts = self._output_counts[token_ids]
        for draft_token_id in draft_token_ids:
            counts += token_ids == draft_token_id
        if self._params.repetition_penalty != 1:
            factors = self._compute_factors(token_ids, counts)
            logits = np.where(logits > 0, logits / factors, logits * factors)
        return np.asarray(logits + self._compute_offsets(counts, self._bias[token_ids]).astype(np.float32))

    def get_adjustments(self) -> Adjustments:
        """Return what `apply_to_all` applies, for a TokenSelector. It is the same object until the counts change."""
        if self._adjustments is None:
            token_ids = np.flatnonzero(self._is_adjusted)
            counts = self._output_counts[token_ids]
            offsets = self._compute_offsets(counts, self._bias[token_ids]).astype(np.float32)
            self._adjustments = Adjustments(token_ids, self._compute_factors(token_ids, counts), offsets)
        return self._adjustments

    def compute_draft_offsets(self, draft_token_ids: Sequence[int]) -> dict[int, float]:
        """Return the offset of each of `draft_token_ids` once all are appended. Its factor is `repetition_penalty`."""
        return {
            token_id: self._compute_offsets(
                self._output_counts.item(token_id) + draft_token_ids.count(token_id), self._bias.item(token_id)
            )
            for token_id in draft_token_ids
            if 0 <= token_id < len(self._bias)
        }

    def _compute_factors(self, token_ids: NDArray[np.intp], counts: NDArray[np.int32]) -> NDArray[np.float32]:
        is_repeat = self._is_seen[token_ids] | (counts > 0)
        return np.where(is_repeat, np.float32(self._params.repetition_penalty), np.float32(1))

    def _compute_offsets(self, counts: Any, biases: Any) -> Any:
        """Return float64 offsets, for scalars or arrays."""
        return biases - (self._params.presence_penalty * (counts > 0) + self._params.frequency_penalty * counts)


def has_penalties(params: SamplingParams) -> bool:
    return bool(
        params.logit_bias or params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    )
