"""The comparison of two completions distinguishes near-ties from divergences."""

import pytest

from specd.check.comparison import ComparisonSection, Tolerance, compare_generated, compare_recorded
from specd.check.golden import RecordedCompletion
from specd.check.report import format_section

TOP_LOGPROBS = {1: -0.6, 2: -0.8, 3: -4.0}
EXPECTED = RecordedCompletion("a", [9], [1, 1, 1], [TOP_LOGPROBS] * 3)


def make_generator(*token_ids, logprobs=TOP_LOGPROBS):
    """Return a function that generates `token_ids` at their output positions, whatever the earlier tokens are."""

    def generate_completion(prompt_token_ids, token_count):
        output_index = len(prompt_token_ids) - len(EXPECTED.prompt_token_ids)
        rows = [logprobs] * token_count if logprobs else None
        return RecordedCompletion("", prompt_token_ids, list(token_ids[output_index:]), rows)

    return generate_completion


@pytest.mark.parametrize(
    ("generate", "tolerance", "near_tie_count", "failed"),
    [
        (make_generator(1, 1, 1), 0.5, 0, False),
        (make_generator(2, 1, 2), 0.5, 2, False),
        (make_generator(2, 1, 2, logprobs=None), 0.5, 2, False),
        (make_generator(2, 3, 1), 0.5, 1, True),  # the comparison continues after a near-tie
        (make_generator(1, 7, 1), 0.5, 0, True),
        (make_generator(1, 2, 1), 0.0, 0, True),
        (make_generator(1, 1, 1, logprobs={1: -0.1, 2: -3.0, 3: -4.0}), 0.5, 0, True),
        (make_generator(1, 1, 1, logprobs={1: -0.6, 5: -4.0}), 0.5, 0, True),
    ],
)
def test_near_tie_passes_and_divergence_fails(generate, tolerance, near_tie_count, failed):
    comparison = compare_generated(EXPECTED, generate, Tolerance(tolerance))
    assert (comparison.near_tie_count, comparison.failed) == (near_tie_count, failed)


def test_mismatch_without_any_logprobs_fails():
    expected = RecordedCompletion("a", [9], [1], None)
    for tolerance in (Tolerance(0.5), Tolerance(0.5, outlier_fraction=1)):
        assert compare_generated(expected, make_generator(2, logprobs=None), tolerance).failed


def compare_with_outliers(outlier_count, token_id, logprobs, tolerance):
    """Compare 16 tokens, of which the first `outlier_count` are `token_id` with `logprobs`."""
    expected = RecordedCompletion("a", [9], [1] * 16, [TOP_LOGPROBS] * 16)
    token_ids = [token_id] * outlier_count + expected.token_ids[outlier_count:]
    rows = logprobs and [logprobs] * outlier_count + expected.logprobs[outlier_count:]
    return compare_recorded(expected, RecordedCompletion("a", [9], token_ids, rows), tolerance)


@pytest.mark.parametrize(
    ("outlier_count", "token_id", "logprobs", "expected_finding", "failed"),
    [
        (6, 1, TOP_LOGPROBS | {3: -6.0}, "outlier count 6", False),
        (7, 1, TOP_LOGPROBS | {3: -6.0}, "outlier count 7 IS OVER 6", True),
        (1, 1, TOP_LOGPROBS | {3: -9.0}, "logit error 5 IS OVER 4", True),
        (2, 7, TOP_LOGPROBS | {7: -0.5}, "outlier at token 2", False),
        (7, 7, TOP_LOGPROBS | {7: -0.5}, "outlier count 7 IS OVER 6", True),
        (1, 7, {7: -0.1, 1: -5.0}, "DIVERGES at token 1", True),
        (1, 3, None, "DIVERGES at token 1", True),
    ],
)
def test_mixture_of_experts_may_have_few_bounded_outliers(outlier_count, token_id, logprobs, expected_finding, failed):
    comparison = compare_with_outliers(outlier_count, token_id, logprobs, Tolerance.create_for_model("original", True))
    assert comparison.failed == failed
    assert expected_finding in format_section(ComparisonSection("", [comparison]))[1]
    assert compare_with_outliers(
        outlier_count, token_id, logprobs, Tolerance.create_for_model("original", False)
    ).failed


def test_zero_tolerance_is_exact_for_a_mixture_of_experts():
    assert compare_with_outliers(
        1, 2, TOP_LOGPROBS, Tolerance.create_for_model("original", True, logit_error=0.0)
    ).failed
