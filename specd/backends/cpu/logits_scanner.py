"""The LogitsScanner of the cpu backend: kernels that the sampler calls for one row at a time.

They are not phases of the forward pass, since the target samples only the rows that it reaches in a draft tree, after
penalties and masks that depend on the path.
"""

import numpy as np

from specd.backends import noise
from specd.backends.cpu.capacity import BLOCK_SIZE
from specd.backends.cpu.compiler import compile_kernel
from specd.backends.cpu.top_k import find_block_max, insert_sorted, sum_block_weights
from specd.backends.cpu.vectors import reduce_sum
from specd.backends.jit.declarations import DoublePointer, Float32, FloatPointer, IntPointer, UInt64, kernel_helper
from specd.backends.logits_scanner import Candidates, Cutoff, Indices, Logits, LogitsScanner, Scores

MAX_TOP_COUNT = 256  # insertion takes quadratic time, so NumPy's partition is faster for more

_generate_random_bits = kernel_helper(noise.generate_random_bits)
_compute_gumbel_noise = kernel_helper(noise.compute_gumbel_noise)
_compute_min_random_bits = kernel_helper(noise.compute_min_random_bits)


class CpuLogitsScanner(LogitsScanner):
    """An instance has one set of buffers, so only one thread may use it."""

    def __init__(self) -> None:
        self._select_kernel = compile_kernel(_select_indices)
        self._top_scores_kernel = compile_kernel(_find_top_scores)
        self._weights_kernel = compile_kernel(_sum_weights)
        self._selection = np.empty(0, np.int64)
        self._indices = np.zeros(MAX_TOP_COUNT, np.int64)
        self._values = np.zeros(MAX_TOP_COUNT, np.float64)
        self._scratch = np.zeros(BLOCK_SIZE, np.float32)
        self._indices_address = self._indices.ctypes.data
        self._values_address = self._values.ctypes.data
        self._scratch_address = self._scratch.ctypes.data

    def select_indices(self, logits: Logits, min_logit: float) -> Indices:
        if len(self._selection) <= len(logits):
            self._selection = np.empty(1 + len(logits), np.int64)
        output = self._selection
        self._select_kernel.call(
            _get_address(logits), len(logits), min_logit, self._scratch_address, output.ctypes.data
        )
        return output[1 : 1 + output[0]].copy()

    def find_top_scores(
        self, candidates: Candidates, cutoff: Cutoff, count: int, temperature: float = 0.0, noise_state: int = 0
    ) -> tuple[Indices, Scores]:
        if count > MAX_TOP_COUNT:
            return super().find_top_scores(candidates, cutoff, count, temperature, noise_state)
        assert count > 0 and len(candidates.token_ids) == len(candidates.logits)
        self._top_scores_kernel.call(
            *self._get_common_arguments(candidates, cutoff),
            candidates.token_ids.ctypes.data,
            count,
            temperature,
            noise_state,
            self._indices_address,
        )
        found_count = np.count_nonzero(self._values[:count] > -np.inf)
        return self._indices[:found_count].copy(), self._values[:found_count].copy()

    def sum_weights(self, candidates: Candidates, cutoff: Cutoff, scale: float) -> tuple[float, float]:
        self._weights_kernel.call(*self._get_common_arguments(candidates, cutoff), scale)
        return self._values.item(0), self._values.item(1)

    def _get_common_arguments(self, candidates: Candidates, cutoff: Cutoff) -> tuple[float, ...]:
        logits, _, max_logit = candidates
        return _get_address(logits), len(logits), max_logit, *cutoff, self._scratch_address, self._values_address


def _get_address(logits: Logits) -> int:
    assert logits.dtype == np.float32 and logits.flags.c_contiguous  # native code checks neither
    return logits.ctypes.data


def _select_indices(
    logits: FloatPointer, logit_count: int, min_logit: Float32, scratch: FloatPointer, output: IntPointer
) -> None:
    """Write the number of selected indices to `output`, and then the indices."""
    count = 0
    for start in range(0, logit_count, BLOCK_SIZE):
        if find_block_max(_pad_block(logits + start, logit_count - start, scratch)) >= min_logit:
            for index in range(start, min(start + BLOCK_SIZE, logit_count)):
                output[1 + count] = index
                count += logits[index] >= min_logit
    output[0] = count


def _find_top_scores(
    logits: FloatPointer,
    logit_count: int,
    max_logit: float,
    cutoff_logit: Float32,
    cutoff_index: int,
    scratch: FloatPointer,
    top_scores: DoublePointer,
    token_ids: IntPointer,
    count: int,
    temperature: float,
    noise_state: UInt64,
    top_indices: IntPointer,
) -> None:
    for rank in range(count):
        top_scores[rank] = -np.inf
    for start in range(0, logit_count, BLOCK_SIZE):
        block_max = find_block_max(_pad_block(logits + start, logit_count - start, scratch))
        # A token of this block needs more noise than this. At temperature 0 it is infinite, or NaN in a tie.
        min_noise = (top_scores[count - 1] - (block_max - max_logit)) / temperature
        if block_max < cutoff_logit or not min_noise < noise.MAX_NOISE:
            continue
        min_bits = _compute_min_random_bits(min_noise)
        end = min(start + BLOCK_SIZE, logit_count)
        high_noise_count = 0
        for index in range(start, end):  # this loop is vectorized, and usually the only one that runs
            high_noise_count += _generate_random_bits(noise_state, np.uint64(token_ids[index])) >= min_bits
        if not high_noise_count:
            continue
        for index in range(start, end):
            random_bits = _generate_random_bits(noise_state, np.uint64(token_ids[index]))
            if random_bits >= min_bits and _is_before(logits[index], index, cutoff_logit, cutoff_index):
                score = logits[index] - max_logit
                if temperature:
                    score += temperature * _compute_gumbel_noise(random_bits)
                insert_sorted(top_indices, top_scores, count, index, score)


def _sum_weights(
    logits: FloatPointer,
    logit_count: int,
    max_logit: float,
    cutoff_logit: Float32,
    cutoff_index: int,
    scratch: FloatPointer,
    sums: DoublePointer,
    scale: Float32,
) -> None:
    sum_before_cutoff = 0.0
    total = 0.0
    for start in range(0, logit_count, BLOCK_SIZE):
        block = _pad_block(logits + start, logit_count - start, scratch)
        total += reduce_sum(sum_block_weights(block, max_logit, scale))
        if find_block_max(block) >= cutoff_logit:
            for column in range(BLOCK_SIZE):
                is_before = _is_before(block[column], start + column, cutoff_logit, cutoff_index)
                scratch[column] = block[column] if is_before else np.float32(-np.inf)
            sum_before_cutoff += reduce_sum(sum_block_weights(scratch, max_logit, scale))
    sums[0] = sum_before_cutoff
    sums[1] = total


@kernel_helper
def _is_before(logit: Float32, index: int, cutoff_logit: Float32, cutoff_index: int) -> bool:
    return bool((logit > cutoff_logit) | ((logit == cutoff_logit) & (index < cutoff_index)))


@kernel_helper
def _pad_block(logits: FloatPointer, remaining_count: int, scratch: FloatPointer) -> FloatPointer:
    """Return `logits`, or a copy in `scratch` that is padded with -inf if fewer than BLOCK_SIZE remain."""
    if remaining_count >= BLOCK_SIZE:
        return logits
    for column in range(BLOCK_SIZE):
        scratch[column] = logits[column] if column < remaining_count else np.float32(-np.inf)
    return scratch
