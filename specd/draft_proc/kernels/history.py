"""History lookup: the tokens that followed an n-gram in the earlier outputs of the same cache salt.

Prompts are left out: they predicted no more.
"""

import math
from typing import Annotated

from specd.backends.jit.declarations import library_function
from specd.backends.jit.structs import InlineList, Pointer, Struct, native_struct
from specd.draft_proc.kernels.hashing import hash_ngram
from specd.draft_proc.kernels.ngram_index import NgramMatch, get_match_length
from specd.draft_proc.kernels.ngram_scores import TokenScores, add_score
from specd.draft_proc.kernels.ngram_table import (
    MAX_ENTRY_TOKENS,
    NgramTable,
    TokenValue,
    find_token,
    get_entry,
    update_entry,
)

MAX_NGRAM_SIZE = 8
NGRAM_SIZES = (MAX_NGRAM_SIZE, 3)
MAX_HISTORY_MATCHES = len(NGRAM_SIZES) * MAX_ENTRY_TOKENS
# What an entry adds to a token's score for each unit of its frequency, and to the score of the other tokens.
LONGEST_WEIGHTS = (5.4, 0.0)  # of the longest n-gram that has an entry
SHORTER_WEIGHTS = (1.5, 0.2)
EXTENSION_WEIGHT = 1.0  # for each unit of log(1 + the tokens by which a match exceeds MAX_NGRAM_SIZE)


@native_struct
class OutputHistory(Struct):
    """One sequence's view of the `table` that all sequences share."""

    table: Pointer[NgramTable]
    salt_key: int
    min_match_length: int
    values: Annotated[InlineList[TokenValue], 1]  # scratch


@library_function
def add_to_history(history: OutputHistory, context: InlineList[int], token_id: int) -> None:
    history.values.resize(1)
    history.values[0].token_id = token_id
    history.values[0].value = 1.0
    for size in NGRAM_SIZES:
        if size >= history.min_match_length:
            update_entry(history.table, hash_ngram(history.salt_key, context, len(context), size), history.values)


@library_function
def score_history(
    history: OutputHistory,
    scores: TokenScores,
    context: InlineList[int],
    matches: InlineList[NgramMatch],
    previous_length: int,
    match_lengths: InlineList[TokenValue],
) -> None:
    """Add the evidence for the token after `context` to `scores`, and set the `match_lengths` of its tokens.

    `previous_length` is the match length of the last token of `context`. A token with as long a match among the
    sequence's own `matches` is left out, since the history includes this sequence's output.
    """
    match_lengths.resize(0)
    token_weight, other_weight = LONGEST_WEIGHTS
    for size in NGRAM_SIZES:
        key = hash_ngram(history.salt_key, context, len(context), size)
        entry = get_entry(history.table, key)
        if entry.key != key:
            continue
        length = size
        if size == MAX_NGRAM_SIZE <= previous_length:
            length = previous_length + 1
            token_weight += EXTENSION_WEIGHT * math.log1p(length - size)
        has_evidence = False
        for frequency in entry.averages:
            if get_match_length(matches, frequency.token_id) < size:
                has_evidence = True
                add_score(scores, frequency.token_id, token_weight * frequency.value)
                if find_token(match_lengths, frequency.token_id) < 0:
                    match_length = match_lengths.add_item()
                    match_length.token_id = frequency.token_id
                    match_length.value = length
        scores.other_score += other_weight * has_evidence
        token_weight, other_weight = SHORTER_WEIGHTS


@library_function
def get_history_length(match_lengths: InlineList[TokenValue], token_id: int) -> int:
    index = find_token(match_lengths, token_id)
    return int(match_lengths[index].value) if index >= 0 else 0
