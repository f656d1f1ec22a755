"""Runs the installed `specd` command as a user would."""

import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

SPECD_EXECUTABLE = str(Path(sys.executable).with_name("specd"))
TIMEOUT_SECONDS = 300
LABEL_VARIABLE = "TEST_COMMAND_LABEL"


class CommandProcess(subprocess.Popen):
    def __init__(self, name, *arguments, env=None, launcher=(), **popen_options):
        # Descendants inherit the label, so it also identifies workers whose parent has exited.
        self._label = uuid.uuid4().hex
        overrides = {variable: str(value) for variable, value in (env or {}).items()}
        environment = os.environ | overrides | {LABEL_VARIABLE: self._label}
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        arguments = [argument if isinstance(argument, bytes) else str(argument) for argument in arguments]
        argv = [*launcher, SPECD_EXECUTABLE, name, *arguments]
        super().__init__(argv, env=environment, bufsize=0, **streams | popen_options)

    def find_processes(self, argument=None):
        """Return this command and its descendants, or those of them whose command line has `argument`."""
        matches = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):  # a process can exit during the scan
                if process.environ().get(LABEL_VARIABLE) != self._label:
                    continue
                if argument is None or argument in process.cmdline():
                    matches.append(process)
        return matches

    def wait_for_worker(self, role):
        return wait_until(lambda: self.find_processes(f"specd.{role}_proc"))[0]

    def finish(self, stdin=None):
        """Wait for the exit, assert that no process or traceback is left, and return the decoded output."""
        stdout, stderr = self.communicate(stdin, timeout=TIMEOUT_SECONDS)
        assert not self.find_processes()
        assert b"Traceback" not in stderr, stderr.decode()
        return subprocess.CompletedProcess(self.args, self.returncode, (stdout or b"").decode(), stderr.decode())


@contextmanager
def start_command(name, *arguments, **options):
    """Yield the running subcommand `name`, and kill it afterwards."""
    with CommandProcess(name, *arguments, **options) as command:
        try:
            yield command
        finally:
            command.kill()


def run_command(name, *arguments, stdin=None, **options):
    """Run the subcommand `name` to its end, with the bytes `stdin` as its piped input."""
    stdin_stream = subprocess.DEVNULL if stdin is None else subprocess.PIPE
    with start_command(name, *arguments, stdin=stdin_stream, **options) as command:
        return command.finish(stdin)


def run_generate(*arguments, **options):
    return run_command("generate", *arguments, **options)


def generate_json(*arguments, **options):
    """Return the parsed output of `specd generate --json`, which must succeed."""
    completed = run_generate("--json", *arguments, **options)
    assert completed.returncode == 0, completed.stderr
    return json.loads(completed.stdout)


def get_error_line(*arguments, name="generate", **options):
    """Return the single line that the subcommand `name` prints when it rejects its input."""
    completed = run_command(name, *arguments, **options)
    assert completed.returncode in (1, 2)
    assert completed.stdout == ""
    (line,) = completed.stderr.splitlines()
    return line


def wait_until(condition, timeout_seconds=TIMEOUT_SECONDS):
    """Poll `condition`, and return its first truthy value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {timeout_seconds} s."
        time.sleep(0.01)
    return value
