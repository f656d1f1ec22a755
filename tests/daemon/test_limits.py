"""A request that exceeds a limit of docs/limits.md is rejected, by a daemon with limited memory and CPU time."""

import json
import resource
import socket
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import psutil
import pytest

from specd.daemon.transport import idle_connections
from tests.daemon.hooks import ProcessHooks
from tests.support.command import get_error_line, wait_until
from tests.support.models import edit_json, make_model
from tests.support.serving import ANY_PORT, pack_generate_message, send_http_request, start_daemon

# These cover all rejections together. Without its check, any single one of the requests would need more.
MEMORY_HEADROOM_BYTES = 250_000_000
CPU_HEADROOM_SECONDS = 30
BLOCK_GRAMMAR_CHECK_HOOK = "import signal\nif 'specd.daemon.structured.grammar_check' in sys.orig_argv: signal.pause()"
USER_MESSAGE = {"role": "user", "content": "Hi"}


def make_nested_schema(depth):
    return json.loads('{"items":' * depth + "{}" + "}" * depth)


# Each function returns the fields of a request, and the expected part of the error message.
OVERSIZED_REQUESTS = {
    "message": lambda: ({"prompt": "a" * 9_000_000}, "limit of 8,388,608 bytes"),
    "containers": lambda: ({"prompt": [{}] * 2_700_000}, "more than 200,000 lists and maps"),
    "prompt": lambda: ({"prompt": "1" * 7_000_000}, "max_context is 1,000,000"),
    "token ids": lambda: ({"prompt": [1] * (2**21 + 1)}, "from 1 to 2097152"),
    "messages": lambda: ({"messages": [USER_MESSAGE] * 10_001}, "a list of 1 to 10,000 messages"),
    "references": lambda: ({"reference": ["a"] * 257}, "from 0 to 256"),
    "reference characters": lambda: ({"reference": ["a" * 500_001]}, "from 0 to 500000"),
    "reference tokens": lambda: ({"reference": ["🦊" * 500_000]}, "more than 65,536 tokens"),
    "schema characters": lambda: ({"json_schema": {"const": "a" * 500_000}}, "from 0 to 500000"),
    "schema values": lambda: ({"json_schema": {"enum": [1] * 1_000_000}}, "more than 20,000 values"),
    "nesting": lambda: ({"json_schema": make_nested_schema(65)}, "from 0 to 64"),
    "tools": lambda: ({"messages": [USER_MESSAGE], "tools": [{}] * 129}, "a list of at most 128 items"),
    "stop strings": lambda: ({"stop": ["a"] * 65}, "from 0 to 64"),
    "stop length": lambda: ({"stop": "a" * 1001}, "from 1 to 1000"),
    "biases": lambda: ({"logit_bias": {str(token_id): 1 for token_id in range(1025)}}, "from 0 to 1024"),
}


@pytest.fixture(scope="module")
def limited_daemon(tmp_path_factory):
    """With a long context and one long token, a prompt's character count does not show that it is too long."""
    model_directory = make_model(tmp_path_factory.mktemp("long"), max_position_embeddings=1_000_000)
    edit_json(model_directory / "tokenizer_config.json", pad_token="<" + "pad" * 40 + ">")
    settings = ["--max-context", 1_000_000, "--max-sequences", 1, "--http", ANY_PORT]
    with start_daemon("--target", model_directory, *settings) as daemon:
        daemon.client.generate("Hi", max_tokens=2)
        process = psutil.Process(daemon.command.pid)
        process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + MEMORY_HEADROOM_BYTES,) * 2)
        process.rlimit(resource.RLIMIT_CPU, (int(sum(process.cpu_times()[:2])) + CPU_HEADROOM_SECONDS,) * 2)
        yield daemon


@pytest.fixture(scope="module")
def throttled_daemon(long_context_model, tmp_path_factory):
    """A daemon with slow steps and a short grace period for idle connections, whose grammar validation never ends."""
    hooks = ProcessHooks(tmp_path_factory.mktemp("hooks"))
    hooks.add_source(BLOCK_GRAMMAR_CHECK_HOOK)
    hooks.set_daemon_constant(idle_connections, "GRACE_SECONDS", 0.5)
    arguments = ["--target", long_context_model, "--draft", "none", "--http", ANY_PORT]
    with start_daemon(*arguments, env=hooks.env) as daemon, hooks.throttle_target():
        yield daemon


@pytest.mark.parametrize("limit", OVERSIZED_REQUESTS)
def test_socket_and_http_reject_oversized_request_and_name_the_limit(limited_daemon, limit):
    fields, expected_message = OVERSIZED_REQUESTS[limit]()
    is_chat = "messages" in fields
    if not is_chat:
        fields = {"prompt": "Hi"} | fields
    with limited_daemon.open_raw_connection() as (connection, responses):
        with suppress(ConnectionError):
            connection.sendall(pack_generate_message(**fields))
        assert expected_message in next(responses)["message"]

    if "reference" in fields:
        references = fields.pop("reference")
        if len(references) > 1:  # an HTTP request can have only one
            return
        fields["prediction"] = {"type": "content", "content": references[0]}
    body = json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()
    path = "/v1/chat/completions" if is_chat else "/v1/completions"
    status, text = send_http_request(limited_daemon.url + path, body)
    assert status in (400, 413)
    assert expected_message in text


def test_brackets_inside_strings_do_not_count_as_containers(limited_daemon):
    body = {"prompt": "Hi", "user": '\\"[' * 300_000}
    assert send_http_request(f"{limited_daemon.url}/v1/completions", body)[0] == 200


def test_utf16_body_cannot_bypass_the_container_limit(limited_daemon):
    assert send_http_request(f"{limited_daemon.url}/v1/completions", '{"prompt": "Hi"}'.encode("utf-16"))[0] == 400


def test_input_that_would_overflow_a_parser_stack_is_rejected(limited_daemon, tmp_path):
    (tmp_path / "config").write_text("template_variables = " + "[" * 50_000)
    assert "not valid TOML" in get_error_line("--config", tmp_path / "config", name="serve")
    assert "more than 1,000,000 characters" in get_error_line(
        "--config", "/dev/stdin", name="serve", stdin=b"#" * 1_000_001
    )
    with limited_daemon.open_raw_connection() as (connection, responses):
        with suppress(ConnectionError):  # the daemon may close the connection before all is sent
            connection.sendall(b"\x81\xa1a" * 100_000)
        assert next(responses)["kind"] == "ProtocolError"


def is_closed(connection):
    try:
        return not connection.recv(1, socket.MSG_DONTWAIT)
    except ConnectionResetError:
        return True
    except BlockingIOError:
        return False


def test_excess_idle_connections_are_closed_and_active_ones_are_not(throttled_daemon):
    fields = {"prompt": "Hi", "max_tokens": 8000, "ignore_eos": True, "temperature": 1, "speculation": False}
    body = json.dumps(fields).encode()
    http_header = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
    endpoints = [
        (socket.AF_UNIX, str(throttled_daemon.socket_path), pack_generate_message(**fields)),
        (socket.AF_INET, ("127.0.0.1", urlsplit(throttled_daemon.url).port), http_header + body),
    ]
    excess_count = 30
    with ExitStack() as stack:

        def open_connection(family, address, data):
            connection = stack.enter_context(socket.socket(family))
            connection.connect(address)
            connection.sendall(data)
            return connection

        active_connections = [open_connection(*endpoint) for endpoint in endpoints]
        throttled_daemon.wait_until(lambda status: status["queue"]["running"] == 2)
        for family, address, request in endpoints:
            connections = [
                open_connection(family, address, request[: index % len(request)])
                for index in range(idle_connections.MAX_IDLE_CONNECTIONS + excess_count)
            ]
            wait_until(lambda connections=connections: all(map(is_closed, connections[:excess_count])))
            assert not is_closed(connections[-1])
        assert not any(map(is_closed, active_connections))
        assert send_http_request(f"{throttled_daemon.url}/health")[0] == 200
    throttled_daemon.wait_until(lambda status: not status["queue"]["running"])


def test_grammar_validation_does_not_block_other_requests(throttled_daemon):
    with throttled_daemon.open_raw_connection() as (connection, responses):
        connection.sendall(pack_generate_message(prompt="Hi", json_schema={"type": "object"}))
        (validator,) = wait_until(
            lambda: throttled_daemon.command.find_processes("specd.daemon.structured.grammar_check")
        )
        assert len(throttled_daemon.client.generate("Hi", max_tokens=10).token_ids) == 10
        validator.kill()
        assert "within 3 s" in next(responses)["message"]
