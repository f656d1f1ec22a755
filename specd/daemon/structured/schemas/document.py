"""A schema document: checks the syntax of its keywords and resolves its references, without any I/O."""

import math
import reprlib
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from specd.daemon.structured.schemas.budget import make_schema_error

Keywords = dict[str, Any]
Schema = Keywords | bool

TYPE_NAMES = ("null", "boolean", "integer", "number", "string", "array", "object")
# The keywords that each draft adds and specd cannot enforce, by a part of the draft's URI. Oldest first.
_UNSUPPORTED_KEYWORDS = {
    "/draft-04/": ("dependencies",),
    "/draft-06/": ("contains",),
    "/draft-07/": ("if",),
    "/2019-09/": (
        "dependentRequired",
        "dependentSchemas",
        "unevaluatedItems",
        "unevaluatedProperties",
        "$recursiveRef",
    ),
    "/2020-12/": ("$dynamicRef",),
}
_DEFAULT_BASE_URI = "file:///schema"  # urljoin resolves relative identifiers only against a hierarchical scheme
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_LIST_KEYWORDS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SCHEMA_KEYWORDS = ("not", "additionalProperties", "additionalItems", "propertyNames")


def is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_list_of(value: Any, is_item: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(is_item, value))


_SYNTAX_GROUPS: list[tuple[tuple[str, ...], str, Callable[[Any], bool]]] = [
    (_SCHEMA_KEYWORDS, "a schema", _is_schema),
    (_SCHEMA_LIST_KEYWORDS, "a list of schemas", lambda value: _is_list_of(value, _is_schema)),
    (("items",), "a schema", lambda value: _is_schema(value) or _is_list_of(value, _is_schema)),
    (
        ("properties", "patternProperties"),
        "an object of schemas",
        lambda value: isinstance(value, dict) and all(map(_is_schema, value.values())),
    ),
    (
        ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
        "a non-negative integer",
        lambda value: is_number(value) and value >= 0 and value % 1 == 0,
    ),
    (("minimum", "maximum"), "a number", is_number),
    (("exclusiveMinimum", "exclusiveMaximum"), "a number", lambda value: is_number(value) or type(value) is bool),
    (("multipleOf",), "a positive number", lambda value: is_number(value) and value > 0),
    (("pattern", "format", "$ref"), "a string", lambda value: isinstance(value, str)),
    (("uniqueItems",), "a boolean", lambda value: isinstance(value, bool)),
    (("enum",), "a list", lambda value: isinstance(value, list)),
    (("required",), "a list of strings", lambda value: _is_list_of(value, lambda name: isinstance(name, str))),
    (
        ("type",),
        f"one or a list of {', '.join(TYPE_NAMES)}",
        lambda value: value in TYPE_NAMES or _is_list_of(value, TYPE_NAMES.__contains__),
    ),
]
_SYNTAX = {keyword: (expected, is_valid) for keywords, expected, is_valid in _SYNTAX_GROUPS for keyword in keywords}
ASSERTION_KEYWORDS = frozenset({*_SYNTAX, "const"})


class SchemaDocument:
    """Subschemas are identified by `id()`, so they must stay alive and unmodified while the document is in use."""

    def __init__(self, root: Keywords) -> None:
        self.root = root
        self._unsupported_keywords = _get_unsupported_keywords(str(root.get("$schema")))
        self._base_uris: dict[int, str] = {}
        self._resources: dict[str, Schema] = {_DEFAULT_BASE_URI: root}
        self._targets: dict[int, Schema] = {}
        self._checked_ids: set[int] = set()

    def validate_keywords(self, schema: Keywords) -> None:
        """Raise RequestError if a keyword of `schema` itself is malformed or unsupported."""
        if id(schema) in self._checked_ids:
            return
        for keyword, value in schema.items():
            if keyword in self._unsupported_keywords:
                raise make_schema_error(f"the keyword {keyword} is not supported. Remove it")
            if keyword in _SYNTAX and not _SYNTAX[keyword][1](value):
                raise make_schema_error(f"{keyword} must be {_SYNTAX[keyword][0]}, got {reprlib.repr(value)}")
        self._checked_ids.add(id(schema))

    def resolve_reference(self, schema: Keywords) -> Schema:
        """Return the target of `schema["$ref"]`, which must be in this document."""
        if id(schema) not in self._targets:
            try:
                self._targets[id(schema)] = self._find_target(schema)
            except (LookupError, TypeError, ValueError):
                raise make_schema_error(
                    f"$ref {schema['$ref'][:200]!r} does not name a schema in this document"
                ) from None
        return self._targets[id(schema)]

    def _find_target(self, schema: Keywords) -> Schema:
        self._index_resources(self.root, _DEFAULT_BASE_URI)
        uri, fragment = _join_uri(self._base_uris[id(schema)], schema["$ref"])
        if fragment and not fragment.startswith("/"):
            return self._resources[f"{uri}#{fragment}"]
        target: Any = self._resources[uri]
        for segment in unquote(fragment).split("/")[1:]:
            target = target[int(segment) if isinstance(target, list) else segment.replace("~1", "/").replace("~0", "~")]
        if not isinstance(target, dict | bool):
            raise TypeError(target)
        self._index_resources(target, uri)  # it may be under an unknown keyword, such as OpenAPI's `components`
        return target

    def _index_resources(self, schema: Any, base_uri: str) -> None:
        if not isinstance(schema, dict) or id(schema) in self._base_uris:
            return
        anchor = schema.get("$anchor")
        identifier = schema.get("$id", schema.get("id"))
        if isinstance(identifier, str):
            uri, fragment = _join_uri(base_uri, identifier)
            anchor = fragment or anchor
            self._resources.setdefault(uri, schema)
            if "$id" in schema or schema is self.root:  # Zod writes a draft 4 `id` as a mere label
                base_uri = uri
        if anchor:
            self._resources[f"{base_uri}#{anchor}"] = schema
        self._base_uris[id(schema)] = base_uri
        for subschema in _iterate_subschemas(schema):
            self._index_resources(subschema, base_uri)


def get_item_schemas(schema: Keywords) -> tuple[list[Schema], Schema]:
    """Return the schemas of an array's first items and the schema of the rest, in the syntax of any draft."""
    items = schema.get("items", True)
    if isinstance(items, list):
        return items, schema.get("additionalItems", True)
    return schema.get("prefixItems", []), items


def get_type_names(schema: Keywords) -> list[str]:
    """Return the types that `schema` allows. `number` implies `integer`."""
    declared = schema.get("type", TYPE_NAMES)
    names = [declared] if isinstance(declared, str) else list(declared)
    return [*names, "integer"] if "number" in names else names


def iterate_bounds(schema: Keywords) -> Iterator[tuple[str, int | float]]:
    """Yield each numeric bound with its keyword. Draft 4's boolean form becomes the numeric one."""
    for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if inclusive in schema:
            yield exclusive if schema.get(exclusive) is True else inclusive, schema[inclusive]
        if is_number(schema.get(exclusive)):
            yield exclusive, schema[exclusive]


def _get_unsupported_keywords(draft_uri: str) -> set[str]:
    """Omit the keywords of drafts later than `draft_uri`, in which they are annotations."""
    keywords: set[str] = set()
    for draft, added_keywords in _UNSUPPORTED_KEYWORDS.items():
        keywords.update(added_keywords)
        if draft in draft_uri:
            break
    return keywords


def _join_uri(base_uri: str, reference: str) -> tuple[str, str]:
    if reference.startswith("#"):
        return base_uri, reference[1:]
    uri, fragment = urldefrag(urljoin(base_uri, reference))
    return uri, fragment


def _iterate_subschemas(schema: Keywords) -> Iterator[Any]:
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            yield from value.values()
        elif keyword in (*_SCHEMA_LIST_KEYWORDS, *_SCHEMA_KEYWORDS, "items"):
            yield from value if isinstance(value, list) else [value]
