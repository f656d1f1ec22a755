"""The path of a daemon's Unix socket, and the identity of a connection's peer."""

import os
import socket
import struct
from pathlib import Path

from specd.errors import SettingError
from specd.utils.files import expand_user

SYSTEM_SOCKET_PATH = Path("/run/specd/specd.sock")
MAX_SOCKET_PATH_BYTES = 107
_UCRED_FORMAT = "iII"  # pid, uid, gid


def get_user_socket_path() -> Path:
    """Return the default socket path of the current user: in the runtime directory if that is usable, else in /tmp."""
    runtime_directory = Path(os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}")
    path = runtime_directory / "specd/specd.sock"
    if len(os.fsencode(path)) <= MAX_SOCKET_PATH_BYTES and os.access(runtime_directory, os.X_OK):
        return path
    return Path(f"/tmp/specd-{os.getuid()}/specd.sock")


def resolve_socket_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` as an absolute path. Raise SettingError if it is too long for a Unix socket."""
    absolute_path = expand_user(path).absolute()
    byte_count = len(os.fsencode(absolute_path))
    if byte_count > MAX_SOCKET_PATH_BYTES:
        raise SettingError(
            f"The socket path {absolute_path} has {byte_count} bytes, and the limit is {MAX_SOCKET_PATH_BYTES}. "
            "Use a shorter path."
        )
    return absolute_path


def get_peer_uid(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize(_UCRED_FORMAT))
    _, uid, _ = struct.unpack(_UCRED_FORMAT, credentials)
    return int(uid)
