"""Translates a GGUF model to the small files and the tensors of a checkpoint in the Hugging Face layout."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import gguf

from specd.checkpoint.gguf.architectures.registry import build_config
from specd.checkpoint.gguf.architectures.tensors import map_tensors
from specd.checkpoint.gguf.checkpoint import TENSOR_LIST_FILE, GgufCheckpoint
from specd.checkpoint.gguf.file_names import list_shards
from specd.checkpoint.gguf.header import GgufHeader, read_header
from specd.checkpoint.gguf.random_access import FileOpener, open_local_file
from specd.checkpoint.gguf.tokenizer import build_tokenizer_files
from specd.checkpoint.tensors import TensorReader
from specd.errors import ModelError
from specd.utils.formatting import escape_surrogates, get_first_line

MAX_CAUSE_LENGTH = 600  # a cause may quote a value from the header


def generate_files(name: str, path: Path, open_file: FileOpener = open_local_file) -> dict[str, bytes]:
    """Return the small files of the model whose only or first file is `path`, and TENSOR_LIST_FILE."""
    header = read_header(path, open_file)
    with _translate_metadata_errors(name):
        return {
            "config.json": json.dumps(build_config(header), indent=2).encode(),
            **build_tokenizer_files(header.metadata),
            TENSOR_LIST_FILE: _serialize_tensor_list(header, list_shards(path.name)),
        }


def open_gguf_tensors(checkpoint: GgufCheckpoint, includes_mtp: bool) -> TensorReader:
    header = read_header(checkpoint.path)
    with _translate_metadata_errors(checkpoint.name):
        return TensorReader(checkpoint.name, map_tensors(header, checkpoint.directory, includes_mtp))


def _serialize_tensor_list(header: GgufHeader, shards: list[str]) -> bytes:
    entries = []
    for name, info in header.tensors.items():
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[info.dtype]]
        end = info.offset + math.prod(info.shape) // block_size * block_bytes
        entries.append([name, info.dtype, info.shape, shards.index(info.file), info.offset, end])
    return json.dumps(entries).encode()


@contextmanager
def _translate_metadata_errors(name: str) -> Iterator[None]:
    """Convert the block's errors to ModelError. A ValueError names its cause; the others come from a damaged value."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        cause = escape_surrogates(get_first_line(error))[:MAX_CAUSE_LENGTH]
        if not isinstance(error, ValueError):
            cause = f"its metadata is incomplete or damaged ({type(error).__name__}: {cause})"
        raise ModelError(f"Cannot load {name}: {cause}.") from error
