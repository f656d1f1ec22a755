"""Prepares the chunks of a tensor on several threads, with bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


def map_ahead(function: Callable[..., Result], calls: Iterable[tuple[Any, ...]], thread_count: int) -> Iterator[Result]:
    """Yield `function(*arguments)` for each of `calls`, in order. Each thread is at most two results ahead."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(thread_count) as executor:
        for arguments in calls:
            pending.append(executor.submit(function, *arguments))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
