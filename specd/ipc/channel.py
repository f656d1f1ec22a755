"""A bidirectional message queue between two processes, over ZeroMQ."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import zmq

from specd.ipc.codec import decode_message, encode_message

_RECONNECT_MILLISECONDS = 10  # while the peer has not bound yet
_NO_TIMEOUT = -1


class Channel:
    """One end of a queue.

    The end that connects may send immediately. The end that binds must first receive a message from its peer.
    """

    def __init__(self, endpoint: str, *, bind: bool = False) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self._socket.set_hwm(0)  # unlimited, so a send neither blocks nor drops
        self._socket.set(zmq.LINGER, 0)  # a channel is closed only when its peer has exited, or is about to
        self._socket.set(zmq.RECONNECT_IVL, _RECONNECT_MILLISECONDS)
        if bind:
            self._socket.bind(endpoint)
        else:
            self._socket.connect(endpoint)

    def send(self, message: object) -> None:
        """Queue `message` without blocking. It is dropped if there is no peer to queue it for."""
        with suppress(zmq.Again):
            self._socket.send(encode_message(message), zmq.NOBLOCK)

    def receive(self, timeout_seconds: float | None = None) -> Any:
        """Return the next message, or None if none arrives within `timeout_seconds`."""
        timeout_milliseconds = _NO_TIMEOUT if timeout_seconds is None else max(0, round(1000 * timeout_seconds))
        if not zmq.zmq_poll([(self._socket, zmq.POLLIN)], timeout_milliseconds):
            return None
        return decode_message(self._socket.recv())

    def receive_pending(self) -> Iterator[Any]:
        """Yield the messages that have already arrived."""
        while (message := self.receive(timeout_seconds=0)) is not None:
            yield message

    def fileno(self) -> int:
        """Return a file descriptor for an event loop.

        It is edge-triggered, and `send` can consume an edge, so call `receive_pending` after each send too.
        """
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()


def poll_channels(channels: list[Channel], block: bool = True, polling_seconds: float = 0.0) -> Channel | None:
    """Return the first of `channels` that has a message. Without `block`, return None if none has.

    For the first `polling_seconds`, this busy-waits.
    """
    sockets = [(channel._socket, zmq.POLLIN) for channel in channels]
    end_time = time.monotonic() + polling_seconds
    events = zmq.zmq_poll(sockets, 0)
    while not events and time.monotonic() < end_time:
        os.sched_yield()  # to an I/O thread that was woken on this core
        events = zmq.zmq_poll(sockets, 0)
    if block and not events:
        events = zmq.zmq_poll(sockets, _NO_TIMEOUT)
    for channel in channels:
        for readable_socket, _ in events:
            if channel._socket is readable_socket:
                return channel
    return None
