"""The user-facing errors. Each message is one line that gives the cause, its values and the next step."""

from collections.abc import Iterator
from contextlib import contextmanager

# Values of `Error.code`.
CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
QUEUE_FULL = "queue_full"
HUB_UNREACHABLE = "hub_unreachable"
KERNEL_FAILURE = "kernel_failure"  # a backend's kernels cannot be compiled here, or fail their checks


class Error(Exception):
    """The base class of every error that specd raises deliberately."""

    def __init__(self, message: str = "", code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.code = code  # for the few causes that callers must distinguish
        self.param = param  # the request field that caused the error


class SettingError(Error):
    """A setting or a request field is unknown, has the wrong type, is out of range, or conflicts with another."""


class ModelError(Error):
    """A model cannot be found, read or run on this machine."""


class RequestError(Error):
    """One request cannot be served."""


class WorkerError(Error):
    """The draft or the target process failed."""


class InternalError(Error):
    """An unexpected exception in the daemon failed one request. The daemon's log has the traceback."""


class BusyError(Error):
    """The daemon's queue is full, or it is shutting down. The same request may succeed later."""


class ProtocolError(Error):
    """The peer sent data that is not a valid message of the socket protocol."""


class ConnectError(Error):
    """No daemon is listening, or the connection to it was lost."""


class AccessError(Error):
    """A daemon is listening, but this user has no permission to use it."""


class DeadlineError(Error, TimeoutError):
    """A call timed out, and its request was cancelled."""


class CancelledError(Error):
    """The client was closed while a call waited for its result."""


@contextmanager
def attribute_errors(param: str | None) -> Iterator[None]:
    """Set `param` on a RequestError that the block raises without one."""
    try:
        yield
    except RequestError as error:
        error.param = error.param or param
        raise
