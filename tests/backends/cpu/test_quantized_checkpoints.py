"""Quantized checkpoints on the cpu backend: their blocks are packed unchanged, in any mix of types."""

import hashlib

import gguf
import numpy as np
import pytest

from specd.backends.cpu import isa, weight_builder, weight_layout
from specd.backends.cpu.formats.registry import get_weight_format, make_format_name
from specd.backends.cpu.memory_estimate import estimate_memory
from specd.backends.cpu.packing import plan_packed_arrays
from specd.backends.cpu.weights import PackedWeights
from specd.backends.native import array_names
from specd.checkpoint.encoding import IntegerWeights
from specd.checkpoint.gguf.ggml_encodings import GGML_ENCODINGS
from specd.utils.progress import ignore_stage_progress
from tests.support.families import FAMILY_OPTIONS
from tests.support.gguf_files import write_gguf
from tests.support.models import compute_logits, make_model, make_random_tokens, make_spec

TOKEN_IDS = make_random_tokens(60)
Q4_0_FORMAT, Q8_0_FORMAT = (make_format_name(GGML_ENCODINGS[dtype]) for dtype in ("Q4_0", "Q8_0"))
HEAD_COUNTS = {"num_attention_heads": 4, "num_key_value_heads": 2}
SIZES = {"hidden_size": 96, "intermediate_size": 96, **HEAD_COUNTS}  # multiples of a block, which still need padding
CASES = {
    "biases": {"attention_bias": True, "mlp_bias": True, **SIZES},
    "transposed experts": FAMILY_OPTIONS["gpt_oss"] | SIZES,
    "reordered inputs": FAMILY_OPTIONS["qwen3_5_text"] | SIZES,
}
# By BLOCK_LAYOUT_VERSION and instruction set. A changed layout needs a new version. Never edit a released one.
EXPECTED_DIGESTS = {1: {"avx2": "c9fbeb6f", "avx512": "97264edf", "neon": "3fb4dd55"}}


def write_mixed_gguf(directory, path, other_type="Q4_0"):
    """Write the values and the up projections as `other_type`, and the other matrices as Q8_0."""

    def quantize_some(metadata, tensors):
        for name in tensors:
            if name.endswith(("attn_v.weight", "ffn_up.weight", "ffn_up_exps.weight")):
                values = np.ascontiguousarray(tensors[name])
                tensors[name] = (gguf.quantize(values, gguf.GGMLQuantizationType[other_type]), other_type)

    return write_gguf(directory, path, "Q8_0", quantize_some)


@pytest.fixture(scope="module", params=CASES)
def mixed_gguf(request, tmp_path_factory):
    directory = make_model(tmp_path_factory.mktemp("model"), **CASES[request.param])
    return write_mixed_gguf(directory, directory / f"{request.param}.gguf")


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    return make_model(
        tmp_path_factory.mktemp("model"), hidden_size=256, intermediate_size=256, head_dim=64, **HEAD_COUNTS
    )


def get_formats(path, weights):
    return {array.name: array.format_name for array in plan_packed_arrays(make_spec(path).checkpoint, weights)}


def test_blocks_give_the_logits_of_their_dequantized_values(mixed_gguf, backend_factory):
    expected = compute_logits(backend_factory(mixed_gguf, weights="bf16"), TOKEN_IDS)

    logits = compute_logits(backend_factory(mixed_gguf), TOKEN_IDS)

    arrays = plan_packed_arrays(make_spec(mixed_gguf).checkpoint, "original")
    assert {Q4_0_FORMAT, Q8_0_FORMAT} <= {array.format_name for array in arrays}
    has_input_orders = any(array.block_format and array.block_format.input_orders for array in arrays)
    assert has_input_orders == (mixed_gguf.stem == "reordered inputs")
    # 8-bit activations move the hybrid's random logits by 5%.
    assert np.median(np.std(logits - expected, axis=1)) < 0.1 * expected.std()


def test_logits_are_independent_of_prefill_chunking(mixed_gguf, backend_factory):
    backend = backend_factory(mixed_gguf)
    expected = compute_logits(backend, TOKEN_IDS, chunk_size=1)
    for chunk_size in (2, 5, 13, 60):
        assert np.array_equal(compute_logits(backend, TOKEN_IDS, chunk_size), expected)


@pytest.mark.parametrize(
    ("weights", "expected_formats"),
    [
        ("original", [Q8_0_FORMAT, Q4_0_FORMAT]),
        ("int12", [Q8_0_FORMAT, Q4_0_FORMAT]),
        ("int4", ["int4", Q4_0_FORMAT]),
        ("bf16", ["bf16", None]),
    ],
)
def test_integer_format_applies_only_to_wider_types(wide_model, tmp_path, weights, expected_formats):
    formats = get_formats(write_mixed_gguf(wide_model, tmp_path / "mixed.gguf"), weights)

    assert [formats["0.qkv"], formats.get(array_names.get_part_name("0.qkv", 2))] == expected_formats


def test_memory_estimate_is_near_the_packed_size(wide_model, tmp_path):
    path = write_mixed_gguf(wide_model, tmp_path / "mixed.gguf")
    spec = make_spec(path)
    weight_builder.build_weights(spec, tmp_path, ignore_stage_progress)

    estimate = estimate_memory(spec.checkpoint, "original", path.stat().st_size)

    assert estimate.weight_bytes == pytest.approx(PackedWeights(tmp_path).streamed.size, rel=0.1)


@pytest.mark.parametrize(("other_type", "expected"), [("Q4_0", None), ("TQ1_0", "TQ1_0 to 2.1 bits")])
def test_only_widened_types_are_logged(wide_model, tmp_path, caplog, other_type, expected):
    path = write_mixed_gguf(wide_model, tmp_path / "mixed.gguf", other_type)

    weight_builder.build_weights(make_spec(path), tmp_path, ignore_stage_progress)

    assert expected in caplog.text if expected else not caplog.text


def test_packed_blocks_match_the_digest_of_the_layout_version():
    random_state = np.random.RandomState(0)
    digest = hashlib.sha256()
    for encoding in GGML_ENCODINGS.values():
        codes = random_state.randint(len(encoding.levels), size=(64, 512)).astype(np.uint8)
        factors = [random_state.randint(64, size=(64, 512 // factor.group_size)) for factor in encoding.factors]
        name = make_format_name(encoding)
        digest.update(name.encode())
        digest.update(get_weight_format(name).pack_chunk(IntegerWeights(codes, factors)).tobytes())

    expected = EXPECTED_DIGESTS[weight_layout.BLOCK_LAYOUT_VERSION][isa.NAME]
    assert digest.hexdigest()[:8] == expected, "The packed blocks changed. Increase BLOCK_LAYOUT_VERSION."
