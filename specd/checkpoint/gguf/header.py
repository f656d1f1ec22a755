"""Reads the header of a GGUF model, which may be split into shards."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFType, Keys

from specd.checkpoint.gguf.file_names import list_shards
from specd.checkpoint.gguf.file_parser import FileParser
from specd.checkpoint.gguf.random_access import FileOpener, open_local_file
from specd.errors import ModelError

MAX_ROPE_FACTOR_BYTES = 1 << 16  # of all such tensors, each of which has one number for two channels of a head
# By general.type: what a file is that holds no language model.
OTHER_FILE_TYPES = {
    GGUFType.MMPROJ: "a vision or audio projector (mmproj). Provide the GGUF file of the language model",
    GGUFType.ADAPTER: "a LoRA adapter. Merge it into its base model first, with llama-export-lora",
    GGUFType.IMATRIX: "an importance matrix (imatrix), which has no weights. Provide the GGUF file of the model",
}


@dataclass(frozen=True, slots=True)
class GgufTensorInfo:
    dtype: str  # the name of its `gguf.GGMLQuantizationType`
    shape: tuple[int, ...]  # in NumPy's order, which reverses the file's
    file: str  # the name of the shard that holds it
    offset: int  # from the start of that file


@dataclass(frozen=True, slots=True)
class GgufHeader:
    metadata: dict[str, Any]  # by key, such as "general.architecture". An array is a list, and a string a str.
    tensors: dict[str, GgufTensorInfo]  # by name, such as "blk.0.attn_q.weight"
    rope_factors: dict[str, list[float]]  # the values of the tensors whose names start with "rope_", by name


def read_header(path: Path, open_file: FileOpener = open_local_file) -> GgufHeader:
    """Return the merged header of the model whose only or first file is `path`. Raise ModelError if it is invalid."""
    parser = FileParser(open_file(path))
    label, metadata = parser.file.label, parser.metadata
    _validate_file_type(label, metadata)
    shards = list_shards(path.name)
    if shards[0] != path.name:
        raise ModelError(f"{label} is not the first shard of its model. Provide {shards[0]}.")
    header = GgufHeader(metadata, {}, {})
    for index, shard in enumerate(shards):
        if index:
            parser = FileParser(open_file(path.with_name(shard)))
        _validate_shard_number(parser, index, len(shards))
        _add_tensors(header, parser, shard)
    if not header.tensors:
        raise ModelError(f"{label} has no tensors, only a vocabulary or other metadata. Provide the complete model.")
    expected_count = metadata.get(Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT, len(header.tensors))
    if len(shards) > 1 and expected_count != len(header.tensors):
        raise ModelError(
            f"{label} declares {expected_count!r:.40} tensors, but its shards have {len(header.tensors)}. "
            "Download them again."
        )
    return header


def _validate_file_type(label: str, metadata: dict[str, Any]) -> None:
    is_projector = metadata.get(Keys.General.ARCHITECTURE) == "clip"  # older ones have no general.type
    file_type = GGUFType.MMPROJ if is_projector else str(metadata.get(Keys.General.TYPE))
    if file_type in OTHER_FILE_TYPES:
        raise ModelError(f"{label} is {OTHER_FILE_TYPES[file_type]}.")


def _validate_shard_number(parser: FileParser, index: int, shard_count: int) -> None:
    """Raise ModelError unless the header agrees with `index` and `shard_count`, which the file's name implies."""
    stored_index = parser.metadata.get(Keys.Split.LLM_KV_SPLIT_NO, 0)
    stored_count = parser.metadata.get(Keys.Split.LLM_KV_SPLIT_COUNT) or 1  # 0 in a file that was merged
    if (stored_index, stored_count) != (index, shard_count):
        raise ModelError(
            f"{parser.file.label} has split.no {stored_index!r:.20} and split.count {stored_count!r:.20}, but its name "
            f"implies {index} and {shard_count}. Only shards have names such as model-00001-of-00002.gguf, and all "
            "must be in one directory."
        )


def _add_tensors(header: GgufHeader, parser: FileParser, shard: str) -> None:
    entries, data_offset = parser.read_tensor_entries()
    rope_factor_bytes = 0
    for entry in entries:
        if entry.name in header.tensors:
            raise ModelError(f"{parser.file.label} is damaged: it repeats the tensor {entry.name}. Download it again.")
        tensor_type = gguf.GGMLQuantizationType(entry.type_id)
        offset = data_offset + entry.offset
        header.tensors[entry.name] = GgufTensorInfo(tensor_type.name, entry.shape, shard, offset)
        if entry.name.startswith("rope_"):
            size_bytes = parser.compute_tensor_bytes(entry)
            rope_factor_bytes += size_bytes
            if rope_factor_bytes > MAX_ROPE_FACTOR_BYTES:
                raise ModelError(f"{parser.file.label} is damaged: {entry.name} has the shape {entry.shape}.")
            stored_bytes = np.frombuffer(parser.file.read_range(offset, size_bytes), np.uint8)
            header.rope_factors[entry.name] = gguf.dequantize(stored_bytes, tensor_type).tolist()
