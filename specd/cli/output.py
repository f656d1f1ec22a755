"""Terminal output. Results go to standard output, and diagnostics to standard error."""

import os
import signal
import sys
from pathlib import Path

from specd.errors import SettingError

STDOUT_DESCRIPTOR = 1
STDERR_DESCRIPTOR = 2


def write_stdout(text: str) -> None:
    """Write `text` to standard output unchanged."""
    _write_text(STDOUT_DESCRIPTOR, text)


def print_lines(*lines: str) -> None:
    """Write `lines` to standard output, each escaped and followed by a newline."""
    write_stdout("".join(escape_unprintable(line) + "\n" for line in lines))


def print_stderr(line: str) -> None:
    """Write `line` to standard error, escaped and followed by a newline."""
    _write_text(STDERR_DESCRIPTOR, escape_unprintable(line) + "\n")


def escape_unprintable(text: str) -> str:
    """Return `text` with backslash escapes for its unprintable characters.

    Names from users and from model files can contain newlines and terminal control sequences.
    """
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def validate_output_paths(*paths: Path | None) -> None:
    """Raise SettingError unless each of `paths` is in a writable directory. Call this before a long computation."""
    for path in paths:
        if path is not None and not os.access(path.parent, os.W_OK):
            raise SettingError(f"Cannot write {path}: {path.parent} is not a writable directory.")


def _write_text(descriptor: int, text: str) -> None:
    """Write `text` as unbuffered UTF-8, whatever the locale. If the pipe is closed, exit with SIGPIPE's status."""
    try:
        with open(descriptor, "wb", closefd=False) as stream:
            stream.write(text.encode(errors="backslashreplace"))
    except BrokenPipeError:
        sys.exit(128 + signal.SIGPIPE)
