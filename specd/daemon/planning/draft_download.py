"""Resolves the draft model that `--draft auto` has selected, with a timeout for its metadata requests."""

import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial

from huggingface_hub import constants

from specd.checkpoint.files import Checkpoint
from specd.checkpoint.hub_reference import LISTINGS_DIRECTORY, HubReference
from specd.checkpoint.source import CheckpointSource
from specd.daemon.planning.model_resolution import ResolvedModel, resolve_model
from specd.errors import HUB_UNREACHABLE, ModelError
from specd.utils.fair_executor import run_into_future
from specd.utils.hashing import compute_digest
from specd.utils.system import get_cache_directory

METADATA_TIMEOUT_SECONDS = 10.0  # for all requests together: the file list, the config and the tokenizer
RETRY_DELAY_SECONDS = 600  # after a timeout, so that repeated starts do not each wait for it


def resolve_known_draft(name: str) -> ResolvedModel:
    """Return the model `name` of the draft table. One that any program has downloaded needs no network."""
    snapshot_directory = HubReference.parse(name).find_cached_snapshot()
    if snapshot_directory:
        checkpoint = Checkpoint(name, snapshot_directory)
        if all(map(checkpoint.has_file, ("config.json", "tokenizer.json", *checkpoint.list_weight_files()))):
            return ResolvedModel("draft", CheckpointSource(checkpoint), manifest=None)
    return _resolve_with_timeout(name)


def _resolve_with_timeout(name: str) -> ResolvedModel:
    """Return the Hub's model `name`. Raise ModelError after METADATA_TIMEOUT_SECONDS, or if it recently timed out.

    huggingface_hub has no overall timeout and no cancellation. After a timeout, the requests therefore continue on
    their daemon thread, which only adds small files to the Hugging Face cache.
    """
    marker_path = get_cache_directory() / LISTINGS_DIRECTORY / f"{compute_digest(constants.ENDPOINT, name)}.timeout"
    with suppress(OSError):
        elapsed_seconds = time.time() - marker_path.stat().st_mtime
        if 0 <= elapsed_seconds < RETRY_DELAY_SECONDS:
            raise ModelError(
                f"Its download timed out {elapsed_seconds:.0f} s ago, and is not retried for "
                f"{RETRY_DELAY_SECONDS} s. To retry now, name it in --draft.",
                HUB_UNREACHABLE,
            )
    future: Future[ResolvedModel] = Future()
    threading.Thread(target=run_into_future, args=(future, partial(resolve_model, name, "draft")), daemon=True).start()
    if wait([future], METADATA_TIMEOUT_SECONDS).done:
        return future.result()
    with suppress(OSError):
        marker_path.parent.mkdir(parents=True, exist_ok=True)
        marker_path.touch()
    raise ModelError(
        f"The download of its config and tokenizer timed out after {METADATA_TIMEOUT_SECONDS:g} s. To wait longer, "
        "name it in --draft.",
        HUB_UNREACHABLE,
    )
