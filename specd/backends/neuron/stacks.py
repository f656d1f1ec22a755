"""Which Neuron library versions support which chips. This module imports neither library."""

import re
from importlib import metadata

from specd.errors import SettingError

INF2, TRN1, TRN2, TRN3 = "inf2", "trn1", "trn2", "trn3"
NXD_DISTRIBUTION = "neuronx-distributed-inference"
# The first supported version and the first that is not, from the package manifests of SDK 2.28 to 2.31.
NXD_VERSION_RANGES = {INF2: ("0.8", "0.9"), TRN1: ("0.8", "0.9"), TRN2: ("0.8", None), TRN3: ("0.9", None)}
NEURONX_CHIPS = (INF2, TRN1)


def get_backends(chip: str) -> list[str]:
    """Return the backends that support `chip`, the preferred one first."""
    return ["nxd", "neuronx"] if chip in NEURONX_CHIPS else ["nxd"]


def get_extra(backend: str, chip: str | None) -> str:
    """Return the name of the extra that pins the libraries of `backend` for `chip`."""
    return "nxd-trn2" if backend == "nxd" and chip in (TRN2, TRN3) else backend


def get_installed_version(distribution: str) -> str | None:
    return next((installed.version for installed in metadata.distributions(name=distribution)), None)


def validate_stack(backend: str, chip: str) -> None:
    """Raise SettingError if the installed library of `backend` does not support `chip`."""
    hint = f"Install the {get_extra('nxd', chip)} extra in a new environment (see docs/neuron.md)."
    if backend not in get_backends(chip):
        raise SettingError(f"The {backend} backend does not run on {chip.title()}. Use --backend nxd. {hint}")
    if backend != "nxd":
        return
    version = get_installed_version(NXD_DISTRIBUTION)
    if not version:
        return
    minimum, limit = NXD_VERSION_RANGES[chip]
    if _parse_release(version) < _parse_release(minimum):
        requirement = f"{minimum} or later"
    elif limit and _parse_release(version) >= _parse_release(limit):
        requirement = f"a version below {limit}"
    else:
        return
    raise SettingError(
        f"{NXD_DISTRIBUTION} {version} is installed, but specd needs {requirement} on {chip.title()}. {hint}"
    )


def _parse_release(version: str) -> tuple[int, ...]:
    """Return the major and minor numbers of `version`."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
