"""Limits the connections on which the daemon waits for the client to send a request or to read a response."""

import asyncio
import resource
import time
from collections import OrderedDict

MAX_IDLE_CONNECTIONS = 256
# In a burst, the daemon has not read many new connections yet. For GRACE_SECONDS, they have a higher limit.
GRACE_SECONDS = 5
MAX_BURST_CONNECTIONS = 4096


class IdleConnections:
    """Above the limit, closes the connections that have been idle longest, so that new clients can connect."""

    def __init__(self) -> None:
        self._idle_start_times: OrderedDict[asyncio.Transport, float] = OrderedDict()
        self._timer: asyncio.TimerHandle | None = None
        max_open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._max_burst_connections = min(MAX_BURST_CONNECTIONS, max_open_files // 3)

    def add(self, transport: asyncio.Transport) -> None:
        self._idle_start_times[transport] = time.monotonic()
        self._idle_start_times.move_to_end(transport)
        self._close_excess_connections()

    def discard(self, transport: asyncio.Transport) -> None:
        self._idle_start_times.pop(transport, None)

    def _close_excess_connections(self) -> None:
        if self._timer:
            self._timer.cancel()
        while len(self._idle_start_times) > MAX_IDLE_CONNECTIONS:
            transport, idle_start_time = next(iter(self._idle_start_times.items()))
            remaining_grace_seconds = idle_start_time + GRACE_SECONDS - time.monotonic()
            if remaining_grace_seconds > 0 and len(self._idle_start_times) <= self._max_burst_connections:
                loop = asyncio.get_running_loop()
                self._timer = loop.call_later(remaining_grace_seconds, self._close_excess_connections)
                return
            del self._idle_start_times[transport]
            transport.abort()
