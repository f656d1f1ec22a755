"""The base class of the blocking and the asyncio client."""

import os
import weakref
from typing import TypeVar

from specd.client.call import BaseCall
from specd.config.fields import validate_value
from specd.ipc.addresses import resolve_socket_path

MAX_TIMEOUT_SECONDS = 10**9

CallT = TypeVar("CallT", bound=BaseCall)


class BaseClient:
    def __init__(self, socket: str | os.PathLike[str] | None = None, *, timeout: float | None = None) -> None:
        """Create a client, which opens a new connection for each call.

        `socket` defaults to SPECD_SOCKET, and then to the default sockets. `timeout` is the default for each call,
        in seconds; None means no timeout.
        """
        socket_name = socket or os.environ.get("SPECD_SOCKET")
        self.socket = resolve_socket_path(socket_name) if socket_name else None
        _validate_timeout(timeout)
        self.timeout = timeout
        self._calls: weakref.WeakValueDictionary[int, BaseCall] = weakref.WeakValueDictionary()

    def close(self) -> None:
        """Cancel the calls that are in progress."""
        for reference in self._calls.valuerefs():  # a snapshot, since other threads may start calls
            call = reference()
            if call is not None:
                call._on_client_closed()

    def _create_call(self, call_class: type[CallT], request: bytes, timeout: float | None) -> CallT:
        """Return a connected call that has not sent `request` yet. A `timeout` of None means the client's default."""
        _validate_timeout(timeout)
        call = call_class(self.socket, request, self.timeout if timeout is None else timeout)
        self._calls[id(call)] = call
        return call


def _validate_timeout(timeout: float | None) -> None:
    if timeout is not None:
        validate_value("timeout", timeout, float, (0, MAX_TIMEOUT_SECONDS))
