"""Detects the NeuronCores that this process may use, and their chip type."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from specd.backends.neuron.stacks import INF2, TRN1, TRN2, TRN3
from specd.config.core_ranges import ALL_CORES, parse_core_ranges
from specd.daemon.planning.devices import DeviceProbe, get_search_path
from specd.utils.formatting import get_first_line

# The memory of each logical core, at the default NEURON_LOGICAL_NC_CONFIG.
CORE_BYTES = {INF2: 16 * 2**30, TRN1: 16 * 2**30, TRN2: 24 * 2**30, TRN3: 36 * 2**30}
CHIPS_BY_MEMORY_GIB = {96: TRN2, 144: TRN3}
DRIVER_SYSFS_DIRECTORY = Path("/sys/devices/virtual/neuron_device")
NEURON_TOOLS_DIRECTORY = "/opt/aws/neuron/bin"


class UnsupportedChipError(Exception):
    """The argument describes a Neuron chip that is not in CORE_BYTES."""


@dataclass(frozen=True, slots=True)
class NeuronCores:
    chip: str
    cores: frozenset[int]
    core_bytes: int
    is_chip_known: bool = True  # False if `chip` was inferred from NEURON_RT_VISIBLE_CORES alone


def detect_neuron_cores(probe: DeviceProbe) -> NeuronCores | None:
    """Return the usable NeuronCores, or None if there are none.

    Without neuron-ls, as in many containers, NEURON_RT_VISIBLE_CORES is used unverified.
    """
    visible_ranges = os.environ.get("NEURON_RT_VISIBLE_CORES")
    if visible_ranges == "":
        return None
    try:
        listed = _list_neuron_cores(probe)
        if visible_ranges:
            allowed_cores = listed.cores if listed else ALL_CORES
            cores = parse_core_ranges("NEURON_RT_VISIBLE_CORES", visible_ranges, allowed_cores, "NeuronCores")
            return replace(listed, cores=cores) if listed else _describe_unlisted_cores(cores)
    except UnsupportedChipError as error:
        probe.errors.append(f"The Neuron devices here are {error}, which specd does not support.")
        return None
    core_limit = os.environ.get("NEURON_RT_NUM_CORES", "")
    if listed and core_limit.isdecimal() and int(core_limit):
        return replace(listed, cores=frozenset(sorted(listed.cores)[: int(core_limit)]))
    return listed


def _list_neuron_cores(probe: DeviceProbe) -> NeuronCores | None:
    """Return all the cores that neuron-ls lists, or None."""
    try:
        output = probe.run_tool("neuron-ls", "-j", search_path=get_search_path(NEURON_TOOLS_DIRECTORY))
        chips = json.loads(output or "[]")
        if not chips:
            return None
        core_count = sum(chip["nc_count"] for chip in chips)
        cores_per_chip = chips[0]["nc_count"]
        cores = frozenset(core for chip in chips for core in chip.get("neuroncore_ids") or ())
        core_bytes = (chips[0].get("memory_size") or 0) // cores_per_chip
    except (ValueError, TypeError, KeyError, AttributeError, ZeroDivisionError) as error:
        probe.errors.append(f"The output of neuron-ls -j cannot be read ({get_first_line(error)}).")
        return None
    chip = _read_driver_chip() or _infer_listed_chip(core_count, cores_per_chip, core_bytes)
    return NeuronCores(chip, cores or frozenset(range(core_count)), core_bytes or CORE_BYTES[chip])


def _describe_unlisted_cores(cores: frozenset[int]) -> NeuronCores:
    """Describe `cores` on a machine without neuron-ls."""
    compile_target = os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE", "").lower()[:4]
    known_chip = _read_driver_chip() or (compile_target if compile_target in CORE_BYTES else None)
    chip = known_chip or _infer_chip_from_core_count(max(cores) + 1)
    return NeuronCores(chip, cores, CORE_BYTES[chip], is_chip_known=known_chip is not None)


def _read_driver_chip() -> str | None:
    """Return the chip that the driver reports in sysfs, or None if that is not readable."""
    for file in DRIVER_SYSFS_DIRECTORY.glob("neuron*/info/architecture/instance_type"):
        with suppress(OSError):
            name = file.read_text().strip()
            chip = name.lower()[:4]
            if chip not in CORE_BYTES:
                raise UnsupportedChipError(name)
            return chip
    return None


def _infer_listed_chip(core_count: int, cores_per_chip: int, core_bytes: int) -> str:
    """Identify the chip from the output of neuron-ls. `core_bytes` is 0 if that has no memory size."""
    if 0 < core_bytes < 4 * 2**30:
        raise UnsupportedChipError("Inferentia1")
    if cores_per_chip <= 2:
        return _infer_chip_from_core_count(core_count)
    memory_gib = round(cores_per_chip * core_bytes / 2**30)
    if memory_gib not in CHIPS_BY_MEMORY_GIB:
        raise UnsupportedChipError(f"chips with {cores_per_chip} cores and {memory_gib} GiB")
    return CHIPS_BY_MEMORY_GIB[memory_gib]


def _infer_chip_from_core_count(core_count: int) -> str:
    """Return the oldest chip of which an instance has `core_count` cores."""
    if core_count > 32:
        return TRN2
    return TRN1 if core_count > 24 or core_count == 16 else INF2
