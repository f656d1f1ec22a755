"""Errors in OpenAI's format. Clients retry 429 and 5xx, so invalid input gets neither."""

from typing import Any

from specd.errors import QUEUE_FULL, BusyError, InternalError, WorkerError
from specd.utils.formatting import escape_surrogates


def get_status_code(error: Exception) -> int:
    if isinstance(error, BusyError):
        return 429 if error.code == QUEUE_FULL else 503
    return 500 if isinstance(error, WorkerError | InternalError) else 400


def format_error(error: Exception, status_code: int) -> dict[str, Any]:
    """Return the response body for `error`."""
    if status_code >= 500:
        error_type = "server_error"
    elif status_code == 429:
        error_type = "rate_limit_error"
    else:
        error_type = "invalid_request_error"
    param = getattr(error, "param", None)
    return {
        "error": {
            "message": escape_surrogates(str(error)),
            "type": error_type,
            "param": param and escape_surrogates(param),
            "code": getattr(error, "code", None),
        }
    }
