"""The declaration of a setting, and the validation of its value from any source."""

import difflib
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from specd.errors import SettingError
from specd.utils.formatting import escape_surrogates

LabelFunction = Callable[[str], str]  # maps the name of a setting to the user's spelling of it, such as its flag
SettingsT = TypeVar("SettingsT", bound="Settings")

MAX_ECHOED_NAME_LENGTH = 100

# For each value type of a setting: its description in messages, and the Python types that it accepts.
_VALUE_TYPES: dict[type, tuple[str, tuple[type, ...]]] = {
    bool: ("true or false", (bool,)),
    int: ("an integer", (int,)),
    float: ("a number", (int, float)),
    str: ("a string", (str,)),
    tuple: ("a string or a list of strings", (str, list, tuple)),
    list: ("a list of integers, such as 128,512", (str, int, list, tuple)),
    dict: ("a mapping", (Mapping,)),
}


@dataclass(frozen=True, slots=True)
class SettingSpec:
    """The declaration of one setting, from which its flag, environment variable and config key are derived."""

    value_type: type  # a key of _VALUE_TYPES
    default: Any
    metavar: str
    help: str
    limits: tuple[float, float] | None = None  # the minimum and the maximum, both inclusive
    choices: tuple[str, ...] = ()
    validator: Callable[[str, Any], Any] | None = None  # (label, value) -> the normalized value, after further checks

    def format_help(self) -> str:
        sentences = [self.help]
        if self.choices:
            sentences.append(f"One of: {', '.join(self.choices)}.")
        if self.default not in (None, ()):
            sentences.append(f"Default: {self.default}.")
        return " ".join(sentences)

    def validate(self, label: str, value: Any) -> Any:
        """Return `value` normalized. Raise a SettingError for the field `label` if it is invalid."""
        validate_value(label, value, self.value_type, self.limits)
        if self.choices and value not in self.choices:
            choices = ", ".join(self.choices)
            raise SettingError(f"{label} is {reprlib.repr(value)}, but must be one of: {choices}.", param=label)
        if self.validator:
            return self.validator(label, value)
        return self.value_type(value)


@dataclass(frozen=True)
class Settings:
    """The base class of a group of settings. Each field is the result of `declare_setting`."""

    @classmethod
    def get_specs(cls) -> dict[str, SettingSpec]:
        return {setting_field.name: setting_field.metadata["spec"] for setting_field in fields(cls)}

    @classmethod
    def parse(cls: type[SettingsT], values: Mapping[str, Any], get_label: LabelFunction = str) -> SettingsT:
        """Return the validated settings from `values`. Other keys are ignored, and None selects the default."""
        validated_values = {
            name: spec.validate(get_label(name), values[name])
            for name, spec in cls.get_specs().items()
            if values.get(name) is not None
        }
        settings = cls(**validated_values)
        settings.validate_consistency(get_label)
        return settings

    def validate_consistency(self, get_label: LabelFunction) -> None:
        """Raise SettingError if two settings conflict."""

    def get_overrides(self) -> dict[str, Any]:
        """Return the values that differ from their defaults, by name."""
        values = vars(self)
        return {name: values[name] for name, spec in self.get_specs().items() if values[name] != spec.default}


def declare_setting(value_type: type, default: Any, metavar: str, help: str, **constraints: Any) -> Any:
    """Return the dataclass field of a setting. `constraints` are the remaining fields of SettingSpec."""
    return field(default=default, metadata={"spec": SettingSpec(value_type, default, metavar, help, **constraints)})


def format_flag(name: str) -> str:
    """Return the command-line flag of the setting `name`."""
    return "--" + name.replace("_", "-")


def validate_value(
    label: str, value: Any, value_type: type, limits: tuple[float, float] | None = None, subject: str = ""
) -> None:
    """Raise a SettingError for the field `label` unless `value` has the type `value_type` and is within `limits`.

    `subject` replaces `label` in the message, where `value` is a part or a property of the field.
    """
    subject = subject or label
    type_description, accepted_types = _VALUE_TYPES[value_type]
    if not issubclass(type(value), accepted_types) or (type(value) is bool) != (value_type is bool):
        raise SettingError(f"{subject} is {reprlib.repr(value)}, but must be {type_description}.", param=label)
    if limits and not limits[0] <= value <= limits[1]:
        message = f"{subject} is {reprlib.repr(value)}, but must be from {limits[0]} to {limits[1]}."
        raise SettingError(message, param=label)
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            message = f"{subject} is not UTF-8 text: character {error.start} is a lone surrogate."
            raise SettingError(message, param=label) from error


def find_similar_name(name: object, known_names: Collection[str], cutoff: float = 0.7) -> str | None:
    """Return the element of `known_names` that is closest to `name`, or None if no similarity reaches `cutoff`."""
    matches = difflib.get_close_matches(str(name)[:MAX_ECHOED_NAME_LENGTH].lower(), known_names, n=1, cutoff=cutoff)
    return matches[0] if matches else None


def validate_known_names(
    names: Collection[object], known_names: Collection[str], description: str, parent: str = ""
) -> None:
    """Raise a SettingError for the first of `names` that is not in `known_names`.

    `description` completes "is not a known ...". `parent` is the field that contains the names.
    """
    for name in names:
        if name in known_names:
            continue
        similar_name = find_similar_name(name, known_names)
        hint = f"Did you mean {similar_name}?" if similar_name else f"The known names are: {', '.join(known_names)}."
        param = escape_surrogates(str(name)[:MAX_ECHOED_NAME_LENGTH])
        message = f"{reprlib.repr(name)} is not a known {description}. {hint}"
        raise SettingError(message, param=f"{parent}.{param}" if parent else param)
