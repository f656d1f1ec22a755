"""Slots and queue entries are divided fairly among clients, and then among their requests."""

from collections import Counter

from specd.api.request import parse_generate_request
from specd.config.settings import ServeSettings
from specd.daemon.engine.clients import identify_socket_user
from specd.daemon.engine.request_queue import MIN_TIME_SLICE_SECONDS, RequestQueue
from specd.daemon.engine.request_state import RequestGroup
from tests.support.serving import ANY_PORT, start_daemon


def add_group(queue, uid, choice_count=1, background=False):
    request = parse_generate_request({"prompt": [1], "background": background})
    group = RequestGroup(identify_socket_user(uid), [request], choice_count, None, 0.0, ServeSettings())
    assert queue.can_admit(group.client.id, choice_count, background)
    queue.add_group(group)
    for state in group.states.values():
        state.tokenized_request = "tokenized"
    return group


def count_running(queue, *groups, now=0.0):
    """Start every request that can start, and return the number of running requests in each of `groups`."""
    while queue.start_next_request(now):
        assert len(queue.running) <= queue.max_sequences
    counts = Counter(state.group for state in queue.running.values())
    return [counts[group] for group in groups]


def test_slots_are_divided_among_clients_then_among_groups():
    queue = RequestQueue(max_sequences=16, max_waiting=256)
    first_group = add_group(queue, uid=1, choice_count=128)
    assert count_running(queue, first_group) == [16]
    second_group = add_group(queue, uid=2, choice_count=100)
    assert count_running(queue, first_group, second_group) == [8, 8]
    small_group = add_group(queue, uid=2)
    large_group = add_group(queue, uid=1, choice_count=20)
    assert count_running(queue, first_group, large_group, second_group, small_group) == [4, 4, 7, 1]


def test_single_requests_of_one_client_start_in_order_without_preemption():
    queue = RequestQueue(max_sequences=2, max_waiting=8)
    groups = [add_group(queue, uid=1) for _ in range(4)]
    assert count_running(queue, *groups) == [1, 1, 0, 0]
    for state in queue.running.values():
        queue.record_output(state, now=0.0)
    assert count_running(queue, *groups, now=1000.0) == [1, 1, 0, 0]
    queue.remove_request(groups[0].states[0])
    assert count_running(queue, *groups) == [0, 1, 1, 0]


def test_clients_run_round_robin_when_they_outnumber_slots():
    queue = RequestQueue(max_sequences=1, max_waiting=8)
    groups = [add_group(queue, uid) for uid in range(3)]
    now = 0.0
    running_indices = []
    for _ in range(6):
        counts = count_running(queue, *groups, now=now)
        running_indices.append(counts.index(1))
        queue.record_output(groups[running_indices[-1]].states[0], now)
        assert count_running(queue, *groups, now=now + MIN_TIME_SLICE_SECONDS / 2) == counts
        now += MIN_TIME_SLICE_SECONDS
    assert running_indices == [0, 1, 2, 0, 1, 2]


def test_interactive_requests_preempt_background_requests():
    queue = RequestQueue(max_sequences=8, max_waiting=8)
    background_group = add_group(queue, uid=1, choice_count=10, background=True)
    assert count_running(queue, background_group) == [7]
    interactive_group = add_group(queue, uid=1, choice_count=3)
    assert count_running(queue, background_group, interactive_group) == [5, 3]


def test_full_queue_admits_only_requests_within_their_fair_share():
    queue = RequestQueue(max_sequences=16, max_waiting=256)
    for choice_count in (128, 128, 16):
        add_group(queue, uid=1, choice_count=choice_count)
    heavy_client_id = identify_socket_user(1).id
    new_client_id = identify_socket_user(2).id
    assert [queue.can_admit(new_client_id, count, False) for count in (1, 128)] == [True, True]
    assert [queue.can_admit(heavy_client_id, count, False) for count in (1, 128)] == [True, False]
    for _ in range(272 - 3):
        add_group(queue, uid=1)
    assert not queue.can_admit(heavy_client_id, 1, False)
    assert queue.can_admit(new_client_id, 1, False)


def test_time_slice_of_preempted_prefill_doubles():
    queue = RequestQueue(max_sequences=1, max_waiting=8)
    long_group = add_group(queue, uid=1)
    now = 0.0
    for slice_seconds in (1, 2, 4):
        assert count_running(queue, long_group, now=now) == [1]
        short_group = add_group(queue, uid=2)
        assert count_running(queue, long_group, short_group, now=now + slice_seconds - 0.1) == [1, 0]
        now += slice_seconds
        assert count_running(queue, long_group, short_group, now=now) == [0, 1]
        queue.remove_request(short_group.states[0])


def test_preemption_preserves_output_of_each_choice(tiny_model, hooks):
    fields = {"model": "any", "prompt": "Once", "seed": 3, "n": 2, "max_tokens": 300, "temperature": 1}
    with start_daemon("--target", tiny_model, "--max-sequences", 2, "--http", ANY_PORT, env=hooks.env) as daemon:
        client = daemon.create_openai_client()
        with hooks.throttle_target():
            stream = client.completions.create(**fields, stream=True)
            chunks = [next(stream)]
            daemon.client.generate("Hi", max_tokens=2)
            assert daemon.client.status()["queue"]["running"] == 2  # neither choice has finished
        chunks += stream

        texts = ["", ""]
        for chunk in chunks:
            texts[chunk.choices[0].index] += chunk.choices[0].text
        assert texts == [choice.text for choice in client.completions.create(**fields).choices]
