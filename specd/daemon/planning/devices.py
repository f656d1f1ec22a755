"""Runs the vendors' tools that list accelerators. Unlike the vendors' libraries, they initialize no device."""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Mapping

from specd.utils.formatting import get_first_line

TOOL_TIMEOUT_SECONDS = 60


class DeviceProbe:
    """Runs the tools for one plan. `errors` collects a sentence for each failure to detect devices.

    `kernel_failures` has, by role, why the kernels of the device's preferred backend failed in an earlier worker.
    """

    def __init__(self, kernel_failures: Mapping[str, str] | None = None) -> None:
        self.kernel_failures = dict(kernel_failures or {})
        self.errors: list[str] = []

    def run_tool(self, tool: str, *arguments: str, search_path: str) -> str:
        """Return the standard output of `tool`, or "" if it fails or is not on `search_path`."""
        executable = shutil.which(tool, path=search_path)
        if not executable:
            return ""
        try:
            process = subprocess.run(
                [executable, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=TOOL_TIMEOUT_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            self.errors.append(f"{tool} failed: {get_first_line(error)}.")
            return ""
        if process.returncode:
            self.errors.append(f"{tool} failed: {get_first_line(process.stderr or process.stdout)}.")
            return ""
        return process.stdout


def get_search_path(*vendor_directories: str) -> str:
    """Return PATH between this environment's scripts directory and `vendor_directories`, which a service's omits."""
    inherited_directories = os.environ.get("PATH", os.defpath).split(os.pathsep)
    directories = [sysconfig.get_path("scripts"), *inherited_directories, *vendor_directories]
    return os.pathsep.join(dict.fromkeys(directories))
