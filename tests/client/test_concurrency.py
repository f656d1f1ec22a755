"""Threads, asyncio, forks, cancellation, queueing and batches, against real daemons."""

import asyncio
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

import specd
from tests.support.models import CORPUS, VOCAB_SIZE
from tests.support.serving import start_daemon

LONG_REQUEST = {"max_tokens": 8000, "ignore_eos": True, "speculation": False}
THREAD_COUNT = 32
REQUEST_COUNT = 2 * THREAD_COUNT
BATCH_ITEMS = ["one", {"prompt": "two", "max_tokens": 2}, "", [VOCAB_SIZE], *(f"item {index}" for index in range(60))]


def count_requests(status):
    return status["queue"]["running"] + status["queue"]["waiting"]


def is_idle(status):
    return count_requests(status) == 0


def create_random_request(index):
    rng = random.Random(index)
    return {
        "prompt": CORPUS * rng.randrange(3) + f" {index}",
        "max_tokens": rng.randint(1, 150),
        "temperature": index % 2,
        "seed": index,
        "frequency_penalty": index % 3 / 2,
    }


@pytest.fixture(scope="module")
def sequential_outputs(daemon):
    """The token ids of each random request when it runs alone and without speculation."""
    requests = map(create_random_request, range(REQUEST_COUNT))
    return [daemon.client.generate(**request, speculation=False).token_ids for request in requests]


@pytest.mark.parametrize(
    "cache_options", [[], ["--kv-cache-tokens", 384, "--max-sequences", 8]], ids=["large_cache", "small_cache"]
)
def test_concurrent_requests_match_sequential_outputs(tiny_model, unrelated_model, sequential_outputs, cache_options):
    cancelled_indices = range(0, REQUEST_COUNT, 5)

    def stream_token_ids(index):
        token_ids = []
        with daemon.client.stream(**create_random_request(index)) as stream:
            for chunk in stream:
                token_ids += chunk.token_ids
                if index in cancelled_indices and len(token_ids) > 10:
                    break
        return token_ids

    with (
        start_daemon("--target", tiny_model, "--draft", unrelated_model, *cache_options) as daemon,
        ThreadPoolExecutor(THREAD_COUNT) as executor,
    ):
        outputs = list(executor.map(stream_token_ids, range(REQUEST_COUNT)))
        status = daemon.wait_until(is_idle)
    assert [worker["restarts"] for worker in status["workers"].values()] == [0, 0]
    assert status["totals"]["rounds"] < status["totals"]["tokens"]
    for index, (token_ids, expected) in enumerate(zip(outputs, sequential_outputs, strict=True)):
        assert token_ids == (expected[: len(token_ids)] if index in cancelled_indices else expected)


@pytest.mark.parametrize("method", ["break", "cancel", "close", "timeout"])
def test_cancelled_request_frees_its_slot(slow_daemon, method):
    initial_token_count = slow_daemon.client.status()["totals"]["tokens"]
    with specd.Client(slow_daemon.socket_path) as client:
        if method == "timeout":
            with pytest.raises(specd.DeadlineError):
                client.generate("Hi", **LONG_REQUEST, timeout=0.3)
        elif method == "break":
            for _ in client.stream("Hi", **LONG_REQUEST):
                break
        else:
            stream = client.stream("Hi", **LONG_REQUEST)
            next(stream)
            threading.Timer(0.05, stream.cancel if method == "cancel" else client.close).start()
            with pytest.raises(specd.CancelledError) if method == "close" else nullcontext():
                list(stream)
            assert stream.result is None
        token_count = slow_daemon.wait_until(is_idle)["totals"]["tokens"] - initial_token_count
        assert token_count < LONG_REQUEST["max_tokens"]


def test_open_stream_raises_after_client_is_closed_twice(slow_daemon):
    with specd.Client(slow_daemon.socket_path) as client:
        stream = client.stream("Hi", **LONG_REQUEST)
        client.close()
    with pytest.raises(specd.CancelledError):
        list(stream)
    slow_daemon.wait_until(is_idle)


def test_queue_is_fifo_and_raises_busy_error_when_full(slow_daemon):
    streams = []
    for _ in range(4):
        streams.append(slow_daemon.client.stream("Hi", **LONG_REQUEST))
        slow_daemon.wait_until(lambda status: count_requests(status) == len(streams))
    with pytest.raises(specd.BusyError, match="queue of 2 is full"):
        slow_daemon.client.generate("Hi")
    streams[0].cancel()
    assert next(streams[2]).token_ids
    assert slow_daemon.client.status()["queue"] == {"running": 2, "waiting": 1, "limit": 2}
    slow_daemon.client.close()
    slow_daemon.wait_until(is_idle)


def test_interactive_request_completes_during_a_batch(slow_daemon):
    with specd.Client(slow_daemon.socket_path) as client, ThreadPoolExecutor(1) as executor:
        batch = executor.submit(client.generate_many, ["Hi"] * 20, **LONG_REQUEST)
        slow_daemon.wait_until(lambda status: status["queue"]["waiting"] == 2)
        assert slow_daemon.client.generate("Hi", max_tokens=3).token_ids
        client.close()
        assert isinstance(batch.exception(), specd.CancelledError)
    slow_daemon.wait_until(is_idle)


def test_batch_returns_results_and_errors_in_input_order(daemon):
    outcomes = daemon.client.generate_many(iter(BATCH_ITEMS), max_tokens=5)
    assert list(map(type, outcomes[:4])) == [specd.Result, specd.Result, specd.RequestError, specd.RequestError]
    assert len(outcomes[1].token_ids) == 2
    expected_texts = [daemon.client.generate(item, max_tokens=5).text for item in BATCH_ITEMS[4:]]
    assert [result.text for result in outcomes[4:]] == expected_texts
    with pytest.raises(specd.SettingError, match="Did you mean max_tokens"):
        daemon.client.generate_many(BATCH_ITEMS, max_token=5)


def test_async_client_matches_blocking_client(daemon):
    expected_text = daemon.client.generate("fox", max_tokens=9).text
    expected_outcomes = daemon.client.generate_many(BATCH_ITEMS, max_tokens=5)

    async def use_async_client():
        async with specd.AsyncClient(daemon.socket_path) as client:
            result, status = await asyncio.gather(client.generate("fox", max_tokens=9), client.status())
            assert result.text == expected_text
            assert status["pid"] == daemon.command.pid
            assert "".join([chunk.text async for chunk in client.stream("fox", max_tokens=9)]) == expected_text
            outcomes = await client.generate_many(BATCH_ITEMS, max_tokens=5)
            assert list(map(type, outcomes)) == list(map(type, expected_outcomes))
            with pytest.raises(specd.RequestError, match="max_context is 512"):
                await client.generate([1] * 600)

    asyncio.run(use_async_client())


def test_async_timeout_and_task_cancellation_cancel_the_request(slow_daemon):
    async def use_async_client():
        async with specd.AsyncClient(slow_daemon.socket_path) as client:
            with pytest.raises(specd.DeadlineError):
                await client.generate("Hi", **LONG_REQUEST, timeout=0.2)
            task = asyncio.create_task(client.generate("Hi", **LONG_REQUEST))
            await asyncio.sleep(0.2)
            task.cancel()
            await asyncio.wait([task])
            slow_daemon.wait_until(is_idle)

    asyncio.run(use_async_client())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_uses_the_client_without_affecting_the_parents_stream(slow_daemon):
    stream = slow_daemon.client.stream("Hi", max_tokens=100, ignore_eos=True)
    child_pid = os.fork()
    if child_pid == 0:
        exit_code = 1
        try:
            exit_code = len(slow_daemon.client.generate("Hello", max_tokens=7, ignore_eos=True).token_ids)
            slow_daemon.client.close()
        finally:
            os._exit(exit_code)
    _, wait_status = os.waitpid(child_pid, 0)
    assert os.waitstatus_to_exitcode(wait_status) == 7
    assert sum(len(chunk.token_ids) for chunk in stream) == 100
