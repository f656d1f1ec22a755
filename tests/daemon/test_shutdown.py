"""What happens to requests and workers when the daemon is stopped or killed."""

import pytest

import specd
from tests.daemon.hooks import STALL_POSITION
from tests.support.command import wait_until
from tests.support.serving import start_daemon

LONG_SETTINGS = {"max_tokens": 8000, "ignore_eos": True, "speculation": False}


def test_sigkill_of_daemon_leaves_no_worker_and_fails_streams(long_context_model, throttled_hooks):
    arguments = ["--target", long_context_model, "--draft", long_context_model]
    with (
        start_daemon(*arguments, env=throttled_hooks.env) as daemon,
        daemon.client.stream("Hi", **LONG_SETTINGS) as stream,
    ):
        next(stream)
        daemon.command.kill()
        with pytest.raises(specd.ConnectError, match="lost"):
            list(stream)
        wait_until(lambda: not daemon.command.find_processes(), timeout_seconds=10)


def test_first_sigterm_drains_requests_and_second_aborts_them(long_context_model, throttled_hooks):
    arguments = ["--target", long_context_model, "--draft", long_context_model, "--drain-seconds", 3600]
    with start_daemon(*arguments, env=throttled_hooks.env) as daemon:
        # The stall keeps the short request from finishing before the drain has begun.
        with throttled_hooks.stall_target():
            short_stream = daemon.client.stream([5, 6, 7], max_tokens=STALL_POSITION + 20, ignore_eos=True)
            long_stream = daemon.client.stream([5, 6, 7], **LONG_SETTINGS)
            daemon.wait_until(lambda status: status["queue"]["running"] == 2)
            daemon.command.terminate()
            daemon.wait_until(lambda status: status["state"] == "draining")
            daemon.get_worker("draft").kill()
            with pytest.raises(specd.BusyError, match="shutting down"):
                daemon.client.generate("Hi")
        assert list(short_stream)[-1].finish_reason == "length"

        daemon.command.terminate()
        # The daemon aborts the connection of a client that has too much unread output.
        with pytest.raises((specd.BusyError, specd.ConnectError)):
            list(long_stream)
        assert daemon.command.wait() == 0
        assert not daemon.command.find_processes()
        assert not daemon.socket_path.exists()


def test_drain_ends_after_drain_seconds(long_context_model, throttled_hooks):
    with (
        start_daemon("--target", long_context_model, "--drain-seconds", 0.2, env=throttled_hooks.env) as daemon,
        daemon.client.stream("Hi", **LONG_SETTINGS) as stream,
    ):
        next(stream)
        daemon.command.terminate()
        with pytest.raises(specd.BusyError):
            list(stream)
        assert daemon.command.wait() == 0
