"""Prints the log of an embedded daemon to standard error."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from specd.cli.output import print_stderr

LOGGER_NAME = "specd"


class DaemonLogHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._deferred_messages: list[str] | None = None
        self.addFilter(lambda record: record.name == LOGGER_NAME)  # excludes the request log, a child logger

    def emit(self, record: logging.LogRecord) -> None:
        deferred_messages = self._deferred_messages  # read once, since another thread resets it
        if deferred_messages is None:
            print_stderr(record.getMessage())
        else:
            deferred_messages.append(record.getMessage())

    @contextmanager
    def defer_output(self) -> Iterator[None]:
        """Buffer log messages until the block exits, so that they do not interleave with streamed text."""
        messages: list[str] = []
        self._deferred_messages = messages
        try:
            yield
        finally:
            self._deferred_messages = None
            for message in messages:
                print_stderr(message)


def install_log_handler() -> DaemonLogHandler:
    """Attach a new handler to specd's logger, and return it."""
    handler = DaemonLogHandler()
    logger = logging.getLogger(LOGGER_NAME)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    return handler
