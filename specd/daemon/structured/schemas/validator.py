"""Validates a value against a schema in bounded time.

The jsonschema package has no such bound: it backtracks in `re`, and reevaluates a subschema on each path to it.
`format` is an annotation here, as the specification has it.
"""

import operator
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from specd.daemon.structured.schemas.budget import StepBudget
from specd.daemon.structured.schemas.document import (
    Keywords,
    Schema,
    SchemaDocument,
    get_item_schemas,
    get_type_names,
    is_number,
    iterate_bounds,
)
from specd.daemon.structured.schemas.pattern_search import search_pattern

_COMPARISONS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}
_TYPE_NAMES = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
SIZE_KEYWORDS = {
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
    "object": ("minProperties", "maxProperties"),
}


@dataclass(frozen=True, slots=True)
class SchemaViolation:
    keyword: str
    path: tuple[str | int, ...] = ()  # from the root of the value


def get_type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value)) or ("integer" if value.is_integer() else "number")


def freeze_value(value: Any) -> Hashable:
    """Return a key that is equal for equal JSON values: 1 equals 1.0, but not true."""
    if isinstance(value, dict):
        return frozenset((name, freeze_value(item)) for name, item in value.items())
    if isinstance(value, list):
        return tuple(map(freeze_value, value))
    return (bool, value) if isinstance(value, bool) else value


def to_fraction(number: int | float) -> Fraction:
    """Return the decimal that `number` was written as: 1/10 for 0.1."""
    return Fraction(repr(number) if isinstance(number, float) else number)


class SchemaValidator:
    def __init__(self, document: SchemaDocument, budget: StepBudget) -> None:
        self._document = document
        self._budget = budget
        self._enum_keys: dict[int, set[Hashable]] = {}
        # Each entry holds its value, so that the value's id is not reused.
        self._reference_results: dict[tuple[int, int], tuple[Any, SchemaViolation | None]] = {}

    def find_violation(self, schema: Schema, value: Any, keyword: str = "schema") -> SchemaViolation | None:
        """Return the first violation, if any. `keyword` is the one that holds `schema`."""
        self._budget.spend_steps(keyword)
        if isinstance(schema, bool):
            return None if schema else SchemaViolation(keyword)
        return self.find_plain_violation(schema, value) or self._check_combinators(schema, value)

    def find_plain_violation(self, schema: Keywords, value: Any) -> SchemaViolation | None:
        """Like `find_violation`, but skip the $ref and the combinators of `schema` itself."""
        self._document.validate_keywords(schema)
        if violated_keyword := self._check_assertions(schema, value):
            return SchemaViolation(violated_keyword)
        if isinstance(value, dict | list):
            for key, child_keyword, subschema in self._iterate_children(schema, value):
                if violation := self.find_violation(subschema, value[key], child_keyword):
                    return SchemaViolation(violation.keyword, (key, *violation.path))
        return None

    def is_valid(self, schema: Schema, value: Any, keyword: str) -> bool:
        return self.find_violation(schema, value, keyword) is None

    def get_property_schemas(self, schema: Keywords, name: str) -> list[tuple[str, Schema]]:
        """Return each subschema of `schema` that applies to the property `name`, with its keyword."""
        matched = [("properties", schema["properties"][name])] if name in schema.get("properties", ()) else []
        for pattern, subschema in schema.get("patternProperties", {}).items():
            if search_pattern(pattern, name, self._budget):
                matched.append(("patternProperties", subschema))
        return matched or [("additionalProperties", schema.get("additionalProperties", True))]

    def _check_assertions(self, schema: Keywords, value: Any) -> str | None:
        """Return the first violated keyword among those that do not descend into `value`."""
        type_name = get_type_name(value)
        if "type" in schema and type_name not in get_type_names(schema):
            return "type"
        if "const" in schema and not (
            value == schema["const"] and freeze_value(value) == freeze_value(schema["const"])
        ):
            return "const"
        if "enum" in schema and freeze_value(value) not in self._get_enum_keys(schema["enum"]):
            return "enum"
        if is_number(value):
            return _check_number(schema, value)
        if type_name in SIZE_KEYWORDS:
            min_keyword, max_keyword = SIZE_KEYWORDS[type_name]
            if len(value) < schema.get(min_keyword, 0):
                return min_keyword
            if len(value) > schema.get(max_keyword, len(value)):
                return max_keyword
        if type_name == "string" and "pattern" in schema:
            return None if search_pattern(schema["pattern"], value, self._budget) else "pattern"
        if type_name == "array" and schema.get("uniqueItems"):
            self._budget.spend_steps("uniqueItems", len(value))
            return None if len(set(map(freeze_value, value))) == len(value) else "uniqueItems"
        if type_name == "object":
            if not all(name in value for name in schema.get("required", ())):
                return "required"
            if "propertyNames" in schema:
                is_valid = all(self.is_valid(schema["propertyNames"], name, "propertyNames") for name in value)
                return None if is_valid else "propertyNames"
        return None

    def _get_enum_keys(self, values: list[Any]) -> set[Hashable]:
        if id(values) not in self._enum_keys:
            self._enum_keys[id(values)] = set(map(freeze_value, values))
        return self._enum_keys[id(values)]

    def _iterate_children(self, schema: Keywords, value: Any) -> Iterator[tuple[Any, str, Schema]]:
        if isinstance(value, list):
            prefix_schemas, rest_schema = get_item_schemas(schema)
            for index in range(min(len(value), len(prefix_schemas)) if rest_schema is True else len(value)):
                if index < len(prefix_schemas):
                    yield index, "prefixItems", prefix_schemas[index]
                else:
                    yield index, "items", rest_schema
        elif "properties" in schema or "patternProperties" in schema or "additionalProperties" in schema:
            for name in value:
                for keyword, subschema in self.get_property_schemas(schema, name):
                    yield name, keyword, subschema

    def _check_combinators(self, schema: Keywords, value: Any) -> SchemaViolation | None:
        if "$ref" in schema and (violation := self._check_reference(self._document.resolve_reference(schema), value)):
            return violation
        for subschema in schema.get("allOf", ()):
            if violation := self.find_violation(subschema, value, "allOf"):
                return violation
        if "anyOf" in schema and not any(self.is_valid(option, value, "anyOf") for option in schema["anyOf"]):
            return SchemaViolation("anyOf")
        if "oneOf" in schema and sum(self.is_valid(option, value, "oneOf") for option in schema["oneOf"]) != 1:
            return SchemaViolation("oneOf")
        if "not" in schema and self.is_valid(schema["not"], value, "not"):
            return SchemaViolation("not")
        return None

    def _check_reference(self, target: Schema, value: Any) -> SchemaViolation | None:
        key = (id(target), id(value))
        if key not in self._reference_results:
            self._reference_results[key] = (value, SchemaViolation("$ref"))  # the result of a cycle
            self._reference_results[key] = (value, self.find_violation(target, value, "$ref"))
        return self._reference_results[key][1]


def _check_number(schema: Keywords, number: int | float) -> str | None:
    for keyword, bound in iterate_bounds(schema):
        if not _COMPARISONS[keyword](number, bound):
            return keyword
    if "multipleOf" in schema and to_fraction(number) % to_fraction(schema["multipleOf"]):
        return "multipleOf"
    return None
