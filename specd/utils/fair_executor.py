"""A thread pool in which one client's slow tasks delay neither other clients nor that client's small tasks."""

import bisect
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

Value = TypeVar("Value")
QueueKey = tuple[Hashable, Hashable, int]  # the client, and the kind and size class of its tasks

SIZE_CLASS_BOUNDS = (4096, 65_536)
MAX_THREADS = 8  # more than one client can occupy with two kinds of task


class FairExecutor:
    """Each client has one FIFO queue for each kind and size class. A queue runs one task at a time.

    Threads exist only while there are tasks, and do not delay the exit of the process.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[QueueKey, deque[tuple[Future[Any], Callable[[], Any]]]] = {}  # least recently served first
        self._active_keys: set[QueueKey] = set()

    def submit(
        self, client: Hashable, size: int, function: Callable[[], Value], kind: Hashable = None
    ) -> "Future[Value]":
        """Schedule `function`. `size` is the length of its input, from which its duration is estimated."""
        future: Future[Value] = Future()
        size_class = bisect.bisect(SIZE_CLASS_BOUNDS, size)
        with self._lock:
            self._queues.setdefault((client, kind, size_class), deque()).append((future, function))
            key = self._activate_next_queue()
            if key:
                threading.Thread(target=self._run_tasks, args=(key,), daemon=True).start()
        return future

    def _activate_next_queue(self) -> QueueKey | None:
        """Activate and return a waiting queue of the client with the fewest running tasks, if a thread is available."""
        inactive_keys = [key for key in self._queues if key not in self._active_keys]
        if not inactive_keys or len(self._active_keys) == MAX_THREADS:
            return None
        running_counts = Counter(key[0] for key in self._active_keys)
        key = min(inactive_keys, key=lambda key: running_counts[key[0]])
        self._active_keys.add(key)
        return key

    def _run_tasks(self, key: QueueKey | None) -> None:
        while key:
            with self._lock:
                future, function = self._queues[key].popleft()
            run_into_future(future, function)
            with self._lock:
                self._active_keys.remove(key)
                remaining_tasks = self._queues.pop(key)
                if remaining_tasks:
                    self._queues[key] = remaining_tasks
                key = self._activate_next_queue()


def run_into_future(future: "Future[Value]", function: Callable[[], Value]) -> None:
    """Store the result or the exception of `function` in `future`, unless that was cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:  # a panic in a Rust extension is not an Exception
            future.set_exception(error)
