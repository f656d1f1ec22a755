"""Validates the structure of a request against msgspec types, and reports each failure as a SettingError.

`label` is always the path of the value in the request, such as `messages[1].content`. It becomes `error.param`.
"""

import reprlib
from collections.abc import Mapping, Sequence
from functools import cache
from types import UnionType
from typing import Annotated, Any, ClassVar, Literal, TypeVar, Union, get_args, get_origin

import msgspec

from specd.config.fields import validate_known_names, validate_value
from specd.errors import SettingError

JsonObject = Mapping[Any, Any]

_TAG_FIELD = "type"  # msgspec's default
_TYPE_DESCRIPTIONS: dict[Any, str] = {str: "a string", bool: "true or false", JsonObject: "an object"}


class RequestObject(msgspec.Struct, frozen=True):
    """The base of the structs that declare the fields of an object in a request.

    A field accepts null only if its type includes None. An `Annotated` type needs a `description` for error messages.
    """

    OMITTED_IF_FALSY: ClassVar[tuple[str, ...]] = ()  # fields for which a falsy value of any type means the default


RequestObjectT = TypeVar("RequestObjectT", bound=RequestObject)


def parse_struct(label: str, value: Any, struct_class: type[RequestObjectT]) -> RequestObjectT:
    """Return the object `value` as a `struct_class`, whose fields hold the original, unconverted values.

    The fields are validated one at a time, in declaration order, since msgspec reports the path of a failure only
    as part of its message, and cannot suggest a name for an unknown field.
    """
    validate_object(label, value)
    validate_known_names(value, _get_known_names(struct_class), f"field of {label}", label)
    arguments = {}
    for name, field_type, is_required in _get_fields(struct_class):
        if name in value and (name not in struct_class.OMITTED_IF_FALSY or value[name]):
            arguments[name] = _parse_field(f"{label}.{name}", value[name], field_type)
        elif is_required:
            raise SettingError(f"{label}.{name} is required.", param=f"{label}.{name}")
    return struct_class(**arguments)


def select_struct_class(
    label: str, value: Any, struct_classes: Sequence[type[RequestObjectT]], default_tag: str | None = None
) -> type[RequestObjectT]:
    """Return the one of `struct_classes` whose tag is the `type` of the object `value`, or else `default_tag`."""
    validate_object(label, value)
    tag = value.get(_TAG_FIELD, default_tag)
    for struct_class in struct_classes:
        if struct_class.__struct_config__.tag == tag:
            return struct_class
    supported_tags = ", ".join(str(struct_class.__struct_config__.tag) for struct_class in struct_classes)
    message = f"{label}.{_TAG_FIELD} is {reprlib.repr(tag)}, but specd supports only {supported_tags}."
    raise SettingError(message, param=f"{label}.{_TAG_FIELD}")


def validate_object(label: str, value: Any) -> None:
    if not isinstance(value, (dict, Mapping)):  # the check for dict is several times faster
        raise create_value_error(label, value, _TYPE_DESCRIPTIONS[JsonObject])


def validate_type(label: str, value: Any, expected_type: Any) -> None:
    """Raise a SettingError unless `value` conforms to the msgspec type `expected_type`."""
    if isinstance(value, str) and not value.isascii():
        validate_value(label, value, str)  # msgspec accepts a lone surrogate, or raises UnicodeEncodeError for it
    if isinstance(value, (set, frozenset)):  # msgspec would convert it to a list, but msgpack cannot encode it
        raise create_value_error(label, value, _describe_type(expected_type))
    try:
        msgspec.convert(value, expected_type)
    except msgspec.ValidationError as error:
        raise create_value_error(label, value, _describe_type(expected_type)) from error


def create_value_error(label: str, value: Any, expected: str) -> SettingError:
    """Return the error for a `value` that is not what the phrase `expected` describes."""
    if isinstance(value, list | tuple) and len(value) > reprlib.aRepr.maxlist:
        actual = f"a list of {len(value):,} items"
    else:
        actual = reprlib.repr(value)
    return SettingError(f"{label} is {actual}, but must be {expected}.", param=label)


def _parse_field(label: str, value: Any, field_type: Any) -> Any:
    if field_type is Any:
        return value
    if isinstance(field_type, type) and issubclass(field_type, RequestObject):
        return parse_struct(label, value, field_type)
    validate_type(label, value, field_type)
    return value


def _describe_type(expected_type: Any) -> str:
    origin = get_origin(expected_type)
    arguments = get_args(expected_type)
    if origin in (Union, UnionType):  # `T | None`
        return _describe_type(arguments[0])
    if origin is Annotated:
        return str(arguments[1].description)
    if origin is Literal:
        return f"one of: {', '.join(arguments)}"
    return _TYPE_DESCRIPTIONS[expected_type]


@cache
def _get_fields(struct_class: type[RequestObject]) -> list[tuple[str, Any, bool]]:
    """Return the name and the type of each field, and whether it is required."""
    return [(field.name, field.type, field.required) for field in msgspec.structs.fields(struct_class)]


@cache
def _get_known_names(struct_class: type[RequestObject]) -> tuple[str, ...]:
    if struct_class.__struct_config__.tag is None:
        return struct_class.__struct_fields__
    return (_TAG_FIELD, *struct_class.__struct_fields__)
