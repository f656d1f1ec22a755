"""A log-linear model that combines the evidence of all kinds of lookup into the probabilities of the next token.

The weights here and in the sources of evidence are rounded from maximum-likelihood fits to outputs of SmolLM2-1.7B.
The calibrator adapts the result to other models.
"""

import math
from typing import Annotated

from specd.backends.jit.declarations import library_function
from specd.backends.jit.structs import InlineList, Struct, native_struct
from specd.draft_proc.kernels.calibration import Candidate, compute_native_logit
from specd.draft_proc.kernels.ngram_index import MAX_CONTINUATIONS, NgramMatch, get_match_length
from specd.draft_proc.kernels.ngram_table import MAX_ENTRY_TOKENS

OTHER_SCORE = 2.67  # of all tokens without evidence together
MAX_TOP_TOKENS = 4
MAX_SCORED_ENTRIES = 7  # two of the history, and five of recycling
RECENT_TOKEN_COUNT = 2
RECENT_TOKEN_PENALTY = 1.9  # a token seldom repeats at once, unless the sequence has such a match


@native_struct
class TokenScore(Struct):
    token_id: int
    score: float


@native_struct
class TokenScores(Struct):
    """The scores of the candidates for the token after one context."""

    tokens: Annotated[InlineList[TokenScore], MAX_CONTINUATIONS + MAX_SCORED_ENTRIES * MAX_ENTRY_TOKENS]
    other_score: float


@library_function
def score_matches(scores: TokenScores, matches: InlineList[NgramMatch]) -> None:
    """Replace `scores` with the evidence of the sequence's own `matches`."""
    scores.other_score = OTHER_SCORE
    scores.tokens.resize(0)
    for match in matches:
        token = scores.tokens.add_item()
        token.token_id = match.token_id
        token.score = 1.56 * math.log1p(match.length) + 1.92 * match.vote_fraction - 0.43 * match.is_near - 0.83


@library_function
def add_score(scores: TokenScores, token_id: int, score: float) -> None:
    for token in scores.tokens:
        if token.token_id == token_id:
            token.score += score
            return
    token = scores.tokens.add_item()
    token.token_id = token_id
    token.score = score


@library_function
def select_top_tokens(
    scores: TokenScores,
    context: InlineList[int],
    matches: InlineList[NgramMatch],
    min_prob: float,
    candidates: InlineList[Candidate],
) -> None:
    """Move the best tokens of `scores` to `candidates`, in descending order, with the logits of their probabilities.

    A token below `min_prob` is left out, unless it has one of `matches`.
    """
    total_weight = math.exp(scores.other_score)
    for token in scores.tokens:
        for position in range(len(context) - RECENT_TOKEN_COUNT, len(context)):
            if token.token_id == context[position] and get_match_length(matches, token.token_id) < 0:
                token.score -= RECENT_TOKEN_PENALTY
        total_weight += math.exp(token.score)
    candidates.resize(0)
    for _ in range(min(MAX_TOP_TOKENS, len(scores.tokens))):
        best = scores.tokens[0]
        for token in scores.tokens:
            if token.score > best.score:
                best = token
        prob = math.exp(best.score) / total_weight
        best.score = -math.inf
        if prob >= min_prob or get_match_length(matches, best.token_id) >= 0:
            candidate = candidates.add_item()
            candidate.token_id = best.token_id
            candidate.logit = compute_native_logit(prob)
