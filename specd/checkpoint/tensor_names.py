"""Lists the tensors that a checkpoint stores, without loading NumPy or downloading weights."""

import json
from contextlib import suppress
from pathlib import Path

from specd.checkpoint.files import LENGTH_PREFIX_BYTES, MAX_HEADER_BYTES, SHARD_INDEX, SINGLE_FILE, Checkpoint
from specd.checkpoint.gguf.checkpoint import TENSOR_LIST_FILE, GgufCheckpoint
from specd.checkpoint.source import CheckpointSource


def list_stored_tensors(checkpoint: Checkpoint, source: CheckpointSource | None = None) -> list[str]:
    """Return the names as the files spell them, or none if the header is damaged, which loading then reports.

    If the only safetensors file is not downloaded, `source` fetches its header.
    """
    if isinstance(checkpoint, GgufCheckpoint):
        return [name for name, *_ in json.loads(checkpoint.read_text(TENSOR_LIST_FILE))]
    if checkpoint.list_weight_files() != [SINGLE_FILE]:
        return list(checkpoint.read_json(SHARD_INDEX)["weight_map"])
    with suppress(OSError, ValueError, TypeError):
        if source and source.list_absent_files():
            return list(json.loads(source.fetch_headers()[SINGLE_FILE][0][LENGTH_PREFIX_BYTES:]))
        return list(json.loads(_read_header(checkpoint.directory / SINGLE_FILE)))
    return []


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(min(int.from_bytes(file.read(LENGTH_PREFIX_BYTES), "little"), MAX_HEADER_BYTES))
