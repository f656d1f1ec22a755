"""Lookup: proposes tokens without a model, from the sequence, its cache salt's history and the target's top tokens.

One score combines all three sources, so that their agreement raises a probability and their conflict lowers it.
"""

from typing import Annotated

from specd.backends.jit.declarations import library_function
from specd.backends.jit.structs import InlineList, Struct, native_struct
from specd.draft_proc.kernels.calibration import Candidate
from specd.draft_proc.kernels.history import MAX_HISTORY_MATCHES, OutputHistory, get_history_length, score_history
from specd.draft_proc.kernels.ngram_index import (
    CONTEXT_LENGTH,
    MAX_CONTINUATIONS,
    MIN_COPY_LENGTH,
    NgramIndex,
    NgramMatch,
    continue_matches,
    find_matches,
    index_new_tokens,
    select_matches,
)
from specd.draft_proc.kernels.ngram_scores import MAX_TOP_TOKENS, TokenScores, score_matches, select_top_tokens
from specd.draft_proc.kernels.ngram_table import TokenValue
from specd.draft_proc.kernels.recycling import TokenRecycler, compute_keys, discount_logit, score_recycled_tokens

MAX_CANDIDATES = MAX_TOP_TOKENS + 1  # with the next token of a reference
REFERENCE_LOGIT = 3.0  # a reference that the output has been following is assumed to be right 19 times in 20
MAX_RECYCLING_MATCH_LENGTH = 16  # a longer copy is too likely to continue for recycling to gain

# Lookup has the calibrator's first buckets: for each source, greedy or sampled, and each level of confidence.
# The first four sources are matches in the sequence, of which the second and fourth are copies, and the last two follow
# a reference.
SOURCE_NAMES = ("lookup",) * 4 + ("history", "recycling")
HISTORY_SOURCE = SOURCE_NAMES.index("history")
RECYCLING_SOURCE = SOURCE_NAMES.index("recycling")
CONFIDENCE_LOGITS = (-2.0, -0.5, 1.0, 2.5, 4.0)  # the boundaries between the levels
LEVEL_COUNT = len(CONFIDENCE_LOGITS) + 1
BUCKET_NAMES = [name for name in SOURCE_NAMES for _ in range(2 * LEVEL_COUNT)]


@native_struct
class SequenceLookup(Struct):
    is_sampled: bool
    min_recycling_prob: float  # only a node with a higher path probability gets recycled tokens
    index: NgramIndex
    history: OutputHistory
    recycler: TokenRecycler
    scores: TokenScores  # scratch


@native_struct
class LookupState(Struct):
    """What lookup found for the token after a node."""

    context: Annotated[InlineList[int], CONTEXT_LENGTH]  # it ends with the node
    matches: Annotated[InlineList[NgramMatch], MAX_CONTINUATIONS]
    history_lengths: Annotated[InlineList[TokenValue], MAX_HISTORY_MATCHES]
    last_history_length: int  # of the match in the history that predicted the node's token
    is_long_copy: bool


@library_function
def begin_root_lookup(lookup: SequenceLookup, state: LookupState) -> None:
    """Initialize the `state` of the last token of the index."""
    token_ids = lookup.index.token_ids
    state.context.resize(CONTEXT_LENGTH)
    for offset in range(CONTEXT_LENGTH):
        state.context[offset] = token_ids[len(token_ids) - CONTEXT_LENGTH + offset]
    state.last_history_length = 0


@library_function
def begin_child_lookup(lookup: SequenceLookup, state: LookupState, parent_state: LookupState, token_id: int) -> None:
    """Initialize the `state` of `token_id`, and continue the matches of its parent."""
    state.context.resize(CONTEXT_LENGTH)
    for offset in range(1, CONTEXT_LENGTH):
        state.context[offset - 1] = parent_state.context[offset]
    state.context[CONTEXT_LENGTH - 1] = token_id
    state.last_history_length = get_history_length(parent_state.history_lengths, token_id)
    continue_matches(lookup.index, parent_state.matches, token_id)


@library_function
def finish_lookup(
    lookup: SequenceLookup,
    state: LookupState,
    position: int,
    path_prob: float,
    min_prob: float,
    candidates: InlineList[Candidate],
) -> None:
    """Complete `state`, and set the `candidates` for `position`. One without a match needs at least `min_prob`."""
    context, matches, scores = state.context, state.matches, lookup.scores
    index_new_tokens(lookup.index)
    find_matches(lookup.index, context)
    select_matches(lookup.index, matches)
    score_matches(scores, matches)
    score_history(lookup.history, scores, context, matches, state.last_history_length, state.history_lengths)
    match_length = matches[0].length if len(matches) else 0
    state.is_long_copy = max(state.last_history_length, match_length) > MAX_RECYCLING_MATCH_LENGTH
    uses_recycling = path_prob > lookup.min_recycling_prob and not state.is_long_copy
    if uses_recycling:
        compute_keys(lookup.recycler, context, position, matches)
        score_recycled_tokens(lookup.recycler, scores)
    select_top_tokens(scores, context, matches, min_prob, candidates)
    if uses_recycling:
        for candidate in candidates:
            candidate.logit = discount_logit(candidate.logit)
    if len(matches) and matches[0].follows_reference:
        _add_reference_token(candidates, matches[0])
    for candidate in candidates:
        candidate.bucket_index = _get_bucket_index(lookup, state, candidate)


@library_function
def _add_reference_token(candidates: InlineList[Candidate], match: NgramMatch) -> None:
    min_logit = min(REFERENCE_LOGIT, 1 + match.length / 2)
    for candidate in candidates:
        if candidate.token_id == match.token_id:
            candidate.logit = max(candidate.logit, min_logit)
            return
    candidate = candidates.add_item()
    candidate.token_id = match.token_id
    candidate.logit = min_logit


@library_function
def _get_bucket_index(lookup: SequenceLookup, state: LookupState, candidate: Candidate) -> int:
    history_length = get_history_length(state.history_lengths, candidate.token_id)
    source = HISTORY_SOURCE if history_length else RECYCLING_SOURCE
    for match in state.matches:
        if match.token_id == candidate.token_id and match.length >= history_length:
            source = 2 * match.follows_reference + (match.length >= MIN_COPY_LENGTH)
    level = 0
    for boundary in CONFIDENCE_LOGITS:
        level += candidate.logit > boundary
    return (2 * source + lookup.is_sampled) * LEVEL_COUNT + level
