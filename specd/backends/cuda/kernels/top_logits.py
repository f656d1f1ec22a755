"""Finds each row's top tokens and log-probabilities.

Many programs summarize a row by groups of columns. One then combines the groups, and reads only the best of them again.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from specd.backends import protocol
from specd.backends.cuda.kernels.logit_keys import (
    GROUP_SIZE,
    MIN_FINITE,
    NEGATIVE_INFINITY,
    NO_KEY,
    find_finite_max,
    find_top_keys,
    get_key_columns,
    get_key_values,
    make_keys,
)
from specd.backends.cuda.launch import Rows, launch_kernel, wait_for_inputs
from specd.backends.cuda.logits import layout

PROGRAM_GROUPS = 16  # that one program summarizes
MAX_TOP_LOGPROBS = 32
LOGPROB_WORDS = 2 + 2 * MAX_TOP_LOGPROBS  # a token's rank and logprob, then the top ids, then the top logprobs
NUM_TOP_TOKENS = tl.constexpr(protocol.NUM_TOP_TOKENS)
RESULT_WORDS = tl.constexpr(layout.RESULT_WORDS)
TOP_IDS, TOP_PROBS, TOP_LOGPROBS = map(tl.constexpr, (layout.TOP_IDS, layout.TOP_PROBS, layout.TOP_LOGPROBS))


class LogitsBuffers(NamedTuple):
    values: Tensor  # float32 [1, row, column]
    token_ids: Tensor  # int32 [column], and -1 for a masked column
    group_maxima: Tensor  # float32 [row, group]
    group_sums: Tensor  # float32 [row, group]: of exp(logit - the group's maximum)
    results: Tensor  # int32 [row, RESULT_WORDS]
    top_token_ids: Tensor  # int32 [row, NUM_TOP_TOKENS], and 0 for an unused entry


def find_top_tokens(rows: Rows, buffers: LogitsBuffers, logit_scale: float, soft_cap: float) -> None:
    """Scale, cap and mask `buffers.values` in place, and fill the other buffers."""
    sizes = _get_sizes(buffers)
    launch_kernel(
        _summarize_groups_kernel, (triton.cdiv(rows.capacity * sizes["GROUP_COUNT"], PROGRAM_GROUPS),),
        rows.count, *buffers[:4], SCALE=float(logit_scale), SOFT_CAP=float(soft_cap), **sizes,
        BLOCK_GROUPS=PROGRAM_GROUPS, num_warps=4,
    )  # fmt: skip
    block_groups = triton.next_power_of_2(sizes["GROUP_COUNT"])
    block_rows = max(1, min(16, 64 // block_groups))
    launch_kernel(
        _find_top_tokens_kernel, (triton.cdiv(rows.capacity, block_rows),), rows.count, *buffers, **sizes,
        BLOCK_GROUPS=block_groups, BLOCK_ROWS=block_rows, num_warps=4,
    )  # fmt: skip


def compute_logprobs(buffers: LogitsBuffers, requests: Tensor, outputs: Tensor) -> None:
    """Write `outputs` [n, LOGPROB_WORDS] for `requests` [n, 3], each a row, a column and a number of top tokens."""
    sizes = _get_sizes(buffers)
    block_groups = triton.next_power_of_2(sizes["GROUP_COUNT"])
    launch_kernel(
        _compute_logprobs_kernel, (len(requests),), requests, outputs, *buffers[:3], buffers.results, **sizes,
        BLOCK_GROUPS=block_groups, MAX_TOP_COUNT=MAX_TOP_LOGPROBS,
        BLOCK_COLUMNS=min(8192, block_groups * layout.GROUP_SIZE), num_warps=8,
    )  # fmt: skip


def _get_sizes(buffers: LogitsBuffers) -> dict[str, int]:
    return {"COLUMN_COUNT": buffers.values.shape[2], "GROUP_COUNT": buffers.group_maxima.shape[1]}


@triton.jit
def _summarize_groups_kernel(
    row_count, values, token_ids, group_maxima, group_sums, SCALE: tl.constexpr, SOFT_CAP: tl.constexpr,
    COLUMN_COUNT: tl.constexpr, GROUP_COUNT: tl.constexpr, BLOCK_GROUPS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    item_count = tl.load(row_count) * GROUP_COUNT
    wait_for_inputs(PDL)
    first_item = tl.program_id(0) * BLOCK_GROUPS
    if first_item < item_count:
        items = first_item + tl.arange(0, BLOCK_GROUPS)[:, None]  # an item is one group of one row
        is_item = items < item_count
        columns = items % GROUP_COUNT * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
        mask = is_item & (columns < COLUMN_COUNT)
        pointers = values + items // GROUP_COUNT * COLUMN_COUNT + columns
        logits = tl.load(pointers, mask=mask, other=0.0)
        is_masked = tl.load(token_ids + columns, mask=mask, other=-1) < 0
        if SCALE != 1.0:
            logits *= SCALE
        if SOFT_CAP != 0.0:
            logits = 2 * SOFT_CAP / (1 + tl.exp(logits * (-2 / SOFT_CAP))) - SOFT_CAP  # cap * tanh(logit / cap)
        logits = tl.where(is_masked, NEGATIVE_INFINITY, logits)
        tl.store(pointers, logits, mask=mask & (is_masked | (SCALE != 1.0 or SOFT_CAP != 0.0)))
        maxima = find_finite_max(logits)
        tl.store(group_maxima + items, maxima, mask=is_item)
        # A logit of NaN or +inf makes the sum NaN.
        tl.store(group_sums + items, tl.sum(tl.exp(logits - maxima), 1)[:, None], mask=is_item)


@triton.jit
def _find_top_logits(
    values, maxima, rows, is_row, count, COLUMN_COUNT: tl.constexpr, MAX_COUNT: tl.constexpr
):  # fmt: skip
    """Return the keys [row, MAX_COUNT] of the `count` highest logits. They are in the `count` best groups."""
    group_keys = tl.where(maxima > MIN_FINITE, make_keys(maxima, tl.arange(0, maxima.shape[1])[None, :]), NO_KEY)
    offsets = tl.arange(0, MAX_COUNT * GROUP_SIZE)[None, :]
    top_group_keys = find_top_keys(group_keys, offsets // GROUP_SIZE, count)
    columns = get_key_columns(top_group_keys) * GROUP_SIZE + offsets % GROUP_SIZE
    mask = is_row & (top_group_keys > NO_KEY) & (columns < COLUMN_COUNT)
    logits = tl.load(values + rows * COLUMN_COUNT + columns, mask=mask, other=NEGATIVE_INFINITY)
    return find_top_keys(make_keys(logits, columns), tl.arange(0, MAX_COUNT)[None, :], count)


@triton.jit
def _load_groups(pointer, rows, is_row, other, GROUP_COUNT: tl.constexpr, BLOCK_GROUPS: tl.constexpr):
    groups = tl.arange(0, BLOCK_GROUPS)[None, :]
    return tl.load(pointer + rows * GROUP_COUNT + groups, mask=is_row & (groups < GROUP_COUNT), other=other)


@triton.jit
def _find_top_tokens_kernel(
    row_count, values, token_ids, group_maxima, group_sums, results, top_token_ids,
    COLUMN_COUNT: tl.constexpr, GROUP_COUNT: tl.constexpr, BLOCK_GROUPS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    count = tl.load(row_count)
    wait_for_inputs(PDL)
    if tl.program_id(0) * BLOCK_ROWS < count:
        rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
        is_row = rows < count
        maxima = _load_groups(group_maxima, rows, is_row, MIN_FINITE, GROUP_COUNT, BLOCK_GROUPS)
        sums = _load_groups(group_sums, rows, is_row, 0.0, GROUP_COUNT, BLOCK_GROUPS)
        max_logits = tl.max(maxima, 1)[:, None]
        totals = tl.sum(sums * tl.exp(maxima - max_logits), 1)[:, None]
        keys = _find_top_logits(values, maxima, rows, is_row, NUM_TOP_TOKENS, COLUMN_COUNT, NUM_TOP_TOKENS)
        top_ids = tl.load(token_ids + get_key_columns(keys), mask=keys > NO_KEY, other=0)
        logprobs = get_key_values(keys) - max_logits - tl.log(totals)
        ranks = tl.arange(0, NUM_TOP_TOKENS)[None, :]
        pointers = results + rows * RESULT_WORDS + ranks
        tl.store(pointers + TOP_IDS, top_ids, mask=is_row)
        tl.store(pointers + TOP_PROBS, tl.exp(logprobs).to(tl.int32, bitcast=True), mask=is_row)
        tl.store(pointers + TOP_LOGPROBS, logprobs.to(tl.int32, bitcast=True), mask=is_row)
        tl.store(top_token_ids + rows * NUM_TOP_TOKENS + ranks, top_ids, mask=is_row)


@triton.jit
def _compute_logprobs_kernel(
    requests, outputs, values, token_ids, group_maxima, results, COLUMN_COUNT: tl.constexpr,
    GROUP_COUNT: tl.constexpr, BLOCK_GROUPS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, MAX_TOP_COUNT: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    request = requests + tl.program_id(0) * 3
    row, column, top_count = tl.load(request), tl.load(request + 1), tl.load(request + 2)
    row_values = values + row * COLUMN_COUNT
    logit = tl.load(row_values + column)
    key = make_keys(logit, column)
    counts = tl.zeros((BLOCK_COLUMNS,), tl.int32)
    for start in range(0, COLUMN_COUNT, BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS)
        logits = tl.load(row_values + columns, mask=columns < COLUMN_COUNT, other=NEGATIVE_INFINITY)
        counts += (make_keys(logits, columns) > key).to(tl.int32)

    maxima = _load_groups(group_maxima, row, True, MIN_FINITE, GROUP_COUNT, BLOCK_GROUPS)
    keys = _find_top_logits(values, maxima, row, True, top_count, COLUMN_COUNT, MAX_TOP_COUNT)
    # Reusing the normalization gives a top token the same bits here as in the row's result.
    max_logit = tl.max(maxima)
    max_logprob = tl.load(results + row * RESULT_WORDS + TOP_LOGPROBS).to(tl.float32, bitcast=True)
    output = outputs + tl.program_id(0) * (2 + 2 * MAX_TOP_COUNT)
    tl.store(output, 1 + tl.sum(counts))
    tl.store(output + 1, (logit - max_logit + max_logprob).to(tl.int32, bitcast=True))
    pointers = output + 2 + tl.arange(0, MAX_TOP_COUNT)[None, :]
    tl.store(pointers, tl.load(token_ids + get_key_columns(keys), mask=keys > NO_KEY, other=0))
    tl.store(pointers + MAX_TOP_COUNT, (get_key_values(keys) - max_logit + max_logprob).to(tl.int32, bitcast=True))
