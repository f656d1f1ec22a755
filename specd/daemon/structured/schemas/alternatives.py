"""Normalizes schemas into a union of alternatives that have no $ref or combinator left."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from specd.daemon.structured.schemas.budget import StepBudget, make_schema_error
from specd.daemon.structured.schemas.document import (
    ASSERTION_KEYWORDS,
    TYPE_NAMES,
    Keywords,
    Schema,
    SchemaDocument,
    get_item_schemas,
    get_type_names,
)
from specd.daemon.structured.schemas.numbers import Interval
from specd.daemon.structured.schemas.strings import enumerate_matches
from specd.daemon.structured.schemas.validator import SIZE_KEYWORDS, SchemaValidator, freeze_value
from specd.errors import RequestError

MAX_SIZE = 2**31 - 1  # llguidance's largest repetition count. No output is as long.


@dataclass(frozen=True, slots=True)
class Alternative:
    """The values that satisfy the plain keywords of all `schemas`, and satisfy none of `excluded`."""

    schemas: tuple[Keywords, ...] = ()
    excluded: tuple[Schema, ...] = ()

    def intersect(self, other: "Alternative") -> "Alternative":
        schemas = {id(schema): schema for schema in self.schemas + other.schemas}
        return Alternative(tuple(schemas.values()), self.excluded + other.excluded)

    def get_values(self, keyword: str) -> list[Any]:
        return [schema[keyword] for schema in self.schemas if keyword in schema]

    def get_type_names(self) -> list[str]:
        declared = [get_type_names(schema) for schema in self.schemas if "type" in schema]
        return [name for name in TYPE_NAMES if all(name in names for names in declared)]

    def get_constants(self) -> list[Any] | None:
        """Return the shortest `const` or `enum`, if there is one."""
        enums = sorted(self.get_values("enum"), key=len)
        return self.get_values("const")[:1] or (enums[0] if enums else None)

    def get_size_range(self, type_name: str) -> tuple[int, int | None]:
        min_keyword, max_keyword = SIZE_KEYWORDS[type_name]
        max_size = int(min(self.get_values(max_keyword), default=MAX_SIZE))
        min_size = int(max(self.get_values(min_keyword), default=0))
        if min_size >= MAX_SIZE:
            raise make_schema_error(f"{min_keyword} must be less than {MAX_SIZE:,}, got {min_size:,}")
        return min_size, max_size if max_size < MAX_SIZE else None

    def get_property_names(self, keyword: str) -> list[str]:
        """Return the names in `properties` or `required`, or the patterns in `patternProperties`, in order."""
        return list(dict.fromkeys(name for names in self.get_values(keyword) for name in names))

    def get_item_schemas(self, index: int) -> list[Schema]:
        pairs = map(get_item_schemas, self.schemas)
        return [prefix[index] if index < len(prefix) else rest for prefix, rest in pairs]

    def get_prefix_length(self) -> int:
        return max((len(get_item_schemas(schema)[0]) for schema in self.schemas), default=0)


def make_exclusion_error(type_name: str) -> RequestError:
    return make_schema_error(
        f"oneOf or not excludes some values of type {type_name}, in a way that cannot be enforced. Use anyOf"
    )


class SchemaNormalizer:
    def __init__(self, document: SchemaDocument, budget: StepBudget) -> None:
        self.budget = budget
        self.validator = SchemaValidator(document, budget)
        self._document = document
        self._expansions: dict[int, list[Alternative]] = {}
        self._negations: dict[tuple[int, ...], Keywords] = {}
        self._pattern_schemas: dict[str, Keywords] = {}

    def expand_schemas(self, schemas: Sequence[Schema]) -> list[Alternative]:
        """Return the alternatives of the intersection of `schemas`."""
        alternatives = [Alternative()]
        for schema in schemas:
            alternatives = self._intersect_unions(alternatives, self._expand_schema(schema), "allOf")
        return alternatives

    def expand_excluded(self, alternative: Alternative, type_name: str) -> list[Alternative]:
        """Return alternatives that cover at least the values of `type_name` that `alternative` excludes."""
        others = [other for schema in alternative.excluded for other in self._expand_schema(schema)]
        self.budget.spend_steps("oneOf", len(others))
        return [other for other in others if type_name in other.get_type_names()]

    def negate_schemas(self, schemas: Sequence[Schema]) -> Keywords:
        """Return a schema for the values outside the intersection of `schemas`: the same object for the same ones."""
        return self._negations.setdefault(tuple(map(id, schemas)), {"not": {"allOf": list(schemas)}})

    def get_pattern_schema(self, pattern: str) -> Keywords:
        """Return a schema for `pattern`: the same object for the same one."""
        return self._pattern_schemas.setdefault(pattern, {"pattern": pattern})

    def skip_references(self, schema: Schema) -> Schema:
        """Return the target of a $ref that has only annotations beside it, so that its uses share one rule."""
        if (
            isinstance(schema, dict)
            and ASSERTION_KEYWORDS.intersection(schema) == {"$ref"}
            and "discriminator" not in schema
        ):
            self._document.validate_keywords(schema)
            return self._document.resolve_reference(schema)
        return schema

    def get_property_schemas(self, alternative: Alternative, name: str) -> list[Schema]:
        self.budget.spend_steps("properties", len(alternative.schemas))
        name_schemas = alternative.get_values("propertyNames")
        if not all(self.validator.is_valid(schema, name, "propertyNames") for schema in name_schemas):
            return [False]
        matches = (self.validator.get_property_schemas(schema, name) for schema in alternative.schemas)
        return [subschema for matched in matches for _, subschema in matched if subschema is not True]

    def filter_values(self, alternative: Alternative, values: Sequence[Any]) -> list[Any]:
        """Return those of `values` that belong to `alternative`."""
        self.budget.spend_steps("enum", len(values) * len(alternative.schemas))
        return [
            value
            for value in values
            if not any(self.validator.find_plain_violation(schema, value) for schema in alternative.schemas)
            and not any(self.validator.is_valid(schema, value, "oneOf") for schema in alternative.excluded)
        ]

    def enumerate_values(self, schemas: Sequence[Schema], max_count: int) -> list[Any] | None:
        """Return the values that satisfy `schemas`, or None if they are not known to be few.

        `max_count` bounds the values that are derived from a range or a pattern, not those that the schemas list.
        """
        values: dict[Hashable, Any] = {}
        for alternative in self.expand_schemas(schemas):
            if (candidates := _enumerate_candidates(alternative, max_count)) is None:
                return None
            values |= {freeze_value(value): value for value in self.filter_values(alternative, candidates)}
        return list(values.values())

    def is_unsatisfiable(self, schemas: Sequence[Schema]) -> bool:
        """Return True only if no value satisfies `schemas`. It does not look inside arrays and objects."""
        return self.enumerate_values(schemas, max_count=0) == []

    def may_violate(self, schemas: Sequence[Schema], other_schemas: Sequence[Schema]) -> bool:
        """Return False only if every value that satisfies `schemas` satisfies `other_schemas` too."""
        if all(other is True or other == {} or other in schemas for other in other_schemas):
            return False
        return not self.is_unsatisfiable([*schemas, self.negate_schemas(other_schemas)])

    def _expand_schema(self, schema: Schema) -> list[Alternative]:
        if isinstance(schema, bool):
            return [Alternative()] if schema else []
        if id(schema) not in self._expansions:
            self._expansions[id(schema)] = []  # the result of a cycle that consumes no input
            self._expansions[id(schema)] = self._expand_keywords(schema)
        return self._expansions[id(schema)]

    def _expand_keywords(self, schema: Keywords) -> list[Alternative]:
        """Keywords apply in their order of appearance, which gives the order of the properties."""
        self._document.validate_keywords(schema)
        alternatives = [Alternative() if "properties" in schema else Alternative((schema,))]
        for keyword, value in schema.items():
            match keyword:
                case "properties" | "additionalProperties":
                    options = [Alternative((schema,))]
                case "$ref":
                    options = self._expand_schema(self._document.resolve_reference(schema))
                case "allOf":
                    options = self.expand_schemas(value)
                case "anyOf":
                    options = [option for subschema in value for option in self._expand_schema(subschema)]
                case "oneOf":
                    options = self._expand_one_of(value)
                case "not":
                    options = [] if value in (True, {}) else [Alternative(excluded=(value,))]
                case _:
                    continue
            alternatives = self._intersect_unions(alternatives, options, keyword)
        return alternatives

    def _expand_one_of(self, branches: list[Schema]) -> list[Alternative]:
        expansions = [self._expand_schema(branch) for branch in branches]
        options = [option for expansion in expansions for option in expansion]
        if self._have_distinct_tags(options):
            return options
        self.budget.spend_steps("oneOf", len(options) * len(branches) // 20)
        return [
            Alternative(option.schemas, (*option.excluded, *branches[:index], *branches[index + 1 :]))
            for index, expansion in enumerate(expansions)
            for option in expansion
        ]

    def _have_distinct_tags(self, options: list[Alternative]) -> bool:
        """Return whether all are distinct constants, or objects with distinct constants in one required property.

        These common unions are recognized in linear time, without excluding each branch from each other one.
        """
        if _are_disjoint([option.get_constants() for option in options]):
            return True
        if any(option.get_type_names() != ["object"] for option in options):
            return False
        required = [option.get_property_names("required") for option in options]
        return any(
            _are_disjoint([self.enumerate_values(self.get_property_schemas(option, name), 0) for option in options])
            for name in set(required[0]).intersection(*required[1:])
        )

    def _intersect_unions(self, first: list[Alternative], second: list[Alternative], keyword: str) -> list[Alternative]:
        intersections = []
        for left in first:
            for right in second:
                intersection = left.intersect(right)
                intersections.append(intersection)
                self.budget.spend_steps(keyword, 1 + len(intersection.schemas) // 4 + len(intersection.excluded) // 20)
        return intersections


def _enumerate_candidates(alternative: Alternative, max_count: int) -> list[Any] | None:
    if (constants := alternative.get_constants()) is not None:
        return constants
    candidates: list[Any] = []
    for type_name in alternative.get_type_names():
        values: Sequence[Any] | None = None
        if type_name in ("null", "boolean"):
            values = [None] if type_name == "null" else [True, False]
        elif type_name == "integer":
            low, high = Interval.from_schemas(alternative.schemas).get_multipliers(Fraction(1))
            values = range(low, high + 1) if high - low < max_count else None
        elif type_name == "string" and max_count:
            matches = (enumerate_matches(pattern, max_count) for pattern in alternative.get_values("pattern"))
            values = next((texts for texts in matches if texts is not None), None)
        if values is None:
            return None
        candidates += values
    return candidates


def _are_disjoint(value_lists: list[list[Any] | None]) -> bool:
    keys = [freeze_value(value) for values in value_lists for value in values or ()]
    return None not in value_lists and len(set(keys)) == len(keys)
