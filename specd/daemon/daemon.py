"""Runs a daemon from start-up to shutdown, for `specd serve`, embedded daemons and Ray replicas."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from typing import Any

from specd.config.settings import ENDPOINT_SETTINGS, ServeSettings
from specd.daemon.engine.engine import Engine, StepCallback
from specd.daemon.http.ports import HttpPort, reload_access_policies
from specd.daemon.planning.plan import Plan
from specd.daemon.reloader import DaemonConfig, Reloader
from specd.daemon.status import build_status
from specd.daemon.supervision.events import ProgressCallback, ignore_progress
from specd.daemon.tasks import cancel_and_wait, run_until_first_done
from specd.daemon.transport.unix_listener import BACKLOG
from specd.daemon.transport.unix_server import UnixServer
from specd.errors import BusyError, Error, SettingError

SHUTDOWN_TIMEOUT_SECONDS = 1  # for clients to read their last responses


class Daemon:
    """Connects an engine to its servers. `on_progress` observes the loading of workers, and `on_step` each step."""

    def __init__(
        self,
        plan: Plan,
        settings: ServeSettings,
        on_progress: ProgressCallback = ignore_progress,
        on_step: StepCallback | None = None,
    ) -> None:
        self.settings = settings  # of the latest reload. The engine gets them only once their model is loaded.
        self.engine = Engine(plan, settings, on_progress, on_step)
        self.reloader = Reloader(self.engine)
        self._drain_requested = asyncio.Event()
        self._abort_requested = asyncio.Event()

    def get_status(self) -> dict[str, Any]:
        return build_status(self.engine) | {"reloads": self.reloader.get_status()}

    def reload(self, config: DaemonConfig, ports: Sequence[HttpPort], on_reloaded: Callable[[], None]) -> None:
        """Apply the API keys and limits of `config` now, and its model once that is possible.

        Raise a SettingError, with nothing changed, if the keys are invalid or `config` names other addresses.
        """
        settings = config.serve_settings
        for name in ENDPOINT_SETTINGS:
            if getattr(settings, name) != getattr(self.settings, name):
                raise SettingError(f"{name} has changed, which needs a restart.")
        reload_access_policies(ports, settings)
        self.settings = settings
        self.engine.queue.set_max_waiting(settings.max_queue)
        self.reloader.request_reload(config, on_reloaded)

    def stop(self) -> None:
        """Let requests finish for up to `drain_seconds`, and then stop. A second call aborts them."""
        if self._drain_requested.is_set():
            self._abort_requested.set()
        self._drain_requested.set()

    def stop_now(self) -> None:
        self._drain_requested.set()
        self._abort_requested.set()

    async def run(
        self,
        listener: socket.socket,
        ports: Sequence[HttpPort],
        on_ready: Callable[[], None],
        is_socket_activated: bool = False,
    ) -> None:
        """Serve on `listener` and `ports` while `run_engine` runs. Requests that arrive during loading wait for it.

        With `is_socket_activated`, `listener` outlives this daemon. New connections are then not accepted during the
        drain, so that they wait for the next daemon.
        """
        server = UnixServer(self.engine, {port.setting_name: port.url for port in ports}, self.get_status)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(server.close, SHUTDOWN_TIMEOUT_SECONDS)
            if ports:
                from specd.daemon.http.server import serve_http  # slow to import

                await stack.enter_async_context(serve_http(self.engine, ports, SHUTDOWN_TIMEOUT_SECONDS))
            # From Python 3.13 on, create_unix_server would unlink the socket even if systemd owns it.
            loop = asyncio.get_running_loop()
            acceptor = await loop.create_server(server.create_connection, sock=listener, backlog=BACKLOG)
            stack.callback(acceptor.close)
            await self.run_engine(on_ready, on_drain=acceptor.close if is_socket_activated else None)

    async def run_engine(self, on_ready: Callable[[], None], on_drain: Callable[[], None] | None = None) -> None:
        """Run the engine and its workers until stopped. Raise an Error if the workers fail permanently."""
        reloader_task = asyncio.create_task(self.reloader.run())
        close_error: Error = BusyError("The daemon shut down before this request was finished.")
        try:
            await run_until_first_done(
                asyncio.shield(reloader_task),
                self._serve_until_drained(on_ready, on_drain),
                self._abort_requested.wait(),
            )
        except Error as error:
            close_error = error
            raise
        finally:
            self.engine.close(close_error)
            await cancel_and_wait(reloader_task)

    async def _serve_until_drained(self, on_ready: Callable[[], None], on_drain: Callable[[], None] | None) -> None:
        await run_until_first_done(self.engine.wait_until_loaded(), self._drain_requested.wait())
        if self._drain_requested.is_set():
            return
        on_ready()
        await self._drain_requested.wait()
        if on_drain:
            on_drain()
        await run_until_first_done(self.engine.drain(), asyncio.sleep(self.settings.drain_seconds))
