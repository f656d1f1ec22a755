"""Prefix caching for models whose slots can be continued only near their end: hybrids, and sliding windows."""

import pytest

from specd.backends.cpu import recurrent_cache
from specd.backends.native.recurrent_cache import RecurrentCapacity
from specd.backends.protocol import SNAPSHOT_TAIL_TOKENS
from specd.draft_proc.proposers.draft_sequence import DraftSequence
from specd.target_proc.scheduler import Scheduler
from tests.support.draft_link import SLOW_TARGET_BUDGET, connect_draft_client, make_draft_handler
from tests.support.models import make_random_tokens
from tests.support.scheduling import (
    get_token_ids,
    make_chain_proposal,
    make_oracle_proposer,
    make_request,
    run_requests,
    run_step,
)
from tests.target_proc.test_prefix_caching import run_sequentially

SYSTEM_PROMPT = tuple(make_random_tokens(200))
QUESTIONS = [tuple(make_random_tokens(100, seed)) for seed in range(1, 5)]


@pytest.fixture(params=["qwen3_5_text", "gemma4_text"])
def model(request, get_family_model):
    return get_family_model(request.param)


@pytest.fixture
def decode_alone(model, backend_factory):
    backend = backend_factory(model)
    return lambda request: get_token_ids(*run_requests(backend, request))


@pytest.fixture
def count_cached_tokens(model, backend_factory, decode_alone):
    """A function that runs prompts in turn, with wrong drafts, and checks that caching does not change the outputs."""

    def run_prompts(*prompts, slot_count=12):
        requests = [make_request(prompt_token_ids=prompt, max_tokens=100) for prompt in prompts]
        backend = backend_factory(model, slot_count=slot_count)
        outputs_by_request = run_sequentially(backend, requests, lambda _: {0: make_chain_proposal(0, [9] * 8)})
        assert list(map(get_token_ids, outputs_by_request)) == list(map(decode_alone, requests))
        return [outputs[0].num_cached_tokens for outputs in outputs_by_request]

    return run_prompts


def test_next_turn_reuses_the_output_or_else_the_prompt_without_its_tail(count_cached_tokens, decode_alone):
    output = decode_alone(make_request(prompt_token_ids=SYSTEM_PROMPT, max_tokens=100))
    with_output = (*SYSTEM_PROMPT, *output, 5, 6)
    with_other_header = (*SYSTEM_PROMPT[:-SNAPSHOT_TAIL_TOKENS], *QUESTIONS[0])

    cached_counts = count_cached_tokens(SYSTEM_PROMPT, with_output, with_other_header, SYSTEM_PROMPT)

    assert cached_counts == [0, 200 + 99, 200 - SNAPSHOT_TAIL_TOKENS, 199]


def test_common_prefix_is_cached_once_it_repeats_and_stays_while_it_is_used(count_cached_tokens):
    prompts = [SYSTEM_PROMPT + question for question in QUESTIONS]
    assert count_cached_tokens(*prompts, slot_count=3) == [0, 0, 200, 200]


def test_later_turns_of_a_chat_do_not_evict_the_system_prompt(count_cached_tokens):
    chats = [[SYSTEM_PROMPT + question + question[:count] for count in (0, 30, 60, 90)] for question in QUESTIONS[:3]]
    cached_counts = count_cached_tokens(*(prompt for chat in chats for prompt in chat), slot_count=3)
    assert cached_counts[8:] == [200, 300, 330, 360]


@pytest.mark.parametrize("prompt_lengths", [(2000, 2000), (2000, 1750), (2000, 1000, 1000)])
def test_clients_that_do_not_fit_together_finish_with_little_recomputation(model, backend_factory, prompt_lengths):
    backend = backend_factory(model, slot_count=6, max_context=2048, kv_cache_tokens=3712)
    scheduler = Scheduler(backend, max_draft_tokens=8)
    for index, length in enumerate(prompt_lengths):
        prompt = tuple(make_random_tokens(length, seed=index))
        scheduler.add_request(make_request(prompt_token_ids=prompt, max_tokens=5, sequence_id=index, client_id=index))
    min_step_count = sum(prompt_lengths) // backend.limits.max_batched_tokens
    for _ in range(3 * min_step_count):
        if scheduler.sequences:
            run_step(scheduler, backend)
    assert not scheduler.sequences


def test_single_slot_needs_no_snapshot(count_cached_tokens):
    assert count_cached_tokens(SYSTEM_PROMPT, SYSTEM_PROMPT, slot_count=1) == [0, 0]


def test_concurrent_prompts_compute_their_common_prefix_once(model, backend_factory, decode_alone):
    requests = [
        make_request(prompt_token_ids=SYSTEM_PROMPT + question, max_tokens=10, sequence_id=index)
        for index, question in enumerate(QUESTIONS)
    ]
    outputs_by_request = run_requests(backend_factory(model, slot_count=12), *requests)

    assert list(map(get_token_ids, outputs_by_request)) == list(map(decode_alone, requests))
    assert min(outputs[0].num_cached_tokens for outputs in outputs_by_request[1:]) >= 192  # the first chunk


@pytest.mark.parametrize("ahead_step_count", [0, 5])
def test_model_drafts_for_itself_and_reuses_its_prompt(
    model, backend_factory, decode_alone, monkeypatch, ahead_step_count
):
    cached_counts = []
    initialize = DraftSequence.__init__

    def record_cached_count(sequence, backend, slot, *arguments):
        cached_counts.append(slot.num_computed_tokens)
        initialize(sequence, backend, slot, *arguments)

    monkeypatch.setattr(DraftSequence, "__init__", record_cached_count)
    prompts = [SYSTEM_PROMPT, SYSTEM_PROMPT[:190] + QUESTIONS[0]]
    requests = [make_request(prompt_token_ids=prompt, sequence_id=index) for index, prompt in enumerate(prompts)]
    handler = make_draft_handler(backend_factory(model, slot_count=4), ahead_step_count)
    with connect_draft_client(handler, SLOW_TARGET_BUDGET) as propose:
        outputs_by_request = run_sequentially(backend_factory(model), requests, propose)

    assert list(map(get_token_ids, outputs_by_request)) == list(map(decode_alone, requests))
    assert all(output.num_accepted_tokens for outputs in outputs_by_request for output in outputs[1:-1])
    assert cached_counts == [0, 190]


def test_sequences_are_preempted_if_their_inherited_draft_tokens_fill_the_record_pool(
    get_family_model, backend_factory, monkeypatch
):
    """The cuda backend's pool has no space for a long accepted draft in every slot. Here the cpu backend's has none."""
    model = get_family_model("qwen3_5_text")
    reference_backend = backend_factory(model, thread_count=1)
    monkeypatch.setattr(
        recurrent_cache, "RecurrentCapacity", lambda *sizes: RecurrentCapacity(*sizes)._replace(record_count=220)
    )
    backend = backend_factory(model, slot_count=12, thread_count=1)
    scheduler = Scheduler(backend, max_draft_tokens=None)
    follow_ups = []
    for index, question in enumerate(QUESTIONS):
        request = make_request(prompt_token_ids=question[:10], max_tokens=48)
        output = get_token_ids(*run_requests(reference_backend, request))
        scheduler.add_request(request)
        while scheduler.sequences:
            run_step(scheduler, backend, make_oracle_proposer(output))
        prompt = (*question[:10], *output, *question[10:40])
        follow_ups.append(make_request(prompt_token_ids=prompt, max_tokens=4, sequence_id=index))

    outputs_by_request = [[] for _ in follow_ups]
    for request in follow_ups:
        scheduler.add_request(request)
    while scheduler.sequences:
        for output in run_step(scheduler, backend):
            outputs_by_request[output.sequence_id].append(output)

    expected_outputs = run_requests(reference_backend, *follow_ups)
    assert list(map(get_token_ids, outputs_by_request)) == list(map(get_token_ids, expected_outputs))
    assert [outputs[0].num_cached_tokens for outputs in outputs_by_request] == [57, 57, 57, 0]
