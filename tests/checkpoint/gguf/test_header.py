"""A header is parsed as the gguf package writes it, and each invalid one is rejected in a line that names the cause."""

import random
import re
import struct
import tracemalloc
from contextlib import suppress

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType, GGUFValueType

from specd.checkpoint.gguf import file_parser
from specd.checkpoint.gguf.header import read_header
from specd.checkpoint.gguf.random_access import RandomAccessFile
from specd.checkpoint.gguf.translation import generate_files
from specd.errors import ModelError

HUGE_COUNT = 2**62
SPARSE_FILE_BYTES = 1 << 33


def pack_string(text):
    return struct.pack("<Q", len(text)) + text.encode()


def pack_key(key, value_type, content):
    return pack_string(key) + struct.pack("<I", value_type) + content


def pack_string_key(key, text):
    return pack_key(key, GGUFValueType.STRING, pack_string(text))


def pack_integer_key(key, value):
    return pack_key(key, GGUFValueType.UINT32, struct.pack("<I", value))


def pack_array_key(element_type, count):
    return pack_key("list", GGUFValueType.ARRAY, struct.pack("<IQ", element_type, count))


def pack_tensor(name="weight", sizes=(8,), tensor_type=GGMLQuantizationType.F32, offset=0):
    return pack_string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, tensor_type, offset)


def pack_file(*keys, tensors=None, version=3, counts=None):
    tensors = [pack_tensor()] if tensors is None else tensors
    preamble = struct.pack("<4sIQQ", b"GGUF", version, *(counts or (len(tensors), len(keys))))
    return b"".join([preamble, *keys, *tensors, bytes(128)])


CONTENTS_BY_ERROR = {
    "is empty": b"",
    "is a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "is not a GGUF file: its magic number is b'<!DO'": b"<!DOCTYPE html>",
    "is in the GGML format": b"tjgg" + bytes(32),
    "has GGUF version 1,": pack_file(version=1),
    "has GGUF version 4,": pack_file(version=4),
    "is a big-endian GGUF file": pack_file(version=3 << 24),
    "it has 20 bytes, but its header extends to at least byte 24": pack_file()[:20],
    "its tensors end at byte 4,064": pack_file(tensors=[pack_tensor(sizes=(1000,))]),
    f"its tensors end at byte {HUGE_COUNT + 96:,}": pack_file(tensors=[pack_tensor(offset=HUGE_COUNT)]),
    f"declares {HUGE_COUNT:,} tensors": pack_file(counts=(HUGE_COUNT, 0)),
    f"declares {HUGE_COUNT:,} metadata keys": pack_file(counts=(1, HUGE_COUNT)),
    f"declares {HUGE_COUNT:,} elements in list": pack_file(pack_array_key(GGUFValueType.STRING, HUGE_COUNT)),
    f"extends to at least byte {HUGE_COUNT + 32:,}": pack_file(struct.pack("<Q", HUGE_COUNT)),
    "has nested arrays in list": pack_file(pack_array_key(GGUFValueType.ARRAY, 1)),
    "key has the unknown value type 99": pack_file(pack_key("key", 99, b"")),
    "the key key occurs twice": pack_file(pack_integer_key("key", 1), pack_integer_key("key", 2)),
    "the name at byte 24 is 'a\\nb'": pack_file(pack_integer_key("a\nb", 1)),
    "general.alignment is 0": pack_file(pack_integer_key("general.alignment", 0)),
    "has 5 axes": pack_file(tensors=[pack_tensor(sizes=(1,) * 5)]),
    "in the tensor type 999": pack_file(tensors=[pack_tensor(tensor_type=999)]),
    "in the tensor type Q8_K": pack_file(tensors=[pack_tensor(tensor_type=GGMLQuantizationType.Q8_K)]),
    "but blocks of 32 weights": pack_file(tensors=[pack_tensor(tensor_type=GGMLQuantizationType.Q8_0)]),
    "has the offset 0, which overlaps": pack_file(tensors=[pack_tensor("first"), pack_tensor("second")]),
    "repeats the tensor weight": pack_file(tensors=[pack_tensor(), pack_tensor(offset=32)]),
    "is a vision or audio projector": pack_file(pack_string_key("general.architecture", "clip")),
    "is a LoRA adapter": pack_file(pack_string_key("general.type", "adapter")),
    "is an importance matrix": pack_file(pack_string_key("general.type", "imatrix")),
    "has no tensors, only a vocabulary": pack_file(tensors=[]),
    "split.count 2, but its name implies 0 and 1": pack_file(pack_integer_key("split.count", 2)),
}
# These sizes are within a large file.
LARGE_CONTENTS_BY_ERROR = {
    "declares 100,000,000 tensors, and the limit is": pack_file(counts=(10**8, 0)),
    "arrays up to list exceed the limit": pack_file(pack_array_key(GGUFValueType.UINT8, 10**9)),
    "its header exceeds the limit": pack_file(struct.pack("<Q", 10**9)),
    "rope_freqs.weight has the shape": pack_file(tensors=[pack_tensor("rope_freqs.weight", (10**9,))]),
}


@pytest.mark.parametrize("expected_error", CONTENTS_BY_ERROR | LARGE_CONTENTS_BY_ERROR)
def test_invalid_file_is_rejected_in_bounded_memory(tmp_path, expected_error):
    path = tmp_path / "model.gguf"
    with path.open("wb") as file:
        file.write((CONTENTS_BY_ERROR | LARGE_CONTENTS_BY_ERROR)[expected_error])
        if expected_error in LARGE_CONTENTS_BY_ERROR:
            file.truncate(SPARSE_FILE_BYTES)
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=rf"^{path}.*{re.escape(expected_error)}.*\Z"):
            read_header(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10_000_000


def test_header_equals_that_of_the_gguf_package(tmp_path, write_tiny_gguf, monkeypatch):
    monkeypatch.setattr(file_parser, "CHUNK_BYTES", 1)  # values then cross the ends of the buffer
    changes = {"test.flags": [True, False], "test.numbers": [-1.5, 2.0], "test.text": "é\n\0"}
    path = write_tiny_gguf(tmp_path / "model.gguf", changes=changes)
    reader = gguf.GGUFReader(path)

    header = read_header(path)

    fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    assert header.metadata == fields
    assert {name: (info.dtype, info.shape, info.offset) for name, info in header.tensors.items()} == {
        tensor.name: (tensor.tensor_type.name, tuple(tensor.shape[::-1]), tensor.data_offset)
        for tensor in reader.tensors
    }
    (rope_tensor,) = (tensor for tensor in reader.tensors if tensor.name == "rope_freqs.weight")
    np.testing.assert_array_equal(header.rope_factors["rope_freqs.weight"], rope_tensor.data)


def test_damaged_header_raises_only_model_errors(tmp_path, write_tiny_gguf):
    path = write_tiny_gguf(tmp_path / "model.gguf")
    original_content = path.read_bytes()
    header_size = min(info.offset for info in read_header(path).tensors.values())
    generator = random.Random(0)
    content = bytearray(original_content)

    def open_damaged_file(path):
        return RandomAccessFile("model", len(content), lambda offset, size: bytes(content[offset : offset + size]))

    accepted_count = 0
    for _ in range(200):
        content[:] = original_content
        content[generator.randrange(header_size)] = generator.choice([0, 1, 127, 255])
        with suppress(ModelError):
            generate_files("model", path, open_damaged_file)
            accepted_count += 1
    assert 0 < accepted_count < 200
