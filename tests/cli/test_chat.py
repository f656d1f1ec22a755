"""`specd chat`."""

import itertools
import os
import pty
import signal

from tests.support.command import run_command, start_command


def test_chat_keeps_history_until_it_is_cleared(slow_daemon):
    def generate_response(*contents):
        roles = itertools.cycle(["user", "assistant"])
        messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]
        return slow_daemon.client.generate(messages=messages, max_tokens=8).text

    stdin = b"I am Al.\nWho\\\nam I?\n/clear\nWho am I?\n/exit\nunread\n"
    completed = run_command("chat", "--socket", slow_daemon.socket_path, "--max-tokens", 8, stdin=stdin)

    first_response = generate_response("I am Al.")
    expected_responses = [
        first_response,
        generate_response("I am Al.", first_response, "Who\nam I?"),
        generate_response("Who am I?"),
    ]
    assert completed.stdout == "".join(text.removesuffix("\n") + "\n" for text in expected_responses)


def test_ctrl_c_cancels_response_and_chat_continues(slow_daemon):
    controller_descriptor, terminal_descriptor = pty.openpty()
    arguments = ["--socket", slow_daemon.socket_path, "--ignore-eos"]
    with start_command("chat", *arguments, stdin=terminal_descriptor) as command:
        os.write(controller_descriptor, b"Hi\n")
        slow_daemon.wait_until(lambda status: status["queue"]["running"])
        command.send_signal(signal.SIGINT)
        slow_daemon.wait_until(lambda status: not status["queue"]["running"])
        os.write(controller_descriptor, b"/exit\n")
        completed = command.finish()
    os.close(controller_descriptor)
    os.close(terminal_descriptor)
    assert completed.returncode == 0
    assert "Stopped" in completed.stderr
