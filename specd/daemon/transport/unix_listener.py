"""Binds the daemon's Unix socket with private permissions. It replaces a stale socket, but never one that is in use."""

import fcntl
import grp
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from specd.config.settings import ServeSettings
from specd.errors import SettingError
from specd.ipc.addresses import get_user_socket_path, resolve_socket_path

BACKLOG = 1024


@contextmanager
def open_unix_listener(settings: ServeSettings) -> Iterator[socket.socket]:
    """Yield a socket that listens at `settings.socket` or the user's default path, and unlink it afterwards."""
    path = resolve_socket_path(settings.socket or get_user_socket_path())
    group_id = _get_group_id(settings)
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700 if group_id is None else 0o755)
            if not settings.socket and path.parent.lstat().st_uid != os.getuid():
                raise SettingError(f"{path.parent} belongs to another user. Name a socket elsewhere with --socket.")
            if os.path.lexists(path) and not path.is_socket():
                raise SettingError(f"{path} exists and is not a socket. Choose another --socket.")
            lock_fd = os.open(f"{path}.lock", os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, lock_fd)
            if not _try_claim_path(path, lock_fd):
                raise SettingError(f"Another daemon is using {path}. Stop it, or choose another --socket.")
            path.unlink(missing_ok=True)
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            os.fchmod(listener.fileno(), 0o600)  # bind copies this mode, so other users can never connect
            listener.bind(str(path))
            stack.callback(path.unlink, missing_ok=True)
            if group_id is not None:
                os.chown(path, -1, group_id)
                path.chmod(0o660)
            listener.listen(BACKLOG)
        except OSError as error:
            group_clause = f" for the group {settings.socket_group}" if settings.socket_group else ""
            raise SettingError(f"Cannot create the socket {path}{group_clause}: {error.strerror}.") from error
        yield listener


def _get_group_id(settings: ServeSettings) -> int | None:
    if settings.socket_group is None:
        return None
    if not settings.socket:
        raise SettingError("--socket-group needs a --socket in a directory that the group can access.")
    try:
        return grp.getgrnam(settings.socket_group).gr_gid
    except KeyError:
        raise SettingError(f"--socket-group is {settings.socket_group!r}, and there is no such group.") from None


def _try_claim_path(path: Path, lock_fd: int) -> bool:
    """Lock `lock_fd`, and return whether `path` is unused.

    A running daemon holds the lock. A socket that systemd owns has no lock, but accepts connections.
    """
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            fcntl.flock(lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            probe.connect(str(path))
        except (FileNotFoundError, ConnectionRefusedError):
            return True
        except BlockingIOError:  # the lock is held, or the listener's backlog is full
            return False
    return False
