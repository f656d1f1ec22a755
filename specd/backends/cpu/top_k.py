"""The last phase of a forward pass. It finds each row's top tokens while the logits are still in the CPU cache."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specd.backends.cpu.capacity import BLOCK_SIZE
from specd.backends.cpu.compiler import Kernel, Vector, compile_kernel
from specd.backends.cpu.isa import LANE_COUNT
from specd.backends.cpu.vectors import exp, load, maximum, multiply_by_sigmoid, reduce_max, reduce_sum, splat, store
from specd.backends.jit.declarations import Float32, FloatPointer, IntPointer, kernel_helper
from specd.backends.logits_scanner import NO_CUTOFF, Candidates, LogitsScanner, get_all_token_ids
from specd.backends.protocol import MIN_LOGPROB, NON_FINITE_LOGITS_MESSAGE, NUM_TOP_TOKENS, TokenLogprobs

MIN_FINITE_LOGIT = float(np.finfo(np.float32).min)


class TopKArgs(NamedTuple):
    """The arguments of the top-k kernel. One work item is a row of logits."""

    logits: FloatPointer  # [row, width]
    row_stride: int
    width: int  # a multiple of BLOCK_SIZE
    scale: float
    soft_cap: float  # 0 for none
    masked_token_ids: IntPointer  # the columns that have no token, including the padding
    masked_token_count: int
    top_token_ids: IntPointer  # [row, NUM_TOP_TOKENS]
    top_probs: FloatPointer  # [row, NUM_TOP_TOKENS]; a row's first is NaN if its logits are not finite


class CpuLogitsOutput:
    """The ForwardOutput protocol over the buffers of the top-k kernel."""

    def __init__(self, buffers: TopKArgs, vocab_size: int, scanner: LogitsScanner) -> None:
        self.scanner = scanner
        self._buffers = buffers
        self._vocab_size = vocab_size

    def get_argmax(self, row: int) -> int:
        self._validate_finite(row)
        return int(self._buffers.top_token_ids.item(row, 0))

    def get_top_tokens(self, row: int) -> list[tuple[int, float]]:
        self._validate_finite(row)
        token_ids = self._buffers.top_token_ids[row].tolist()
        probs = self._buffers.top_probs[row].tolist()
        return [(token_id, prob) for token_id, prob in zip(token_ids, probs, strict=True) if prob > 0]

    def get_logits(self, row: int) -> NDArray[np.float32]:
        self._validate_finite(row)
        logits: NDArray[np.float32] = self._buffers.logits[row, : self._vocab_size]
        return logits

    def compute_logprobs(self, first_row: int, token_ids: Sequence[int], top_count: int) -> list[TokenLogprobs]:
        return [
            self._compute_row_logprobs(row, token_id, top_count) for row, token_id in enumerate(token_ids, first_row)
        ]

    def _compute_row_logprobs(self, row: int, token_id: int, top_count: int) -> TokenLogprobs:
        """The kernel has already normalized the row, so it is read again only for tokens beyond its top tokens."""
        logits = self.get_logits(row)
        top_tokens = self.get_top_tokens(row)
        top_ids = [top_id for top_id, _ in top_tokens]
        max_logit = logits.item(top_ids[0])
        max_logprob = math.log(top_tokens[0][1])
        if top_count > len(top_ids):
            candidates = Candidates(logits, get_all_token_ids(len(logits)), max_logit)
            top_ids = self.scanner.find_top_scores(candidates, NO_CUTOFF, top_count)[0].tolist()
        if token_id in top_ids:
            rank = 1 + top_ids.index(token_id)
        else:
            logit = logits[token_id]
            rank = 1 + int(np.count_nonzero(logits[:token_id] >= logit) + np.count_nonzero(logits[token_id:] > logit))

        def get_logprob(token_id: int) -> float:
            return max(logits.item(token_id) - max_logit + max_logprob, MIN_LOGPROB)

        top_logprobs = tuple((top_id, get_logprob(top_id)) for top_id in top_ids[:top_count])
        return TokenLogprobs(get_logprob(token_id), rank, top_logprobs)

    def _validate_finite(self, row: int) -> None:
        if math.isnan(self._buffers.top_probs.item(row, 0)):
            raise FloatingPointError(NON_FINITE_LOGITS_MESSAGE)


@cache
def get_top_k_kernel() -> Kernel:
    return compile_kernel(_find_top_tokens)


def _find_top_tokens(args_pointer: Sequence[TopKArgs], start: int, end: int, thread_index: int) -> None:
    args = args_pointer[0]
    for row in range(start, end):
        logits = args.logits + row * args.row_stride
        if args.scale != 1:
            for column in range(0, args.width, LANE_COUNT):
                store(logits + column, load(logits + column) * splat(args.scale))
        if args.soft_cap:
            _apply_soft_cap(logits, args.width, args.soft_cap)
        for index in range(args.masked_token_count):
            logits[args.masked_token_ids[index]] = -np.inf

        top_token_ids = args.top_token_ids + row * NUM_TOP_TOKENS
        top_values = args.top_probs + row * NUM_TOP_TOKENS  # logits, until the last loop converts them
        for rank in range(NUM_TOP_TOKENS):
            top_token_ids[rank] = 0
            top_values[rank] = -np.inf
        max_logit = np.float32(MIN_FINITE_LOGIT)  # so far. The sums are rescaled whenever it rises.
        lane_sums = splat(0.0)  # a NaN or positive infinite logit makes them NaN
        for column in range(0, args.width, BLOCK_SIZE):
            if find_block_max(logits + column) > top_values[NUM_TOP_TOKENS - 1]:
                for token_id in range(column, column + BLOCK_SIZE):
                    insert_sorted(top_token_ids, top_values, NUM_TOP_TOKENS, token_id, logits[token_id])
                lane_sums = lane_sums * exp(splat(max_logit - top_values[0]))
                max_logit = top_values[0]
            lane_sums = lane_sums + sum_block_weights(logits + column, max_logit, 1.0)
        for rank in range(NUM_TOP_TOKENS):
            top_values[rank] = math.exp(top_values[rank] - max_logit) / reduce_sum(lane_sums)


@kernel_helper
def find_block_max(block: FloatPointer) -> Float32:
    """Return the maximum of BLOCK_SIZE logits."""
    lane_maxima = load(block)
    for column in range(LANE_COUNT, BLOCK_SIZE, LANE_COUNT):
        lane_maxima = maximum(lane_maxima, load(block + column))
    return reduce_max(lane_maxima)


@kernel_helper
def sum_block_weights(block: FloatPointer, max_logit: Float32, scale: Float32) -> Vector:
    """Return the sums by lane of `exp((logit - max_logit) * scale)`, over BLOCK_SIZE logits."""
    lane_sums = splat(0.0)
    for column in range(0, BLOCK_SIZE, LANE_COUNT):
        lane_sums = lane_sums + exp((load(block + column) - splat(max_logit)) * splat(scale))
    return lane_sums


@kernel_helper
def _apply_soft_cap(logits: FloatPointer, width: int, cap: float) -> None:
    """Replace each logit with `cap * tanh(logit / cap)`, which is `2 * cap * sigmoid(2 * logit / cap) - cap`."""
    for column in range(0, width, LANE_COUNT):
        store(logits + column, multiply_by_sigmoid(splat(2 * cap), load(logits + column) * splat(2 / cap)) - splat(cap))


@kernel_helper
def insert_sorted(top_ids: IntPointer, top_logits: FloatPointer, count: int, new_id: int, logit: Float32) -> None:
    """Insert `new_id` after those of `count` entries with an equal or higher logit, so the lowest id wins a tie."""
    rank = count
    while rank > 0 and logit > top_logits[rank - 1]:
        rank -= 1
        if rank + 1 < count:
            top_ids[rank + 1] = top_ids[rank]
            top_logits[rank + 1] = top_logits[rank]
    if rank < count:
        top_ids[rank] = new_id
        top_logits[rank] = logit
