"""Formats the results of `specd check` as lines of text."""

import math
from collections.abc import Sequence

from specd.check.comparison import ComparisonSection, CompletionComparison, TokenMismatch
from specd.check.results import QuantizationLoss, QuantizationResult

MAX_LISTED_MATRICES = 10


def format_section(section: ComparisonSection) -> list[str]:
    rows = [f"  {comparison.label:<12} {', '.join(_list_findings(comparison))}" for comparison in section.comparisons]
    return [section.title, *rows]


def format_matrix_results(result: QuantizationResult) -> list[str]:
    largest_error = max((matrix.relative_error for matrix in result.matrices), default=0)
    summary = f"  {len(result.matrices)} matrices, largest relative error {largest_error:.3g}"
    rows = [
        f"  {matrix.name:<12} relative error {matrix.relative_error:.3g} IS OVER {matrix.max_relative_error:g}"
        for matrix in result.failed_matrices[:MAX_LISTED_MATRICES]
    ]
    return ["The quantized matrices against the checkpoint's", summary, *rows]


def format_summary(comparisons: Sequence[CompletionComparison], failed_matrix_count: int) -> str:
    """Return the line that begins with "Passed" or "Failed"."""
    if failed_matrix_count:
        return f"Failed: {failed_matrix_count} of the matrices differ by more than quantization explains."
    failed_count = sum(comparison.failed for comparison in comparisons)
    if failed_count:
        return f"Failed: {failed_count} of {len(comparisons)} outputs differ by more than rounding explains."
    token_count = sum(comparison.token_count for comparison in comparisons)
    near_tie_count = sum(comparison.near_tie_count for comparison in comparisons)
    noun = "near-tie" if near_tie_count == 1 else "near-ties"
    return f"Passed: {token_count:,} tokens, with {near_tie_count or 'no'} {noun}."


def format_loss(loss: QuantizationLoss) -> str:
    figures = f"KL divergence {loss.kl_divergence:.3g}, top-1 agreement {loss.top1_agreement:.2%}"
    return f"Loss against the original weights, over {loss.token_count:,} tokens: {figures}"


def _list_findings(comparison: CompletionComparison) -> list[str]:
    findings = [f"{comparison.token_count} tokens"]
    if not comparison.mismatches:
        findings.append("all the same")
    findings += [_format_mismatch(mismatch, comparison) for mismatch in comparison.mismatches]
    if comparison.max_logit_error is not None:
        suffix = f" IS OVER {comparison.tolerance.max_logit_error:g}" if comparison.exceeds_tolerance else ""
        findings.append(f"logit error {comparison.max_logit_error:.3g}{suffix}")
    if comparison.outlier_count and comparison.max_outlier_count:
        is_excessive = comparison.outlier_count > comparison.max_outlier_count
        suffix = f" IS OVER {comparison.max_outlier_count}" if is_excessive else ""
        findings.append(f"outlier count {comparison.outlier_count}{suffix}")
    return findings


def _format_mismatch(mismatch: TokenMismatch, comparison: CompletionComparison) -> str:
    position = f"at token {mismatch.index + 1}"
    substitution = f"{mismatch.actual_token_id} for {mismatch.expected_token_id}"
    if mismatch.logit_gap is None:
        explanation = "only a reference with log-probabilities can show whether it is a near-tie"
        return f"DIFFERS {position} ({substitution}; {explanation})"
    finding = "near-tie" if comparison.is_near_tie(mismatch) else "outlier"
    if comparison.is_divergence(mismatch):
        finding = "DIVERGES"
    gap = f"{mismatch.logit_gap:.3g} behind" if mismatch.logit_gap < math.inf else "not among the top tokens"
    return f"{finding} {position} ({substitution}, {gap})"
