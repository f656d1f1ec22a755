"""Applies the Unix socket's limit on idle connections to HTTP. uvicorn has no timeout for a stalled client."""

import asyncio
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from specd.daemon.transport.idle_connections import IdleConnections


def create_protocol_class() -> type[asyncio.Protocol]:
    """Return a uvicorn protocol class that limits the idle connections of one port.

    Of uvicorn's two parsers, only h11 limits the size of a request's headers.
    """
    idle_connections = IdleConnections()

    class IdleLimitProtocol(H11Protocol):
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self.app = _track_idle_state(self.app, transport, idle_connections)
            idle_connections.add(transport)

        def connection_lost(self, exc: Exception | None) -> None:
            idle_connections.discard(self.transport)
            super().connection_lost(exc)

    return IdleLimitProtocol


def _track_idle_state(app: ASGIApp, transport: asyncio.Transport, idle_connections: IdleConnections) -> ASGIApp:
    """Return `app` wrapped so that `transport` is in `idle_connections` whenever the server waits for the client.

    A connection is busy from the end of a request's body to the end of its response, except while a send blocks.
    """

    async def tracked_app(scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_and_track() -> Message:
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                idle_connections.discard(transport)
            return message

        async def send_and_track(message: Message) -> None:
            if not transport.is_closing():
                idle_connections.add(transport)
            await send(message)
            if message.get("more_body") or message["type"] == "http.response.start":
                idle_connections.discard(transport)

        await app(scope, receive_and_track, send_and_track)

    return tracked_app
