"""Generation under a JSON schema, through the client, HTTP and the command line."""

import json

import jsonschema
import openai
import pydantic
import pytest

from tests.daemon.structured.helpers import (
    COMMA_ID,
    DIGIT_SCHEMA,
    PERSON_SCHEMA,
    REASONING_START_ID,
    WEATHER_MESSAGES,
    make_object_schema,
)
from tests.support.command import generate_json, get_error_line
from tests.support.models import train_tokenizer
from tests.support.serving import SyncOpenAIAdapter

SCHEMAS = [
    PERSON_SCHEMA,
    {"type": "array", "items": {"$ref": "#/$defs/person"}, "maxItems": 2, "$defs": {"person": PERSON_SCHEMA}},
    make_object_schema(
        mood={"anyOf": [{"type": "null"}, {"const": "très bien"}]}, when={"type": "string", "format": "date"}
    ),
    make_object_schema(
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        tags={"type": "array", "items": DIGIT_SCHEMA, "maxItems": 3},
    ),
    {"type": "integer", "minimum": -50, "maximum": 1000},
]
REFERENCE_CHAIN = {f"a{index}": {"$ref": f"#/$defs/a{index + 1}"} for index in range(9000)} | {"a9000": {}}


@pytest.mark.parametrize(("daemon_fixture", "request_count"), [("daemon", 20), ("smollm_daemon", 5)])
def test_outputs_match_schema_and_do_not_depend_on_speculation(request, daemon_fixture, request_count):
    """20 requests cover all combinations of the 5 schemas and 4 temperatures, and 5 cover each of them once."""
    client = request.getfixturevalue(daemon_fixture).client
    requests = [
        {
            "prompt": f"Describe person {seed} in JSON.",
            "json_schema": SCHEMAS[seed % 5],
            "temperature": seed % 4 / 3,
            "seed": seed,
        }
        for seed in range(request_count)
    ]
    plain_results = client.generate_many(requests, speculation=False, max_tokens=400)
    speculative_results = client.generate_many(requests, max_tokens=400)
    for fields, plain, speculative in zip(requests, plain_results, speculative_results, strict=True):
        assert plain.finish_reason == "stop"
        assert speculative.token_ids == plain.token_ids
        jsonschema.validate(json.loads(plain.text), fields["json_schema"])
    assert sum(result.stats.accepted for result in speculative_results) > request_count


def test_schema_constant_may_contain_special_token_text(smollm_daemon, delimiter_daemon):
    for daemon, text in ((smollm_daemon, "<filename>"), (delimiter_daemon, "<|im_end|> <tool_call>")):
        result = daemon.client.generate("Hi", json_schema={"const": text}, logit_bias={REASONING_START_ID: -100})
        assert json.loads(result.text) == text


def test_json_ends_despite_bias_toward_whitespace(daemon):
    whitespace_bias = dict.fromkeys(map(train_tokenizer().token_to_id, "ĠĊĉ"), 100)
    result = daemon.client.generate("Hi", json_schema=make_object_schema(a=DIGIT_SCHEMA), logit_bias=whitespace_bias)
    assert result.finish_reason == "stop"
    assert list(json.loads(result.text)) == ["a"]


def test_object_gets_only_listed_properties(daemon):
    def generate_keys(schema):
        result = daemon.client.generate("Hi", json_schema=schema, logit_bias={COMMA_ID: 100})
        return list(json.loads(result.text))

    first, second = ({"type": "object", "properties": {name: DIGIT_SCHEMA}, "required": [name]} for name in "ab")
    assert generate_keys(first) == ["a"]
    assert generate_keys({"$ref": "#/$defs/x", "$defs": {"x": first}}) == ["a"]
    combined = {"allOf": [{"$ref": "#/$defs/x"}, second], "$defs": {"x": first}, "maxProperties": 2}
    assert generate_keys(combined) == ["a", "b"]


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 1, "top_k": 3, "seed": 1, "frequency_penalty": 1, "logprobs": 2}]
)
def test_reference_that_violates_or_overruns_grammar_does_not_change_output(daemon, settings):
    settings = {"prompt": "the fox", "json_schema": SCHEMAS[1] | {"minItems": 2}, **settings}
    log_offset = len(daemon.read_log())
    plain = daemon.client.generate(speculation=False, **settings)
    misleading_references = [plain.text + plain.text, plain.text.replace(":", "="), "{}" * 50]

    result = daemon.client.generate(reference=misleading_references, **settings)

    assert (result.text, result.logprobs, result.finish_reason) == (plain.text, plain.logprobs, "stop")
    assert all("info:" in line or "specd status" in line for line in daemon.read_log()[log_offset:].splitlines())
    assert daemon.client.generate(max_tokens=5, **settings).finish_reason == "length"


def test_grammar_state_survives_crash_of_both_workers(smollm_daemon):
    schema = {"type": "array", "items": PERSON_SCHEMA, "minItems": 4, "maxItems": 4}
    settings = {"json_schema": schema, "temperature": 1, "seed": 3}
    expected_text = smollm_daemon.client.generate("List people.", **settings).text
    crashing_roles = {2: "draft", 3: "target"}  # by chunk index

    text = ""
    for index, chunk in enumerate(smollm_daemon.client.stream("List people.", **settings)):
        text += chunk.text
        if index in crashing_roles:
            smollm_daemon.get_worker(crashing_roles[index]).kill()

    assert text == expected_text
    assert len(json.loads(text)) == 4
    smollm_daemon.wait_for_restart("draft")
    smollm_daemon.wait_for_restart("target")


def test_openai_client_parses_structured_output(smollm_daemon):
    class City(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=20)
        sunny: bool

    messages = [{"role": "user", "content": "Give a JSON object with the capital of France."}]
    expected_text = smollm_daemon.client.generate(messages=messages, json_schema={"type": "object"}).text
    assert isinstance(json.loads(expected_text), dict)
    for client in (smollm_daemon.create_openai_client(), SyncOpenAIAdapter(smollm_daemon)):
        completions = client.chat.completions
        response = completions.parse(model="any", messages=WEATHER_MESSAGES, response_format=City, temperature=0)
        assert isinstance(response.choices[0].message.parsed, City)
        response = completions.create(
            model="any", messages=messages, response_format={"type": "json_object"}, temperature=0
        )
        assert response.choices[0].message.content == expected_text


def test_command_reads_schema_file_with_bom_and_crlf(daemon, tmp_path):
    path = tmp_path / "schema.json"
    arguments = ["--socket", daemon.socket_path, "--json-schema", path, "Hi"]
    path.write_text(json.dumps(PERSON_SCHEMA, indent=2) + "\n\n", encoding="utf-8-sig", newline="\r\n")
    jsonschema.validate(json.loads(generate_json(*arguments)["text"]), PERSON_SCHEMA)
    path.write_text("{,}")
    assert "is not JSON" in get_error_line(*arguments)


@pytest.mark.parametrize(
    ("schema", "expected_message"),
    [
        ({"type": "array", "contains": {}}, "contains"),
        ({"type": "text"}, "type must be one or a list of"),
        ({"type": "string", "pattern": "(?<=a)b"}, "lookbehind"),
        (
            {"type": "integer", "minimum": 3, "maximum": 1},
            "no JSON value satisfies it, because of type, minimum, maximum",
        ),
        ({"$ref": "#/$defs/a0", "$defs": REFERENCE_CHAIN}, "too deeply linked"),
        ({"type": "string", "pattern": "^a{3}$", "maxLength": 2}, "no string satisfies pattern"),
        ({"$ref": "#"}, "no JSON value satisfies it"),
        ({"enum": ["a" * 600_000]}, "number of characters"),
    ],
)
def test_unenforceable_schema_is_rejected_without_worker_crash(daemon, schema, expected_message):
    client = daemon.create_openai_client()
    with pytest.raises(openai.BadRequestError, match=expected_message):
        client.completions.create(model="any", prompt="Hi", stream=True, extra_body={"json_schema": schema})
    assert daemon.client.status()["workers"]["target"]["restarts"] == 0
