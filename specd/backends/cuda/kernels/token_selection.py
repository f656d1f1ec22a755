"""The last sampling kernel, in which one program finds a query's highest scores among the tokens that pass its filters.

Each filter keeps the tokens whose keys are above a cutoff. As in `specd.sampling.filters`, a token that fails top-p
becomes the next cutoff. The noise is independent of the logits, so whatever their distribution, that repeats at most
ln(1 / top_p) times on average. A search reads only the groups that can affect its result.

No tile depends on the number of queries, so each sum has one order.
"""

import triton
import triton.language as tl
from torch import Tensor

from specd.backends.cuda.kernels.logit_keys import (
    GROUP_SIZE,
    MAX_COLUMN,
    MIN_FINITE,
    NEGATIVE_INFINITY,
    NO_KEY,
    find_top_keys,
    get_key_columns,
    get_key_values,
    is_above,
    make_keys,
)
from specd.backends.cuda.kernels.noise import compute_gumbel_noise, generate_random_bits
from specd.backends.cuda.kernels.query_scores import (
    CANDIDATE_COUNT,
    INVERSE_TEMPERATURE,
    MIN_P_OFFSET,
    ROW,
    TEMPERATURE,
    TOKEN_TABLE,
    TOP_K,
    TOP_P,
    QueryBuffers,
    get_record,
    has_candidates,
    load_field,
    load_group_scores,
    load_noise_state,
)
from specd.backends.cuda.kernels.top_logits import NUM_TOP_TOKENS, RESULT_WORDS, LogitsBuffers
from specd.backends.cuda.launch import launch_kernel, wait_for_inputs
from specd.backends.cuda.logits import layout

SELECTED_IDS, SELECTED_PROBS = map(tl.constexpr, (layout.SELECTED_IDS, layout.SELECTED_PROBS))
MAX_TILE_GROUPS = 32
MIN_SCORE_GAP = tl.constexpr(1e-4)  # the best scores are computed again in float64 if they are closer


def select_tokens(capacity: int, buffers: QueryBuffers, logits: LogitsBuffers, token_tables: Tensor) -> None:
    """Write the selected tokens of each query, which `score_queries` has prepared, to its row of `logits`' results."""
    group_count = buffers.group_maxima.shape[1]
    block_groups = triton.next_power_of_2(group_count)
    part_count = buffers.candidate_weights.shape[1]
    launch_kernel(
        _select_tokens_kernel, (capacity,), *buffers, token_tables, logits.results, logits.top_token_ids,
        COLUMN_COUNT=token_tables.shape[1], GROUP_COUNT=group_count, BLOCK_GROUPS=block_groups,
        TILE_GROUPS=min(MAX_TILE_GROUPS, block_groups), PART_COUNT=part_count,
        BLOCK_PARTS=triton.next_power_of_2(part_count), num_warps=8,
    )  # fmt: skip


@triton.jit
def _list_groups(group_list, is_listed):
    """Write the indices of `is_listed` [1, group] to `group_list` in ascending order, and return their number."""
    flags = is_listed.to(tl.int32)
    tl.debug_barrier()  # every thread has read the previous list
    tl.store(group_list + tl.cumsum(flags, 1) - 1, tl.arange(0, flags.shape[1])[None, :], mask=is_listed)
    tl.debug_barrier()
    return tl.sum(flags)


@triton.jit
def _load_tile(row_logits, group_list, start, group_count, TILE_GROUPS: tl.constexpr):
    """Return the columns and logits [TILE_GROUPS, GROUP_SIZE] of the listed groups from `start`."""
    indices = start + tl.arange(0, TILE_GROUPS)[:, None]
    is_group = indices < group_count
    columns = tl.load(group_list + indices, mask=is_group, other=0) * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    return columns, tl.load(row_logits + columns, mask=is_group, other=NEGATIVE_INFINITY)


@triton.jit
def _count_tokens(row_logits, group_list, group_count, cutoff, TILE_GROUPS: tl.constexpr):
    counts = tl.zeros((TILE_GROUPS, GROUP_SIZE), tl.int32)
    for start in range(0, group_count, TILE_GROUPS):
        columns, logits = _load_tile(row_logits, group_list, start, group_count, TILE_GROUPS)
        counts += is_above(logits, columns, cutoff).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _sum_weights(row_logits, group_list, upper_keys, cutoff, max_logit, scale, TILE_GROUPS: tl.constexpr):
    group_count = _list_groups(group_list, upper_keys > cutoff)
    sums = tl.zeros((TILE_GROUPS, GROUP_SIZE), tl.float32)
    for start in range(0, group_count, TILE_GROUPS):
        columns, logits = _load_tile(row_logits, group_list, start, group_count, TILE_GROUPS)
        sums += tl.where(is_above(logits, columns, cutoff), tl.exp((logits - max_logit) * scale), 0.0)
    return tl.sum(sums)


@triton.jit
def _find_top_k_cutoff(row_logits, group_list, upper_keys, top_k, TILE_GROUPS: tl.constexpr):
    """Return a key with `top_k` tokens above it, or all finite ones. It bisects over the groups, then the tokens.

    Keys are distinct, so each bisection ends within as many steps as a key has bits.
    """
    lower_keys = upper_keys - (GROUP_SIZE - 1)  # each group has a token at or above its own
    low = tl.full((), NO_KEY, tl.int64)
    max_key = tl.max(upper_keys)
    high = max_key
    count = tl.sum((lower_keys > low).to(tl.int32))
    while count > top_k:
        middle = (low + high) >> 1
        low, high, count = _bisect_range(low, middle, high, count, tl.sum((lower_keys > middle).to(tl.int32)), top_k)
    group_count = _list_groups(group_list, upper_keys > low)
    high = max_key
    count = _count_tokens(row_logits, group_list, group_count, low, TILE_GROUPS)
    while count > top_k:
        middle = (low + high) >> 1
        middle_count = _count_tokens(row_logits, group_list, group_count, middle, TILE_GROUPS)
        low, high, count = _bisect_range(low, middle, high, count, middle_count, top_k)
    return low


@triton.jit
def _bisect_range(low, middle, high, low_count, middle_count, top_k):
    is_low = middle_count >= top_k
    return tl.where(is_low, middle, low), tl.where(is_low, high, middle), tl.where(is_low, middle_count, low_count)


@triton.jit
def _find_top_scores(
    row_logits, row_noise, group_list, upper_keys, best_keys, score_keys, cutoff, max_logit, scale,
    TILE_GROUPS: tl.constexpr,
):  # fmt: skip
    """Return the keys [1, NUM_TOP_TOKENS] of the highest scores above `cutoff`, and their probabilities.

    The first is exact. Another is missed if a higher one has the same position in another tile.
    """
    ranks = tl.arange(0, NUM_TOP_TOKENS)[None, :]
    reached_keys = tl.where(best_keys > cutoff, score_keys, NO_KEY)
    is_listed = (upper_keys > cutoff) & (score_keys >= tl.min(find_top_keys(reached_keys, ranks, NUM_TOP_TOKENS)))
    group_count = _list_groups(group_list, is_listed)
    keys = tl.full((TILE_GROUPS, GROUP_SIZE), NO_KEY, tl.int64)
    for start in range(0, group_count, TILE_GROUPS):
        columns, logits = _load_tile(row_logits, group_list, start, group_count, TILE_GROUPS)
        scores = (logits - max_logit) * scale + tl.load(row_noise + columns)
        keys = tl.maximum(keys, tl.where(is_above(logits, columns, cutoff), make_keys(scores, columns), NO_KEY))
    keys = tl.reshape(keys, (1, TILE_GROUPS * GROUP_SIZE))
    top_keys = find_top_keys(keys, ranks, NUM_TOP_TOKENS)

    # The softmax is over scores in units of logits. It takes only the best token of a group that was not read.
    max_score = get_key_values(tl.max(top_keys))
    total = tl.sum(tl.exp((get_key_values(keys) - max_score) / scale))
    total += tl.sum(tl.where(is_listed, 0.0, tl.exp((get_key_values(reached_keys) - max_score) / scale)))
    return top_keys, tl.where(top_keys > NO_KEY, tl.exp((get_key_values(top_keys) - max_score) / scale) / total, 0.0)


@triton.jit
def _resolve_near_tie(record, top_keys, row_logits, token_ids, max_logit):
    """Return the columns of `top_keys` and the first of them, which has the highest score in float64."""
    ranks = tl.arange(0, NUM_TOP_TOKENS)[None, :]
    columns = get_key_columns(top_keys)
    best_key = tl.max(top_keys)
    best_column = get_key_columns(best_key)
    is_near = get_key_values(top_keys) > get_key_values(best_key) - MIN_SCORE_GAP
    temperature = load_field(record, TEMPERATURE, tl.float64)
    if (tl.sum(is_near.to(tl.int32)) > 1) & (temperature > 0):
        noise = compute_gumbel_noise(generate_random_bits(load_noise_state(record), tl.load(token_ids + columns)))
        scores = tl.load(row_logits + columns).to(tl.float64) - max_logit.to(tl.float64) + temperature * noise
        scores = tl.where(is_near, scores, NEGATIVE_INFINITY)
        exact_column = tl.min(tl.where(scores == tl.max(scores), columns, MAX_COLUMN))
        columns = tl.where(ranks == 0, exact_column, tl.where(columns == exact_column, best_column, columns))
        best_column = exact_column
    return columns, best_column


@triton.jit
def _select_tokens_kernel(
    records, query_logits, query_noise, group_maxima, group_weights, group_scores, group_best_keys, candidate_keys,
    candidate_weights, group_lists, token_tables, results, top_token_ids, COLUMN_COUNT: tl.constexpr,
    GROUP_COUNT: tl.constexpr, BLOCK_GROUPS: tl.constexpr, TILE_GROUPS: tl.constexpr, PART_COUNT: tl.constexpr,
    BLOCK_PARTS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    query = tl.program_id(0)
    if query < tl.load(records):
        record = get_record(records, query)
        scale = load_field(record, INVERSE_TEMPERATURE, tl.float32)
        top_p = load_field(record, TOP_P, tl.float64)
        top_k = tl.load(record + TOP_K)
        row = tl.load(record + ROW)
        token_ids = token_tables + tl.load(record + TOKEN_TABLE) * COLUMN_COUNT
        row_logits = query_logits + query * GROUP_COUNT * GROUP_SIZE
        row_noise = query_noise + query * GROUP_COUNT * GROUP_SIZE
        group_list = group_lists + query * GROUP_COUNT

        groups = tl.arange(0, BLOCK_GROUPS)[None, :]
        is_group = groups < GROUP_COUNT
        items = query * GROUP_COUNT + groups
        best_keys = tl.load(group_best_keys + items, mask=is_group, other=NO_KEY)
        weights = tl.load(group_weights + items, mask=is_group, other=0.0)
        candidate_ranks = tl.arange(0, CANDIDATE_COUNT)[None, :]
        parts = tl.arange(0, BLOCK_PARTS)[:, None]
        is_weighed = has_candidates(record)
        candidates = tl.load(candidate_keys + query * CANDIDATE_COUNT + candidate_ranks, mask=is_weighed, other=NO_KEY)
        pointers = candidate_weights + (query * PART_COUNT + parts) * CANDIDATE_COUNT + candidate_ranks
        part_weights = tl.load(pointers, mask=is_weighed & (parts < PART_COUNT), other=0.0)
        maxima, max_logit, scores = load_group_scores(group_maxima, group_scores, items, is_group, scale)
        candidate_sums = tl.sum(part_weights, 0)[None, :]
        score_keys = make_keys(scores, groups)
        upper_keys = tl.where(maxima > MIN_FINITE, make_keys(maxima, groups * GROUP_SIZE), NO_KEY)  # of their tokens

        cutoff = tl.full((), NO_KEY, tl.int64)
        total_weight = tl.sum(weights * tl.exp((maxima - max_logit) * scale))
        if top_k > 0:
            cutoff = _find_top_k_cutoff(row_logits, group_list, upper_keys, top_k, TILE_GROUPS)
            if top_p < 1:
                total_weight = _sum_weights(row_logits, group_list, upper_keys, cutoff, max_logit, scale, TILE_GROUPS)
        min_logit = max_logit + load_field(record, MIN_P_OFFSET, tl.float32)
        cutoff = tl.maximum(cutoff, make_keys(min_logit, tl.full((), MAX_COLUMN, tl.int32)))

        ranks = tl.arange(0, NUM_TOP_TOKENS)[None, :]
        columns = tl.zeros((1, NUM_TOP_TOKENS), tl.int32)
        probs = tl.zeros((1, NUM_TOP_TOKENS), tl.float32)
        is_searching = max_logit > MIN_FINITE
        while is_searching:
            top_keys, probs = _find_top_scores(
                row_logits, row_noise, group_list, upper_keys, best_keys, score_keys, cutoff, max_logit, scale,
                TILE_GROUPS,
            )  # fmt: skip
            columns, best_column = _resolve_near_tie(record, top_keys, row_logits, token_ids, max_logit)
            weight_before = tl.zeros((), tl.float32)
            if top_p < 1:
                cutoff = make_keys(tl.load(row_logits + best_column), best_column)
                weight_before = tl.max(tl.where(candidates == cutoff, candidate_sums, -1.0))
                if weight_before < 0:
                    weight_before = _sum_weights(
                        row_logits, group_list, upper_keys, cutoff, max_logit, scale, TILE_GROUPS
                    )
            # Only the first token has no weight before it, and it always passes.
            is_searching = (weight_before > 0) & (weight_before.to(tl.float64) >= top_p * total_weight.to(tl.float64))

        selected_ids = tl.load(token_tables + columns, mask=probs > 0, other=0)
        tl.store(results + row * RESULT_WORDS + SELECTED_IDS + ranks, selected_ids)
        tl.store(results + row * RESULT_WORDS + SELECTED_PROBS + ranks, probs.to(tl.int32, bitcast=True))
        tl.store(top_token_ids + row * NUM_TOP_TOKENS + ranks, selected_ids)
