"""How a command finds its daemon, and what `specd status` shows of it."""

import json
import signal

from tests.cli.in_process import invoke_command, invoke_failing_command, invoke_generate_json
from tests.support.command import generate_json, get_error_line, run_command, start_command
from tests.support.models import AUTO_WEIGHTS


def get_request_count(daemon):
    return daemon.client.status()["totals"]["requests"]


def test_generate_uses_running_daemon_only_if_its_settings_match(daemon, tiny_model, unrelated_model):
    arguments = ["--socket", daemon.socket_path, "--max-tokens", 9, "fox"]
    expected_text = daemon.client.generate("fox", max_tokens=9).text
    initial_count = get_request_count(daemon)

    for matching_flags in ([], ["--target", tiny_model.name, "--weights", AUTO_WEIGHTS], ["--weights", "auto"]):
        assert invoke_generate_json(*arguments, *matching_flags, cwd=tiny_model.parent)["text"] == expected_text

    # These embedded daemons need no draft process.
    arguments.append("--no-speculation")
    completed = invoke_command("generate", *arguments, "--target", unrelated_model)
    assert "was not used, since it has a different --target" in completed.stderr
    env = {"SPECD_TARGET": tiny_model, "SPECD_TEMPLATE_VARIABLES": '{"a": 1}'}
    assert "a different --template-variables" in invoke_command("generate", *arguments, env=env).stderr

    assert get_request_count(daemon) == initial_count + 3


def test_daemon_on_default_socket_is_found_without_options(tiny_model):
    assert "Start one with: specd serve" in get_error_line(name="status")
    with start_command("serve", "--target", tiny_model) as command:
        assert any(b"Ready on" in line for line in command.stderr)
        assert generate_json("--max-tokens", 2, "fox")["model"] == str(tiny_model)
        command.send_signal(signal.SIGINT)
        assert command.finish().returncode == 0


def test_explicit_socket_without_daemon_is_an_error(tmp_path_factory):
    socket_path = tmp_path_factory.mktemp("empty") / "socket"
    error_line = invoke_failing_command("generate", "--socket", socket_path, "fox")
    assert f"No daemon is listening on {socket_path}" in error_line


def test_status_shows_workers_and_throughput(daemon):
    daemon.client.generate("fox", max_tokens=3)

    completed = invoke_command("status", "--json", "--socket", daemon.socket_path)
    assert completed.returncode == 0
    report = json.loads(completed.stdout)
    assert set(report["workers"]["draft"]) == {"pid", "state", "device", "cores", "restarts"}
    assert report["tokens_per_second"] > 0

    target_pid = daemon.command.wait_for_worker("target").pid
    assert (
        f"target    ready, pid {target_pid}," in run_command("status", env={"SPECD_SOCKET": daemon.socket_path}).stdout
    )
