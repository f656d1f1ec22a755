"""The validation of finished outputs."""

import json
import random
import re

import pytest

from specd.api.results import ToolCall
from specd.daemon.structured.schemas.budget import StepBudget
from specd.daemon.structured.schemas.pattern_search import search_pattern
from specd.errors import RequestError
from tests.daemon.structured.helpers import validate_text


@pytest.mark.parametrize(
    ("schema", "valid_text", "invalid_text", "expected_message"),
    [
        ({"minimum": 1234567890123456789}, "1234567890123456789", "1234567890123456788", "minimum"),
        ({"exclusiveMaximum": 1}, "0.9", "0.99999999999999999999", "exclusiveMaximum"),
        ({"multipleOf": 0.1}, "0.3", "0.35", "multipleOf"),
        ({"type": "number"}, "1e308", "1e309", "type number"),
        ({"type": "object"}, '{"a": 1, "b": 1}', '{"a": 1, "\\u0061": 1}', "'a' of additionalProperties"),
        ({"type": "object"}, "{}", '{"a": ', "not complete JSON"),
        ({"items": {"uniqueItems": True}}, "[[1, true]]", "[[], [1, 1.0]]", r"uniqueItems at \$\[1\]"),
        ({"oneOf": [{"minimum": 1}, {"maximum": 2}]}, "3", "2", "oneOf"),
        ({"pattern": r"^(\S+\s*){50,200}$"}, json.dumps("abcdef " * 10), json.dumps("abcdef " * 201), "pattern"),
        ({"items": {"$ref": "#"}}, "[[]]", "[" * 5000 + "]" * 5000, "nested too deeply"),
        ({"items": {"$ref": "other.json"}}, "[]", "[1]", "does not name a schema in this document"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_output_is_rejected_by_keyword(schema, valid_text, invalid_text, expected_message):
    validate_text(valid_text, json_schema=schema)
    with pytest.raises(RequestError, match=expected_message):
        validate_text(invalid_text, json_schema=schema)


def test_shared_references_are_evaluated_once():
    definitions = {f"d{index}": {"anyOf": [{"$ref": f"#/$defs/d{index + 1}"}] * 2} for index in range(60)}
    with pytest.raises(RequestError, match="violates the schema's anyOf"):
        validate_text("1", json_schema={"$ref": "#/$defs/d0", "$defs": definitions | {"d60": False}})


@pytest.mark.parametrize(("strict", "tool_choice"), [(True, "auto"), (False, "required")])
def test_only_strict_or_required_arguments_must_match_their_parameters(strict, tool_choice):
    function = {"name": "f", "parameters": {"required": ["city"]}}
    calls = [ToolCall(0, "id", "f", "{}")]
    validate_text("Text", calls, tools=[{"function": function}])
    with pytest.raises(RequestError, match="The call of f violates the schema's required"):
        validate_text("", calls, tools=[{"function": function | {"strict": strict}}], tool_choice=tool_choice)


def generate_pattern(generator, depth=3):
    if depth == 0:
        return generator.choice(["a", "b", " ", ".", r"\w", r"\S", "[^a]", "[a-b1]", "^", "$", r"\b", "(?<!a)"])
    first = generate_pattern(generator, depth - 1)
    second = generate_pattern(generator, generator.randrange(depth))
    templates = ["{}{}", "{}{}", "({}|{})", "({})*{}", "({})+?{}", "({}){{2,3}}{}", "(?={}){}", "(?!{}){}"]
    return generator.choice(templates).format(first, second)


def test_pattern_search_agrees_with_re():
    generator = random.Random(0)
    for _ in range(300):
        pattern = generate_pattern(generator)
        for _ in range(10):
            text = "".join(generator.choices("ab 1", k=generator.randrange(7)))
            assert search_pattern(pattern, text, StepBudget(100_000)) == bool(re.search(pattern, text)), (pattern, text)
