"""Measures `specd serve` from a client's side, and compares its outputs."""

import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import specd
from scripts.gpu_benchmark.workload import Benchmark, Measurement, Workload
from specd.backends.cuda.support import is_interpreted
from specd.bench.runner import create_cache_salt
from tests.support.serving import start_daemon

GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 0.6, "top_p": 0.9, "seed": 1}  # Llama 3.1's defaults
# The target's top token has a probability of about 0.7 here, so the filter and the noise decide many tokens.
DIVERSE = {"temperature": 1.6, "top_p": 0.95, "seed": 1}
# By name: the request settings, and whether the clients are concurrent.
SPEED_MEASUREMENTS = {
    "plain": (GREEDY | {"speculation": False}, False),
    "speculative": (GREEDY, False),
    "sampled_plain": (SAMPLED | {"speculation": False}, False),
    "sampled_speculative": (SAMPLED, False),
    "concurrent_plain": (GREEDY | {"speculation": False}, True),
    "concurrent_speculative": (GREEDY, True),
}
BF16_BYTES = 2


def measure_daemon(benchmark: Benchmark) -> Iterator[Measurement]:
    workload = benchmark.workload
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in benchmark.settings.items()]
    start_time = time.monotonic()
    with start_daemon(*arguments, "--log-level=warning", env=_get_worker_environment()) as daemon:
        client = daemon.client
        print(f"  The daemon started in {time.monotonic() - start_time:.0f} s.")
        embedding_bytes = (
            BF16_BYTES * workload.target.vocab_size * workload.target.hidden_size
        )  # on the GPU, but not read
        pass_bytes = client.status()["weights"]["bytes"] - embedding_bytes
        yield Measurement("pass_bytes", pass_bytes, f"{pass_bytes / 1e9:.2f} GB")
        functions = {name: partial(_measure_speed, name=name) for name in SPEED_MEASUREMENTS}
        for name, function in (functions | {"differences": _count_differences}).items():
            if name in benchmark.measurement_names:
                try:
                    yield function(client, workload)
                except specd.Error:
                    traceback.print_exc()
        restart_count = sum(worker["restarts"] for worker in client.status()["workers"].values())
        print(daemon.read_log(), end="")
        if restart_count:
            raise RuntimeError(f"The workers were restarted {restart_count} times.")


def _get_worker_environment() -> dict[str, str]:
    """Return the daemon's variables. The interpreter needs the tests' stand-in, and is too slow for the cost model."""
    if not is_interpreted():
        return {}
    from tests.support.cuda import CUDA_WORKER_ENV  # it imports torch

    return CUDA_WORKER_ENV


def _measure_speed(client: specd.Client, workload: Workload, name: str) -> Measurement:
    """Return one client's tokens per second after the first, or all clients' with their prefill included."""
    settings, is_concurrent = SPEED_MEASUREMENTS[name]
    client_count = workload.client_count if is_concurrent else 1
    if is_concurrent:
        prompts = workload.create_prompts(client_count, workload.num_short_tokens)
    else:
        prompts = workload.create_prompts(workload.prompt_count, workload.num_prompt_tokens)
    # The cost model learns this batch size.
    _generate_all(client, prompts[:client_count], client_count, max_tokens=workload.num_output_tokens // 2, **settings)

    status_before = client.status()
    start_time = time.monotonic()
    results = _generate_all(client, prompts, client_count, max_tokens=workload.num_output_tokens, **settings)
    seconds = time.monotonic() - start_time
    status_after = client.status()
    token_count = sum(len(result.token_ids) for result in results)
    if not is_concurrent:
        seconds -= sum(result.stats.first_token_seconds for result in results)
        token_count -= len(results)
    speed = token_count / seconds
    return Measurement(name, speed, f"{speed:,.1f} tokens/s; {_describe_steps(results, status_before, status_after)}")


def _describe_steps(results: list[specd.Result], status_before: dict[str, Any], status_after: dict[str, Any]) -> str:
    def get_increase(group: str, field: str) -> float:
        return status_after[group][field] - status_before[group][field]

    sequence_step_count = sum(result.stats.rounds for result in results)
    step_count = get_increase("totals", "rounds")
    target_ms, draft_ms, other_ms = (
        1000 * get_increase("seconds", part) / step_count for part in ("target", "draft", "other")
    )
    return (
        f"per step and sequence {get_increase('totals', 'tokens') / sequence_step_count:.2f} tokens of "
        f"{get_increase('totals', 'drafted') / sequence_step_count:.1f} drafted; per step, prefill included, "
        f"target {target_ms:.2f} ms, draft {draft_ms:.2f} ms, host {other_ms:.2f} ms"
    )


def _count_differences(client: specd.Client, workload: Workload) -> Measurement:
    """Return how many speculative or concurrent outputs differ from those of plain decoding, one at a time.

    The models have few near-ties, so half of the comparisons include log-probabilities, which show any rounding.
    """
    prompts = workload.create_prompts(workload.client_count, workload.num_short_tokens)
    compared_count = min(workload.prompt_count, len(prompts))
    differences = []
    output_count = accepted_count = 0
    for sampling_name, sampling in {"greedy": GREEDY, "sampled": DIVERSE}.items():
        for logprob_settings in ({}, {"logprobs": 2}):
            generate = partial(
                _generate_all, client, max_tokens=workload.num_short_tokens, **sampling, **logprob_settings
            )
            expected_results = generate(prompts[:compared_count], 1, speculation=False)
            results_by_mode = {
                "speculative": generate(prompts[:compared_count], 1),
                "concurrent": generate(prompts, len(prompts), speculation=False),
                "concurrent speculative": generate(prompts, len(prompts)),
            }
            for mode, results in results_by_mode.items():
                for expected, result in zip(expected_results, results[:compared_count], strict=True):
                    output_count += 1
                    accepted_count += result.stats.accepted
                    if result.token_ids != expected.token_ids:
                        differences.append(f"tokens of {sampling_name} {mode}")
                    elif result.logprobs != expected.logprobs:
                        differences.append(f"logprobs of {sampling_name} {mode}")
    details = f"{output_count} outputs with {accepted_count} accepted draft tokens"
    if differences:
        details += f"; these differ: {', '.join(dict.fromkeys(differences))}"
    elif not accepted_count:
        raise specd.Error("No draft token was accepted, so speculative outputs cannot be compared.")
    return Measurement("differences", len(differences), details)


def _generate_all(
    client: specd.Client, prompts: list[list[int]], client_count: int, **settings: Any
) -> list[specd.Result]:
    """Stream each of `prompts` under a new cache salt, so that neither a prefix nor an earlier output is reused."""

    def generate(prompt: list[int]) -> specd.Result:
        with client.stream(prompt, cache_salt=create_cache_salt(), **settings) as stream:
            for _ in stream:
                pass
            return stream.result

    with ThreadPoolExecutor(client_count) as executor:
        return list(executor.map(generate, prompts))
