"""Runs a daemon inside the calling program: on a thread, with its socket in a private directory."""

import asyncio
import logging
import os
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from specd.client.blocking import Client
from specd.config.fields import validate_known_names
from specd.config.loader import DAEMON_SETTING_SPECS, merge_settings
from specd.config.settings import ENDPOINT_SETTINGS, ModelSettings, ServeSettings
from specd.daemon.daemon import Daemon
from specd.daemon.engine.engine import StepCallback
from specd.daemon.http.ports import open_ports
from specd.daemon.planning.plan import Plan, create_plan
from specd.daemon.reloader import log_plan_notes
from specd.daemon.supervision.events import ProgressCallback, ignore_progress
from specd.daemon.supervision.runtime_directory import create_runtime_directory
from specd.daemon.transport.unix_listener import open_unix_listener
from specd.errors import Error

log = logging.getLogger("specd")


@contextmanager
def launch(*, config: str | os.PathLike[str] | None = None, **settings: Any) -> Iterator[Client]:
    """Start a daemon with the settings of `specd serve`, and yield its client once it is ready."""
    validate_known_names(settings, DAEMON_SETTING_SPECS, "setting of a daemon")
    arguments = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in settings.items()
    }
    values = merge_settings(arguments, config)
    plan = create_plan(ModelSettings.parse(values))
    for warning in ServeSettings.parse(arguments).get_warnings():
        log.warning("%s", warning)
    if "log_level" in values:
        log.setLevel(values["log_level"].upper())
    # An address from an environment variable or a config file belongs to the shared daemon, so it is ignored.
    endpoints = {name: arguments.get(name) for name in ENDPOINT_SETTINGS}
    with run_embedded_daemon(plan.download_models(), values | endpoints) as (client, loaded_plan):
        log_plan_notes(loaded_plan)
        yield client


@contextmanager
def run_embedded_daemon(
    plan: Plan,
    values: Mapping[str, Any],
    on_progress: ProgressCallback = ignore_progress,
    on_step: StepCallback | None = None,
) -> Iterator[tuple[Client, Plan]]:
    """Yield the client of a ready daemon for `plan` and the serve settings in `values`, and stop it afterwards.

    It comes with the plan that was loaded, which may be the fallback of `plan`.
    `on_progress` and `on_step` are called on the daemon's thread.
    """
    with ExitStack() as stack:
        runtime_directory = stack.enter_context(create_runtime_directory())
        socket_path = values.get("socket") or f"{runtime_directory}/specd.sock"
        settings = ServeSettings.parse({**values, "socket": socket_path})
        listener = stack.enter_context(open_unix_listener(settings))
        daemon = Daemon(plan, settings, on_progress, on_step)
        ports = stack.enter_context(open_ports(settings))
        loop = asyncio.new_event_loop()
        stack.callback(loop.close)
        owner_pid = os.getpid()
        ready: Future[None] = Future()

        def run_daemon() -> None:
            try:
                loop.run_until_complete(daemon.run(listener, ports, on_ready=lambda: ready.set_result(None)))
            except Exception as error:
                if ready.done():
                    log.error("%s", error, exc_info=not isinstance(error, Error))
                else:
                    ready.set_exception(error)

        thread = threading.Thread(target=run_daemon, name="specd", daemon=True)
        try:
            thread.start()
            ready.result()
            yield stack.enter_context(Client(settings.socket)), daemon.engine.plan
        finally:
            if os.getpid() != owner_pid:  # a forked child is exiting, and must not clean up its parent's daemon
                stack.pop_all()
            else:
                loop.call_soon_threadsafe(daemon.stop_now)
                with suppress(RuntimeError):  # an interrupt came before the thread had started
                    thread.join()
