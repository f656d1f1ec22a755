"""The top-k, top-p and min-p filters, and the Gumbel-max sample of the tokens that pass them.

Each filter keeps a prefix of the tokens' ranking by logit. The vocabulary is never sorted to find where top-p ends: if
the token with the highest score fails it, so do all that rank after that token, and the search repeats before it.
"""

import math
from bisect import bisect_left

import numpy as np

from specd.backends.logits_scanner import (
    NO_CUTOFF,
    Candidates,
    Cutoff,
    Indices,
    Logits,
    LogitsScanner,
    Scores,
    get_all_token_ids,
)
from specd.backends.selection import MIN_TEMPERATURE, Distribution


def make_candidates(logits: Logits, token_ids: Indices | None = None) -> Candidates:
    """Return the candidates with the ascending `token_ids`, or with the whole vocabulary."""
    return Candidates(logits, get_all_token_ids(len(logits)) if token_ids is None else token_ids, float(logits.max()))


def find_top_samples(
    scanner: LogitsScanner, candidates: Candidates, distribution: Distribution, noise_state: int, count: int
) -> tuple[Indices, Scores]:
    """Return the ids and scores of 1 to `count` tokens that pass the filters, the highest score first.

    The filters act on the distribution at its temperature, which is positive: top-k, then top-p, then min-p. The
    maximum logit always passes.
    """
    candidates = _apply_top_k(scanner, candidates, distribution.top_k)

    def get_rank(index: int) -> Cutoff:
        return Cutoff(candidates.logits.item(index), index)

    def fails_top_p(index: int) -> bool:
        return not _passes_top_p(scanner, candidates, get_rank(index), distribution)

    cutoff = _get_initial_cutoff(candidates, distribution)
    while True:
        indices, scores = scanner.find_top_scores(candidates, cutoff, count, distribution.temperature, noise_state)
        rank_order = np.lexsort((indices, -candidates.logits[indices]))
        ranked_indices = indices[rank_order].tolist()
        if passing_count := bisect_left(ranked_indices, True, key=fails_top_p):
            passing = np.sort(rank_order[:passing_count])
            return candidates.token_ids[indices[passing]], scores[passing]
        cutoff = get_rank(ranked_indices[0])


def _apply_top_k(scanner: LogitsScanner, candidates: Candidates, top_k: int) -> Candidates:
    if not 0 < top_k < len(candidates.logits):
        return candidates
    indices = np.sort(scanner.find_top_scores(candidates, NO_CUTOFF, top_k)[0])
    return Candidates(candidates.logits[indices], candidates.token_ids[indices], candidates.max_logit)


def _get_initial_cutoff(candidates: Candidates, distribution: Distribution) -> Cutoff:
    """Return the end of min-p, or an earlier position after which the probabilities sum to less than top-p excludes."""
    candidate_count = len(candidates.logits)
    # A weight is relative to that of the most probable token.
    min_weight = max(distribution.min_p, (1 - distribution.top_p) / candidate_count)
    if not min_weight:
        return NO_CUTOFF
    min_logit = np.float32(candidates.max_logit) + np.float32(distribution.temperature * math.log(min_weight))
    return Cutoff(float(min_logit), candidate_count)


def _passes_top_p(scanner: LogitsScanner, candidates: Candidates, rank: Cutoff, distribution: Distribution) -> bool:
    """Return whether the token at `rank` is the first, or those before it have less probability than `top_p`."""
    if distribution.top_p >= 1:
        return True
    if rank.logit == candidates.max_logit and rank.end_index == candidates.logits.argmax():
        return True
    weight_before, total_weight = scanner.sum_weights(
        candidates, rank, 1 / max(distribution.temperature, MIN_TEMPERATURE)
    )
    return weight_before < distribution.top_p * total_weight
