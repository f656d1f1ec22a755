"""Computes the statistics of a benchmark report. docs/bench.md describes its keys."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from statistics import median
from typing import Any

import msgspec

from specd.api.results import DraftCounts, Stats
from specd.bench.runner import EXTERNAL, PLAIN, SPECULATIVE, BenchmarkTrial

DRAFT_POSITION_COUNT = 8  # the length of `accepted_by_position`
PERCENTILES = (50, 90, 99, 100)

TrialsByTarget = Mapping[str, Sequence[BenchmarkTrial]]  # each in the order of the prompts


def compute_statistics(trials_by_target: TrialsByTarget, drift: float = 1.0) -> dict[str, Any]:
    """Return the report's `categories`, `overall` and `latency_seconds`.

    `drift` is the machine's speed during the speculative trials, relative to the others. It divides each speed-up.
    """
    categories = dict.fromkeys(trial.prompt.category for trial in trials_by_target[PLAIN])
    return {
        "categories": {
            category: _summarize_trials(_filter_category(trials_by_target, category), drift, aggregate_clients=False)
            for category in categories
        },
        "overall": _summarize_trials(trials_by_target, drift, aggregate_clients=True),
        "latency_seconds": {name: _summarize_latencies(trials) for name, trials in trials_by_target.items()},
    }


def _filter_category(trials_by_target: TrialsByTarget, category: str) -> TrialsByTarget:
    return {
        name: [trial for trial in trials if trial.prompt.category == category]
        for name, trials in trials_by_target.items()
    }


def _summarize_trials(trials_by_target: TrialsByTarget, drift: float, aggregate_clients: bool) -> dict[str, Any]:
    throughputs = {name: compute_throughput(trials, aggregate_clients) for name, trials in trials_by_target.items()}
    accepted_counts = [count for trial in trials_by_target[SPECULATIVE] for count in trial.request.accepted_counts]
    step_count = len(accepted_counts)
    baselines = [name for name in trials_by_target if name != SPECULATIVE]
    corrected_throughput = compute_ratio(throughputs[SPECULATIVE], drift)
    return {
        "prompts": len(trials_by_target[PLAIN]),
        "tokens_per_second": throughputs,
        "speed_up": {name: compute_ratio(corrected_throughput, throughputs[name]) for name in baselines},
        "tokens_a_round": compute_ratio(sum(accepted_counts) + step_count, step_count),
        "accepted_by_position": [
            compute_ratio(sum(count > position for count in accepted_counts), step_count)
            for position in range(DRAFT_POSITION_COUNT)
        ],
        **_summarize_drafts(trial.request.stats for trial in trials_by_target[SPECULATIVE]),
        "first_token_seconds": {
            name: median(trial.first_token_seconds for trial in trials) for name, trials in trials_by_target.items()
        },
        "identical": {name: _count_identical_outputs(trials_by_target, name) for name in baselines},
    }


def _summarize_drafts(request_stats: Iterable[Stats]) -> dict[str, Any]:
    """Return the counts and the acceptance rate of the requests' draft tokens, by depth and by proposer."""
    by_depth = defaultdict[int, DraftCounts](DraftCounts)
    by_proposer = defaultdict[str, DraftCounts](DraftCounts)
    for stats in request_stats:
        for depth_index, counts in enumerate(stats.drafts_by_depth):
            by_depth[depth_index].add(counts)
        for proposer, counts in stats.drafts_by_proposer.items():
            by_proposer[proposer].add(counts)
    return {
        "drafts_by_depth": [_summarize_counts(counts) for counts in by_depth.values()],
        "drafts_by_proposer": {proposer: _summarize_counts(by_proposer[proposer]) for proposer in sorted(by_proposer)},
    }


def _summarize_counts(counts: DraftCounts) -> dict[str, Any]:
    return msgspec.structs.asdict(counts) | {"acceptance_rate": compute_ratio(counts.accepted, counts.attempts)}


def _count_identical_outputs(trials_by_target: TrialsByTarget, baseline: str) -> int:
    """Return how many outputs of `baseline` equal the speculative ones. An external server is compared by text."""
    pairs = zip(trials_by_target[SPECULATIVE], trials_by_target[baseline], strict=True)
    if baseline == EXTERNAL:
        return sum(trial.request.text.strip() == other.request.text.strip() for trial, other in pairs)
    return sum(trial.request.token_ids == other.request.token_ids for trial, other in pairs)


def compute_throughput(trials: Sequence[BenchmarkTrial], aggregate_clients: bool) -> float | None:
    """Return the decode tokens per second: of all concurrent clients with `aggregate_clients`, else of one."""
    if aggregate_clients:
        seconds = 0.0
        for _, group in groupby(trials, lambda trial: trial.group_index):
            requests = [trial.request for trial in group]
            start_time = min(request.first_token_time for request in requests)
            seconds += max(request.last_token_time for request in requests) - start_time
    else:
        seconds = sum(trial.request.decode_seconds for trial in trials)
    return compute_ratio(sum(trial.request.num_decode_tokens for trial in trials), seconds)


def _summarize_latencies(trials: Sequence[BenchmarkTrial]) -> dict[str, Any]:
    requests = [trial.request for trial in trials]
    return {
        "request": _compute_percentiles(trial.first_token_seconds + trial.request.decode_seconds for trial in trials),
        "prompt_processing": _compute_percentiles(trial.first_token_seconds for trial in trials),
        "token_generation": _compute_percentiles(
            request.decode_seconds / request.num_decode_tokens for request in requests if request.num_decode_tokens
        ),
        "verification": _compute_percentiles(seconds for request in requests for seconds in request.pass_seconds),
    }


def _compute_percentiles(values: Iterable[float]) -> dict[str, float] | None:
    """Return the nearest-rank PERCENTILES of `values`, so that each is a measured value, or None if there are none."""
    sorted_values = sorted(values)
    if not sorted_values:
        return None
    return {f"p{percent}": sorted_values[math.ceil(percent / 100 * len(sorted_values)) - 1] for percent in PERCENTILES}


def compute_ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None
