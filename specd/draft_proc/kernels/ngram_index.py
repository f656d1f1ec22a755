"""An n-gram index of one sequence and its references, which finds the tokens that followed a context before.

Adding a token takes constant time, and finding matches at most logarithmic time, whatever the text.
"""

from collections.abc import Sequence
from typing import Annotated

from specd.backends.jit.declarations import Int32, library_function
from specd.backends.jit.structs import HeapList, InlineList, Struct, native_struct
from specd.draft_proc.kernels.hashing import hash_ngram

NGRAM_SIZES = (8, 3, 2, 1)
SIZE_COUNT = len(NGRAM_SIZES)
CONTEXT_LENGTH = 16  # a new match is compared over this many tokens; a continued match has no length limit
# Of an n-gram's occurrences, only these many are tried: the latest, and the first at or after the copy position.
LATEST_OCCURRENCE_COUNT = 6
NEXT_OCCURRENCE_COUNT = 2
MAX_CONTINUATIONS = 3
MAX_MATCHES = MAX_CONTINUATIONS + SIZE_COUNT * (LATEST_OCCURRENCE_COUNT + NEXT_OCCURRENCE_COUNT)
MIN_COPY_LENGTH = 6  # a match of this length counts as a copy
NEAR_DISTANCE = 32  # a copy is likely to resume within this many tokens after the copy position
NEAR_BONUS = 2  # in tokens of match length
MAX_SKIPPED_TOKENS = 5  # of a reference, by one edit
SEPARATOR = -1  # between two texts
SLOTS_PER_OCCURRENCE = 2
MIN_SPARE_TOKENS = 1024


@native_struct
class NgramMatch(Struct):
    """An earlier occurrence of the end of a context, and the token that followed it."""

    token_id: int
    position: int  # of that token in the index
    length: int  # of the match before `position`; 0 if the context's last token replaced a token of a copy
    is_near: bool  # `position` is within NEAR_DISTANCE after the copy position
    follows_reference: bool  # it is in a reference, and starts where the last copy from that reference ended
    vote_fraction: float  # of all matches, weighted by length, those that continue with `token_id`


@native_struct
class Occurrence(Struct):
    """An element of the list of one n-gram's occurrences. Its id is `position * SIZE_COUNT + size_index`; 0 is none."""

    previous_id: Int32
    next_id: Int32
    jump_id: Int32  # an earlier one, as in Myers' random-access stack, so that a search takes logarithmic time
    depth: Int32  # the number of occurrences up to this one


@native_struct
class NgramIndex(Struct):
    key: int
    min_match_length: int
    token_ids: HeapList[int]  # the first CONTEXT_LENGTH are separators
    indexed_length: int  # the n-grams before the tokens up to this length are indexed
    references_end: int
    copy_position: int  # where the last copy ended
    occurrences: HeapList[Occurrence]  # by id
    slots: HeapList[Int32]  # a hash table with linear probing, which has the id of each n-gram's latest occurrence
    all_matches: Annotated[InlineList[NgramMatch], MAX_MATCHES]  # scratch


def initialize_index(index: NgramIndex, reference_token_ids: Sequence[Sequence[int]], token_ids: Sequence[int]) -> None:
    prefix = [SEPARATOR] * CONTEXT_LENGTH
    for reference in reference_token_ids:
        prefix += [*reference, SEPARATOR]
    index.references_end = len(prefix)
    index.copy_position = CONTEXT_LENGTH  # a rewrite most likely starts at the start of its reference
    index.token_ids.write_values([*prefix, *token_ids])
    reserve_tokens(index, MIN_SPARE_TOKENS)


def reserve_tokens(index: NgramIndex, token_count: int) -> None:
    """Allocate for `token_count` further tokens. If that at least doubles the capacity, all are indexed again."""
    token_ids = index.token_ids
    if token_ids.reserve(token_ids.length + token_count):
        index.occurrences.reset(SIZE_COUNT * token_ids.capacity)
        index.slots.reset(SLOTS_PER_OCCURRENCE * SIZE_COUNT * token_ids.capacity)
        index.indexed_length = CONTEXT_LENGTH


@library_function
def index_new_tokens(index: NgramIndex) -> None:
    occurrences = index.occurrences
    for position in range(index.indexed_length, len(index.token_ids)):
        for size_index in range(SIZE_COUNT):
            slot_index = _find_slot(index, index.token_ids, position, size_index)
            previous_id = index.slots[slot_index]
            previous = occurrences[previous_id]
            jump = occurrences[previous.jump_id]
            previous.next_id = index.slots[slot_index] = position * SIZE_COUNT + size_index
            occurrence = occurrences[previous.next_id]
            occurrence.previous_id = previous_id
            occurrence.depth = previous.depth + 1
            has_equal_jumps = previous.depth - jump.depth == jump.depth - occurrences[jump.jump_id].depth
            occurrence.jump_id = jump.jump_id if has_equal_jumps else previous_id
    index.indexed_length = len(index.token_ids)


@library_function
def append_token(index: NgramIndex, token_id: int, matches: InlineList[NgramMatch]) -> None:
    """Add the next output token. If it continues a copy among `matches`, advance the copy position."""
    for match in matches:
        if match.token_id == token_id and (match.length >= MIN_COPY_LENGTH or match.follows_reference):
            index.copy_position = match.position + 1
    position = len(index.token_ids)
    index.token_ids.resize(position + 1)
    index.token_ids[position] = token_id


@library_function
def get_match_length(matches: InlineList[NgramMatch], token_id: int) -> int:
    """Return the length of the match that continues with `token_id`, or -1 if there is none."""
    for match in matches:
        if match.token_id == token_id:
            return match.length
    return -1


@library_function
def continue_matches(index: NgramIndex, previous_matches: InlineList[NgramMatch], token_id: int) -> None:
    """Add to `index.all_matches` what remains of `previous_matches` after `token_id`."""
    for match in previous_matches:
        is_extended = match.token_id == token_id
        if is_extended or match.length >= MIN_COPY_LENGTH or match.follows_reference:
            _add_match(index, match.position + 1, match.length + 1 if is_extended else 0)


@library_function
def find_matches(index: NgramIndex, context: InlineList[int]) -> None:
    """Add to `index.all_matches` the occurrences of the n-grams at the end of `context`."""
    occurrences = index.occurrences
    for size_index in range(SIZE_COUNT):
        latest_id = index.slots[_find_slot(index, context, len(context), size_index)]
        occurrence_id = latest_id
        for count in range(LATEST_OCCURRENCE_COUNT + NEXT_OCCURRENCE_COUNT):
            if count == LATEST_OCCURRENCE_COUNT and occurrence_id:
                occurrence_id = _find_first_occurrence(occurrences, latest_id, index.copy_position * SIZE_COUNT)
            if not occurrence_id:
                break
            position = occurrence_id // SIZE_COUNT
            _add_match(index, position, _count_equal_tokens(index, position, context, len(context), len(context)))
            occurrence = occurrences[occurrence_id]
            occurrence_id = occurrence.previous_id if count < LATEST_OCCURRENCE_COUNT else occurrence.next_id
        if latest_id and NGRAM_SIZES[size_index] >= MIN_COPY_LENGTH:
            break


@library_function
def select_matches(index: NgramIndex, matches: InlineList[NgramMatch]) -> None:
    """Move the best of `index.all_matches` for up to MAX_CONTINUATIONS token ids to `matches`, best first."""
    matches.resize(0)
    all_matches = index.all_matches
    for _ in range(MAX_CONTINUATIONS):
        best_index = best_priority = -1
        for match_index in range(len(all_matches)):
            match = all_matches[match_index]
            tie_breaker = -match.position if match.is_near else match.position  # the nearest wins, or else the latest
            priority = ((match.length + NEAR_BONUS * match.is_near) << 32) + tie_breaker
            if priority > best_priority and get_match_length(matches, match.token_id) < 0:
                best_index, best_priority = match_index, priority
        if best_index < 0:
            break
        best_match = all_matches[best_index]
        votes = total_votes = 0.0
        for match in all_matches:
            weight = 1.0 + match.length + NEAR_BONUS * match.is_near
            total_votes += weight * weight
            votes += weight * weight * (match.token_id == best_match.token_id)
        best_match.vote_fraction = votes / total_votes
        matches.resize(len(matches) + 1)
        matches[len(matches) - 1] = best_match
    all_matches.resize(0)


@library_function
def _add_match(index: NgramIndex, position: int, length: int) -> None:
    if position >= len(index.token_ids) or index.token_ids[position] == SEPARATOR:
        return
    if 0 < length < index.min_match_length:
        return
    match_index = 0
    while match_index < len(index.all_matches) and index.all_matches[match_index].position != position:
        match_index += 1
    match = index.all_matches[match_index] if match_index < len(index.all_matches) else index.all_matches.add_item()
    distance = position - index.copy_position
    match.token_id = index.token_ids[position]
    match.position = position
    match.length = match.length or length
    match.is_near = 0 <= distance < NEAR_DISTANCE
    match.follows_reference = position < index.references_end and 0 <= distance < match.length + MAX_SKIPPED_TOKENS


@library_function
def _count_equal_tokens(index: NgramIndex, position: int, token_ids: InlineList[int], end: int, limit: int) -> int:
    """Return how many tokens before `position` in the index equal those before `end` in `token_ids`."""
    count = 0
    while count < limit and index.token_ids[position - 1 - count] == token_ids[end - 1 - count]:
        count += 1
    return count


@library_function
def _find_slot(index: NgramIndex, token_ids: InlineList[int], end: int, size_index: int) -> int:
    """Return the index of the slot for the n-gram before `end` in `token_ids`, which is empty if it is new."""
    size = NGRAM_SIZES[size_index]
    slot_index: int = hash_ngram(index.key, token_ids, end, size) % len(index.slots)
    while index.slots[slot_index]:
        occurrence_id = index.slots[slot_index]
        has_same_size = occurrence_id % SIZE_COUNT == size_index
        if has_same_size and _count_equal_tokens(index, occurrence_id // SIZE_COUNT, token_ids, end, size) == size:
            break
        slot_index = (slot_index + 1) % len(index.slots)
    return slot_index


@library_function
def _find_first_occurrence(occurrences: InlineList[Occurrence], latest_id: int, min_id: int) -> int:
    """Return the lowest id of at least `min_id` in the list that ends with `latest_id`, or 0."""
    first_id = 0
    occurrence_id = latest_id
    while occurrence_id >= min_id:
        first_id = occurrence_id
        occurrence = occurrences[occurrence_id]
        occurrence_id = occurrence.jump_id if occurrence.jump_id >= min_id else occurrence.previous_id
    return first_id
