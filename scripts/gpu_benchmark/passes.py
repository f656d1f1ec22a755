"""Times forward passes of the backend in this process, with their host time."""

import time
from collections.abc import Iterator
from functools import partial

from scripts.gpu_benchmark.timing import measure_seconds
from scripts.gpu_benchmark.workload import Benchmark, Measurement, Workload
from specd.backends.loader import load_backend
from specd.backends.protocol import Backend, Span
from specd.config.settings import ModelSettings
from specd.daemon.planning.plan import create_plan

TREE_SIZES = (1, 8, 16, 32, 64, 128)


def measure_passes(benchmark: Benchmark) -> Iterator[Measurement]:
    workload = benchmark.workload
    plan = create_plan(ModelSettings.parse(benchmark.settings))
    start_time = time.monotonic()
    backend = load_backend(plan.target, lambda stage, fraction: None)
    print(f"  The target loaded in {time.monotonic() - start_time:.0f} s.")
    if "pass_ratio" in benchmark.measurement_names:
        latencies = _measure_trees(backend, workload)
        yield Measurement("pass_ratio", latencies[32] / latencies[1], _format_latencies(latencies))
    if "prefill" in benchmark.measurement_names:
        (prompt,) = workload.create_prompts(1, workload.num_prefill_tokens)
        seconds = measure_seconds(partial(backend.forward, [Span(0, 0, prompt)]), workload.repeat_count)
        yield Measurement("prefill", seconds, f"{1000 * seconds:.1f} ms, {len(prompt) / seconds:,.0f} tokens/s")


def measure_draft_passes(benchmark: Benchmark) -> Iterator[Measurement]:
    spec = create_plan(ModelSettings.parse(benchmark.settings)).draft
    if spec and not spec.head_target:
        latencies = _measure_trees(load_backend(spec, lambda stage, fraction: None), benchmark.workload)
        yield Measurement("draft_pass", latencies[1], f"{spec.weights}, {_format_latencies(latencies)}")


def _measure_trees(backend: Backend, workload: Workload) -> dict[int, float]:
    """Return the seconds of a pass over a binary tree after the prompt, with logits for all tokens, by token count."""
    (prompt,) = workload.create_prompts(1, workload.num_prompt_tokens)
    backend.forward([Span(0, 0, prompt)])
    latencies = {}
    for size in TREE_SIZES:
        parent_indices = [(index - 1) // 2 for index in range(size)]
        span = Span(0, len(prompt), list(range(size)), parent_indices, num_logits=size)
        latencies[size] = measure_seconds(partial(backend.forward, [span]), workload.repeat_count)
    return latencies


def _format_latencies(latencies: dict[int, float]) -> str:
    return "ms by token count: " + ", ".join(f"{size}: {1000 * seconds:.2f}" for size, seconds in latencies.items())
