"""Measure the latency and resource figures of docs/performance.md. Run nothing else meanwhile.

PROMPTS is a JSON Lines file whose objects have a `prompt`.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise, product
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import click
import numba
import numpy as np
import psutil

import specd
from specd.backends.cpu.logits_scanner import CpuLogitsScanner
from specd.backends.loader import load_backend
from specd.backends.logits_scanner import LogitsScanner
from specd.backends.protocol import Span
from specd.cli.options import add_settings_options, load_daemon_settings
from specd.config.fields import format_flag
from specd.config.settings import ModelSettings
from specd.daemon.planning.plan import create_plan
from specd.sampling.params import SamplingParams
from specd.sampling.sampler import Sampler

DAEMON_MEASUREMENTS = ("follow-up", "command", "idle", "restart")
MEASUREMENTS = (*DAEMON_MEASUREMENTS, "start", "passes", "sampling")
GENERATE_COMMAND = [str(Path(sys.executable).with_name("specd")), "generate"]
PROMPT = "Write a Python function that merges two sorted lists."
STREAMS = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
PENALTIES = {"presence_penalty": 0.3, "frequency_penalty": 0.3, "repetition_penalty": 1.1, "num_prompt_tokens": 500}
SAMPLING_CASES = (  # the name, the context length and the parameters
    ("top-p and penalties", 1000, SamplingParams(temperature=0.7, top_p=0.9, seed=1, **PENALTIES)),
    ("top-p and penalties", 30_000, SamplingParams(temperature=0.7, top_p=0.9, seed=1, **PENALTIES)),
    ("top-p", 1000, SamplingParams(temperature=0.7, top_p=0.9)),
    ("top-k", 1000, SamplingParams(temperature=0.7, top_k=40)),
    ("min-p", 1000, SamplingParams(temperature=1.0, min_p=0.05)),
    ("temperature 1", 1000, SamplingParams(temperature=1.0)),
    ("top-p at temperature 2", 1000, SamplingParams(temperature=2.0, top_p=0.95)),
)


def measure_follow_up(client: specd.Client, prompts: Sequence[str]) -> None:
    """Report the time to first token after about 1,000 tokens of history, with a prefix cache hit and a miss."""
    text = " ".join(sorted(prompts, key=len, reverse=True))[:4000]
    hits = []
    misses = []
    for index in range(3):
        messages = [{"role": "user", "content": text}]
        response = client.generate(messages=messages, system=f"{index} a", max_tokens=64)
        messages.append({"role": "assistant", "content": response.text})
        messages.append({"role": "user", "content": "Say that in one sentence."})
        hits.append(client.generate(messages=messages, system=f"{index} a", max_tokens=1))
        misses.append(client.generate(messages=messages, system=f"{index} b", max_tokens=1))
    print_measurement(
        "follow_up",
        prompt_tokens=hits[0].prompt_tokens,
        warm_seconds=median(result.stats.first_token_seconds for result in hits),
        cold_seconds=median(result.stats.first_token_seconds for result in misses),
    )


def measure_command_overhead(client: specd.Client) -> None:
    """Report how much longer `specd generate` runs than its request takes in the daemon."""
    command = [*GENERATE_COMMAND, f"--socket={client.socket}", "--json", "--max-tokens=1", PROMPT]
    overheads = []
    for _ in range(9):
        start_time = time.perf_counter()
        output = subprocess.run(command, **STREAMS).stdout
        elapsed_seconds = time.perf_counter() - start_time
        overheads.append(elapsed_seconds - json.loads(output)["stats"]["first_token_seconds"])
    print_measurement("command", added_seconds=median(overheads))


def measure_idle_cpu(client: specd.Client) -> None:
    status = client.status()
    pids = [status["pid"], *(worker["pid"] for worker in status["workers"].values())]
    processes = [psutil.Process(pid) for pid in pids if pid]
    for process in processes:
        process.cpu_percent()  # starts the interval
    time.sleep(20)
    print_measurement("idle", percent_of_a_core=sum(process.cpu_percent() for process in processes))


def measure_restart_pause(client: specd.Client) -> None:
    """Report the longest gap between two chunks, when the target is killed after the fifth."""
    target_pid = client.status()["workers"]["target"]["pid"]
    chunk_times = []
    for _ in client.stream(PROMPT, max_tokens=128):
        chunk_times.append(time.perf_counter())
        if len(chunk_times) == 5:
            os.kill(target_pid, signal.SIGKILL)
    print_measurement("restart", pause_seconds=max(later - earlier for earlier, later in pairwise(chunk_times)))


def measure_startup(settings: dict[str, Any]) -> None:
    """Report the time to first output of `specd generate` without a daemon, and its processes' peak resident memory."""
    flags = [f"{format_flag(name)}={value}" for name, value in settings.items()]
    durations = []
    peak_bytes = 0
    for _ in range(5):
        start_time = time.perf_counter()
        with psutil.Popen([*GENERATE_COMMAND, "--max-tokens=128", *flags, PROMPT], **STREAMS) as command:
            if not command.stdout.read(1) or not command.children():
                sys.exit("specd generate failed, or found a running daemon.")
            durations.append(time.perf_counter() - start_time)
            processes = [command, *command.children()]
            for _ in range(10):
                command.stdout.read(20)
                peak_bytes = max(peak_bytes, sum(process.memory_info().rss for process in processes))
            command.stdout.read()
    print_measurement("start", first_token_seconds=median(durations), resident_gb=peak_bytes / 1e9)


def measure_forward_passes(settings: dict[str, Any]) -> None:
    """Report the target's forward pass latency by token count, and the time to merely read its weights.

    The measurements are interleaved, so that drift affects them equally.
    """
    spec = create_plan(ModelSettings.parse(settings)).target
    backend = load_backend(spec, lambda stage, fraction: None)
    backend.forward([Span(0, 0, range(128))])
    positions = count(128)
    weight_bytes = backend._weights.streamed
    weight_shards = np.array_split(weight_bytes.view(np.int64), spec.thread_count)
    pass_ms: dict[int, list[float]] = {token_count: [] for token_count in (1, 2, 4, 5, 6, 8, 12, 16, 24, 48)}
    read_ms: dict[Any, list[float]] = {compile_reader(stream_count): [] for stream_count in (1, 2, 4, 8)}
    with ThreadPoolExecutor(spec.thread_count) as executor:
        for _ in range(15):
            for reader, durations in read_ms.items():
                start_time = time.perf_counter()
                list(executor.map(reader, weight_shards))
                durations.append(1000 * (time.perf_counter() - start_time))
            for token_count, durations in pass_ms.items():
                start = next(positions)  # as in decoding, each pass commits its first token
                token_ids = range(start, start + token_count)
                start_time = time.perf_counter()
                backend.forward([Span(0, start, token_ids, num_logits=token_count, commit_length=start + 1)])
                durations.append(1000 * (time.perf_counter() - start_time))
    backend.close()
    print_measurement("pass_ms", **{str(token_count): median(durations) for token_count, durations in pass_ms.items()})
    if backend.limits.expert_weight_fraction:  # a pass then reads only a part of the weights
        return
    best_read_ms = min(map(median, read_ms.values()))
    print_measurement(
        "bandwidth",
        gb=weight_bytes.size / 1e9,
        gb_per_second=weight_bytes.size / 1e6 / best_read_ms,
        percent_for_one_token=100 * best_read_ms / median(pass_ms[1]),
    )


def compile_reader(stream_count: int) -> Callable[[np.ndarray], int]:
    """Return a function that sums an int64 array in `stream_count` streams. The fastest count depends on the CPU."""

    @numba.njit(nogil=True)
    def sum_words(words: np.ndarray) -> int:
        streams = words[: len(words) // stream_count * stream_count].reshape(stream_count, -1)
        total = 0
        for offset in range(streams.shape[1]):
            for stream_index in range(stream_count):
                total += streams[stream_index, offset]
        return total

    return sum_words


def measure_sampling() -> None:
    """Report the time per step to sample 4 target and 27 draft rows of 150,000 logits, for each of SAMPLING_CASES.

    The logits are synthetic: the token of rank r has the probability r ** -1.5, a longer tail than most models have.
    The cpu backend's scanner alternates with the one that the other backends use.
    """
    rng = np.random.default_rng(0)
    logits = [(20 - 1.5 * np.log1p(rng.permutation(150_000))).astype(np.float32) for _ in range(31)]
    argmax_ids = [int(row_logits.argmax()) for row_logits in logits]
    logits_outputs = {
        name: SimpleNamespace(get_logits=logits.__getitem__, get_argmax=argmax_ids.__getitem__, scanner=scanner)
        for name, scanner in (("step_ms", CpuLogitsScanner()), ("numpy_step_ms", LogitsScanner()))
    }
    for case_name, context_length, params in SAMPLING_CASES:
        token_ids = rng.integers(3000, size=context_length).tolist()
        target_sampler = Sampler(params, token_ids)
        draft_sampler = Sampler(params, token_ids)
        durations: dict[str, list[float]] = {name: [] for name in logits_outputs}
        for _, (name, logits_output) in product(range(50), logits_outputs.items()):
            start_time = time.perf_counter()
            for row in range(27):
                depth = row % 4
                draft_sampler.predict_top_tokens(logits_output, row, token_ids[len(token_ids) - depth :])
            for row in range(27, 31):
                token_ids.append(target_sampler.sample_token(logits_output, row))
            durations[name].append(1000 * (time.perf_counter() - start_time))
        medians = {name: median(values) for name, values in durations.items()}
        print_measurement(f"sampling: {case_name}", context_tokens=context_length, **medians)


def print_measurement(name: str, **values: float) -> None:
    print(json.dumps({"measure": name} | {key: round(value, 2) for key, value in values.items()}), flush=True)


@add_settings_options(ModelSettings)
@click.command(help=__doc__)
@click.argument("prompts_path", metavar="PROMPTS", type=click.Path(exists=True, path_type=Path))
@click.option("--only", "selected", type=click.Choice(MEASUREMENTS), multiple=True, default=MEASUREMENTS)
def main(prompts_path: Path, selected: tuple[str, ...], **values: Any) -> None:
    settings = load_daemon_settings(values, ModelSettings)
    prompts = [json.loads(line)["prompt"] for line in prompts_path.read_text().splitlines()]
    if not set(selected).isdisjoint(DAEMON_MEASUREMENTS):
        with specd.launch(**settings) as client:
            if "follow-up" in selected:
                measure_follow_up(client, prompts)
            if "command" in selected:
                measure_command_overhead(client)
            if "idle" in selected:
                measure_idle_cpu(client)
            if "restart" in selected:
                measure_restart_pause(client)
    if "start" in selected:
        measure_startup(settings)
    if "passes" in selected:
        measure_forward_passes(settings)
    if "sampling" in selected:
        measure_sampling()


if __name__ == "__main__":
    main()
