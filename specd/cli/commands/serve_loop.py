"""The main loop of `specd serve`: runs the daemon, handles signals and notifies systemd."""

import asyncio
import logging
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from specd.cli.commands.serve_logging import configure_logging, set_log_level
from specd.config.settings import ServeSettings
from specd.daemon.daemon import Daemon
from specd.daemon.http.ports import HttpPort, open_ports
from specd.daemon.planning.plan import Plan, create_plan
from specd.daemon.reloader import DaemonConfig, log_settings
from specd.daemon.transport.unix_listener import open_unix_listener
from specd.errors import Error, SettingError
from specd.ipc.addresses import resolve_socket_path
from specd.systemd.protocols import extend_start_timeout, get_activated_socket, notify_systemd, run_status_loop
from specd.systemd.reload import ReloadReporter
from specd.systemd.units import EXIT_START_FAILED, get_stop_timeout

SettingsLoader = Callable[[], Mapping[str, Any]]

log = logging.getLogger("specd")


def serve_until_stopped(values: Mapping[str, Any], load_settings: SettingsLoader) -> int:
    """Serve with the settings in `values`, and return the exit status. SIGHUP calls `load_settings` for new ones."""
    config = DaemonConfig.parse(values)
    service = DaemonService(load_settings)
    configure_logging(config.serve_settings.log_level)
    # The event loop replaces these handlers when it starts.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    signal.signal(signal.SIGHUP, lambda *_: service.reload())
    _raise_open_file_limit()
    try:
        _run_service(service, config)
    except Error as error:
        log.error("%s", error)
        notify_systemd(status=error)
        if service.was_ready:
            return 1
        return 2 if isinstance(error, SettingError) else EXIT_START_FAILED
    return 0


def _raise_open_file_limit() -> None:
    """Raise the soft limit to the hard limit, since each waiting request holds a file descriptor."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _run_service(service: "DaemonService", config: DaemonConfig) -> None:
    """Open the sockets, download the models, and run `service` until it stops."""
    settings = config.serve_settings
    with ExitStack() as stack:
        stop_extending_timeout = stack.enter_context(extend_start_timeout())
        activated_socket = get_activated_socket()
        listener = activated_socket or stack.enter_context(open_unix_listener(settings))
        ports = stack.enter_context(open_ports(settings))
        is_socket_activated = activated_socket is not None
        if is_socket_activated and settings.socket:
            _warn_if_path_differs(settings.socket, listener)
        notify_systemd(status="Resolving the models")
        plan = create_plan(config.model_settings)
        notify_systemd(status="Downloading the models" if plan.downloads else "Loading the models")
        plan = plan.download_models()
        asyncio.run(service.run(plan, settings, listener, ports, stop_extending_timeout, is_socket_activated))


def _warn_if_path_differs(configured_path: str, activated_socket: socket.socket) -> None:
    activated_path = activated_socket.getsockname()
    if str(resolve_socket_path(configured_path)) != activated_path:
        log.warning("The socket setting has no effect, since systemd passed in %s.", activated_path)


class DaemonService:
    """Translates signals into calls on the daemon, and the daemon's state into notifications for systemd."""

    def __init__(self, load_settings: SettingsLoader) -> None:
        self._load_settings = load_settings
        self._daemon: Daemon
        self._ports: Sequence[HttpPort] = ()
        self._load_stages_by_role: dict[str, str] = {}
        self._is_reload_deferred = False
        self._is_stopping = False
        self._reload_reporter = ReloadReporter()
        self.was_ready = False

    async def run(
        self,
        plan: Plan,
        settings: ServeSettings,
        listener: socket.socket,
        ports: Sequence[HttpPort],
        on_started: Callable[[], None],
        is_socket_activated: bool,
    ) -> None:
        """Run a daemon for `plan` until it stops. Call `on_started` when it first becomes ready."""
        self._daemon = Daemon(plan, settings, self._record_load_stage)
        self._ports = ports
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._stop)
        loop.add_signal_handler(signal.SIGINT, self._stop)
        loop.add_signal_handler(signal.SIGHUP, self.reload)
        status_task = asyncio.create_task(run_status_loop(self._describe_state))
        on_ready = partial(self._handle_started, listener, on_started)
        try:
            await self._daemon.run(listener, ports, on_ready, is_socket_activated)
        finally:
            status_task.cancel()

    def reload(self) -> None:
        """Load the settings again and apply them. Before the daemon is first ready, defer that until it is."""
        if not self.was_ready:
            self._is_reload_deferred = True
            return
        if self._is_stopping:
            log.warning("SIGHUP has no effect, since the daemon is stopping.")
            return
        log.info("Reloading.")
        self._reload_reporter.report_start()
        notify_systemd(reloading=1, monotonic_usec=time.monotonic_ns() // 1000)
        reloader = self._daemon.reloader
        try:
            config = DaemonConfig.parse(self._load_settings())
            self._daemon.reload(config, self._ports, on_reloaded=self._notify_ready)
        except Exception as error:
            reloader.record_failure(error, "The old config stays in effect.")
            if not reloader.is_pending:
                self._notify_ready()
            return
        set_log_level(config.serve_settings.log_level)

    def _stop(self) -> None:
        drain_seconds = self._daemon.settings.drain_seconds
        log.info("Stopping. Requests have up to %g s to finish; a second signal aborts them.", drain_seconds)
        self._is_stopping = True
        # A reload may have raised drain_seconds above the unit's TimeoutStopSec.
        notify_systemd(stopping=1, extend_timeout_usec=get_stop_timeout(self._daemon.settings) * 10**6)
        self._daemon.stop()

    def _handle_started(self, listener: socket.socket, on_started: Callable[[], None]) -> None:
        on_started()
        self.was_ready = True
        plan = self._daemon.engine.plan
        log_settings(plan, self._daemon.settings)
        addresses = [listener.getsockname(), *(f"{port.url} ({port.setting_name})" for port in self._ports)]
        log.info("Ready on %s: %s", ", ".join(addresses), plan.describe())
        self._notify_ready()
        if self._is_reload_deferred:
            self.reload()

    def _notify_ready(self) -> None:
        if not self._is_stopping:
            notify_systemd(ready=1, status=self._describe_state())
        self._reload_reporter.report_result(self._daemon.reloader.get_status()["error"])

    def _record_load_stage(self, role: str, stage: str, fraction: float) -> None:
        self._load_stages_by_role[role] = stage

    def _describe_state(self) -> str:
        """Return the line that `systemctl status` shows."""
        status = self._daemon.get_status()
        if status["state"] == "loading":
            stages = [f"{role}: {stage}" for role, stage in self._load_stages_by_role.items()]
            return f"Loading the models ({', '.join(stages)})"
        workers = [f"{role} {worker['state']}" for role, worker in status["workers"].items() if worker["cores"]]
        queue = "{running} running, {waiting} waiting".format_map(status["queue"])
        return f"{status['state'].title()}: {queue}; {', '.join(workers)}"
