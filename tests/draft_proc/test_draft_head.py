"""A draft head's trees, the hidden states that it receives and reuses, and its decisions on when to run."""

import dataclasses
import shutil

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch.nn.utils.rnn import pad_sequence

from specd.backends.protocol import CheckpointReference
from specd.draft_proc.proposers import registry, state_cache
from specd.draft_proc.proposers.draft_head import create_head_proposer
from specd.draft_proc.proposers.head_sequence import HeadSequence
from specd.ipc.messages import DraftRequest
from specd.target_proc.scheduler import Scheduler
from specd.worker import hidden_states
from tests.draft_proc.helpers import make_linear_budget, record_forward_passes
from tests.support.draft_link import (
    DRAFT_STEP_SECONDS,
    FAST_TARGET_BUDGET,
    SLOW_TARGET_BUDGET,
    connect_draft_client,
    make_draft_handler,
)
from tests.support.models import MAX_CONTEXT, edit_tensors, make_random_tokens
from tests.support.scheduling import SAMPLING_PARAMS, get_token_ids, make_request, run_requests, run_step
from tests.support.trained_heads import HEAD_CLASSES, OUTPUT_LENGTH

ONE_KIND_OF_EACH_TYPE = ["eagle3", "dflash"]
LONG_PROMPT = tuple(make_random_tokens(300))


@pytest.fixture
def load_backends(backend_factory):
    """A function that returns the backends of the target and of a TrainedHead, or of a changed copy in `directory`."""

    def load_pair(head, directory=None, **fields):
        fields = {"slot_count": 4, "thread_count": 1} | fields
        is_mtp = head.directory == head.target_directory
        target_directory = directory if directory and is_mtp else head.target_directory
        reference = CheckpointReference(target_directory.name, str(target_directory))
        head_backend = backend_factory(directory or head.directory, head_target=reference, **fields)
        return backend_factory(
            target_directory, tapped_layers=head_backend.config.tapped_layers, **fields
        ), head_backend

    return load_pair


def run_with_head(target, handler, *requests, draft_budget=SLOW_TARGET_BUDGET):
    """Return the outputs of each of `requests`, after comparing them with plain decoding."""
    with connect_draft_client(handler, draft_budget) as propose:
        outputs_by_request = run_requests(target, *requests, propose=propose, taps_states=True)
    expected_outputs = run_requests(target, *requests)
    assert list(map(get_token_ids, outputs_by_request)) == list(map(get_token_ids, expected_outputs))
    return outputs_by_request


def count_state_rows(spans):
    return sum(len(span.hidden_states) for span in spans if span.hidden_states is not None)


def record_verify_results(handler):
    """Return a handler that calls `handler`, and a list to which it appends each VerifyResult."""
    verify_results = []

    def handle_message(message):
        if isinstance(message, DraftRequest):
            verify_results.extend(message.verify_results)
        return handler(message)

    return handle_message, verify_results


@pytest.mark.parametrize("kind", HEAD_CLASSES)
def test_each_expanded_node_has_the_logits_of_the_reference(kind, get_trained_head, load_backends, monkeypatch):
    """This covers the branches of concurrent trees, lookup's nodes, and the steps after a rejection."""
    head = get_trained_head(kind)
    target, head_backend = load_backends(head)
    predictions = []
    predict_top_tokens = HeadSequence.predict_top_tokens

    def record_prediction(sequence, logits_output, row, node):
        is_from_lookup = bool(node.node_proposer_prob)
        logits = logits_output.get_logits(row).copy()
        predictions.append((list(sequence.tree.token_ids), node.draft_token_ids, logits, is_from_lookup))
        return predict_top_tokens(sequence, logits_output, row, node)

    monkeypatch.setattr(HeadSequence, "predict_top_tokens", record_prediction)
    greedy_request = make_request(max_tokens=20, prompt_token_ids=tuple(head.prompts[0]))
    reference_ids = tuple(get_token_ids(*run_requests(target, replace(greedy_request, max_tokens=10))))
    requests = [
        replace(greedy_request, reference_token_ids=(reference_ids,)),
        make_request(SAMPLING_PARAMS[1], 12, prompt_token_ids=tuple(head.prompts[1]), sequence_id=1),
    ]
    run_with_head(target, make_draft_handler(None, 2, head_backend=head_backend), *requests)

    shallow_predictions = [prediction for prediction in predictions if len(prediction[1]) < 3]
    shallow_predictions = [
        prediction for index, prediction in enumerate(shallow_predictions) if prediction[-1] or index % 5 == 0
    ]
    committed_ids, draft_ids, logits, lookup_flags = zip(*shallow_predictions, strict=True)
    rows = [torch.tensor(committed + draft) for committed, draft in zip(committed_ids, draft_ids, strict=True)]
    token_ids = pad_sequence(rows, batch_first=True)
    reference_logits = head.model.compute_logits(head.model.compute_target_states(token_ids), token_ids)
    roots = [len(committed) - 1 for committed in committed_ids]
    depths = list(map(len, draft_ids))
    expected_logits = reference_logits[range(len(rows)), roots, depths]
    np.testing.assert_allclose(torch.tensor(np.array(logits)).softmax(-1), expected_logits.softmax(-1), atol=0.02)
    assert set(depths) == {0, 1, 2}
    assert any(is_from_lookup for is_from_lookup, depth in zip(lookup_flags, depths, strict=True) if depth)


@pytest.mark.parametrize("kind", HEAD_CLASSES)
def test_nan_weights_do_not_change_output(kind, get_trained_head, load_backends, tmp_path, monkeypatch):
    head = get_trained_head(kind)
    directory = shutil.copytree(head.directory, tmp_path / "head")
    edit_tensors(directory, lambda tensors: [tensors[name].fill_(torch.nan) for name in head.model.weights])
    target, head_backend = load_backends(head, directory)
    head_passes = record_forward_passes(monkeypatch, head_backend)
    requests = [make_request(params, 20, sequence_id=index) for index, params in enumerate(SAMPLING_PARAMS)]
    run_with_head(target, make_draft_handler(None, head_backend=head_backend), *requests)
    assert head_passes


@pytest.mark.parametrize("kind", ONE_KIND_OF_EACH_TYPE)
def test_random_head_runs_few_steps_and_context_rows(kind, get_trained_head, load_backends, tmp_path, monkeypatch):
    head = get_trained_head(kind)
    target, head_backend = load_backends(head, HEAD_CLASSES[kind](head.target_directory).save(tmp_path / "head"))
    responses = []
    head_passes = record_forward_passes(monkeypatch, head_backend, lambda spans: (len(responses), spans))
    handler = make_draft_handler(None, on_response=responses.append, head_backend=head_backend)
    request = make_request(replace(SAMPLING_PARAMS[1], top_k=0, temperature=0.2), max_tokens=250)
    run_with_head(target, handler, request, draft_budget=make_linear_budget(0.01, 2, 0.005))
    later_spans = [spans for request_index, spans in head_passes if request_index >= 100]
    assert 0 < len(later_spans) < 0.1 * (len(responses) - 100)
    assert sum(map(count_state_rows, later_spans)) < 0.3 * (len(responses) - 100)


def test_block_head_runs_if_its_step_takes_longer_than_one_token_saves(get_trained_head, load_backends, monkeypatch):
    monkeypatch.setattr(registry, "PROPOSER_FACTORIES", [create_head_proposer])
    head = get_trained_head("dspark")
    target, head_backend = load_backends(head)
    responses = []
    handler = make_draft_handler(None, on_response=responses.append, head_backend=head_backend)
    request = make_request(max_tokens=OUTPUT_LENGTH, prompt_token_ids=tuple(head.prompts[0]))
    run_with_head(target, handler, request, draft_budget=make_linear_budget(0.005, 8, 0.6 * DRAFT_STEP_SECONDS))
    assert sum(bool(response.proposals[0].draft_token_ids) for response in responses) > 0.7 * len(responses)


def test_blocks_beyond_max_logits_rows_run_in_the_next_pass(get_trained_head, load_backends, monkeypatch):
    monkeypatch.setattr(registry, "PROPOSER_FACTORIES", [create_head_proposer])
    head = get_trained_head("dflash")
    target, head_backend = load_backends(head)
    block_row_count = head_backend.config.block.draft_token_count
    head_backend.limits = dataclasses.replace(head_backend.limits, max_logits_rows=2 * block_row_count)
    row_counts = record_forward_passes(monkeypatch, head_backend, lambda spans: sum(span.num_logits for span in spans))
    requests = [
        make_request(max_tokens=3, prompt_token_ids=tuple(prompt), sequence_id=index)
        for index, prompt in enumerate(head.prompts[:3])
    ]
    run_with_head(target, make_draft_handler(None, head_backend=head_backend), *requests)
    assert row_counts == [2 * block_row_count, block_row_count]


@pytest.mark.parametrize("kind", ONE_KIND_OF_EACH_TYPE)
def test_rows_are_reused_only_under_the_same_cache_salt(kind, get_trained_head, load_backends, monkeypatch):
    target, head_backend = load_backends(get_trained_head(kind))
    row_counts = record_forward_passes(monkeypatch, head_backend, count_state_rows)
    with connect_draft_client(make_draft_handler(None, head_backend=head_backend), SLOW_TARGET_BUDGET) as propose:
        for sequence_id, (cache_salt, is_reused) in enumerate([(1, False), (1, True), (2, False)]):
            row_counts.clear()
            request = make_request(max_tokens=3, prompt_token_ids=LONG_PROMPT, sequence_id=sequence_id)
            run_requests(target, replace(request, cache_salt=cache_salt), propose=propose, taps_states=True)
            assert row_counts
            assert (sum(row_counts) < len(LONG_PROMPT)) == is_reused


@pytest.mark.parametrize("kind", ONE_KIND_OF_EACH_TYPE)
@pytest.mark.parametrize("max_cache_bytes", [state_cache.STATE_CACHE_BYTES, 10_000])
def test_prefix_cache_hit_uses_the_states_of_an_earlier_sequence(
    kind, max_cache_bytes, get_trained_head, load_backends, monkeypatch
):
    """The first output is too short for the head to run. The target computes the prompt only for that one."""
    monkeypatch.setattr(state_cache, "STATE_CACHE_BYTES", max_cache_bytes)
    target, head_backend = load_backends(get_trained_head(kind))
    handler, verify_results = record_verify_results(make_draft_handler(None, head_backend=head_backend))
    head_passes = record_forward_passes(monkeypatch, head_backend, lambda spans: (spans[0], verify_results[-1]))
    scheduler = Scheduler(target, max_draft_tokens=1)
    with connect_draft_client(handler, make_linear_budget(0.01, 1, 0.002)) as propose:
        for sequence_id, max_tokens in enumerate([3, 100]):
            assert not head_passes
            scheduler.add_request(
                make_request(max_tokens=max_tokens, prompt_token_ids=LONG_PROMPT, sequence_id=sequence_id)
            )
            while scheduler.sequences:
                run_step(scheduler, target, propose, taps_states=True)
    first_span, result = next((span, result) for span, result in head_passes if span.num_logits)
    root_position = result.position + len(result.token_ids) - 1
    context_length = first_span.start + len(first_span.hidden_states)
    state_bytes = 2 * head_backend.config.projection.input_size
    assert context_length == min(root_position, max_cache_bytes // state_bytes)


@pytest.mark.parametrize("kind", ONE_KIND_OF_EACH_TYPE)
def test_output_may_fill_the_context(kind, get_trained_head, load_backends):
    head = get_trained_head(kind)
    target, head_backend = load_backends(head, max_context=32)
    request = make_request(max_tokens=32 - len(head.prompts[0]), prompt_token_ids=tuple(head.prompts[0]))
    run_with_head(target, make_draft_handler(None, 2, head_backend=head_backend), request)


@pytest.mark.parametrize("kind", ONE_KIND_OF_EACH_TYPE)
def test_drafting_ahead_computes_skipped_rows(kind, get_trained_head, load_backends, monkeypatch):
    target, head_backend = load_backends(get_trained_head(kind))
    head_passes = record_forward_passes(monkeypatch, head_backend)
    request = make_request(max_tokens=4, prompt_token_ids=LONG_PROMPT)
    handler = make_draft_handler(None, 3, head_backend=head_backend)
    run_with_head(target, handler, request, draft_budget=FAST_TARGET_BUDGET)
    assert not any(span.num_logits for spans in head_passes for span in spans)
    assert sum(map(count_state_rows, head_passes)) >= len(LONG_PROMPT) - 1


def test_each_committed_state_is_sent_once_and_only_with_speculation(get_trained_head, load_backends):
    head = get_trained_head("eagle3")
    target, head_backend = load_backends(head)
    handler, verify_results = record_verify_results(make_draft_handler(None, head_backend=head_backend))
    request = make_request(max_tokens=OUTPUT_LENGTH, prompt_token_ids=tuple(head.prompts[0]))
    plain_request = replace(make_request(sequence_id=1), speculation=False)
    _, outputs = run_with_head(target, handler, plain_request, request)
    positions, states = zip(*(pair for result in verify_results for pair in result.hidden_states), strict=True)
    assert positions == tuple(range(verify_results[-1].position + len(verify_results[-1].token_ids) - 1))
    token_ids = torch.tensor([head.prompts[0] + get_token_ids(outputs)])
    expected_states = head.model.compute_target_states(token_ids)[0, : len(states)]
    np.testing.assert_allclose(hidden_states.decode_states(states), expected_states, rtol=0.01, atol=0.01)


def test_unsent_states_are_bounded_without_a_draft_process(get_trained_head, load_backends):
    target, _ = load_backends(get_trained_head("eagle3"), max_context=2 * MAX_CONTEXT)
    scheduler = Scheduler(target, max_draft_tokens=None)
    request = make_request(prompt_token_ids=tuple(make_random_tokens(700)))
    scheduler.add_request(request)
    scheduler.add_request(replace(make_request(sequence_id=1, max_tokens=200), speculation=False))
    sequence, plain_sequence = scheduler.sequences
    while sequence.num_output_tokens < 20:
        run_step(scheduler, target, taps_states=True)
    positions = [position for position, _ in sequence.unsent_states.drain_states()]
    assert positions == [*range(hidden_states.FIRST_STATE_COUNT), *range(719 - hidden_states.LAST_STATE_COUNT, 719)]
    assert not plain_sequence.unsent_states.drain_states()


def test_state_beyond_the_range_of_float16_stays_finite():
    state = np.array([3e5, -1e-7, 1.0], np.float32)
    np.testing.assert_allclose(hidden_states.decode_states([hidden_states.encode_state(state)]), [state], rtol=0.004)
