"""The start-up of every worker process: connecting to the daemon and loading a model."""

import ctypes
import gc
import logging
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, cast

from specd.backends.loader import load_backend
from specd.backends.protocol import HeadBackend, ModelSpec
from specd.errors import Error
from specd.ipc.channel import Channel
from specd.ipc.messages import LoadFailed, LoadProgress, LogMessage
from specd.utils.formatting import get_first_line
from specd.utils.progress import ProgressCallback
from specd.worker.timed_backend import TimedBackend, TimedHeadBackend

PR_SET_PDEATHSIG = 1
# Allocations between two collections. One draft allocates hundreds of objects, and importing torch or Numba millions.
GC_THRESHOLD = 20_000


def connect_to_daemon() -> tuple[Channel, Any]:
    """Arrange to be killed when the daemon exits, and return the channel to it and its first message."""
    endpoint, daemon_pid = sys.argv[1:]
    gc.set_threshold(GC_THRESHOLD)
    sys.excepthook = _exit_immediately
    _set_parent_death_signal()
    # Otherwise a compiler's process pool would outlive the worker, and hold the cache's lock.
    os.register_at_fork(after_in_child=_set_parent_death_signal)
    if os.getppid() != int(daemon_pid):  # the daemon exited before the signal was set
        sys.exit(1)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # the mask is inherited from the program that started the daemon
    daemon = Channel(endpoint)
    daemon.send(LoadProgress("starting", 0.0))
    return daemon, daemon.receive()


def load_model(daemon: Channel, model_spec: ModelSpec) -> TimedBackend:
    """Load and warm up the model of `model_spec`, reporting progress and failure to `daemon`."""
    with report_loading(daemon, model_spec.name) as report_progress:
        backend = load_backend(model_spec, report_progress)
        timed_backend = (
            TimedHeadBackend(cast(HeadBackend, backend)) if model_spec.head_target else TimedBackend(backend)
        )
    gc.freeze()  # otherwise each full collection would traverse the libraries' objects, in the middle of a step
    return timed_backend


@contextmanager
def report_loading(daemon: Channel, name: str) -> Iterator[ProgressCallback]:
    """Yield a progress callback, and send progress, log records and any failure to load `name` to `daemon`."""
    # Unwinding the stack removes a partly written cache file, which may be gigabytes.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped by SIGTERM"))
    logger = logging.getLogger("specd")
    log_handler = _DaemonLogHandler(daemon)
    logger.addHandler(log_handler)
    try:
        yield lambda stage, fraction: daemon.send(LoadProgress(stage, fraction))
    except Error as error:
        send_final_message(daemon, LoadFailed(str(error), error.code))
    except (OSError, MemoryError) as error:
        send_final_message(daemon, LoadFailed(f"Cannot load {name}: {get_first_line(error)}."))
    logger.removeHandler(log_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def send_final_message(daemon: Channel, message: object) -> NoReturn:
    """Send `message`, and wait to be terminated. The daemon could detect an exit before it receives the message."""
    daemon.send(message)
    while True:
        signal.pause()


class _DaemonLogHandler(logging.Handler):
    def __init__(self, daemon: Channel) -> None:
        super().__init__()
        self._daemon = daemon

    def emit(self, record: logging.LogRecord) -> None:
        self._daemon.send(LogMessage(record.getMessage()))


def _exit_immediately(*exception_info: Any) -> NoReturn:
    """Print an uncaught exception, and skip the interpreter's shutdown, which waits for threads and for the device."""
    try:
        traceback.print_exception(*exception_info)
        sys.stderr.flush()
    finally:
        os._exit(1)


def _set_parent_death_signal() -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")
