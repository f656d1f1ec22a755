"""The diagnostics in the log and in the status report."""

import json
import logging
import re

import pytest

import specd
from specd.checkpoint.files import Checkpoint
from specd.daemon.engine.request_log import redact_message
from specd.daemon.text.tokenizer import Tokenizer
from tests.support.command import run_command
from tests.support.models import AUTO_WEIGHTS, VOCAB_SIZE, edit_json
from tests.support.serving import ANY_PORT, send_http_request, start_daemon


def raise_key_error(*arguments, **options):
    raise KeyError("a bug")


def test_unexpected_exception_is_logged_and_becomes_500(tiny_model, monkeypatch, caplog):
    tokenize_function = "specd.daemon.engine.input_processor.tokenize_request"
    with specd.launch(target=tiny_model, draft="none", http=ANY_PORT) as client:
        url = f"{client.status()['urls']['http']}/v1/completions"
        for function in (tokenize_function, "specd.api.openai.requests.parse_generate_request"):
            caplog.clear()
            with monkeypatch.context() as patch:
                patch.setattr(function, raise_key_error)
                status, text = send_http_request(url, {"prompt": "fox"})
            assert (status, json.loads(text)["error"]["type"]) == (500, "server_error")
            assert "KeyError: 'a bug'" in caplog.text
        for function in (tokenize_function, "specd.daemon.transport.socket_protocol.parse_generate_request"):
            with monkeypatch.context() as patch, pytest.raises(specd.InternalError, match="KeyError"):
                patch.setattr(function, raise_key_error)
                client.generate("fox")
        assert client.generate("fox", max_tokens=1).finish_reason == "length"


@pytest.mark.parametrize(
    ("path", "body", "headers", "expected_pattern"),
    [
        ("/v1/completions", {"prompt": ["a", {"b": "swordfish"}]}, {}, r"400 for POST .* from HTTP uid \d+: .*prompt"),
        ("/v1/completions", {"prompt": "a", "top_p": 7}, {}, r"HTTP 400 .*top_p is 7, .* \(param top_p\)"),
        ("/v1/completions", {"prompt": [5] * 600}, {}, r"HTTP 400 .*The prompt has 600 tokens"),
        ("/v1/completions", b"{", {}, r"HTTP 400 .*The body is not JSON"),
        ("/v1/models", None, {"Origin": "https://app.example"}, r"HTTP 403 for GET /v1/models: Web pages"),
        ("/missing", None, {}, r"HTTP 404 for GET /missing: Not Found"),
    ],
)
def test_each_4xx_is_logged_with_its_cause_and_no_prompt_text(daemon, path, body, headers, expected_pattern):
    send_http_request(daemon.url + path, body, **headers)
    assert re.search(expected_pattern, daemon.read_log())
    assert "swordfish" not in daemon.read_log()


def test_quoted_text_is_logged_only_at_debug_level(caplog):
    message = """The model's name is "it's secret", but must be one of: a, b."""
    caplog.set_level(logging.INFO, "specd.requests")
    assert redact_message(message) == "The model's name is <redacted>, but must be one of: a, b."
    caplog.set_level(logging.DEBUG, "specd.requests")
    assert redact_message(message) == message


def test_template_exception_is_redacted(model_copy, caplog):
    edit_json(model_copy / "tokenizer_config.json", chat_template="{{ raise_exception(messages[0].content) }}")
    tokenizer = Tokenizer(Checkpoint("model", model_copy), VOCAB_SIZE)
    caplog.set_level(logging.INFO, "specd.requests")
    with pytest.raises(specd.RequestError, match="swordfish") as raised:
        tokenizer.encode_chat([{"role": "user", "content": "swordfish"}], {})
    assert "swordfish" not in redact_message(str(raised.value))


def test_log_and_status_split_queue_prefill_and_decode_time(daemon):
    seconds_before = daemon.client.status()["request_seconds"]
    stats = daemon.client.generate("the fox", max_tokens=20).stats
    seconds_after = daemon.client.status()["request_seconds"]

    phases = {"queue": stats.queue_seconds, "prefill": stats.prefill_seconds, "decode": stats.decode_seconds}
    assert min(phases.values()) > 0
    assert stats.queue_seconds + stats.prefill_seconds == pytest.approx(stats.first_token_seconds)
    assert {phase: seconds_after[phase] - seconds_before[phase] for phase in phases} == pytest.approx(phases)
    assert ", ".join(f"{phase} {seconds:.2f}" for phase, seconds in phases.items()) in daemon.read_log()
    output = run_command("status", "--socket", daemon.socket_path).stdout
    for pattern in (
        rf"weights +{AUTO_WEIGHTS} \(checkpoint: bfloat16\), 0\.\d MB",
        r"memory +daemon 0\.\d\d GB, target 0\.\d\d GB, draft 0\.\d\d GB",
        r"KV cache +0 of 8,192 tokens",
        r"latency +queue \d.*, prefill \d.*, decode \d",
    ):
        assert re.search(pattern, output), output


def test_status_and_http_escape_a_model_path_that_is_not_utf8(model_copy, tmp_path):
    link_path = tmp_path / "link"
    link_path.symlink_to(model_copy.rename(tmp_path / "model\udcff"))
    with specd.launch(target=link_path, draft="none", http=ANY_PORT) as client:
        status = client.status()
        assert status["settings"]["target"] == f"{tmp_path.resolve()}/model\\udcff"
        assert status["served_model_name"] == "model\\udcff"
        for path in ("/v1/models", "/metrics"):
            assert send_http_request(status["urls"]["http"] + path)[0] == 200


def test_log_level_filters_the_log(tiny_model):
    with start_daemon(
        "--target", tiny_model, "--draft", "none", "--log-level", "warning", "--lookup-match", 2
    ) as daemon:
        daemon.client.generate("fox", max_tokens=1)
        (line,) = daemon.read_log().splitlines()
        assert "warning: --lookup-match has no effect" in line
