"""Runs one uvicorn server for each port, on the daemon's event loop."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from typing import Any

import uvicorn

from specd.daemon.engine.engine import Engine
from specd.daemon.http.app import create_app
from specd.daemon.http.connections import create_protocol_class
from specd.daemon.http.ports import HTTP_SETTING, HttpPort
from specd.daemon.metrics.prometheus import PrometheusExporter
from specd.daemon.transport.unix_listener import BACKLOG

# This exceeds the idle timeouts of clients and load balancers, so that they never reuse a connection as it is closed.
KEEP_ALIVE_TIMEOUT_SECONDS = 75


class HttpServer(uvicorn.Server):
    def capture_signals(self) -> Any:
        """Install no signal handlers, since the daemon has its own."""
        return nullcontext()


@asynccontextmanager
async def serve_http(engine: Engine, ports: Sequence[HttpPort], shutdown_timeout_seconds: int) -> AsyncIterator[None]:
    """Serve `ports` during the block. On exit, wait up to `shutdown_timeout_seconds` for unfinished responses."""
    exporter = PrometheusExporter(engine)
    tasks_by_server = {}
    for port in ports:
        config = uvicorn.Config(
            create_app(engine, port.get_access_policy, exporter, serves_inference=port.setting_name == HTTP_SETTING),
            http=create_protocol_class(),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_TIMEOUT_SECONDS,
            timeout_graceful_shutdown=shutdown_timeout_seconds,
        )
        server = HttpServer(config)
        tasks_by_server[server] = asyncio.create_task(server.serve([port.listener]))
    try:
        yield
    finally:
        for server in tasks_by_server:
            server.should_exit = True
        await asyncio.gather(*tasks_by_server.values())
