"""Renders the config file that `specd service --install` writes."""

from collections.abc import Mapping
from typing import Any

import tomlkit

from specd.config.loader import DAEMON_SETTING_SPECS
from specd.errors import SettingError


def render_config_file(values: Mapping[str, Any]) -> str:
    """Return TOML text that documents every setting. Settings that are not in `values` are commented out."""
    sections = ["# specd's settings. After a change, reload the service.\n"]
    for name, setting in DAEMON_SETTING_SPECS.items():
        sections.append(f"# {setting.format_help()}\n{_render_assignment(name, values.get(name))}")
    return "\n".join(sections)


def _render_assignment(name: str, value: Any) -> str:
    if value is None:
        return f"# {name} =\n"
    if not isinstance(value, dict):
        return tomlkit.dumps({name: value})
    table = tomlkit.inline_table()  # a table with a header would include the keys that follow it
    try:
        table.update(value)
    except tomlkit.exceptions.TOMLKitError as error:
        raise SettingError(f"{name} contains a null, which TOML cannot represent.") from error
    return tomlkit.dumps({name: table})
