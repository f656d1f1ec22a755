"""The sampling kernels that spread each query's row over many programs. `token_selection.py` reads their results.

A token's score is `(logit - maximum logit) / temperature + noise`, and its weight is the exponential of the first term.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from specd.backends.cuda.kernels.logit_keys import (
    GROUP_SIZE,
    MAX_COLUMN,
    MIN_FINITE,
    NEGATIVE_INFINITY,
    NO_KEY,
    find_finite_max,
    find_top_keys,
    get_key_columns,
    is_above,
    make_keys,
)
from specd.backends.cuda.kernels.noise import derive_noise_state, estimate_gumbel_noise, generate_random_bits
from specd.backends.cuda.launch import launch_kernel, wait_for_inputs
from specd.backends.cuda.logits import layout

SCORE_GROUPS = 8  # that one program scores
WEIGHT_GROUPS = 64  # that one program weighs
ADJUSTMENT_BLOCK = tl.constexpr(512)
CANDIDATE_COUNT = tl.constexpr(4)  # top-p 0.9 rejects them all for one query in 10,000

# The offsets of the fields of a query's record, in 32-bit words. The buffer of records starts with one whose first word
# is the number of queries. A field that is itself an offset counts from the start of that buffer, and is 0 for none.
(
    SEED, _, TEMPERATURE, _, TOP_P, _,  # a uint64 and two float64
    INVERSE_TEMPERATURE, MIN_P_OFFSET,  # float32. At temperature 0, the inverse is 1.
    TOP_K, POSITION, ROW, TOKEN_TABLE,  # the last selects the token ids that the noise and the mask use
    MASK_OFFSET, SHARED_OFFSET, SHARED_COUNT, ROW_OFFSET, ROW_COUNT, _,  # adjustments: columns, factors, then offsets
    QUERY_WORDS,
) = map(tl.constexpr, range(19))  # fmt: skip


class QueryBuffers(NamedTuple):
    records: Tensor  # int32: the records, then their adjustments and masks
    logits: Tensor  # float32 [query, group * GROUP_SIZE]: adjusted and masked
    noise: Tensor  # likewise
    group_maxima: Tensor  # float32 [query, group]. The next two are relative to these maxima.
    group_weights: Tensor
    group_scores: Tensor  # the highest
    group_best_keys: Tensor  # int64 [query, group]: the key of the logit with the highest score
    candidate_keys: Tensor  # int64 [query, CANDIDATE_COUNT]: `group_best_keys` of the best groups
    candidate_weights: Tensor  # float32 [query, program, CANDIDATE_COUNT]: of the tokens that rank before each
    group_lists: Tensor  # int32 [query, group]: the groups that a search reads


def score_queries(capacity: int, buffers: QueryBuffers, values: Tensor, token_tables: Tensor) -> None:
    """Fill `buffers` for up to `capacity` queries, from the logits `values` and the ids [table, column]."""
    group_count = buffers.group_maxima.shape[1]
    launch_kernel(
        _score_groups_kernel, (triton.cdiv(group_count, SCORE_GROUPS), capacity), values, token_tables, *buffers[:7],
        COLUMN_COUNT=values.shape[2], GROUP_COUNT=group_count, BLOCK_GROUPS=SCORE_GROUPS, num_warps=4,
    )  # fmt: skip
    block_groups = triton.next_power_of_2(group_count)
    launch_kernel(
        _weigh_candidates_kernel, (buffers.candidate_weights.shape[1], capacity), buffers.records, buffers.logits,
        buffers.group_maxima, *buffers[5:9], GROUP_COUNT=group_count, BLOCK_GROUPS=block_groups,
        BLOCK_COLUMNS=min(WEIGHT_GROUPS, block_groups) * layout.GROUP_SIZE, num_warps=8,
    )  # fmt: skip


@triton.jit
def get_record(records, query):
    return records + (query + 1) * QUERY_WORDS


@triton.jit
def load_field(record, FIELD: tl.constexpr, DTYPE: tl.constexpr):
    return tl.load((record + FIELD).to(tl.pointer_type(DTYPE)))


@triton.jit
def load_noise_state(record):
    return derive_noise_state(load_field(record, SEED, tl.uint64), tl.load(record + POSITION))


@triton.jit
def has_candidates(record):
    """Return whether top-p may have to weigh the whole row. After top-k, few groups remain."""
    return (load_field(record, TOP_P, tl.float64) < 1) & (tl.load(record + TOP_K) == 0)


@triton.jit
def load_group_scores(group_maxima, group_scores, items, is_group, scale):
    """Return the groups' maxima, the row's maximum, and the groups' highest scores relative to that."""
    maxima = tl.load(group_maxima + items, mask=is_group, other=MIN_FINITE)
    scores = tl.load(group_scores + items, mask=is_group, other=NEGATIVE_INFINITY)
    max_logit = tl.max(maxima)
    return maxima, max_logit, (maxima - max_logit) * scale + scores


@triton.jit
def _apply_adjustments(entries, count, row_values, row_logits, first_column, end_column):
    """Overwrite the adjusted columns of this program in `row_logits`."""
    for start in range(0, count, ADJUSTMENT_BLOCK):
        indices = start + tl.arange(0, ADJUSTMENT_BLOCK)
        columns = tl.load(entries + indices, mask=indices < count, other=-1)
        mask = (columns >= first_column) & (columns < end_column)
        factors = tl.load(entries + count + indices, mask=mask, other=0).to(tl.float32, bitcast=True)
        offsets = tl.load(entries + 2 * count + indices, mask=mask, other=0).to(tl.float32, bitcast=True)
        logits = tl.load(row_values + columns, mask=mask, other=0.0)
        logits = tl.where(logits > 0, tl.div_rn(logits, tl.where(mask, factors, 1.0)), logits * factors)
        tl.store(row_logits + columns, logits + offsets, mask=mask)
    tl.debug_barrier()


@triton.jit
def _apply_mask(mask_words, token_table, row_logits, first_column, end_column, BLOCK_GROUPS: tl.constexpr):
    columns = first_column + tl.arange(0, BLOCK_GROUPS * GROUP_SIZE)
    token_ids = tl.load(token_table + columns, mask=columns < end_column, other=-1)
    words = tl.load(mask_words + (token_ids >> 5), mask=token_ids >= 0, other=-1)
    tl.store(row_logits + columns, NEGATIVE_INFINITY, mask=(words >> (token_ids & 31)) & 1 == 0)
    tl.debug_barrier()


@triton.jit
def _score_groups_kernel(
    values, token_tables, records, query_logits, query_noise, group_maxima, group_weights, group_scores,
    group_best_keys, COLUMN_COUNT: tl.constexpr, GROUP_COUNT: tl.constexpr, BLOCK_GROUPS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    query = tl.program_id(1)
    if query < tl.load(records):
        record = get_record(records, query)
        first_group = tl.program_id(0) * BLOCK_GROUPS
        groups = first_group + tl.arange(0, BLOCK_GROUPS)[:, None]
        is_group = groups < GROUP_COUNT
        columns = groups * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
        row_values = values + tl.load(record + ROW) * COLUMN_COUNT
        row_start = query * GROUP_COUNT * GROUP_SIZE
        row_logits = query_logits + row_start
        logits = tl.load(row_values + columns, mask=columns < COLUMN_COUNT, other=NEGATIVE_INFINITY)
        table = token_tables + tl.load(record + TOKEN_TABLE) * COLUMN_COUNT
        token_ids = tl.load(table + columns, mask=columns < COLUMN_COUNT, other=-1)

        shared_count, row_count = tl.load(record + SHARED_COUNT), tl.load(record + ROW_COUNT)
        mask_offset = tl.load(record + MASK_OFFSET)
        # These gathers change the logits in memory. In registers, they would impose their layout on all that follows.
        if shared_count + row_count + mask_offset > 0:
            tl.store(row_logits + columns, logits, mask=is_group)
            tl.debug_barrier()
            first_column = first_group * GROUP_SIZE
            end_column = tl.minimum(first_column + BLOCK_GROUPS * GROUP_SIZE, COLUMN_COUNT)
            entries = records + tl.load(record + SHARED_OFFSET)
            _apply_adjustments(entries, shared_count, row_values, row_logits, first_column, end_column)
            entries = records + tl.load(record + ROW_OFFSET)
            _apply_adjustments(entries, row_count, row_values, row_logits, first_column, end_column)
            if mask_offset > 0:
                _apply_mask(records + mask_offset, table, row_logits, first_column, end_column, BLOCK_GROUPS)
            logits = tl.load(row_logits + columns, mask=is_group, other=NEGATIVE_INFINITY)
        # The searches rely on a total order, so this removes NaN and +inf. The host rejects a row that had them.
        logits = tl.where(logits > MIN_FINITE, tl.minimum(logits, -MIN_FINITE), NEGATIVE_INFINITY)

        noise = tl.zeros_like(logits)
        if load_field(record, TEMPERATURE, tl.float64) > 0:
            noise = estimate_gumbel_noise(generate_random_bits(load_noise_state(record), token_ids))
        tl.store(row_logits + columns, logits, mask=is_group)
        tl.store(query_noise + row_start + columns, noise, mask=is_group)

        maxima = find_finite_max(logits)
        exponents = (logits - maxima) * load_field(record, INVERSE_TEMPERATURE, tl.float32)
        scores = exponents + noise
        best_scores = tl.max(scores, 1)[:, None]
        best_columns = tl.min(tl.where(scores == best_scores, columns, MAX_COLUMN), 1)[:, None]
        best_logits = tl.max(tl.where(columns == best_columns, logits, NEGATIVE_INFINITY), 1)[:, None]
        items = query * GROUP_COUNT + groups
        tl.store(group_maxima + items, maxima, mask=is_group)
        tl.store(group_weights + items, tl.sum(tl.exp(exponents), 1)[:, None], mask=is_group)
        tl.store(group_scores + items, best_scores, mask=is_group)
        tl.store(group_best_keys + items, make_keys(best_logits, best_columns), mask=is_group)


@triton.jit
def _weigh_candidates_kernel(
    records, query_logits, group_maxima, group_scores, group_best_keys, candidate_keys, candidate_weights,
    GROUP_COUNT: tl.constexpr, BLOCK_GROUPS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Sum the weights before the tokens that top-p will probably test. One program would be slow on flat logits."""
    wait_for_inputs(PDL)
    query = tl.program_id(1)
    record = get_record(records, query)
    if (query < tl.load(records)) & has_candidates(record):
        columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
        pointers = query_logits + query * GROUP_COUNT * GROUP_SIZE + columns
        logits = tl.load(pointers, mask=columns < GROUP_COUNT * GROUP_SIZE, other=NEGATIVE_INFINITY)
        scale = load_field(record, INVERSE_TEMPERATURE, tl.float32)
        groups = tl.arange(0, BLOCK_GROUPS)[None, :]
        first_item = query * GROUP_COUNT
        _, max_logit, scores = load_group_scores(
            group_maxima, group_scores, first_item + groups, groups < GROUP_COUNT, scale
        )
        ranks = tl.arange(0, CANDIDATE_COUNT)[None, :]
        top_groups = find_top_keys(make_keys(scores, groups), ranks, CANDIDATE_COUNT)
        candidates = tl.load(group_best_keys + first_item + get_key_columns(top_groups))
        tl.store(candidate_keys + query * CANDIDATE_COUNT + ranks, candidates, mask=tl.program_id(0) == 0)

        weights = tl.exp((logits - max_logit) * scale)
        sums = candidate_weights + (query * tl.num_programs(0) + tl.program_id(0)) * CANDIDATE_COUNT
        for rank in tl.static_range(CANDIDATE_COUNT):
            candidate = tl.max(tl.where(ranks == rank, candidates, NO_KEY))
            tl.store(sums + rank, tl.sum(tl.where(is_above(logits, columns, candidate), weights, 0.0)))
