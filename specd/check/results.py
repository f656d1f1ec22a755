"""The results of the tests that apply only to quantized weights."""

from dataclasses import dataclass

from specd.check.comparison import ComparisonSection, Tolerance, compare_recorded
from specd.check.golden import GoldenFile, RecordedCompletion


@dataclass(frozen=True, slots=True)
class MatrixResult:
    name: str
    relative_error: float
    max_relative_error: float


@dataclass(frozen=True, slots=True)
class QuantizationResult:
    matrices: list[MatrixResult]
    original_completions: list[RecordedCompletion]  # see GoldenFile

    @property
    def failed_matrices(self) -> list[MatrixResult]:
        return [matrix for matrix in self.matrices if matrix.relative_error > matrix.max_relative_error]

    def compare_original_weights(
        self, golden: GoldenFile, has_experts: bool, has_stored_blocks: bool = False
    ) -> ComparisonSection | None:
        """Compare `original_completions` with `golden`. Return None if it has only those of quantized weights."""
        if golden.quantization and not golden.original_completions:
            return None
        pairs = zip(golden.original_completions or golden.completions, self.original_completions, strict=True)
        tolerance = Tolerance.create_for_model("original", has_experts, has_stored_blocks=has_stored_blocks)
        comparisons = [compare_recorded(expected, actual, tolerance) for expected, actual in pairs]
        origin = "those that the golden file was saved with" if golden.original_completions else golden.origin
        return ComparisonSection(f"The original weights against {origin}", comparisons)


@dataclass(frozen=True, slots=True)
class QuantizationLoss:
    token_count: int
    kl_divergence: float  # from the original weights, in nats per token
    top1_agreement: float  # the fraction of positions at which both have the same top token
