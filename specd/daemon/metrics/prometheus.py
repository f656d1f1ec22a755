"""Exports the engine's statistics to Prometheus. Names and labels are vLLM's, so that its dashboards work."""

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import INF, floatToGoString

from specd.daemon.engine.engine import Engine
from specd.daemon.metrics.stats import Histogram
from specd.daemon.status import get_kv_cache_status
from specd.daemon.supervision.worker_monitor import WORKER_READY

LABEL_NAMES = ["model_name", "engine"]
ENGINE_INDEX = "0"

# Each maps the name of a metric to its attribute of ModelStats and its help text.
COUNTERS = {
    "prompt_tokens": ("num_prompt_tokens", "Prompt tokens of the requests that produced a first token."),
    "generation_tokens": ("num_output_tokens", "Output tokens."),
    "prefix_cache_queries": ("num_prompt_tokens", "Prompt tokens looked up in the prefix cache."),
    "prefix_cache_hits": ("num_cached_tokens", "Prompt tokens found in the prefix cache."),
    "spec_decode_num_drafts": ("num_drafts", "Drafts verified: at most one for each request in each step."),
    "spec_decode_num_draft_tokens": ("num_draft_tokens", "Draft tokens verified."),
    "spec_decode_num_accepted_tokens": ("num_accepted_tokens", "Draft tokens accepted."),
}
HISTOGRAMS = {
    "request_queue_time_seconds": ("queue_seconds", "Time from arrival until the request is sent to the target."),
    "time_to_first_token_seconds": ("first_token_seconds", "Time from arrival to the first token."),
    "request_prefill_time_seconds": ("prefill_seconds", "Time from leaving the queue to the first token."),
    "inter_token_latency_seconds": ("inter_token_seconds", "Time between two decode steps of a request."),
    "request_decode_time_seconds": ("decode_seconds", "Time from the first token to the last."),
    "request_time_per_output_token_seconds": ("seconds_per_output_token", "Decode time per token after the first."),
    "e2e_request_latency_seconds": ("end_to_end_seconds", "Time from arrival to the last token."),
    "request_prompt_tokens": ("prompt_lengths", "Prompt length of a completed request."),
    "request_generation_tokens": ("output_lengths", "Output length of a completed request."),
}
# For each metric: its further label, its attribute of DraftCounts, and its help text.
DRAFT_COUNTERS = {
    "vllm:spec_decode_num_accepted_tokens_per_pos": ("position", "accepted", "Draft tokens accepted, by depth."),
    "specd:draft_attempts_per_pos": ("position", "attempts", "Output tokens compared with draft tokens, by depth."),
    "specd:proposer_draft_tokens": ("proposer", "drafted", "A proposer's draft tokens in forward passes."),
    "specd:proposer_attempts": ("proposer", "attempts", "Output tokens compared with a proposer's draft tokens."),
    "specd:proposer_accepted_tokens": ("proposer", "accepted", "A proposer's accepted draft tokens."),
}


class PrometheusExporter:
    """A collector that reads `engine` at each scrape, and counts nothing itself."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stats_by_model_name = engine.stats.by_model_name
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def render_metrics(self) -> bytes:
        """Return all metrics in the text exposition format."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_counters()
        yield from self._collect_histograms()
        yield self._collect_finished_counts()
        yield from self._collect_draft_counts()
        yield from self._collect_gauges()
        yield from self._collect_worker_metrics()

    def _collect_counters(self) -> Iterator[Metric]:
        for name, (attribute, help_text) in COUNTERS.items():
            family = CounterMetricFamily(f"vllm:{name}", help_text, labels=LABEL_NAMES)
            for model_name, stats in self._stats_by_model_name.items():
                family.add_metric([model_name, ENGINE_INDEX], getattr(stats, attribute), stats.created_timestamp)
            yield family

    def _collect_histograms(self) -> Iterator[Metric]:
        for name, (attribute, help_text) in HISTOGRAMS.items():
            family = HistogramMetricFamily(f"vllm:{name}", help_text, labels=LABEL_NAMES)
            for model_name, stats in self._stats_by_model_name.items():
                histogram = getattr(stats, attribute)
                label_values = [model_name, ENGINE_INDEX]
                family.add_metric(label_values, _get_cumulative_buckets(histogram), histogram.sum)
                labels = dict(zip(LABEL_NAMES, label_values, strict=True))
                family.add_sample(f"{family.name}_created", labels, stats.created_timestamp)
            yield family

    def _collect_finished_counts(self) -> Metric:
        family = CounterMetricFamily(
            "vllm:request_success", "Requests ended, by finish reason.", labels=[*LABEL_NAMES, "finished_reason"]
        )
        for model_name, stats in self._stats_by_model_name.items():
            for reason, count in stats.finished_counts.items():
                family.add_metric([model_name, ENGINE_INDEX, reason], count, stats.created_timestamp)
        return family

    def _collect_draft_counts(self) -> Iterator[Metric]:
        for name, (label_name, attribute, help_text) in DRAFT_COUNTERS.items():
            family = CounterMetricFamily(name, help_text, labels=[*LABEL_NAMES, label_name])
            for model_name, stats in self._stats_by_model_name.items():
                counter = stats.draft_counter
                labelled_counts = (
                    enumerate(counter.by_depth) if label_name == "position" else counter.by_proposer.items()
                )
                for label, counts in labelled_counts:
                    label_values = [model_name, ENGINE_INDEX, str(label)]
                    family.add_metric(label_values, getattr(counts, attribute), stats.created_timestamp)
            yield family

    def _collect_gauges(self) -> Iterator[Metric]:
        queue = self._engine.queue
        kv_cache = get_kv_cache_status(self._engine)
        kv_cache_usage = kv_cache["used_tokens"] / kv_cache["capacity_tokens"]
        for name, help_text, value in (
            ("num_requests_running", "Requests running in the target process.", len(queue.running)),
            ("num_requests_waiting", "Requests waiting in the queue.", len(queue.waiting)),
            ("kv_cache_usage_perc", "Fraction of the KV cache used by running requests, from 0 to 1.", kv_cache_usage),
        ):
            family = GaugeMetricFamily(f"vllm:{name}", help_text, labels=LABEL_NAMES)
            family.add_metric([self._engine.model_name, ENGINE_INDEX], value)
            yield family

    def _collect_worker_metrics(self) -> Iterator[Metric]:
        label_names = [*LABEL_NAMES, "worker"]
        restarts = CounterMetricFamily("specd:worker_restarts", "Restarts of a worker process.", labels=label_names)
        ready = GaugeMetricFamily("specd:worker_ready", "1 while a worker is ready, otherwise 0.", labels=label_names)
        for role, worker in self._engine.session.supervisor.get_status().items():
            if worker["cores"] is not None:
                label_values = [self._engine.model_name, ENGINE_INDEX, role]
                restarts.add_metric(label_values, worker["restarts"])
                ready.add_metric(label_values, worker["state"] == WORKER_READY)
        yield restarts
        yield ready


def _get_cumulative_buckets(histogram: Histogram) -> list[tuple[str, int]]:
    """Return each bucket's `le` label with the number of values up to that bound."""
    bound_labels = map(floatToGoString, [*histogram.upper_bounds, INF])
    return list(zip(bound_labels, accumulate(histogram.counts), strict=True))
