"""Creates the private directory that holds a daemon's sockets."""

import os
import tempfile

from specd.utils.system import translate_write_errors

MAX_PARENT_PATH_BYTES = 64  # the complete path of a Unix socket is limited to 107 bytes


def create_runtime_directory() -> "tempfile.TemporaryDirectory[str]":
    """Return a temporary directory with mode 0700, whose path is short enough for Unix sockets."""
    with translate_write_errors("the temporary directory", "TMPDIR"):
        parent = tempfile.gettempdir()
        if len(os.fsencode(parent)) > MAX_PARENT_PATH_BYTES or not parent.isascii():
            parent = "/tmp"
        return tempfile.TemporaryDirectory(prefix="specd-", dir=parent)
