"""Prefix caching, chunked prefill and preemption in the target's scheduler."""

from msgspec.structs import replace

from specd.target_proc.scheduler import Scheduler
from tests.support.models import make_random_tokens
from tests.support.scheduling import (
    SAMPLING_PARAMS,
    get_token_ids,
    make_chain_proposal,
    make_request,
    run_requests,
    run_step,
)

SYSTEM_PROMPT = tuple(make_random_tokens(150))


def run_sequentially(backend, requests, propose):
    """Run `requests` one at a time on the same scheduler, and return the list of outputs of each."""
    scheduler = Scheduler(backend, max_draft_tokens=8)
    outputs_by_request = []
    for request in requests:
        scheduler.add_request(request)
        outputs = []
        while scheduler.sequences:
            outputs += run_step(scheduler, backend, propose)
        outputs_by_request.append(outputs)
    return outputs_by_request


def test_committed_tokens_are_reused_and_rejected_tokens_are_not(tiny_model, backend_factory):
    reference_backend = backend_factory(tiny_model)
    first_turn = make_request(prompt_token_ids=(*SYSTEM_PROMPT, 7), max_tokens=20)
    first_output = get_token_ids(*run_requests(reference_backend, first_turn))
    second_turn = make_request(prompt_token_ids=(*first_turn.prompt_token_ids, *first_output, 9, 9))
    other_question = make_request(prompt_token_ids=(*SYSTEM_PROMPT, 8, 8))
    requests = [first_turn, second_turn, other_question, first_turn, replace(first_turn, cache_salt=1)]

    outputs_by_request = run_sequentially(
        backend_factory(tiny_model, slot_count=6), requests, propose=lambda _: {0: make_chain_proposal(0, [9] * 8)}
    )

    assert [outputs[0].num_cached_tokens for outputs in outputs_by_request] == [0, 151 + 19, 150, 150, 0]
    for request, outputs in zip(requests, outputs_by_request, strict=True):
        assert get_token_ids(outputs) == get_token_ids(*run_requests(reference_backend, request))


def test_concurrent_prompts_prefill_common_prefix_once(tiny_model, backend_factory):
    prefix = make_random_tokens(400)
    requests = [make_request(prompt_token_ids=(*prefix, index), max_tokens=3, sequence_id=index) for index in range(4)]
    outputs_by_request = run_requests(backend_factory(tiny_model, slot_count=4), *requests)
    assert all(outputs[0].num_cached_tokens >= 384 for outputs in outputs_by_request[1:])


def test_decode_continues_during_long_prefill(tiny_model, backend_factory):
    backend = backend_factory(tiny_model, slot_count=2)
    scheduler = Scheduler(backend, max_draft_tokens=None)
    scheduler.add_request(make_request())
    run_step(scheduler, backend)
    scheduler.add_request(make_request(prompt_token_ids=tuple(make_random_tokens(400, seed=1)), sequence_id=1))
    for _ in range(5):
        assert [output.sequence_id for output in run_step(scheduler, backend)] == [0]


def test_interactive_request_preempts_background_request(tiny_model, backend_factory):
    backend = backend_factory(tiny_model, slot_count=2, kv_cache_tokens=256)
    scheduler = Scheduler(backend, max_draft_tokens=None)
    scheduler.add_request(make_request(prompt_token_ids=SYSTEM_PROMPT, background=True))
    run_step(scheduler, backend)
    scheduler.add_request(make_request(prompt_token_ids=SYSTEM_PROMPT[::-1], sequence_id=1))
    assert [output.sequence_id for output in run_step(scheduler, backend)] == [1]


def test_resuming_after_any_token_preserves_output(tiny_model, backend_factory):
    backend = backend_factory(tiny_model)
    for sampling_params in SAMPLING_PARAMS:
        expected = get_token_ids(*run_requests(backend, make_request(sampling_params, max_tokens=12)))
        for count in (1, 5, 11):
            resumed = make_request(sampling_params, max_tokens=12, output_token_ids=tuple(expected[:count]))
            assert get_token_ids(*run_requests(backend, resumed)) == expected[count:]
