"""Selects tokens from logits in host memory, with a backend's LogitsScanner."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from specd.backends.logits_scanner import NO_CUTOFF, Candidates, Logits, LogitsScanner
from specd.backends.noise import derive_noise_state
from specd.backends.protocol import NUM_TOP_TOKENS
from specd.backends.selection import Distribution, TopTokens
from specd.sampling.filters import find_top_samples, make_candidates
from specd.sampling.penalties import Penalties

PREDICTION_MARGIN = 7  # a proposer ignores the tokens that are this many temperatures below the maximum logit
PREDICTION_COUNT = 128  # a proposer's probabilities are a softmax over this many of the highest scores


def mask_logits(logits: Logits, allowed_mask: NDArray[np.bool_] | None, banned_ids: Sequence[int]) -> Logits:
    """Return a copy of `logits` with -inf at `banned_ids`, and where `allowed_mask` is false."""
    if allowed_mask is None:
        logits = logits.copy()
    else:
        logits = np.where(allowed_mask[: len(logits)], logits, np.float32(-np.inf))
    if banned_ids:
        logits[[token_id for token_id in banned_ids if token_id < len(logits)]] = -np.inf
    return logits


def sample_from_logits(
    scanner: LogitsScanner, logits: Logits, distribution: Distribution, position: int, penalties: Penalties | None
) -> int:
    if penalties:
        logits = penalties.apply_to_all(logits)
    if not distribution.temperature:
        return int(logits.argmax())
    noise_state = derive_noise_state(distribution.seed, position)
    return int(find_top_samples(scanner, make_candidates(logits), distribution, noise_state, 1)[0][0])


def predict_from_candidates(
    scanner: LogitsScanner, candidates: Candidates, distribution: Distribution, position: int
) -> TopTokens:
    noise_state = derive_noise_state(distribution.seed, position)
    temperature = distribution.temperature
    indices, scores = scanner.find_top_scores(candidates, NO_CUTOFF, PREDICTION_COUNT, temperature, noise_state)
    token_ids = candidates.token_ids[indices]
    # The maximum logit passes every filter, so filtering is skipped if its token is also the top prediction.
    if distribution.has_filters and candidates.logits[indices[0]] != candidates.max_logit:
        token_ids, scores = find_top_samples(scanner, candidates, distribution, noise_state, PREDICTION_COUNT)
    weights = np.exp(scores - scores[0])
    top_probs = weights[:NUM_TOP_TOKENS] / weights.sum()
    return list(zip(token_ids[:NUM_TOP_TOKENS].tolist(), top_probs.tolist(), strict=True))


def select_prediction_candidates(
    scanner: LogitsScanner,
    logits: Logits,
    max_logit: float,
    temperature: float,
    penalties: Penalties | None,
    draft_token_ids: Sequence[int],
) -> Candidates:
    """Return the tokens that are within PREDICTION_MARGIN or biased, with their penalized logits."""
    margin = PREDICTION_MARGIN * max(temperature, 0.5)

    def select_near(logit: float) -> Candidates:
        token_ids = scanner.select_indices(logits, logit - margin)
        if not penalties:
            return Candidates(logits[token_ids], token_ids, max_logit)
        if len(penalties.biased_token_ids):
            token_ids = np.union1d(token_ids, penalties.biased_token_ids)
        return make_candidates(penalties.apply_to_tokens(logits[token_ids], token_ids, draft_token_ids), token_ids)

    candidates = select_near(max_logit)
    is_heavily_penalized = candidates.max_logit < max_logit - margin / 2
    return select_near(candidates.max_logit) if is_heavily_penalized else candidates
