"""specd, a speculative decoding server. This module exports the public client API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from specd.errors import (
    AccessError,
    BusyError,
    CancelledError,
    ConnectError,
    DeadlineError,
    Error,
    InternalError,
    ModelError,
    ProtocolError,
    RequestError,
    SettingError,
    WorkerError,
)

if TYPE_CHECKING:
    from specd.api.results import Chunk, Logprob, Result, Stats
    from specd.client.asynchronous import AsyncClient, AsyncStream
    from specd.client.blocking import Client, Stream
    from specd.embedded import launch

__all__ = [
    "AccessError", "AsyncClient", "AsyncStream", "BusyError", "CancelledError", "Chunk", "Client", "ConnectError",
    "DeadlineError", "Error", "InternalError", "Logprob", "ModelError", "ProtocolError", "RequestError", "Result",
    "SettingError", "Stats", "Stream", "WorkerError", "launch",
]  # fmt: skip

# These are imported on first use, so that a worker or a client program loads only the modules that it needs.
_LAZY_EXPORTS_BY_MODULE = {
    "specd.client.asynchronous": ("AsyncClient", "AsyncStream"),
    "specd.client.blocking": ("Client", "Stream"),
    "specd.embedded": ("launch",),
    "specd.api.results": ("Chunk", "Logprob", "Result", "Stats"),
}


def __getattr__(name: str) -> Any:
    for module_name, names in _LAZY_EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(import_module(module_name), name)
    raise AttributeError(f"module 'specd' has no attribute {name!r}")
