"""Click options generated from the declared settings. An option that is omitted has the value None."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import click

from specd.config.fields import Settings, SettingSpec, format_flag
from specd.config.loader import merge_settings

SETTINGS_HELP = (
    "Model and daemon options can also be set by environment variables, such as SPECD_MAX_CONTEXT, "
    "or in the --config file."
)
# This type only enables shell completion. The code that opens the file reports any error.
FILE_PATH = click.Path(readable=False)


def add_settings_options(*groups: type[Settings]) -> Callable[[click.Command], click.Command]:
    """Return a decorator that adds --config, and an option for each setting of `groups`, to a command."""

    def add_options(command: click.Command) -> click.Command:
        for group in groups:
            command.params += [_create_option(name, setting) for name, setting in group.get_specs().items()]
        config_option = click.Option(["--config"], type=FILE_PATH, metavar="FILE", help="A TOML file of settings.")
        command.params.append(config_option)
        return command

    return add_options


def load_daemon_settings(values: Mapping[str, Any], *groups: type[Settings]) -> dict[str, Any]:
    """Return the settings from the flags of `groups` in `values`, merged with the environment and the config file."""
    flag_values = {name: values[name] for group in groups for name in group.get_specs()}
    return merge_settings(flag_values, values["config"], format_flag)


def _create_option(name: str, setting: SettingSpec) -> click.Option:
    if setting.value_type is bool:
        return _create_boolean_option(name, setting)

    def complete_choice(context: click.Context, option: click.Parameter, prefix: str) -> list[str]:
        return [choice for choice in setting.choices if choice.startswith(prefix)]

    return click.Option(
        [format_flag(name)],
        type=_get_option_type(setting),
        multiple=setting.value_type is tuple,
        metavar=setting.metavar,
        help=setting.format_help(),
        shell_complete=complete_choice if setting.choices else None,
    )


def _create_boolean_option(name: str, setting: SettingSpec) -> click.Option:
    """Return a flag that inverts the default of `setting`: --NAME, or --no-NAME if the default is true."""

    def convert_flag(context: click.Context, option: click.Parameter, is_present: bool) -> bool | None:
        return not setting.default if is_present else None

    flag_name = format_flag(f"no_{name}" if setting.default else name)
    return click.Option([flag_name, name], is_flag=True, help=setting.help, callback=convert_flag)


def _get_option_type(setting: SettingSpec) -> Any:
    if setting.value_type in (int, float):
        return setting.value_type
    metavar = setting.metavar.partition("|")[0]
    if metavar == "JSON":
        return _parse_json
    return FILE_PATH if metavar in ("FILE", "PATH", "MODEL") else str


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it is not JSON ({error}).") from error
