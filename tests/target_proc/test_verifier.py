"""For any draft, the output tokens and the finish reason are those of plain decoding."""

import pytest
import torch

from specd.backends.protocol import ROOT_INDEX
from specd.ipc.messages import ACCEPTED, NOT_VERIFIED, REJECTED, Proposal, SequenceAborted
from specd.target_proc.draft_selection import SelectedDraft
from specd.target_proc.verifier import compute_acceptance_mask, walk_draft_tree
from tests.support.models import VOCAB_SIZE, edit_tensors, make_random_tokens
from tests.support.scheduling import (
    PROMPT_TOKEN_IDS,
    SAMPLING_PARAMS,
    get_token_ids,
    make_oracle_proposer,
    make_request,
    run_requests,
)


@pytest.fixture
def backend(tiny_model, backend_factory):
    return backend_factory(tiny_model)


def decode_without_draft(backend, request):
    return get_token_ids(*run_requests(backend, request))


@pytest.mark.parametrize("sampling_params", SAMPLING_PARAMS)
def test_perfect_draft_is_fully_accepted_and_preserves_output(backend, sampling_params):
    request = make_request(sampling_params)
    expected = decode_without_draft(backend, request)
    (outputs,) = run_requests(backend, request, propose=make_oracle_proposer(expected))
    assert get_token_ids(outputs) == expected
    assert [output.num_accepted_tokens for output in outputs] == [0, 8, 8, 8, 8, 8, 8, 4]


@pytest.mark.parametrize("sampling_params", SAMPLING_PARAMS)
def test_correct_branch_of_tree_is_accepted(backend, sampling_params):
    request = make_request(sampling_params, max_tokens=90)
    expected = decode_without_draft(backend, request)

    def propose_tree(scheduler_output):
        (sequence,) = scheduler_output.sequences
        first_id, second_id = [*expected, 0][sequence.num_output_tokens :][:2]
        token_ids = ((first_id + 1) % VOCAB_SIZE, second_id, first_id, (second_id + 1) % VOCAB_SIZE, second_id)
        return {0: Proposal(0, token_ids, (ROOT_INDEX, 0, ROOT_INDEX, 2, 2), (0.5,) * 5)}

    (outputs,) = run_requests(backend, request, propose=propose_tree)
    assert get_token_ids(outputs) == expected
    assert {output.num_accepted_tokens for output in outputs[1:20]} == {2}


def test_accepted_draft_never_exceeds_max_tokens(backend):
    expected = decode_without_draft(backend, make_request())
    for max_tokens in range(1, 12):
        (outputs,) = run_requests(backend, make_request(max_tokens=max_tokens), propose=make_oracle_proposer(expected))
        assert get_token_ids(outputs) == expected[:max_tokens]
        assert outputs[-1].finish_reason == "length"


@pytest.mark.parametrize("max_tokens", [3, 5, 60])
def test_eos_within_accepted_draft_ends_output(backend, max_tokens):
    sampling_params = SAMPLING_PARAMS[1]
    expected = decode_without_draft(backend, make_request(sampling_params))
    request = make_request(sampling_params, max_tokens, eos_token_ids=(expected[4], expected[2]))
    (outputs,) = run_requests(backend, request, propose=make_oracle_proposer(expected))
    assert get_token_ids(outputs) == expected[:3]
    assert len(outputs) == 2
    assert outputs[-1].finish_reason == "stop"
    assert outputs[-1].num_accepted_tokens <= 2


def test_draft_is_truncated_at_end_of_context(backend, tiny_model, backend_factory):
    prompt_token_ids = tuple(make_random_tokens(60))
    expected = decode_without_draft(backend, make_request(prompt_token_ids=prompt_token_ids))
    request = make_request(prompt_token_ids=prompt_token_ids, max_tokens=4)
    short_backend = backend_factory(tiny_model, max_context=64)
    (outputs,) = run_requests(short_backend, request, propose=make_oracle_proposer(expected))
    assert get_token_ids(outputs) == expected[:4]
    assert outputs[-1].finish_reason == "length"


def test_batching_preserves_output_of_each_sequence(tiny_model, backend_factory):
    backend = backend_factory(tiny_model, slot_count=2)
    requests = [
        make_request(SAMPLING_PARAMS[0], 50, sequence_id=0),
        make_request(SAMPLING_PARAMS[1], 9, prompt_token_ids=tuple(make_random_tokens(450, seed=1)), sequence_id=1),
        make_request(SAMPLING_PARAMS[1], 30, prompt_token_ids=PROMPT_TOKEN_IDS[:1], sequence_id=2),
    ]
    expected = [decode_without_draft(backend, request) for request in requests]
    outputs_by_request = run_requests(backend, *requests, propose=make_oracle_proposer([], *expected[1:]))
    assert [get_token_ids(outputs) for outputs in outputs_by_request] == expected


def test_non_finite_logits_abort_only_their_sequence(backend, model_copy, backend_factory):
    edit_tensors(model_copy, lambda tensors: tensors["model.embed_tokens.weight"][0].fill_(torch.nan))
    nan_request = make_request(prompt_token_ids=(5, 0, 5) * 9)
    concurrent_request = make_request(max_tokens=5, sequence_id=1)
    later_request = make_request(max_tokens=5, sequence_id=2)

    nan_outputs, concurrent_outputs, later_outputs = run_requests(
        backend_factory(model_copy, slot_count=2), nan_request, concurrent_request, later_request
    )

    assert [type(output) for output in nan_outputs] == [SequenceAborted]
    expected = decode_without_draft(backend, concurrent_request)
    assert get_token_ids(concurrent_outputs) == get_token_ids(later_outputs) == expected


@pytest.mark.parametrize("weights", ["original", "int8"])
@pytest.mark.parametrize("matrix", ["self_attn.k_proj", "self_attn.v_proj", "mlp.up_proj", "lm_head"])
def test_single_nan_weight_aborts_sequence(model_copy, backend_factory, matrix, weights):
    name = matrix if matrix == "lm_head" else f"model.layers.0.{matrix}"
    edit_tensors(model_copy, lambda tensors: tensors[f"{name}.weight"][3, 3].fill_(torch.nan))
    backend = backend_factory(model_copy, weights=weights)
    for sampling_params in SAMPLING_PARAMS:
        (outputs,) = run_requests(backend, make_request(sampling_params))
        assert [type(output) for output in outputs] == [SequenceAborted]


def test_acceptance_mask_distinguishes_rejected_from_unverified_tokens():
    draft = SelectedDraft((10, 11, 12, 13, 14), (ROOT_INDEX, ROOT_INDEX, 0, 1, 3), node_indices=(0, 1, 2, 3, 4))
    assert list(walk_draft_tree(draft, {ROOT_INDEX: 11, 1: 99}.get)) == [(11, 1), (99, None)]
    mask = compute_acceptance_mask(draft, accepted_indices=[1], num_output_tokens=2)
    assert mask == (REJECTED, ACCEPTED, NOT_VERIFIED, REJECTED, NOT_VERIFIED)
