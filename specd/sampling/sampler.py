"""Gumbel-max sampling, for the target and for the proposers that predict its tokens.

The token at a position is the argmax of the scores: the filtered logits plus temperature times Gumbel noise.
That is an exact sample. The noise is a pure function of seed, position and token id, so the sample does not depend on
the batch, the draft or a restart.

The rules are here, for every backend. `host_selection` applies them to logits in host memory, and a TokenSelector to
logits on a device.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from specd.backends.logits_scanner import Logits, LogitsScanner
from specd.backends.protocol import LogitsOutput
from specd.backends.selection import Adjustments, Distribution, SelectionQuery, TokenSelector, TopTokens
from specd.errors import RequestError
from specd.sampling.host_selection import (
    mask_logits,
    predict_from_candidates,
    sample_from_logits,
    select_prediction_candidates,
)
from specd.sampling.params import SamplingParams
from specd.sampling.penalties import Penalties, has_penalties
from specd.sampling.reasoning_budget import ReasoningLimiter

TokenMask = NDArray[np.bool_] | None  # [vocab_size]: the tokens that a grammar allows. None without a grammar.


class Sampler:
    """Samples the tokens of one sequence. `token_ids` is its prompt and output, to which the caller appends."""

    def __init__(self, sampling_params: SamplingParams, token_ids: Sequence[int]) -> None:
        self._params = sampling_params
        self._token_ids = token_ids
        self._distribution = Distribution(*(getattr(sampling_params, name) for name in Distribution._fields))
        self._has_penalties = has_penalties(sampling_params)
        self._is_argmax = sampling_params.temperature == 0 and not self._has_penalties
        self._penalties: Penalties | None = None
        budget = sampling_params.reasoning_budget
        self._reasoning_limiter = budget and ReasoningLimiter(budget, sampling_params.num_prompt_tokens)

    @property
    def needs_queries(self) -> bool:
        """Whether the next token may be other than the argmax, even without a grammar."""
        return not self._is_argmax or bool(self._get_banned_token_ids(len(self._token_ids)))

    @property
    def predicts_without_logits(self) -> bool:
        """Whether the result of `make_query` depends only on the number of draft tokens, so they may be unknown."""
        return not self._has_penalties

    def make_query(
        self, vocab_size: int, draft_token_ids: Sequence[int], allowed_mask: TokenMask = None
    ) -> SelectionQuery | None:
        """Return the query for the token after `draft_token_ids`, or None if that is the argmax.

        If a TokenSelector prefetches it, selecting that token with the same mask object takes no round trip.
        """
        banned_ids = self._get_banned_token_ids(len(self._token_ids) + len(draft_token_ids))
        if self._is_argmax and allowed_mask is None and not banned_ids:
            return None
        return self._build_query(vocab_size, draft_token_ids, allowed_mask, banned_ids)

    def sample_token(self, logits_output: LogitsOutput, row: int, allowed_mask: TokenMask = None) -> int:
        """Return the id of the next token, from the logits in `row`."""
        if self._reasoning_limiter:
            forced_token_id = self._reasoning_limiter.get_forced_token(self._token_ids)
            # A grammar delays the end of the reasoning until a UTF-8 character is complete.
            if forced_token_id is not None and _is_allowed(forced_token_id, allowed_mask):
                return forced_token_id
        banned_ids = self._get_banned_token_ids(position=len(self._token_ids))
        if self._is_argmax:
            token_id = logits_output.get_argmax(row)
            if _is_allowed(token_id, allowed_mask, banned_ids):
                return token_id
        return self._select_tokens(logits_output, row, None, allowed_mask, banned_ids)[0][0]

    def predict_top_tokens(
        self, logits_output: LogitsOutput, row: int, draft_token_ids: Sequence[int], allowed_mask: TokenMask = None
    ) -> TopTokens:
        """Return the tokens that a model with logits close to those in `row` would sample after `draft_token_ids`.

        The result has up to NUM_TOP_TOKENS pairs of token id and probability, the most probable first.
        """
        position = len(self._token_ids) + len(draft_token_ids)
        banned_ids = self._get_banned_token_ids(position)
        is_unmasked = allowed_mask is None and not banned_ids
        if self._is_argmax:
            top_tokens = logits_output.get_top_tokens(row)
            if is_unmasked or all(_is_allowed(token_id, allowed_mask, banned_ids) for token_id, _ in top_tokens):
                return top_tokens
        return self._select_tokens(logits_output, row, draft_token_ids, allowed_mask, banned_ids)

    def _select_tokens(
        self,
        logits_output: LogitsOutput,
        row: int,
        draft_token_ids: Sequence[int] | None,
        allowed_mask: TokenMask,
        banned_ids: Sequence[int],
    ) -> TopTokens:
        """Return a prediction or, if `draft_token_ids` is None, a list that starts with the exact sample."""
        scanner = logits_output.scanner
        top_tokens: TopTokens | None
        if isinstance(scanner, LogitsScanner):
            top_tokens = self._select_on_host(logits_output, row, draft_token_ids, allowed_mask, banned_ids)
        elif (top_tokens := self._get_prefetched(scanner, row, draft_token_ids, allowed_mask)) is None:
            query = self._build_query(scanner.vocab_size, draft_token_ids or (), allowed_mask, banned_ids)
            top_tokens = scanner.select_tokens(row, query)
        if top_tokens or (draft_token_ids is not None and allowed_mask is None):
            return top_tokens
        if not banned_ids:
            raise RequestError("The constraint cannot be followed further: the model has no token that it allows.")
        # The ban yields if a grammar allows no other token.
        return self._select_tokens(logits_output, row, draft_token_ids, allowed_mask, ())

    def _select_on_host(
        self,
        logits_output: LogitsOutput,
        row: int,
        draft_token_ids: Sequence[int] | None,
        allowed_mask: TokenMask,
        banned_ids: Sequence[int],
    ) -> TopTokens:
        logits: Logits = logits_output.get_logits(row)
        if allowed_mask is None and not banned_ids:
            max_logit = logits.item(logits_output.get_argmax(row))
        else:
            logits = mask_logits(logits, allowed_mask, banned_ids)
            max_logit = float(logits.max())
        if max_logit == -np.inf:
            return []
        scanner = logits_output.scanner
        distribution = self._distribution
        penalties = self._update_penalties(len(logits))
        if draft_token_ids is None:
            return [(sample_from_logits(scanner, logits, distribution, len(self._token_ids), penalties), 1.0)]
        candidates = select_prediction_candidates(
            scanner, logits, max_logit, distribution.temperature, penalties, draft_token_ids
        )
        return predict_from_candidates(scanner, candidates, distribution, len(self._token_ids) + len(draft_token_ids))

    def _get_prefetched(
        self, selector: TokenSelector, row: int, draft_token_ids: Sequence[int] | None, allowed_mask: TokenMask
    ) -> TopTokens | None:
        """Return the prefetched result of `row` if it holds under `allowed_mask`."""
        prefetched = selector.get_prefetched(row)
        if prefetched is None or prefetched[0].position != len(self._token_ids) + len(draft_token_ids or ()):
            return None
        query, top_tokens = prefetched
        if query.allowed_mask is allowed_mask:
            return top_tokens if top_tokens or (draft_token_ids is not None and allowed_mask is None) else None
        # Without filters, masking other tokens changes no token's rank.
        if query.allowed_mask is None and top_tokens and not self._distribution.has_filters:
            used_tokens = top_tokens[:1] if draft_token_ids is None else top_tokens
            if all(_is_allowed(token_id, allowed_mask) for token_id, _ in used_tokens):
                return top_tokens
        return None

    def _build_query(
        self, vocab_size: int, draft_token_ids: Sequence[int], allowed_mask: TokenMask, banned_ids: Sequence[int]
    ) -> SelectionQuery:
        penalties = self._update_penalties(vocab_size)
        offsets = penalties.compute_draft_offsets(draft_token_ids) if penalties else {}
        if banned_ids:
            offsets |= dict.fromkeys(banned_ids, -np.inf)
        row_adjustments = None
        if offsets:
            factors = np.array([self._params.repetition_penalty] * len(offsets), np.float32)
            row_adjustments = Adjustments(np.array([*offsets]), factors, np.array([*offsets.values()], np.float32))
        position = len(self._token_ids) + len(draft_token_ids)
        shared_adjustments = penalties.get_adjustments() if penalties else None
        return SelectionQuery(self._distribution, position, shared_adjustments, row_adjustments, allowed_mask)

    def _get_banned_token_ids(self, position: int) -> Sequence[int]:
        """Return the tokens that `min_tokens` forbids at `position` of the sequence."""
        params = self._params
        return params.stop_token_ids if position - params.num_prompt_tokens < params.min_tokens else ()

    def _update_penalties(self, vocab_size: int) -> Penalties | None:
        """Return the penalties after counting the new tokens, or None if the parameters set none."""
        if self._has_penalties:
            self._penalties = self._penalties or Penalties(self._params, vocab_size)
            self._penalties.update_counts(self._token_ids)
        return self._penalties


def try_get_top_tokens(logits_output: LogitsOutput, row: int) -> TopTokens:
    """Return the top tokens of `row`, or none if its logits are not finite."""
    try:
        return logits_output.get_top_tokens(row)
    except FloatingPointError:
        return []


def _is_allowed(token_id: int, allowed_mask: TokenMask, banned_ids: Sequence[int] = ()) -> bool:
    return token_id not in banned_ids and (allowed_mask is None or bool(allowed_mask[token_id]))
