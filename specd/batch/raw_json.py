"""JSON objects whose values keep their source text, so that no number is rounded or reformatted."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from specd.utils.formatting import escape_surrogates

RawObject = dict[str, str]  # the JSON text of each member's value
# Well below the recursion limit, so that whether a value can be decoded and encoded never depends on the call stack.
MAX_DEPTH = 800

_DECODER = json.JSONDecoder()
_SEPARATORS = re.compile(r"[\s{:,]*")
_COLON = re.compile(r"\s*:\s*")


def split_object(text: str) -> RawObject:
    """Return the members of `text`, which must be a valid JSON object."""
    members = {}
    position = _skip_pattern(_SEPARATORS, text, 0)
    while text[position] != "}":
        name, position = _DECODER.raw_decode(text, position)
        start = _skip_pattern(_COLON, text, position)
        _, end = _DECODER.raw_decode(text, start)
        members[name] = text[start:end]
        position = _skip_pattern(_SEPARATORS, text, end)
    return members


def join_object(members: Mapping[str, str]) -> str:
    """Return the JSON text of an object. A lone surrogate is escaped, so that the text can be encoded as UTF-8."""
    text = ", ".join(f"{json.dumps(name, ensure_ascii=False)}: {value}" for name, value in members.items())
    return "{" + escape_surrogates(text) + "}"


def encode_members(values: Mapping[str, Any]) -> RawObject:
    return {name: json.dumps(value, ensure_ascii=False) for name, value in values.items()}


def canonicalize(text: str, round_floats: bool) -> str:
    """Return `text` in a form that does not depend on whitespace, string escapes or the order of members."""
    value = json.loads(text, parse_float=float if round_floats else lambda digits: {"\0float": digits})
    return json.dumps(value, sort_keys=True)


def compute_digest(value: object) -> str:
    """Return a digest of the JSON `value`. Output files store it, so its definition cannot change."""
    canonical = json.dumps(json.loads(json.dumps(value)), sort_keys=True)  # the round trip makes all keys strings
    return hashlib.sha256(canonical.encode()).hexdigest()[:16]


def _skip_pattern(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    assert match
    return match.end()
