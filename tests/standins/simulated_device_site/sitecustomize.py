"""Makes the workers load the backend of tests/standins/simulated_device.py in place of the cpu backend."""

import sys
from dataclasses import replace

if {"specd.target_proc", "specd.draft_proc"}.intersection(sys.orig_argv):
    from specd.backends.registry import BACKENDS

    entry_point = "tests.standins.simulated_device:load_backend"
    BACKENDS["cpu"] = replace(BACKENDS["cpu"], load_backend=entry_point, build_artifacts=None)
