"""Runs a subcommand in the test process, which saves the interpreter start and the imports of a real one.

Workers are still real processes. Use `tests.support.command` for signals, pipes, and variables that a library reads
when it is imported.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from specd.cli.app import run_cli
from tests.support.command import SPECD_EXECUTABLE


def invoke_command(name, *arguments, stdin=b"", env=None, cwd=None):
    """Run the subcommand `name`, assert that it leaves no child process, and return its status and output."""
    argv = [SPECD_EXECUTABLE, name, *map(str, arguments)]
    initial_children = set(psutil.Process().children())
    logger = logging.getLogger("specd")
    with ExitStack() as stack:
        monkeypatch = stack.enter_context(pytest.MonkeyPatch.context())
        monkeypatch.setattr(sys, "argv", argv)
        monkeypatch.setattr(logger, "handlers", [])  # the command adds a handler and sets the level
        stack.callback(logger.setLevel, logger.level)
        for variable, value in (env or {}).items():
            monkeypatch.setenv(variable, str(value))
        if cwd:
            monkeypatch.chdir(cwd)
        stdin_file = stack.enter_context(_create_text_file(stdin))
        stdout_file = stack.enter_context(_redirect_descriptor(1))
        stderr_file = stack.enter_context(_redirect_descriptor(2))
        monkeypatch.setattr(sys, "stdin", stdin_file)
        monkeypatch.setattr(sys, "stdout", stdout_file)
        monkeypatch.setattr(sys, "stderr", stderr_file)
        exit_status = run_cli()
        completed = subprocess.CompletedProcess(argv, exit_status, _read_text(stdout_file), _read_text(stderr_file))
    assert set(psutil.Process().children()) <= initial_children
    assert "Traceback" not in completed.stderr, completed.stderr
    return completed


def invoke_generate_json(*arguments, **options):
    """Return the parsed output of `specd generate --json`, which must succeed."""
    completed = invoke_command("generate", "--json", *arguments, **options)
    assert completed.returncode == 0, completed.stderr
    return json.loads(completed.stdout)


def invoke_failing_command(name, *arguments, **options):
    """Return the single line that the subcommand `name` prints when it rejects its input."""
    completed = invoke_command(name, *arguments, **options)
    assert completed.returncode in (1, 2)
    assert completed.stdout == ""
    (line,) = completed.stderr.splitlines()
    return line


@contextmanager
def _create_text_file(content=b""):
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as file:
        file.buffer.write(content)
        file.seek(0)
        yield file


@contextmanager
def _redirect_descriptor(descriptor):
    """Yield a temporary file that receives everything written to `descriptor`."""
    original_descriptor = os.dup(descriptor)
    with _create_text_file() as file:
        os.dup2(file.fileno(), descriptor)
        try:
            yield file
        finally:
            os.dup2(original_descriptor, descriptor)
            os.close(original_descriptor)


def _read_text(file):
    file.seek(0)
    return file.read()
