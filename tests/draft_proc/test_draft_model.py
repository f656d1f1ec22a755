"""The draft model's proposals, its KV cache, and its decisions on when to run."""

import pytest
import torch
from msgspec.structs import replace

from specd.backends.protocol import Span, Vocabulary
from specd.draft_proc.proposers.draft_sequence import DraftSequence
from specd.draft_proc.proposers.step_latency import StepLatencyModel
from tests.draft_proc.helpers import make_linear_budget, record_forward_passes
from tests.support.draft_link import FAST_TARGET_BUDGET, SLOW_TARGET_BUDGET, connect_draft_client, make_draft_handler
from tests.support.models import VOCAB_SIZE, edit_tensors, make_model, make_random_tokens
from tests.support.pipelining import PipelinedAdapter
from tests.support.scheduling import SAMPLING_PARAMS, get_token_ids, make_request, run_requests

pytestmark = pytest.mark.usefixtures("only_draft_model")


def test_latency_estimate_recovers_from_stall_without_further_steps():
    latency_model = StepLatencyModel(0.005, 9)
    for _ in range(10):
        latency_model.record_step(9, 0.2)
    assert 0.01 < latency_model.estimate_step_seconds(9) < 0.02
    for _ in range(60):
        latency_model.apply_idle_discount()
    assert latency_model.estimate_step_seconds(9) < 0.005


@pytest.mark.parametrize("ahead_step_count", [0, 5])
@pytest.mark.parametrize("supports_trees", [False, True])
def test_draft_identical_to_target_is_accepted_in_every_step(
    tiny_model, backend_factory, supports_trees, ahead_step_count
):
    target = backend_factory(tiny_model, slot_count=2)
    handler = make_draft_handler(backend_factory(tiny_model, slot_count=2), ahead_step_count)
    requests = [
        make_request(SAMPLING_PARAMS[0]),
        make_request(SAMPLING_PARAMS[1], max_tokens=30, sequence_id=1),
        make_request(SAMPLING_PARAMS[1], prompt_token_ids=tuple(make_random_tokens(400)), sequence_id=2),
    ]
    with connect_draft_client(handler, SLOW_TARGET_BUDGET, supports_trees) as propose:
        outputs_by_request = run_requests(target, *requests, propose=propose)
    for request, outputs in zip(requests, outputs_by_request, strict=True):
        assert get_token_ids(outputs) == get_token_ids(*run_requests(target, request))
        assert all(output.num_accepted_tokens for output in outputs[1:-1])


@pytest.mark.parametrize("supports_trees", [False, True])
def test_pipelined_draft_is_accepted_in_every_step_and_leaves_no_pass_pending(
    tiny_model, backend_factory, supports_trees
):
    """The first request has penalties, so no pass refers to the previous one until it has finished."""
    target = backend_factory(tiny_model, slot_count=3)
    draft = PipelinedAdapter(backend_factory(tiny_model, slot_count=3))
    states = []
    handler = make_draft_handler(draft, 0, lambda _: states.append((len(draft.pending_passes), draft.reference_count)))
    requests = [
        make_request(SAMPLING_PARAMS[2], max_tokens=12),
        make_request(sequence_id=1),
        make_request(prompt_token_ids=tuple(make_random_tokens(400)), sequence_id=2),
    ]
    with connect_draft_client(handler, SLOW_TARGET_BUDGET, supports_trees) as propose:
        outputs_by_request = run_requests(target, *requests, propose=propose)
    for request, outputs in zip(requests, outputs_by_request, strict=True):
        assert get_token_ids(outputs) == get_token_ids(*run_requests(target, request))
        assert all(output.num_accepted_tokens for output in outputs[1:-1])
    pending_counts, reference_counts = zip(*states, strict=True)
    assert not any(pending_counts)
    assert reference_counts[0] == 0 < reference_counts[-1]


@pytest.mark.parametrize("is_pipelined", [False, True])
@pytest.mark.parametrize("ahead_step_count", [0, 8])
def test_kv_cache_stays_correct_after_rejected_branches(
    tiny_model, model_copy, backend_factory, monkeypatch, ahead_step_count, is_pipelined
):
    """The draft is the target plus noise. Each node must get the same top tokens as from a prefill of its sequence."""
    torch.manual_seed(0)
    edit_tensors(model_copy, lambda tensors: tensors["lm_head.weight"].add_(0.06 * torch.randn(VOCAB_SIZE, 72)))
    reference_backend = backend_factory(model_copy)
    predict_top_tokens = DraftSequence.predict_top_tokens
    comparisons = []

    def predict_and_compare(sequence, logits_output, row, node):
        top_tokens = predict_top_tokens(sequence, logits_output, row, node)
        span = Span(0, 0, sequence.tree.token_ids + node.draft_token_ids)
        comparisons.append(top_tokens == reference_backend.forward([span]).get_top_tokens(0))
        return top_tokens

    monkeypatch.setattr(DraftSequence, "predict_top_tokens", predict_and_compare)
    responses = []
    draft = PipelinedAdapter(backend_factory(model_copy)) if is_pipelined else backend_factory(model_copy)
    handler = make_draft_handler(draft, ahead_step_count, responses.append)
    with connect_draft_client(handler, make_linear_budget(0.05, 8, 0.01, pass_seconds=1000)) as propose:
        (outputs,) = run_requests(backend_factory(tiny_model), make_request(max_tokens=100), propose=propose)

    assert len(comparisons) > 100
    assert all(comparisons)
    assert not is_pipelined or draft.reference_count > 20
    assert any(output.has_correction for output in outputs)
    assert sum(output.num_accepted_tokens for output in outputs) > 30
    proposals = [proposal for response in responses for proposal in response.proposals]
    assert any(len(set(proposal.parent_indices)) < len(proposal.parent_indices) for proposal in proposals)
    assert any(response.drafted_ahead_count for response in responses) == bool(ahead_step_count)


def test_inaccurate_draft_model_is_disabled_and_retried_occasionally(
    tiny_model, unrelated_model, backend_factory, monkeypatch
):
    """The vocabularies are disjoint. Otherwise the shared sampling noise gives a recall near the break-even of 3%."""
    draft = backend_factory(unrelated_model, vocabulary=Vocabulary(8))
    target = backend_factory(tiny_model, vocabulary=Vocabulary(VOCAB_SIZE, masked_token_ids=tuple(range(8))))
    responses = []
    request_indices = record_forward_passes(monkeypatch, draft, lambda spans: len(responses))
    handler = make_draft_handler(draft, on_response=responses.append)
    request = make_request(replace(SAMPLING_PARAMS[1], top_k=0, temperature=0.3), max_tokens=490)
    with connect_draft_client(handler, make_linear_budget(0.01, 2, 0.02)) as propose:
        run_requests(target, request, propose=propose)
    assert 0 < sum(index > 200 for index in request_indices) < 0.15 * (len(responses) - 200)


@pytest.mark.parametrize("sampling_params", SAMPLING_PARAMS[1:])
def test_edited_reference_is_followed_and_mostly_replaces_draft_model(
    tiny_model, backend_factory, monkeypatch, sampling_params
):
    target = backend_factory(tiny_model)
    draft = backend_factory(tiny_model)
    draft_passes = record_forward_passes(monkeypatch, draft)
    expected = get_token_ids(*run_requests(target, make_request(sampling_params, 300)))
    edited = (*expected[:80], 1, *expected[81:150], 1, 2, 3, *expected[150:220], *expected[226:])
    request = make_request(sampling_params, 300, reference_token_ids=((9, 9), edited))
    for backend in (None, draft):
        with connect_draft_client(make_draft_handler(backend), make_linear_budget(0.02, 8, 0.003)) as propose:
            (outputs,) = run_requests(target, request, propose=propose)
        assert get_token_ids(outputs) == expected
        assert len(outputs) < 300 / 9 + 14
    assert 0 < len(draft_passes) < len(outputs) / 2


@pytest.mark.parametrize("draft_fields", [{"max_context": 24}, {"max_context": 8}, {"vocabulary": Vocabulary(200)}])
def test_smaller_draft_context_or_vocabulary_does_not_change_output(tiny_model, backend_factory, draft_fields):
    target = backend_factory(tiny_model)
    handler = make_draft_handler(backend_factory(tiny_model, **draft_fields))
    with connect_draft_client(handler, SLOW_TARGET_BUDGET) as propose:
        (outputs,) = run_requests(target, make_request(), propose=propose)
    assert get_token_ids(outputs) == get_token_ids(*run_requests(target, make_request()))


def test_long_prompt_is_truncated_to_its_ends(tmp_path, backend_factory, monkeypatch):
    """The sliding window excludes the removed tokens anyway, so the draft tokens are still accepted."""
    directory = make_model(tmp_path, "mistral", torch.float32, sliding_window=20, max_position_embeddings=2048)
    target = backend_factory(directory, max_context=2048)
    draft = backend_factory(directory, max_context=2048)
    span_starts = record_forward_passes(monkeypatch, draft, lambda spans: spans[0].start)
    request = make_request(prompt_token_ids=tuple(make_random_tokens(1900)))
    with connect_draft_client(make_draft_handler(draft, truncates_prompt=True), SLOW_TARGET_BUDGET) as propose:
        (outputs,) = run_requests(target, request, propose=propose)
    assert get_token_ids(outputs) == get_token_ids(*run_requests(target, request))
    assert len(outputs) < 15
    assert 640 < max(span_starts) < 1000


def test_draft_model_does_not_run_if_cost_exceeds_gain(tiny_model, backend_factory, monkeypatch):
    draft = backend_factory(tiny_model)
    draft_passes = record_forward_passes(monkeypatch, draft)
    with connect_draft_client(make_draft_handler(draft), FAST_TARGET_BUDGET) as propose:
        (outputs,) = run_requests(backend_factory(tiny_model), make_request(), propose=propose)
    assert len(get_token_ids(outputs)) == 60
    assert not draft_passes


@pytest.mark.parametrize(("max_tokens", "is_prefilled"), [(5, False), (100, True)])
def test_long_prompt_is_prefilled_only_if_output_amortizes_cost(
    tiny_model, backend_factory, monkeypatch, max_tokens, is_prefilled
):
    draft = backend_factory(tiny_model)
    draft_passes = record_forward_passes(monkeypatch, draft)
    request = make_request(prompt_token_ids=tuple(make_random_tokens(400)), max_tokens=max_tokens)
    with connect_draft_client(make_draft_handler(draft), make_linear_budget(0.01, 2, 0.004)) as propose:
        run_requests(backend_factory(tiny_model), request, propose=propose)
    assert bool(draft_passes) == is_prefilled
