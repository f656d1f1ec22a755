"""Starts one worker, receives its messages, and restarts it when it exits or hangs."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NoReturn

from specd.backends.protocol import CUDA
from specd.daemon.planning.placement import Placement
from specd.daemon.supervision.process import WorkerProcess
from specd.daemon.supervision.watchdog import POLL_INTERVAL_SECONDS, Watchdog
from specd.errors import KERNEL_FAILURE, Error, ModelError, WorkerError
from specd.ipc.channel import Channel
from specd.ipc.messages import LoadFailed, LogMessage, Message, WorkerReady
from specd.utils.formatting import get_first_line

WORKER_LOADING = "loading"
WORKER_READY = "ready"
WORKER_DOWN = "down"

MIN_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 30
BACKOFF_RESET_SECONDS = 5  # a worker that was ready for this long is restarted without a delay

log = logging.getLogger("specd")


class WorkerMonitor:
    """Keeps one worker running, and sends `initial_message` to each new process.

    `on_message` gets the worker's messages. `on_failure` gets the error that ended a process, and stops the monitor
    if it raises.
    """

    def __init__(
        self,
        role: str,
        placement: Placement,
        initial_message: Message,
        on_message: Callable[["WorkerMonitor", Message], None],
        on_failure: Callable[["WorkerMonitor", Error], None],
    ) -> None:
        self.role = role
        self.placement = placement
        self.state = WORKER_DOWN
        self.restart_count = 0
        self.failed_load_count = 0  # consecutive
        self.last_error = ""
        self.is_awaiting_response = False
        self._initial_message = initial_message
        self._on_message = on_message
        self._on_failure = on_failure
        self._ready_time: float | None = None  # None until the current process has loaded
        self._process: WorkerProcess | None = None
        self._channel: Channel | None = None
        self._wakeup = asyncio.Event()

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process and self.state != WORKER_DOWN else None

    @property
    def is_ready(self) -> bool:
        return self.state == WORKER_READY

    def set_awaiting_response(self, is_awaiting_response: bool) -> None:
        """Enable or disable the watchdog. A ready worker can only hang while a response from it is due."""
        self.is_awaiting_response = is_awaiting_response

    def send_message(self, message: Message) -> None:
        """Send `message` to the worker, or drop it if the worker is down."""
        if self._channel:
            self._channel.send(message)
            self._wakeup.set()  # the ZeroMQ descriptor is edge-triggered, and a send can consume a pending edge

    async def run(self, runtime_directory: Path) -> NoReturn:
        """Run one process after another, with exponential backoff between failures."""
        backoff_seconds = 0.0
        while True:
            self._ready_time = None
            try:
                await self._run_process(runtime_directory)
            except Error as error:
                if self._ready_time is None:
                    self.failed_load_count += 1
                self.last_error = str(error)
                self._on_failure(self, error)
                if self._get_ready_seconds() > BACKOFF_RESET_SECONDS:
                    backoff_seconds = 0.0
                delay = f" in {backoff_seconds:g} s" if backoff_seconds else ""
                log.warning("%s Starting another%s.", error, delay)
            await asyncio.sleep(backoff_seconds)
            backoff_seconds = min(max(MIN_BACKOFF_SECONDS, 2 * backoff_seconds), MAX_BACKOFF_SECONDS)
            self.restart_count += 1

    def _get_ready_seconds(self) -> float:
        """Return the time since the latest process finished loading, or 0 if it never did."""
        return 0.0 if self._ready_time is None else time.monotonic() - self._ready_time

    async def _run_process(self, runtime_directory: Path) -> NoReturn:
        """Start a process, and raise an Error with the cause once it has failed and has been reaped."""
        loop = asyncio.get_running_loop()
        socket_path = runtime_directory / f"{self.role}-{self.restart_count}"
        endpoint = f"ipc://{socket_path}"
        self.state = WORKER_LOADING
        self.is_awaiting_response = False
        with ExitStack() as stack:
            stack.callback(socket_path.unlink, missing_ok=True)
            stack.callback(self._set_down)
            channel = stack.enter_context(closing(Channel(endpoint, bind=True)))
            self._channel = channel
            try:
                process = WorkerProcess(self.role, self.placement, runtime_directory, endpoint)
            except OSError as error:
                raise WorkerError(f"Cannot start the {self.role} process: {get_first_line(error)}.") from error
            self._process = process
            stack.callback(process.stop)
            for descriptor in (channel.fileno(), process.exit_fd):
                loop.add_reader(descriptor, self._wakeup.set)
                stack.callback(loop.remove_reader, descriptor)
            failure = await self._receive_until_failure(channel, process)
            process.kill()
            is_loading = self.state == WORKER_LOADING
        prefix = "While loading, the" if is_loading else "The"
        # Triton's compiler runs in the worker, and aborts on an internal error.
        is_kernel_failure = is_loading and self.placement.device == CUDA and process.has_crashed()
        raise WorkerError(f"{prefix} {self.role} process {failure}.", KERNEL_FAILURE if is_kernel_failure else None)

    def _set_down(self) -> None:
        self.state = WORKER_DOWN
        self._channel = None

    async def _receive_until_failure(self, channel: Channel, process: WorkerProcess) -> str:
        """Handle the messages of `process`, and return a description of its exit or hang."""
        loop = asyncio.get_running_loop()
        watchdog = Watchdog()
        is_connected = False
        next_poll_time = loop.time()
        while True:
            self._wakeup.clear()
            for message in channel.receive_pending():
                if not is_connected:  # a bound socket cannot send before its peer has
                    self.send_message(self._initial_message)
                    is_connected = True
                self._handle_message(message, watchdog)
                await asyncio.sleep(0)  # a fast worker must not starve clients and signal handlers
            if process.has_exited():
                return process.describe_failure()
            if loop.time() >= next_poll_time:
                next_poll_time = loop.time() + POLL_INTERVAL_SECONDS
                if hang := self._poll_watchdog(process, watchdog):
                    return hang
            timer = loop.call_at(next_poll_time, self._wakeup.set)
            await self._wakeup.wait()
            timer.cancel()

    def _handle_message(self, message: Message, watchdog: Watchdog) -> None:
        watchdog.reset_timers()
        match message:
            case LoadFailed():
                assert self._process
                log_path = self._process.save_output() if message.code == KERNEL_FAILURE else None
                suffix = f" The worker's output is in {log_path}." if log_path else ""
                raise ModelError(message.reason + suffix, message.code)
            case LogMessage():
                log.warning("%s", message.text)
            case WorkerReady():
                self.state = WORKER_READY
                self.failed_load_count = 0
                self._ready_time = time.monotonic()
                watchdog.use_serving_timeouts(message.max_pass_seconds)
        self._on_message(self, message)

    def _poll_watchdog(self, process: WorkerProcess, watchdog: Watchdog) -> str | None:
        is_loading = self.state == WORKER_LOADING
        if is_loading or self.is_awaiting_response:
            return watchdog.poll(process.sample_activity(include_children=is_loading))
        watchdog.reset_timers()
        return None
