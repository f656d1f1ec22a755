"""Runs `specd bench`: loads the prompts, connects to the benchmark targets, and shows progress."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specd.bench.comparison import Measurement
from specd.bench.openai_target import OpenAITarget
from specd.bench.prompts import BenchmarkPrompt, get_builtin_prompts, parse_prompt_file
from specd.bench.report import compute_ratio, compute_statistics
from specd.bench.runner import EXTERNAL, PLAIN, SPECULATIVE, BenchmarkTarget, BenchmarkTrial, run_trials
from specd.bench.specd_target import SpecdTarget
from specd.bench.trace import TraceRecorder
from specd.cli.connection import connect_to_daemon
from specd.cli.embedded_daemon import start_daemon_with_progress
from specd.cli.inputs import read_input_file
from specd.cli.log_handler import install_log_handler
from specd.cli.output import print_stderr
from specd.cli.progress import track_progress
from specd.client.blocking import Client
from specd.config.request_settings import RequestSettings
from specd.config.settings import NO_DRAFT


@dataclass(frozen=True, slots=True)
class Workload:
    """The requests that each benchmark target serves."""

    prompts: list[BenchmarkPrompt]  # a multiple of `concurrency`
    concurrency: int
    max_tokens: int
    sampling_settings: dict[str, Any]


def load_workload(prompt_file: str | None, request_settings: RequestSettings, concurrency: int) -> Workload:
    """Return the prompts of `prompt_file`, or the built-in ones, repeated up to a multiple of `concurrency`."""
    if prompt_file is None:
        prompts = get_builtin_prompts()
    else:
        prompts = parse_prompt_file(read_input_file(prompt_file, "prompt", raw=True), prompt_file)
    padding_count = -len(prompts) % concurrency
    if padding_count:
        print_stderr(f"Repeating {padding_count} of the prompts to keep {concurrency} clients busy.")
        prompts += (prompts * concurrency)[:padding_count]
    assert request_settings.max_tokens
    sampling_settings = {"temperature": request_settings.temperature or 0.0, "seed": request_settings.seed}
    return Workload(prompts, concurrency, request_settings.max_tokens, sampling_settings)


def run_benchmark(
    workload: Workload,
    daemon_settings: Mapping[str, Any],
    external_url: str | None,
    external_model: str | None,
    trace_path: Path | None,
) -> dict[str, Any]:
    """Return the report that `--json` prints, and write the trace to `trace_path` if that is set."""
    if trace_path:
        print_stderr("--trace starts an embedded daemon with the given settings, even if another daemon is running.")
    sampling_settings = workload.sampling_settings
    external_target = OpenAITarget(external_url, external_model, sampling_settings) if external_url else None
    trace_recorder = TraceRecorder()
    install_log_handler()
    if trace_path:
        connection = start_daemon_with_progress(
            daemon_settings, speculation=True, first_request=None, observer=trace_recorder.record_step
        )
    else:
        connection = connect_to_daemon(daemon_settings, speculation=True)

    with connection as client:
        if client.status()["settings"]["draft"] == NO_DRAFT:
            print_stderr(f"The daemon's draft is {NO_DRAFT}, so both runs use plain decoding.")
        targets: dict[str, BenchmarkTarget] = {
            SPECULATIVE: SpecdTarget(client, sampling_settings | {"speculation": True}),
            PLAIN: SpecdTarget(client, sampling_settings | {"speculation": False}),
        }
        if external_target:
            targets[EXTERNAL] = external_target
        measurement = measure_targets(client, targets, workload, "Timing")

    if external_target and not external_target.accepts_cache_salt:
        print_stderr(f"{external_url} rejects cache_salt, so it may have reused the prompts of an earlier run.")
    if trace_path:
        trace_path.write_text(trace_recorder.to_json())
    return {
        "settings": measurement.settings,
        "concurrency": workload.concurrency,
        "against": external_target.model if external_target else None,
        "hit_rate": measurement.hit_rate,
        **compute_statistics(measurement.trials_by_target),
    }


def measure_targets(
    client: Client, targets: Mapping[str, BenchmarkTarget], workload: Workload, progress_label: str
) -> Measurement:
    """Run `workload` on each of `targets`. The settings and the hit rate are those of the daemon of `client`."""
    initial_status = client.status()
    settings = initial_status["settings"]
    concurrency = workload.concurrency
    if concurrency > settings["max_sequences"]:
        print_stderr(
            f"--concurrency is {concurrency}, but the daemon's max_sequences is {settings['max_sequences']}, "
            "so some requests are queued."
        )
    trials_by_target: dict[str, list[BenchmarkTrial]] = {name: [] for name in targets}
    groups = run_trials(workload.prompts, targets, workload.max_tokens, concurrency)
    for group in track_progress(groups, len(workload.prompts) // concurrency, progress_label):
        for name, trials in group.items():
            trials_by_target[name] += trials
    hit_rate = _compute_hit_rate(initial_status["totals"], client.status()["totals"])
    return Measurement(
        settings=settings | workload.sampling_settings | {"max_tokens": workload.max_tokens},
        trials_by_target=trials_by_target,
        hit_rate=hit_rate if settings["draft_ahead"] == "on" else None,
    )


def _compute_hit_rate(initial_totals: Mapping[str, int], final_totals: Mapping[str, int]) -> float | None:
    """Return the fraction of the proposals between two status reports that had been drafted ahead."""
    proposal_count = final_totals["verdicts"] - initial_totals["verdicts"]
    return compute_ratio(final_totals["hits"] - initial_totals["hits"], proposal_count)
