"""Logs individual requests. Above the debug level, no line contains text from a prompt or an output."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from specd.api.results import Result
from specd.daemon.engine.request_state import RequestState
from specd.errors import Error, InternalError

# Matches all of a chat template's message, or from the first quotation mark to the last.
REQUEST_TEXT_PATTERN = re.compile(r"""(?<=template rejects the request: ).*|(?<!\w)(['"]).*\1""", re.DOTALL)

log = logging.getLogger("specd.requests")


def redact_message(message: str) -> str:
    """Return an error message without the parts that may quote the request, unless the log level is debug.

    Those are quoted values, and the message of an exception that a chat template raised.
    """
    if log.isEnabledFor(logging.DEBUG):
        return message
    return REQUEST_TEXT_PATTERN.sub("<redacted>", message)


def describe_error(error: Error) -> str:
    """Return the class, the parameter and the redacted message of `error`."""
    location = f" in {error.param}" if error.param else ""
    return f"{type(error).__name__}{location}: {redact_message(str(error))}"


def log_request_start(state: RequestState, preempted_state: RequestState | None) -> None:
    preemption = f", preempting request {preempted_state.id}" if preempted_state else ""
    log.debug("Request %d from %s is running%s", state.id, state.group.client.name, preemption)


def log_request_end(state: RequestState, outcome: Result | Error | None, elapsed_seconds: float) -> None:
    """Log a request that ended `elapsed_seconds` after its arrival. `outcome` is None if it was cancelled."""
    duration = f"{elapsed_seconds:.2f} s"
    if isinstance(outcome, Result):
        stats = outcome.stats
        summary = (
            f"{outcome.finish_reason}, {outcome.prompt_tokens} prompt tokens ({stats.cached_tokens} cached), "
            f"{len(outcome.token_ids)} output tokens ({stats.accepted} from drafts), {duration} "
            f"(queue {stats.queue_seconds:.2f}, prefill {stats.prefill_seconds:.2f}, decode {stats.decode_seconds:.2f})"
        )
    elif outcome:
        summary = f"failed after {duration} with {describe_error(outcome)}"
    else:
        summary = f"cancelled after {duration}"
    log.info("Request %d from %s: %s", state.id, state.group.client.name, summary)


def convert_to_client_error(error: BaseException) -> Error:
    """Return `error` if it is meant for users. Otherwise log its traceback, and return an InternalError."""
    if isinstance(error, Error):
        return error
    log.error("Unexpected exception while handling a request", exc_info=error)
    return InternalError(f"The daemon failed on this request with {type(error).__name__}. Its log has the details.")


@contextmanager
def convert_unexpected_errors() -> Iterator[None]:
    """Pass any exception that the block raises through `convert_to_client_error`, and raise the result."""
    try:
        yield
    except Exception as error:
        raise convert_to_client_error(error) from None
