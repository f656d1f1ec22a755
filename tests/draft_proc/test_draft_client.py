"""The messages between the target and the draft process, over a real socket. The target trusts none of them."""

import itertools
import random

from hypothesis import example, given
from hypothesis import strategies as st
from msgspec.structs import replace

from specd.backends.protocol import ROOT_INDEX
from specd.ipc.codec import encode_message
from specd.ipc.messages import CloseSequence, DraftRequest, DraftResponse, OpenSequence, Proposal
from tests.support.command import wait_until
from tests.support.draft_link import (
    EPOCH,
    FAST_TARGET_BUDGET,
    SLOW_TARGET_BUDGET,
    connect_draft_client,
    make_draft_handler,
)
from tests.support.models import make_random_tokens
from tests.support.scheduling import SAMPLING_PARAMS, get_token_ids, make_chain_proposal, make_request, run_requests

ARBITRARY_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=2) | st.binary(),
    lambda inner: st.tuples(inner, inner) | st.builds(CloseSequence, inner) | st.dictionaries(st.just("type"), inner),
    max_leaves=3,
)


def corrupt_sometimes(valid_values):
    """Return a strategy that draws from ARBITRARY_VALUES one time in eight, and otherwise from `valid_values`."""
    return st.sampled_from([valid_values] * 7 + [ARBITRARY_VALUES]).flatmap(lambda strategy: strategy)


def make_tuple_strategy(valid_items):
    return corrupt_sometimes(st.lists(corrupt_sometimes(valid_items), min_size=3, max_size=10).map(tuple))


def test_unresponsive_draft_process_gets_one_request_and_decoding_continues(tiny_model, backend_factory):
    target = backend_factory(tiny_model)
    received_types = []

    def ignore_message(message):
        received_types.append(type(message))
        return []

    with connect_draft_client(ignore_message, FAST_TARGET_BUDGET) as propose:
        (outputs,) = run_requests(target, make_request(), propose=propose)
        wait_until(lambda: len(received_types) > 1)
    assert get_token_ids(outputs) == get_token_ids(*run_requests(target, make_request()))
    assert received_types == [OpenSequence, DraftRequest]


def test_stale_and_malformed_messages_are_dropped(tiny_model, backend_factory):
    target = backend_factory(tiny_model)
    generator = random.Random(0)
    long_proposals = (make_chain_proposal(0, [1, 2, 3]),)
    short_proposals = (make_chain_proposal(0, [1]), make_chain_proposal(5, [1]))  # sequence 5 does not exist

    def handle_message(message):
        if not isinstance(message, DraftRequest):
            return []
        responses = [
            DraftResponse(message.step_id - 1, EPOCH, long_proposals),
            DraftResponse(message.step_id, EPOCH - 1, long_proposals),
            CloseSequence(0),
            7,
            DraftResponse(message.step_id, EPOCH, short_proposals),
        ]
        return [b"", generator.randbytes(30), *map(encode_message, responses)]

    with connect_draft_client(handle_message, SLOW_TARGET_BUDGET) as propose:
        (outputs,) = run_requests(target, make_request(), propose=propose)
    assert get_token_ids(outputs) == get_token_ids(*run_requests(target, make_request()))
    assert {output.num_draft_tokens for output in outputs[1:-1]} == {1}


def test_response_with_wrongly_typed_proposal_counts_as_empty(tiny_model, backend_factory):
    target = backend_factory(tiny_model)

    def handle_message(message):
        if not isinstance(message, DraftRequest):
            return []
        return [encode_message(DraftResponse(message.step_id, EPOCH, (None, make_chain_proposal(0, [1]))))]

    with connect_draft_client(handle_message, SLOW_TARGET_BUDGET) as propose:
        (outputs,) = run_requests(target, make_request(), propose=propose)
    assert get_token_ids(outputs) == get_token_ids(*run_requests(target, make_request()))
    assert {output.num_draft_tokens for output in outputs} == {0}


def test_arbitrary_draft_messages_do_not_change_output(tiny_model, backend_factory):
    target = backend_factory(tiny_model)
    request = make_request(replace(SAMPLING_PARAMS[1], logit_bias=((5, 9.0), (6, 9.0))), max_tokens=12)
    expected_token_ids = get_token_ids(*run_requests(target, request))
    accepted_counts = []
    proposals = st.builds(
        Proposal,
        sequence_id=corrupt_sometimes(st.just(0)),
        draft_token_ids=make_tuple_strategy(st.sampled_from(expected_token_ids)),
        parent_indices=make_tuple_strategy(st.sampled_from([ROOT_INDEX, ROOT_INDEX, ROOT_INDEX, 0, 1, 2])),
        acceptance_probs=make_tuple_strategy(st.floats(0.1, 1)),
    )
    responses = st.builds(
        DraftResponse,
        step_id=st.just(0),
        epoch=st.just(EPOCH),
        proposals=corrupt_sometimes(st.lists(corrupt_sometimes(proposals), min_size=1, max_size=2)),
        drafted_ahead_count=corrupt_sometimes(st.just(0)),
        draft_passes=make_tuple_strategy(st.just((0.0, 1.0, 1))),
    )
    noise_frames = st.binary() | ARBITRARY_VALUES.map(encode_message)

    @given(st.lists(st.tuples(noise_frames, responses), min_size=1, max_size=3))
    @example([(b"", DraftResponse(0, EPOCH, (make_chain_proposal(0, expected_token_ids[1:]),)))])
    def check_output(replies):
        reply_cycle = itertools.cycle(replies)

        def handle_message(message):
            noise_frame, response = next(reply_cycle)
            if not isinstance(message, DraftRequest):
                return []
            response = replace(response, step_id=message.step_id)
            empty_response = DraftResponse(message.step_id, EPOCH, ())
            return [noise_frame, encode_message(response), encode_message(empty_response)]

        with connect_draft_client(handle_message, SLOW_TARGET_BUDGET) as propose:
            (outputs,) = run_requests(target, request, propose=propose)
        assert get_token_ids(outputs) == expected_token_ids
        accepted_counts.extend(output.num_accepted_tokens for output in outputs)

    check_output()
    assert any(accepted_counts)


def test_draft_requests_start_after_first_token_and_carry_only_new_tokens(tiny_model, backend_factory):
    handle_message = make_draft_handler(None)
    verify_results = []

    def record_message(message):
        if isinstance(message, DraftRequest):
            verify_results.extend(message.verify_results)
        return handle_message(message)

    request = make_request(prompt_token_ids=tuple(make_random_tokens(400)), max_tokens=40)
    with connect_draft_client(record_message, SLOW_TARGET_BUDGET) as propose:
        run_requests(backend_factory(tiny_model), request, propose=propose)
    assert verify_results[0].num_remaining_tokens == 39
    assert sum(len(result.token_ids) for result in verify_results) < 40
