"""Parses and formats sets of core numbers in range notation, such as 0-5,8."""

import re
from collections.abc import Collection

from specd.errors import SettingError

ALL_CORES = frozenset(range(8192))  # Linux's limit on the number of CPUs


def parse_core_ranges(
    label: str, text: str, allowed_cores: frozenset[int] = ALL_CORES, core_label: str = "cores"
) -> frozenset[int]:
    """Return the cores in `text`. For messages, `label` names the setting, and `core_label` the type of core."""
    cores: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", part)
        core_range = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not core_range:
            raise SettingError(f"{label} is {text!r}, but must be core numbers or ascending ranges, such as 0-5,8.")
        if not all(core in allowed_cores for core in core_range):
            raise SettingError(
                f"{label} is {text}, but specd may use only the {core_label} {format_core_ranges(allowed_cores)} here."
            )
        cores.update(core_range)
    return frozenset(cores)


def format_core_ranges(cores: Collection[int]) -> str:
    runs: list[list[int]] = []
    for core in sorted(cores):
        if runs and core == runs[-1][-1] + 1:
            runs[-1].append(core)
        else:
            runs.append([core])
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
