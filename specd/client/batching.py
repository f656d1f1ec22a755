"""The batch policy that `generate_many` of both clients and `as_completed` share."""

from collections.abc import Iterable, Mapping
from typing import Any

from specd.api.request import parse_generate_request
from specd.client.requests import Prompt
from specd.errors import DeadlineError, InternalError, RequestError, SettingError, WorkerError

BatchItem = Prompt | Mapping[str, Any]  # a prompt, or the keyword arguments of one request

# These errors become the outcome of one item. Any other error fails the batch.
ITEM_ERRORS = (SettingError, RequestError, WorkerError, InternalError, DeadlineError)
BUSY_RETRY_DELAY_SECONDS = 0.2


def validate_batch(items: Iterable[BatchItem], settings: Mapping[str, Any]) -> None:
    """Validate the `settings` that all items share, so that an error in them is raised once and not for each item."""
    if isinstance(items, str | Mapping):
        raise SettingError("items must be a list of requests, not a single request.")
    parse_generate_request({"prompt": "any", **settings})


def merge_item_fields(item: BatchItem, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the request fields of `item`, which override the batch's `settings`."""
    item_fields = item if isinstance(item, Mapping) else {"prompt": item}
    return {"background": True, **settings, **item_fields}


def get_batch_concurrency(status: Mapping[str, Any]) -> int:
    """Return the number of requests to keep in flight, so that a sequence slot never idles waiting for the client."""
    return int(status["settings"]["max_sequences"]) + 2
