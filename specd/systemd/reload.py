"""Makes `systemctl reload` wait for the daemon's reload, and fail if that fails.

The unit's ExecReload command listens on a socket in the unit's runtime directory and sends SIGHUP. The daemon connects
when it starts to reload, and writes one line when it has finished: the error, or an empty line.
"""

import os
import signal
import socket
from contextlib import suppress
from pathlib import Path

from specd.errors import Error, SettingError

POLL_INTERVAL_SECONDS = 0.5
DAEMON_EXITED_MESSAGE = "The daemon exited before it finished the reload."


def reload_and_wait(daemon_pid: int) -> None:
    """Send SIGHUP to the daemon, and raise Error unless its reload succeeds."""
    socket_path = _get_socket_path()
    if socket_path is None:
        raise SettingError("--reload-pid is for the unit's ExecReload. Run systemctl reload specd.")
    socket_path.unlink(missing_ok=True)
    with socket.create_server(str(socket_path), family=socket.AF_UNIX) as listener:
        os.kill(daemon_pid, signal.SIGHUP)
        with _accept_while_alive(listener, daemon_pid) as connection, connection.makefile("rb") as stream:
            result = stream.readline().decode(errors="replace")
    if result != "\n":
        raise Error(result.strip() or DAEMON_EXITED_MESSAGE)


class ReloadReporter:
    """The daemon's side of the protocol. It does nothing for a SIGHUP that no ExecReload command sent."""

    def __init__(self) -> None:
        self._connections: list[socket.socket] = []

    def report_start(self) -> None:
        if socket_path := _get_socket_path():
            connection = socket.socket(socket.AF_UNIX)
            connection.setblocking(False)
            if connection.connect_ex(str(socket_path)) != 0:
                connection.close()
            else:
                self._connections.append(connection)

    def report_result(self, error_message: str | None) -> None:
        line = " ".join((error_message or "").splitlines()) + "\n"
        while self._connections:
            with self._connections.pop() as connection, suppress(OSError):  # systemd may have killed the command
                connection.sendall(line.encode(errors="replace"))


def _get_socket_path() -> Path | None:
    directories = os.environ.get("RUNTIME_DIRECTORY")
    return Path(directories.split(":")[0], "reload.sock") if directories else None


def _accept_while_alive(listener: socket.socket, daemon_pid: int) -> socket.socket:
    listener.settimeout(POLL_INTERVAL_SECONDS)
    while Path(f"/proc/{daemon_pid}").exists():
        with suppress(TimeoutError):
            return listener.accept()[0]
    raise Error(DAEMON_EXITED_MESSAGE)
