"""The rows of the table: each is a function of some measurements, with a limit."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from scripts.gpu_benchmark.workload import Measurement

REACHED = "reached"
MISSED = "MISSED"
NOT_MEASURED = "NOT MEASURED"


@dataclass(frozen=True)
class Row:
    title: str
    measurement_names: tuple[str, ...]  # the arguments of `compute_value`
    compute_value: Callable[..., float]
    minimum: float = -math.inf
    maximum: float = math.inf
    value_format: str = "{:.2f}x"
    detail_names: tuple[str, ...] = ()  # further measurements that explain the value

    def get_value(self, measurements: Mapping[str, Measurement]) -> float | None:
        if not measurements.keys() >= set(self.measurement_names):
            return None
        return self.compute_value(*(measurements[name].value for name in self.measurement_names))

    def get_outcome(self, measurements: Mapping[str, Measurement]) -> str:
        value = self.get_value(measurements)
        if value is None:
            return NOT_MEASURED
        return REACHED if self.minimum <= value <= self.maximum else MISSED

    def format_line(self, measurements: Mapping[str, Measurement]) -> str:
        value = self.get_value(measurements)
        value_text = "" if value is None else self.value_format.format(value)
        relation, limit = (">=", self.minimum) if self.maximum == math.inf else ("<=", self.maximum)
        target = f"{relation} {self.value_format.format(limit)}"
        return f"{self.title:<62} {value_text:>8}  target {target:<9} {self.get_outcome(measurements)}"


ROWS = {
    "tests": Row("GPU tests: pytest's exit status", ("tests",), abs, maximum=0, value_format="{:.0f}"),
    "plain": Row(
        "Plain decoding, as a fraction of the measured bandwidth",
        ("plain", "pass_bytes", "bandwidth"),
        lambda speed, pass_bytes, bandwidth: speed * pass_bytes / bandwidth,
        minimum=0.85,
        value_format="{:.1%}",
    ),
    "pass": Row("A pass over 32 tokens against 1", ("pass_ratio",), float, maximum=1.15),
    "draft": Row(
        "With the draft, against plain decoding",
        ("speculative", "plain"),
        lambda speculative, plain: speculative / plain,
        minimum=2.6,
        detail_names=("draft_pass",),
    ),
    "sampled": Row(
        "Top-p against greedy, the lower of plain and speculative",
        ("sampled_plain", "plain", "sampled_speculative", "speculative"),
        lambda sampled_plain, plain, sampled, speculative: min(sampled_plain / plain, sampled / speculative),
        minimum=0.95,
    ),
    "transformers": Row(
        "Plain decoding against transformers' generate",
        ("plain", "transformers"),
        lambda plain, transformers: plain / transformers,
        minimum=3,
    ),
    "prefill": Row(
        "Prefill of 2,048 tokens, against the same products in cuBLAS",
        ("prefill", "cublas"),
        lambda prefill_seconds, cublas_seconds: cublas_seconds / prefill_seconds,
        minimum=0.75,
    ),
    "clients": Row(
        "32 clients in total, against one client plain",
        ("concurrent_speculative", "plain"),
        lambda concurrent, plain: concurrent / plain,
        minimum=22,
        detail_names=("concurrent_plain",),
    ),
    "identical": Row(
        "Speculative or concurrent outputs that differ from plain",
        ("differences",),
        int,
        maximum=0,
        value_format="{:.0f}",
    ),
}
