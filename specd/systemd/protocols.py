"""systemd's service protocols: notification, socket activation and credentials. Without systemd, they do nothing."""

import asyncio
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from specd.errors import SettingError

LISTEN_FDS_START = 3
TOKEN_CREDENTIAL = "hf_token"
NOTIFY_INTERVAL_SECONDS = 5.0
TIMEOUT_EXTENSION_SECONDS = 60
PINGS_PER_WATCHDOG_TIMEOUT = 3


def notify_systemd(**fields: object) -> None:
    """Send `fields`, with their names in upper case, to the service manager, as sd_notify(3) does."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):  # the abstract namespace
        address = "\0" + address[1:]
    assignments = [f"{name.upper()}={' '.join(str(value).splitlines())}" for name, value in fields.items()]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket, suppress(OSError):
        notify_socket.settimeout(1)
        notify_socket.sendto("\n".join(assignments).encode(errors="replace"), address)


def get_activated_socket() -> socket.socket | None:
    """Return the listening socket that systemd passed to this process, or None, as sd_listen_fds(3) does."""
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return None
    listener = socket.socket(fileno=LISTEN_FDS_START)
    is_unix_stream = listener.family == socket.AF_UNIX and listener.type == socket.SOCK_STREAM
    is_listening = listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) == 1
    if os.environ.get("LISTEN_FDS") != "1" or not is_unix_stream or not is_listening:
        raise SettingError("The socket unit must have one ListenStream, with a path, and Accept=no.")
    return listener


def use_token_credential() -> None:
    """Point HF_TOKEN_PATH at the unit's token credential, unless that is empty.

    Call this before huggingface_hub is imported, since that library reads the variable once.
    """
    if credentials_directory := os.environ.get("CREDENTIALS_DIRECTORY"):
        token_path = Path(credentials_directory, TOKEN_CREDENTIAL)
        if token_path.is_file() and token_path.stat().st_size:
            os.environ["HF_TOKEN_PATH"] = str(token_path)


@contextmanager
def extend_start_timeout() -> Iterator[Callable[[], None]]:
    """Extend systemd's start timeout periodically, until the yielded function is called or the block exits.

    The start is still bounded, since a stalled download or load has a timeout of its own.
    """
    stop_event = threading.Event()

    def extend_until_stopped() -> None:
        while not stop_event.is_set():
            notify_systemd(extend_timeout_usec=TIMEOUT_EXTENSION_SECONDS * 10**6)
            stop_event.wait(NOTIFY_INTERVAL_SECONDS)

    threading.Thread(target=extend_until_stopped, daemon=True).start()
    try:
        yield stop_event.set
    finally:
        stop_event.set()


async def run_status_loop(get_status_line: Callable[[], str]) -> None:
    """Send the status line and a watchdog ping periodically.

    This runs on the event loop, so that systemd's watchdog expires if the loop hangs.
    """
    watchdog_timeout_seconds = _get_watchdog_timeout()
    interval_seconds = NOTIFY_INTERVAL_SECONDS
    watchdog_fields = {}
    if watchdog_timeout_seconds:
        interval_seconds = min(interval_seconds, watchdog_timeout_seconds / PINGS_PER_WATCHDOG_TIMEOUT)
        watchdog_fields["watchdog"] = 1
    while "NOTIFY_SOCKET" in os.environ:
        notify_systemd(status=get_status_line(), **watchdog_fields)
        await asyncio.sleep(interval_seconds)


def _get_watchdog_timeout() -> float:
    """Return the watchdog's timeout in seconds, or 0 if it does not monitor this process."""
    pid = str(os.getpid())
    if os.environ.get("WATCHDOG_PID", pid) != pid:
        return 0
    return int(os.environ.get("WATCHDOG_USEC") or 0) / 1e6
