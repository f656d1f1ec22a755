"""Reads the JSON body of a request, under the same size limits as a message on the Unix socket."""

import asyncio
import json
import re
from typing import Any

from starlette.requests import ClientDisconnect, Request

from specd.daemon.http.errors import HttpError
from specd.ipc.framing import MAX_CONTAINERS, MAX_REQUEST_BYTES, TOO_MANY_CONTAINERS_MESSAGE


async def read_json_body(request: Request) -> dict[str, Any]:
    """Return the JSON object in the body of `request`, or raise an HttpError."""
    data = await _read_body(request)
    # The first count is a cheap upper bound, as it includes brackets inside strings.
    if _count_containers(data) > MAX_CONTAINERS and _count_containers(_remove_strings(data)) > MAX_CONTAINERS:
        raise HttpError(413, TOO_MANY_CONTAINERS_MESSAGE)
    try:
        body = json.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise HttpError(400, f"The body is not JSON: {error}.") from error
    if not isinstance(body, dict):
        raise HttpError(400, "The body must be a JSON object.")
    return body


async def _read_body(request: Request) -> bytearray:
    _validate_body_size(int(request.headers.get("content-length", 0)))
    data = bytearray()
    try:
        async for chunk in request.stream():
            _validate_body_size(len(data) + len(chunk))
            data += chunk
    except asyncio.CancelledError as error:  # uvicorn cancels the task after its graceful shutdown timeout
        raise HttpError(503, "The daemon shut down before the request body was received.") from error
    except ClientDisconnect as error:
        raise HttpError(400, "The body is truncated: the client disconnected.") from error
    return data


def _validate_body_size(size_bytes: int) -> None:
    if size_bytes > MAX_REQUEST_BYTES:
        raise HttpError(413, f"The body is larger than the limit of {MAX_REQUEST_BYTES:,} bytes.")


def _count_containers(data: bytes | bytearray) -> int:
    return data.count(b"[") + data.count(b"{")


def _remove_strings(data: bytearray) -> bytes:
    without_escapes = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    return re.sub(rb'"[^"]*"', b"", without_escapes)
