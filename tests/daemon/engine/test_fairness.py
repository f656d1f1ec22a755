"""Prefill tokens, the KV cache and tokenization threads are divided among clients, and then among their requests."""

import threading

import msgspec
import pytest

from specd.target_proc.scheduler import Scheduler
from specd.utils.fair_executor import MAX_THREADS, FairExecutor
from tests.support.command import TIMEOUT_SECONDS
from tests.support.models import make_random_tokens
from tests.support.scheduling import get_token_ids, make_request, run_requests, run_step


def make_random_request(num_prompt_tokens, seed, **fields):
    return make_request(prompt_token_ids=tuple(make_random_tokens(num_prompt_tokens, seed=seed)), **fields)


@pytest.mark.parametrize("client_id", [0, 1], ids=["same client", "another client"])
def test_short_prompt_does_not_wait_for_long_prompts(tiny_model, backend_factory, client_id):
    backend = backend_factory(tiny_model, slot_count=4)
    scheduler = Scheduler(backend, None)
    for index in range(2):
        scheduler.add_request(make_random_request(500, seed=index, sequence_id=index, request_id=index))
    run_step(scheduler, backend)
    short_request = make_request(sequence_id=2, request_id=2, client_id=client_id)
    scheduler.add_request(short_request)

    (output,) = run_step(scheduler, backend)

    (expected,) = run_requests(backend_factory(tiny_model), msgspec.structs.replace(short_request, max_tokens=1))
    assert (output.sequence_id, list(output.token_ids)) == (2, get_token_ids(expected))


def test_prefill_is_divided_equally_among_clients_and_in_order_within_one(tiny_model, backend_factory):
    backend = backend_factory(tiny_model, slot_count=4)
    scheduler = Scheduler(backend, None)
    for index, client_id in enumerate([0, 0, 1]):
        request = make_random_request(500, seed=index, sequence_id=index, request_id=index, client_id=client_id)
        scheduler.add_request(request)

    run_step(scheduler, backend)

    started_sequences = [sequence for sequence in scheduler.admitted if sequence.slot]
    assert {sequence.sequence_id: sequence.slot.num_computed_tokens for sequence in started_sequences} == {0: 96, 2: 96}


def test_new_client_preempts_the_client_that_fills_the_kv_cache(tiny_model, backend_factory):
    backend = backend_factory(tiny_model, slot_count=6, kv_cache_tokens=512)
    scheduler = Scheduler(backend, None)
    for index in range(4):
        scheduler.add_request(make_random_request(60, seed=index, sequence_id=index))
    run_step(scheduler, backend)
    scheduler.add_request(make_random_request(150, seed=9, sequence_id=4, client_id=1))

    scheduler.schedule()

    assert [sequence.sequence_id for sequence in scheduler.admitted] == [0, 4, 1]


@pytest.mark.parametrize("client_id", [0, 1], ids=["same client", "another client"])
def test_short_request_runs_while_a_long_one_fills_the_kv_cache(tiny_model, backend_factory, client_id):
    backend = backend_factory(tiny_model, slot_count=4, kv_cache_tokens=512)
    scheduler = Scheduler(backend, None)
    long_request = make_random_request(440, seed=1, max_tokens=70)
    scheduler.add_request(long_request)
    outputs = [output for _ in range(4) for output in run_step(scheduler, backend)]
    scheduler.add_request(make_request(max_tokens=2, sequence_id=1, request_id=1, client_id=client_id))
    while scheduler.sequences:
        outputs += run_step(scheduler, backend)

    long_outputs = [output for output in outputs if output.sequence_id == 0]
    assert outputs[-1] is long_outputs[-1]
    assert long_outputs[-1].num_cached_tokens >= 384
    (expected,) = run_requests(backend_factory(tiny_model), long_request)
    assert get_token_ids(long_outputs) == get_token_ids(expected)


def test_clients_that_each_fill_the_kv_cache_all_finish(tiny_model, backend_factory):
    requests = [
        make_random_request(400, seed=index, max_tokens=100, sequence_id=index, client_id=index) for index in range(8)
    ]
    outputs_by_request = run_requests(backend_factory(tiny_model, slot_count=8, kv_cache_tokens=512), *requests)
    assert [len(get_token_ids(outputs)) for outputs in outputs_by_request] == [100] * 8


def test_slow_tasks_delay_neither_other_clients_nor_small_tasks():
    executor = FairExecutor()
    release = threading.Event()
    slow_tasks = [executor.submit("first", 100_000, release.wait) for _ in range(2 * MAX_THREADS)]
    try:
        grammar_tasks = [executor.submit("first", 2**exponent, release.wait, "grammar") for exponent in range(30)]
        assert executor.submit("second", 100_000, lambda: 1).result(TIMEOUT_SECONDS) == 1
        assert executor.submit("first", 10, lambda: 2).result(TIMEOUT_SECONDS) == 2
        assert slow_tasks[-1].cancel()
    finally:
        release.set()
    assert all(task.result(TIMEOUT_SECONDS) for task in slow_tasks[:-1] + grammar_tasks)
