"""Patches a real daemon and its workers through sitecustomize, so that tests need no large model and no long wait."""

import os
from contextlib import contextmanager

from specd.daemon.supervision import worker_monitor
from tests.support.command import wait_until

STALL_POSITION = 40

TARGET_HOOK = f"""
import pathlib, sys, time
directory = pathlib.Path(__file__).parent
if "specd.target_proc" in sys.orig_argv:
    from specd.backends.cpu.backend import CpuBackend
    def forward(self, spans, original=CpuBackend.forward):
        if (directory / "throttle").exists():
            time.sleep(0.02)
        while max(span.start for span in spans) > {STALL_POSITION} and (directory / "stall").exists():
            (directory / "stalled").touch()
            time.sleep(0.01)
        return original(self, spans)
    CpuBackend.forward = forward
"""


class ProcessHooks:
    """The hooks apply to a command that is started with `env`, after all calls to `add_source`."""

    def __init__(self, directory):
        self.directory = directory
        self.env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))}
        self.add_source(TARGET_HOOK)

    def add_source(self, source):
        with (self.directory / "sitecustomize.py").open("a") as file:
            print(source, file=file)

    def set_daemon_constant(self, module, name, value):
        """Set the constant `name` of `module`, in the daemon's process."""
        assert hasattr(module, name)
        statements = f"import {module.__name__} as module; module.{name} = {value!r}"
        self.add_source(f"if '-m' not in sys.orig_argv: {statements}")

    def limit_backoff(self, seconds):
        self.set_daemon_constant(worker_monitor, "MAX_BACKOFF_SECONDS", seconds)

    def create_flag(self, name):
        """Return a context manager in which the file `name` exists in the hooks' `directory`."""
        return _create_flag_file(self.directory / name)

    def throttle_target(self):
        """Return a context manager in which each forward pass of the target takes at least 20 ms."""
        return _create_flag_file(self.directory / "throttle")

    def stall_target(self):
        """Return a context manager in which the target runs no forward pass that starts after STALL_POSITION."""
        (self.directory / "stalled").unlink(missing_ok=True)
        return _create_flag_file(self.directory / "stall")

    def wait_until_stalled(self):
        wait_until((self.directory / "stalled").exists)


@contextmanager
def _create_flag_file(path):
    path.touch()
    try:
        yield
    finally:
        path.unlink()
