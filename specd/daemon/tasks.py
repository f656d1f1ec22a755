"""asyncio helpers for the daemon's lifecycle."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from specd.utils.fair_executor import run_into_future

Value = TypeVar("Value")


async def cancel_and_wait(*tasks: "asyncio.Future[Any]") -> None:
    """Cancel `tasks`, and return once they have ended. Their exceptions are discarded."""
    for task in tasks:
        task.cancel()
    await asyncio.shield(asyncio.gather(*tasks, return_exceptions=True))


async def run_until_first_done(*awaitables: Awaitable[Any]) -> Any:
    """Return the result of the first of `awaitables` to finish, once the others have been cancelled and have ended."""
    tasks = list(map(asyncio.ensure_future, awaitables))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_and_wait(*tasks)
    return next(task for task in tasks if task in done).result()


async def run_in_daemon_thread(function: Callable[[], Value]) -> Value:
    """Return `function()`, like `asyncio.to_thread`, but let the process exit while it runs, as in a download."""
    future: Future[Value] = Future()
    threading.Thread(target=run_into_future, args=(future, function), daemon=True).start()
    return await asyncio.wrap_future(future)
