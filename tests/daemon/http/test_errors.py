"""Error responses to oversized, malformed and arbitrary request bodies."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import specd
from specd.api.openai.errors import get_status_code
from specd.api.openai.fields import TRANSLATIONS
from specd.api.openai.requests import parse_chat_request, parse_completion_request
from specd.config.settings import ModelSettings
from specd.daemon.http.error_responses import create_error_body
from specd.daemon.planning.plan import create_plan
from specd.ipc.framing import MAX_REQUEST_BYTES
from tests.support.serving import send_http_request

# For each endpoint: its path, its parser, and a valid body.
ENDPOINTS = [
    ("completions", parse_completion_request, {"prompt": "the quick brown fox jumps", "max_tokens": 2}),
    ("chat/completions", parse_chat_request, {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2}),
]
JSON_KEYS = st.sampled_from(
    ["type", "function", "name", "content", "text", "role", "json_schema", "schema", "tool_calls"]
)
JSON_STRINGS = st.sampled_from(
    ["function", "text", "content", "user", "assistant", "json_schema", "json_object", "required", ""]
)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.integers() | st.floats() | JSON_STRINGS,
    lambda children: st.lists(children, max_size=2) | st.dictionaries(JSON_KEYS, children, max_size=3),
    max_leaves=6,
)


def test_oversized_body_gets_413_without_being_read(daemon):
    url = f"{daemon.url}/v1/completions"
    assert send_http_request(url, b"", Content_Length=str(MAX_REQUEST_BYTES + 1))[0] == 413
    assert send_http_request(url, iter([b" " * MAX_REQUEST_BYTES, b" "]))[0] == 413


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{", b"\xff\xfe\xfa", b"[" * 100_000, b'{"prompt": "\\ud800"}', b'{"\\ud800": 1}'],
    ids=["empty", "list", "truncated", "not_utf8", "deeply_nested", "surrogate_value", "surrogate_key"],
)
def test_malformed_body_gets_400_in_openai_format(daemon, body):
    status_code, text = send_http_request(f"{daemon.url}/v1/completions", body)
    assert status_code == 400
    assert json.loads(text)["error"].keys() == {"message", "type", "param", "code"}


def get_parse_outcome(parse_body, body):
    """Return a string that is equal for bodies that parse to the same request, or fail on the same field."""
    try:
        return repr(parse_body(body))
    except specd.Error as error:
        assert get_status_code(error) == 400, body
        return f"{type(error).__name__} in {error.param}"


def test_no_field_value_causes_a_server_error(daemon):
    sent_outcomes = set()

    @given(values=st.lists(JSON_VALUES, min_size=len(TRANSLATIONS), max_size=len(TRANSLATIONS)))
    def check_field_values(values):
        for name, value in zip(TRANSLATIONS, values, strict=True):
            if name in ("max_tokens", "n") and not isinstance(value, str | list | dict):
                continue  # a valid value could be slow
            for path, parse_body, valid_body in ENDPOINTS:
                body = valid_body | {name: value}
                # The parser sees every body, and the daemon one for each distinct outcome.
                outcome = (path, get_parse_outcome(parse_body, body))
                if outcome not in sent_outcomes:
                    assert send_http_request(f"{daemon.url}/v1/{path}", body)[0] in (200, 400), body
                    sent_outcomes.add(outcome)

    check_field_values()


def test_error_message_redacts_every_occurrence_of_the_model_path(tiny_model):
    plan = create_plan(ModelSettings(target=str(tiny_model)))
    error = specd.WorkerError(f"{tiny_model} failed: cannot read '{tiny_model}/model.safetensors' of {tiny_model}.")
    message = create_error_body(error, plan, "public")["error"]["message"]
    assert message == "public failed: cannot read 'public/model.safetensors' of public."
