"""Locates the daemon's Unix socket and connects to it."""

import os
import socket
import stat
from pathlib import Path

from specd.errors import AccessError, BusyError, ConnectError
from specd.ipc.addresses import SYSTEM_SOCKET_PATH, get_peer_uid, get_user_socket_path


def open_connection(socket_path: Path | None) -> socket.socket:
    """Return a non-blocking socket that is connected to the daemon at `socket_path`. This never blocks.

    If `socket_path` is None, try the user's default socket and then the system's.
    """
    paths = [socket_path] if socket_path else [get_user_socket_path(), SYSTEM_SOCKET_PATH]
    for path in paths:
        connection = _try_connect(path)
        if connection is None:
            continue
        is_user_default = socket_path is None and path != SYSTEM_SOCKET_PATH
        if is_user_default and get_peer_uid(connection) not in (os.getuid(), 0):
            connection.close()
            raise AccessError(f"Another user is listening on {path}, which is your default socket. Nothing was sent.")
        return connection
    command = f"specd serve --socket {socket_path}" if socket_path else "specd serve"
    raise ConnectError(f"No daemon is listening on {' or '.join(map(str, paths))}. Start one with: {command}")


def _try_connect(path: Path) -> socket.socket | None:
    """Return a connection to `path`, or None if no process listens there."""
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    try:
        connection.connect(str(path))
    except OSError as error:
        connection.close()
        if isinstance(error, PermissionError):
            raise AccessError(f"Permission denied for {path}: {_explain_permission_error(path)}") from error
        if isinstance(error, BlockingIOError):  # the listen backlog is full
            raise BusyError(f"The daemon at {path} is not accepting connections. Try again later.") from error
        return None
    return connection


def _explain_permission_error(path: Path) -> str:
    try:
        is_group_writable = path.stat().st_mode & stat.S_IWGRP
        group_name = path.group()
    except (OSError, KeyError):
        return "no search permission on its directory."
    if not is_group_writable:
        return "only its owner has access. The daemon can share it with --socket-group."
    return f"access is limited to the group {group_name}. Join it (usermod -aG), and log in again."
