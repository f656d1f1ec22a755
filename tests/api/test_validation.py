"""Structural validation of the values that the Python client and the socket protocol can pass."""

from enum import Enum
from types import MappingProxyType

import pytest

from specd import SettingError
from specd.api.chat import MAX_MESSAGES, OMITTED_CONTENT
from specd.api.request import parse_generate_request

USER = {"role": "user", "content": "Hi"}
TOOL = {"function": {"name": "f"}}


class Role(str, Enum):
    USER = "user"


def create_message_fields(**message):
    return {"messages": [message]}


def create_tool_fields(**function):
    return {"prompt": "Hi", "tools": [{"function": function}]}


@pytest.mark.parametrize(
    ("fields", "param", "problem"),
    [
        ({"messages": []}, "messages", "is [], but must be a list of 1 to 10,000 messages."),
        ({"messages": [USER] * (MAX_MESSAGES + 1)}, "messages", "is a list of 10,001 items, but must be a list of 1"),
        ({"messages": [USER, "Hi"]}, "messages[1]", "is 'Hi', but must be an object."),
        (create_message_fields(content="Hi"), "messages[0].role", "is required."),
        (create_message_fields(role="king"), "messages[0].role", "is 'king', but must be one of: system, user,"),
        (create_message_fields(role="\ud800"), "messages[0].role", "is not UTF-8 text"),
        (create_message_fields(role="user", content="a\ud800"), "messages[0].content", "is not UTF-8 text"),
        (create_message_fields(role="user", content=b"Hi"), "messages[0].content", "is b'Hi', but must be a string."),
        (create_message_fields(role="user", content=None), "messages[0].content", "is required, except in"),
        (create_message_fields(role="assistant", tool_calls=set()), "messages[0].tool_calls", "is set(), but must"),
        (create_tool_fields(name="f\n"), "tools[0].function.name", r"is 'f\n', but must be 1 to 128 letters"),
        (create_tool_fields(name="f", strict=1), "tools[0].function.strict", "is 1, but must be true or false."),
        ({"prompt": "Hi", "tools": [TOOL | {"type": None}]}, "tools[0].type", "is None, but specd supports only"),
        ({"prompt": "Hi", "background": 0}, "background", "is 0, but must be true or false."),
    ],
)
def test_error_names_the_field_and_its_value(fields, param, problem):
    with pytest.raises(SettingError) as caught:
        parse_generate_request(fields)
    assert caught.value.param == param
    assert str(caught.value).startswith(f"{param} {problem}")


def test_unknown_nested_field_gets_a_suggestion():
    with pytest.raises(SettingError, match="Did you mean content") as caught:
        parse_generate_request(create_message_fields(role="user", contnet="Hi"))
    assert caught.value.param == "messages[0].contnet"


def test_tuples_mappings_and_string_enums_are_accepted():
    message = MappingProxyType({"role": Role.USER, "content": "Hi"})
    request = parse_generate_request({"messages": (message,), "tools": (TOOL,)})
    assert request == parse_generate_request({"messages": [USER], "tools": [TOOL]})


def test_messages_become_plain_dicts_with_a_fixed_key_order():
    call = {"function": {"arguments": None, "name": "f"}, "id": 0}
    assistant = {"tool_calls": [call], "reasoning_content": "Hm", "content": None, "role": "assistant"}
    tool = {"tool_call_id": "1", "name": "f", "content": "2", "role": "tool"}
    parsed_assistant, parsed_tool = parse_generate_request({"messages": [assistant, tool]}).messages
    assert list(parsed_assistant) == ["role", "reasoning_content", "tool_calls", "content"]
    assert list(parsed_tool) == ["role", "content", "name", "tool_call_id"]
    assert parsed_assistant["content"] is OMITTED_CONTENT
    assert parsed_assistant["tool_calls"] == [
        {"id": "", "type": "function", "function": {"name": "f", "arguments": {}}}
    ]
