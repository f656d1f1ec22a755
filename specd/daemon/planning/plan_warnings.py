"""The warnings of a plan: settings that have no effect, devices that are not used, and missing libraries."""

from collections.abc import Sequence
from dataclasses import replace

from specd.backends.protocol import CPU, ModelSpec
from specd.backends.registry import AUTO, BACKENDS, get_install_hint
from specd.config.settings import NO_DRAFT, ModelSettings
from specd.daemon.planning.devices import DeviceProbe
from specd.daemon.planning.policy import Policies
from specd.daemon.planning.selected_model import SelectedModel
from specd.errors import ModelError


def get_setting_warnings(requested_settings: ModelSettings, draft: str, no_speculation_reason: str | None) -> list[str]:
    """Return a warning for each setting that has no effect with the selected `draft`.

    They follow `no_speculation_reason` if that disables a draft.
    """
    warnings = []
    if no_speculation_reason and requested_settings.draft != NO_DRAFT:
        warnings.append(no_speculation_reason)
        if requested_settings.draft != AUTO:
            warnings.append(f"--draft {requested_settings.draft} has no effect with this target.")
    return warnings + replace(requested_settings, draft=draft).get_warnings()


def check_libraries(spec: ModelSpec, dry_run: bool) -> list[str]:
    """Raise ModelError if the libraries of the backend are missing. With `dry_run`, return that as a warning."""
    if BACKENDS[spec.backend].is_installed:
        return []
    chip = spec.graph_config.chip if spec.graph_config else None
    message = f"The {spec.backend} backend's libraries are not installed. {get_install_hint(spec.backend, chip)}"
    if not dry_run:
        raise ModelError(f"{message} To run without them, use --backend cpu.")
    return [message]


def get_device_warnings(
    models: Sequence[SelectedModel], settings: ModelSettings, policies: Policies, probe: DeviceProbe
) -> list[str]:
    """Return the warnings about accelerators that are not used, and about settings that the devices ignore."""
    warnings = [model.fallback_warning for model in models if model.fallback_warning]
    if models[0].device == CPU:
        warnings += [f"{error} Its devices are not used." for error in probe.errors]
    for policy in policies.values():
        warnings += policy.get_warnings(models, settings)
    return warnings
