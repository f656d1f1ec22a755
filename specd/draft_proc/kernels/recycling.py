"""Token Recycling: the target's top tokens in earlier forward passes, after rejected draft tokens too.

It finds them in three ways:

- After the same last 0, 1 and 2 tokens. Beside the history, longer n-grams predicted no more.
- At the same position of this sequence, after a rejected draft token, as in Jacobi decoding.
- Wherever the best n-gram match proposed the same token, which gives the alternatives to that token.
"""

from typing import Annotated

from specd.backends.jit.declarations import library_function
from specd.backends.jit.structs import InlineList, Pointer, Struct, native_struct
from specd.draft_proc.kernels.hashing import hash_ngram, mix_key
from specd.draft_proc.kernels.ngram_index import NgramMatch
from specd.draft_proc.kernels.ngram_scores import TokenScores, add_score
from specd.draft_proc.kernels.ngram_table import MAX_ENTRY_TOKENS, NgramTable, TokenValue, get_entry, update_entry

PROB_EXPONENT = 0.25  # a token's value is its probability to this power; 0.5 predicted fewer tokens
# The index of a key is the size of its n-gram, or one of these.
POSITION_KEY = 3
MATCH_KEY = 4
# By the index of a key: what its entry adds to a token's score for each unit of its value, and to that of the others.
TOKEN_WEIGHTS = (3.0, 3.4, 1.3, 1.6, 1.6)
OTHER_WEIGHTS = (0.4, 0.0, 0.0, 0.05, 0.1)
MAX_UNDISCOUNTED_LOGIT = 0.5


@native_struct
class TopToken(Struct):
    token_id: int
    prob: float


@native_struct
class TokenRecycler(Struct):
    """One sequence's view of the `table` that all sequences share."""

    table: Pointer[NgramTable]
    salt_key: int
    sequence_id: int
    keys: Annotated[InlineList[int], MATCH_KEY + 1]  # as of the last `compute_keys`
    values: Annotated[InlineList[TokenValue], MAX_ENTRY_TOKENS]  # scratch


@library_function
def compute_keys(
    recycler: TokenRecycler, context: InlineList[int], position: int, matches: InlineList[NgramMatch]
) -> None:
    """Set the keys for the token at `position`, after `context`."""
    keys = recycler.keys
    keys.resize(MATCH_KEY + (len(matches) > 0))
    for size in range(POSITION_KEY):
        keys[size] = hash_ngram(recycler.salt_key, context, len(context), size)
    keys[POSITION_KEY] = mix_key(mix_key(mix_key(recycler.salt_key, POSITION_KEY), recycler.sequence_id), position)
    if len(matches):
        keys[MATCH_KEY] = mix_key(mix_key(recycler.salt_key, MATCH_KEY), matches[0].token_id)


@library_function
def recycle_tokens(recycler: TokenRecycler, top_tokens: InlineList[TopToken], start: int, end: int) -> None:
    """Add the `top_tokens` from `start` to `end` to the entry of each key."""
    recycler.values.resize(0)
    for index in range(start, min(end, start + MAX_ENTRY_TOKENS)):
        token = recycler.values.add_item()
        token.token_id = top_tokens[index].token_id
        token.value = top_tokens[index].prob ** PROB_EXPONENT
    for key in recycler.keys:
        update_entry(recycler.table, key, recycler.values)


@library_function
def score_recycled_tokens(recycler: TokenRecycler, scores: TokenScores) -> None:
    for key_index in range(len(recycler.keys)):
        entry = get_entry(recycler.table, recycler.keys[key_index])
        if entry.key == recycler.keys[key_index]:
            scores.other_score += OTHER_WEIGHTS[key_index]
            for token in entry.averages:
                add_score(scores, token.token_id, TOKEN_WEIGHTS[key_index] * token.value)


@library_function
def discount_logit(logit: float) -> float:
    """Return `logit` with half of its excess over MAX_UNDISCOUNTED_LOGIT.

    Recycled tokens often repeat the evidence of a match. Counting it twice gave long drafts that were rejected.
    """
    return min(logit, (logit + MAX_UNDISCOUNTED_LOGIT) / 2)
