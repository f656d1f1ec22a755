"""A result, the status report and Prometheus show the same counts."""

from prometheus_client.parser import text_string_to_metric_families

from specd.api.results import DraftCounts, Result, Stats
from specd.daemon.metrics.draft_counter import MAX_PROPOSER_COUNT, DraftCounter
from specd.daemon.metrics.stats import EngineStats, Histogram
from specd.ipc.messages import (
    ACCEPTED,
    NOT_VERIFIED,
    REJECTED,
    DraftOutcome,
    ForwardPassTiming,
    SequenceOutput,
    StepOutput,
)
from tests.support.serving import send_http_request

OUTCOMES = (
    DraftOutcome(1, "model", REJECTED),
    DraftOutcome(1, "lookup", ACCEPTED),
    DraftOutcome(1, "model", REJECTED),
    DraftOutcome(2, "model", NOT_VERIFIED),
    *(DraftOutcome(depth, "model", ACCEPTED) for depth in (2, 3, 4)),
)
OUTPUT = SequenceOutput(0, (1, 2, 3, 4, 5), 7, 4, has_correction=False, finish_reason=None, draft_outcomes=OUTCOMES)


def create_result():
    return Result("model", "", [], None, 1, None, Stats())


def test_tokens_after_stop_string_are_not_counted():
    stats = EngineStats("model")
    result = create_result()
    step = StepOutput((OUTPUT,), 0.0, 0.0, 1.0, ForwardPassTiming(0.0, 1.0, 7), (), 1, 0, False)

    stats.record_output(result, OUTPUT, num_output_tokens=2)
    stats.record_step(step, has_more_work=False)

    status = stats.get_status()
    assert (status["totals"]["tokens"], status["totals"]["accepted"], status["tokens_per_second"]) == (2, 2, 2.0)
    assert (result.stats.drafted, result.stats.accepted) == (7, 2)
    assert [counts.accepted for counts in result.stats.drafts_by_depth] == [1, 1, 0, 0]


def test_sibling_draft_tokens_are_one_attempt():
    stats = EngineStats("model")
    result = create_result()

    stats.record_output(create_result(), OUTPUT, num_output_tokens=5)
    stats.record_output(result, OUTPUT, num_output_tokens=5)

    assert result.stats.drafts_by_depth == [DraftCounts(drafted, attempts=1, accepted=1) for drafted in (3, 2, 1, 1)]
    assert result.stats.drafts_by_proposer == {"model": DraftCounts(6, 4, 3), "lookup": DraftCounts(1, 1, 1)}
    assert stats.by_model_name["model"].draft_counter.by_proposer["model"] == DraftCounts(12, 8, 6)


def test_number_of_proposer_names_is_bounded():
    counter = DraftCounter()
    request_stats = Stats()

    counter.record_outcomes(request_stats, [DraftOutcome(1, str(index), REJECTED) for index in range(100)], 1)

    assert counter.by_proposer == request_stats.drafts_by_proposer
    assert counter.by_proposer["other"].drafted == 100 - MAX_PROPOSER_COUNT


def test_totals_include_every_model_name():
    stats = EngineStats("first")
    for model_name in ("first", "second", "first"):
        stats.select_model(model_name)
        stats.record_output(create_result(), OUTPUT, num_output_tokens=5)

    assert {name: model.num_output_tokens for name, model in stats.by_model_name.items()} == {"first": 10, "second": 5}
    assert stats.get_status()["totals"]["tokens"] == 15


def test_histogram_bucket_includes_its_upper_bound():
    histogram = Histogram([1, 2])
    for value in (0, 1, 2, 3):
        histogram.observe(value)
    assert (histogram.counts, histogram.sum) == ([2, 1, 1], 6)


def test_prometheus_counters_equal_status_totals(daemon):
    daemon.client.generate("the fox", max_tokens=20)

    _, exposition = send_http_request(f"{daemon.url}/metrics")
    samples = [sample for family in text_string_to_metric_families(exposition) for sample in family.samples]
    totals = daemon.client.status()["totals"]
    for sample_name, total_name in {
        "vllm:generation_tokens_total": "tokens",
        "vllm:spec_decode_num_draft_tokens_total": "drafted",
        "specd:proposer_draft_tokens_total": "drafted",
        "vllm:spec_decode_num_accepted_tokens_per_pos_total": "accepted",
        "specd:proposer_accepted_tokens_total": "accepted",
        "vllm:request_success_total": "requests",
        "vllm:e2e_request_latency_seconds_count": "completed",
    }.items():
        assert sum(sample.value for sample in samples if sample.name == sample_name) == totals[total_name] > 0
