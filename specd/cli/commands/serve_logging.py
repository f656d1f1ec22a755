"""The log of `specd serve`: one line for each record, on standard error."""

import logging
import os

from specd.cli.output import STDERR_DESCRIPTOR, escape_unprintable

SYSLOG_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4}
SYSLOG_ERROR_PRIORITY = 3


class LogLineFormatter(logging.Formatter):
    """Prefixes a record with its time and level, or with its syslog priority if the journal adds the time."""

    def __init__(self) -> None:
        super().__init__()
        stderr_stat = os.fstat(STDERR_DESCRIPTOR)
        self._is_journal = os.environ.get("JOURNAL_STREAM") == f"{stderr_stat.st_dev}:{stderr_stat.st_ino}"

    def format(self, record: logging.LogRecord) -> str:
        message = escape_unprintable(super().format(record))
        if self._is_journal:
            priority = SYSLOG_PRIORITIES.get(record.levelno, SYSLOG_ERROR_PRIORITY)
            return f"<{priority}>{message}"
        timestamp = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        return f"{timestamp} {record.levelname.lower()}: {message}"


def configure_logging(log_level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(LogLineFormatter())
    logging.basicConfig(handlers=[handler])
    set_log_level(log_level)


def set_log_level(log_level: str) -> None:
    """Set specd's level to `log_level`, and that of other libraries to the same or WARNING, whichever is higher."""
    logger = logging.getLogger("specd")
    logger.setLevel(log_level.upper())
    logging.getLogger().setLevel(max(logger.level, logging.WARNING))
