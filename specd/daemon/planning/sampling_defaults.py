"""Fills in the sampling parameters that a request omits: from the daemon's config, then generation_config.json."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from specd.checkpoint.files import Checkpoint
from specd.config.request_settings import NEUTRAL_SAMPLING, RequestSettings
from specd.config.settings import ServeSettings
from specd.errors import SettingError

OPENAI_TEMPERATURE = 1.0


def read_generation_config(checkpoint: Checkpoint) -> tuple[dict[str, Any], list[str]]:
    """Return the valid sampling parameters in generation_config.json, and a warning for each invalid one."""
    generation_config = checkpoint.read_json("generation_config.json")
    parameters = {}
    warnings = []
    for name, spec in RequestSettings.get_specs().items():
        if name not in NEUTRAL_SAMPLING or generation_config.get(name) is None:
            continue
        try:
            parameters[name] = spec.validate(f"{name} in generation_config.json", generation_config[name])
        except SettingError as error:
            warnings.append(f"{error} It is not used as a default.")
    return parameters, warnings


def merge_sampling_defaults(
    checkpoint_defaults: Mapping[str, Any], settings: ServeSettings, greedy_only: bool
) -> dict[str, Any]:
    """Return the defaults for requests that sample. They always include `temperature`."""
    if greedy_only:
        return {"temperature": 0.0}
    return {"temperature": OPENAI_TEMPERATURE, **checkpoint_defaults, **(settings.sampling_defaults or {})}


def apply_sampling_defaults(settings: RequestSettings, defaults: Mapping[str, Any]) -> RequestSettings:
    """Return `settings` with omitted parameters taken from `defaults`. Greedy requests get none of them."""
    if not settings.is_sampled:
        return settings
    filled_settings = replace(settings, **{**defaults, **settings.get_overrides()})
    return filled_settings if filled_settings.is_sampled else replace(settings, temperature=0.0)
