"""Merges a daemon's settings. Flags and arguments override SPECD_* variables, which override the config file."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specd.config.fields import LabelFunction, validate_known_names
from specd.config.settings import ModelSettings, ServeSettings
from specd.errors import SettingError
from specd.utils.files import read_text_file
from specd.utils.formatting import get_first_line

DAEMON_SETTING_SPECS = ModelSettings.get_specs() | ServeSettings.get_specs()
MAX_CONFIG_CHARACTERS = 1_000_000


def merge_settings(
    values: Mapping[str, Any], config_path: str | os.PathLike[str] | None, get_label: LabelFunction = str
) -> dict[str, Any]:
    """Return the validated settings from `values`, the environment and the config file. Unset ones are omitted."""
    explicit_values = {
        name: DAEMON_SETTING_SPECS[name].validate(get_label(name), value)
        for name, value in values.items()
        if value not in (None, ())
    }
    config_path = config_path or os.environ.get("SPECD_CONFIG")
    file_values = read_config_file(Path(config_path)) if config_path else {}
    return file_values | _read_environment() | explicit_values


def read_config_file(path: Path) -> dict[str, Any]:
    """Return the validated settings in the TOML file at `path`."""
    import tomlkit  # slow to import, and most commands have no config file

    text = read_text_file(path, f"the config file {path}", MAX_CONFIG_CHARACTERS, SettingError)
    try:
        table = tomlkit.parse(text).unwrap()
    except (tomlkit.exceptions.TOMLKitError, RecursionError) as error:
        raise SettingError(f"The config file {path} is not valid TOML: {get_first_line(error)}.") from error
    validate_known_names(table, DAEMON_SETTING_SPECS, f"key of {path}")
    return {name: DAEMON_SETTING_SPECS[name].validate(f"{name} in {path}", value) for name, value in table.items()}


def _read_environment() -> dict[str, Any]:
    """Return the validated settings in the SPECD_* variables that are not empty."""
    values = {}
    for name, spec in DAEMON_SETTING_SPECS.items():
        variable = f"SPECD_{name.upper()}"
        text = os.environ.get(variable)
        if text:
            values[name] = spec.validate(variable, _parse_variable(text, spec.value_type))
    return values


def _parse_variable(text: str, value_type: type) -> Any:
    """Return `text` converted to `value_type`, or unchanged if that fails, so that validation reports it."""
    try:
        if value_type is dict:
            return json.loads(text)
        if value_type is bool:
            return json.loads(text.lower())
        if value_type in (list, tuple):  # their validators split the text
            return text
        return value_type(text)
    except (ValueError, RecursionError):
        return text
