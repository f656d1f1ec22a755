"""Parses chat messages, in the format of OpenAI's API, into the plain dicts that a chat template receives."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec

from specd.api.tools import FunctionName, ToolList, parse_function_object
from specd.api.validation import RequestObject, parse_struct, validate_type
from specd.errors import SettingError
from specd.utils.nesting import exceeds_depth

MAX_MESSAGES = 10_000
MAX_TOOL_CALLS = 10_000  # in all messages together
MAX_ARGUMENTS_DEPTH = 300  # deeper arguments stay text, as rendering them would exceed the recursion limit

ChatMessages = Sequence[Mapping[str, Any]]
_MessageList = Annotated[
    Sequence[Any],
    msgspec.Meta(min_length=1, max_length=MAX_MESSAGES, description=f"a list of 1 to {MAX_MESSAGES:,} messages"),
]
_TEXT_FIELDS = ("content", "name", "tool_call_id", "reasoning_content")  # in the key order of a parsed message


class _OmittedContent(str):
    """An empty string that is distinct from "", as chat templates distinguish a missing `content` from an empty one."""


OMITTED_CONTENT = _OmittedContent()


class _ChatMessage(RequestObject, frozen=True):
    role: Literal["system", "user", "assistant", "tool"]
    tool_calls: ToolList | None = None
    content: str | None = None  # required, except in an assistant message
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None


class _FunctionCall(RequestObject, frozen=True):
    OMITTED_IF_FALSY = ("arguments",)

    name: FunctionName
    arguments: str = "{}"
    parsed_arguments: Any = None  # the openai client adds this


class _MessageToolCall(RequestObject, frozen=True, tag="function"):
    OMITTED_IF_FALSY = ("id",)

    function: _FunctionCall
    id: str = ""
    index: Any = None


def parse_messages(messages: Any) -> ChatMessages:
    """Return the request field `messages`, validated and without null fields."""
    validate_type("messages", messages, _MessageList)
    parsed_messages = []
    tool_call_count = 0
    for index, value in enumerate(messages):
        message = _parse_message(f"messages[{index}]", value)
        parsed_messages.append(message)
        tool_call_count += len(message.get("tool_calls", ()))
        if tool_call_count > MAX_TOOL_CALLS:
            raise SettingError(f"messages contains more than {MAX_TOOL_CALLS:,} tool_calls.", param="messages")
    return parsed_messages


def _parse_message(label: str, value: Any) -> dict[str, Any]:
    message = parse_struct(label, value, _ChatMessage)
    fields: dict[str, Any] = {"role": message.role}
    for name in _TEXT_FIELDS:
        text = getattr(message, name)
        if text is not None:
            fields[name] = text

    if message.tool_calls:
        if message.role != "assistant":
            error_message = f"{label} has tool_calls, which are valid only in an assistant message."
            raise SettingError(error_message, param=f"{label}.tool_calls")
        fields["tool_calls"] = [
            _parse_tool_call(f"{label}.tool_calls[{index}]", call) for index, call in enumerate(message.tool_calls)
        ]

    if message.content is None:
        if message.role != "assistant":
            error_message = f"{label}.content is required, except in an assistant message."
            raise SettingError(error_message, param=f"{label}.content")
        fields["content"] = OMITTED_CONTENT
    return fields


def _parse_tool_call(label: str, value: Any) -> dict[str, Any]:
    call = parse_function_object(label, value, _MessageToolCall)
    arguments = _decode_arguments(f"{label}.function.arguments", call.function.arguments)
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _decode_arguments(label: str, text: str) -> Any:
    """Return the JSON `text` decoded, as chat templates expect, or unchanged if it is invalid or nested too deeply."""
    try:
        arguments = json.loads(text)
        unescaped_text = json.dumps(arguments, ensure_ascii=False)
    except (ValueError, RecursionError):  # the arguments of a truncated call are not valid JSON
        return text
    validate_type(label, unescaped_text, str)  # a \u escape can encode a lone surrogate
    return text if exceeds_depth(arguments, MAX_ARGUMENTS_DEPTH) else arguments
