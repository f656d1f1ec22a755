"""Compares a completion with the expected one token by token, and distinguishes near-ties from divergences."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from specd.check.golden import RecordedCompletion, TopLogprobs

# In logits, by weight format. docs/check.md has the measured errors, and those that faults cause.
DEFAULT_TOLERANCES = {"original": 1.0, "bf16": 1.0, "int12": 1.0, "int8": 1.5, "int4": 8.0}
KV_CACHE_TOLERANCE_FACTORS = {"auto": 1.0, "int8": 1.25}  # by dtype
# In a mixture of experts, rounding can select another expert at a near-tie of the router, which changes the logits of
# a few tokens as much as a fault changes those of most. So this fraction of a completion may exceed the tolerance.
EXPERT_OUTLIER_FRACTION = 1 / 3
MAX_OUTLIER_RATIO = 4  # of an outlier's logit error to the tolerance
# The logit error is taken over this many top tokens. That of the tail is larger, and does not change the output.
COMPARED_TOKEN_COUNT = 5

GenerateFunction = Callable[[list[int], int], RecordedCompletion]  # (prompt_token_ids, token_count)


@dataclass(frozen=True, slots=True)
class Tolerance:
    """An outlier is a token whose logit error exceeds `logit_error`, or a mismatch that is not a near-tie."""

    logit_error: float
    outlier_fraction: float = 0.0  # of a completion's tokens, rounded up

    @classmethod
    def create_for_model(
        cls,
        weight_format: str,
        has_experts: bool,
        logit_error: float | None = None,
        kv_cache_dtype: str = "auto",
        has_stored_blocks: bool = False,
    ) -> "Tolerance":
        """Return the tolerance for a model. `logit_error` overrides the default of its formats.

        With `has_stored_blocks`, the kernels multiply a quantized checkpoint's blocks by 8-bit activations, as in int8.
        """
        if logit_error is None:
            weight_error = max(DEFAULT_TOLERANCES[weight_format], DEFAULT_TOLERANCES["int8"] * has_stored_blocks)
            logit_error = weight_error * KV_CACHE_TOLERANCE_FACTORS[kv_cache_dtype]
        return cls(logit_error, EXPERT_OUTLIER_FRACTION if has_experts and logit_error else 0.0)

    @property
    def max_logit_error(self) -> float:
        """The limit for every token, outliers included."""
        return self.logit_error * (MAX_OUTLIER_RATIO if self.outlier_fraction else 1)


@dataclass(frozen=True, slots=True)
class TokenMismatch:
    index: int  # in the completion
    expected_token_id: int
    actual_token_id: int
    logit_gap: float | None  # between the two tokens; None if neither side has log-probabilities


@dataclass(slots=True)
class CompletionComparison:
    label: str
    token_count: int
    tolerance: Tolerance
    mismatches: list[TokenMismatch] = field(default_factory=list)
    logit_errors: dict[int, float] = field(default_factory=dict)  # by index; empty if a side has no log-probabilities

    def is_near_tie(self, mismatch: TokenMismatch) -> bool:
        limit = self.tolerance.logit_error
        return mismatch.logit_gap is not None and limit > 0 and mismatch.logit_gap <= limit / 2

    def is_divergence(self, mismatch: TokenMismatch) -> bool:
        """Return whether `mismatch` is neither a near-tie nor within the limit for an outlier."""
        if not self.tolerance.outlier_fraction or mismatch.logit_gap is None:
            return not self.is_near_tie(mismatch)
        # The gap is infinite for a token that the reference does not list, so the logit error decides if there is one.
        return self.logit_errors.get(mismatch.index, 2 * mismatch.logit_gap) > self.tolerance.max_logit_error

    @property
    def near_tie_count(self) -> int:
        return sum(map(self.is_near_tie, self.mismatches))

    @property
    def outlier_count(self) -> int:
        indices = {index for index, error in self.logit_errors.items() if error > self.tolerance.logit_error}
        return len(indices | {mismatch.index for mismatch in self.mismatches if not self.is_near_tie(mismatch)})

    @property
    def max_outlier_count(self) -> int:
        return math.ceil(self.tolerance.outlier_fraction * self.token_count)

    @property
    def max_logit_error(self) -> float | None:
        return max(self.logit_errors.values(), default=None)

    @property
    def has_diverged(self) -> bool:
        return any(map(self.is_divergence, self.mismatches))

    @property
    def exceeds_tolerance(self) -> bool:
        return (self.max_logit_error or 0) > self.tolerance.max_logit_error

    @property
    def failed(self) -> bool:
        return self.has_diverged or self.exceeds_tolerance or self.outlier_count > self.max_outlier_count


@dataclass(frozen=True, slots=True)
class ComparisonSection:
    title: str
    comparisons: list[CompletionComparison]


def compare_generated(
    expected: RecordedCompletion, generate: GenerateFunction, tolerance: Tolerance
) -> CompletionComparison:
    """Compare the output of `generate` with `expected`. After a mismatch, generate again from the expected token."""
    token_count = len(expected.token_ids)
    comparison = CompletionComparison(expected.label, token_count, tolerance)
    index = 0
    while index < token_count and not comparison.has_diverged:
        actual = generate(expected.prompt_token_ids + expected.token_ids[:index], token_count - index)
        for offset, actual_token_id in enumerate(actual.token_ids):
            expected_token_id = expected.token_ids[index]
            expected_logprobs = expected.logprobs[index] if expected.logprobs else None
            actual_logprobs = actual.logprobs[offset] if actual.logprobs else None
            if expected_logprobs and actual_logprobs:
                comparison.logit_errors[index] = _compute_logit_error(expected_logprobs, actual_logprobs)
            index += 1
            if actual_token_id == expected_token_id:
                continue
            logit_gap = None
            if expected_logprobs:
                logit_gap = _compute_logit_gap(expected_logprobs, expected_token_id, actual_token_id)
            elif actual_logprobs:
                logit_gap = _compute_logit_gap(actual_logprobs, actual_token_id, expected_token_id)
            comparison.mismatches.append(TokenMismatch(index - 1, expected_token_id, actual_token_id, logit_gap))
            break
    return comparison


def compare_recorded(
    expected: RecordedCompletion, actual: RecordedCompletion, tolerance: Tolerance
) -> CompletionComparison:
    """Compare two completions whose log-probabilities are conditioned on the same tokens."""

    def slice_actual(prompt_token_ids: list[int], token_count: int) -> RecordedCompletion:
        logprobs = actual.logprobs[-token_count:] if actual.logprobs else None
        return replace(actual, token_ids=actual.token_ids[-token_count:], logprobs=logprobs)

    return compare_generated(expected, slice_actual, tolerance)


def _compute_logit_error(expected: TopLogprobs, actual: TopLogprobs) -> float:
    """Return the largest difference in log-probability among the top tokens of `expected`."""
    upper_bound = min(actual.values())  # for a token that `actual` does not list
    errors = []
    for token_id in sorted(expected, key=expected.__getitem__)[-COMPARED_TOKEN_COUNT:]:
        if token_id in actual:
            errors.append(abs(expected[token_id] - actual[token_id]))
        else:
            errors.append(max(0, expected[token_id] - upper_bound))
    return max(errors)


def _compute_logit_gap(logprobs: TopLogprobs, top_token_id: int, other_token_id: int) -> float:
    return logprobs[top_token_id] - logprobs.get(other_token_id, -math.inf)
