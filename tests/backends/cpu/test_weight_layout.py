"""The packed bytes change only together with LAYOUT_VERSIONS, since compiled directories are reused by version.

test_instruction_sets.py also runs this file for the instruction sets that it can force.
"""

import hashlib
import json
from functools import partial

import ml_dtypes
import msgspec
import numpy as np
import pytest
from safetensors.numpy import save_file

from specd.backends.cpu import isa, weight_builder, weight_layout
from specd.backends.protocol import ModelSpec, Vocabulary
from specd.utils.progress import ignore_stage_progress

INSTRUCTION_SETS = ["avx2", "avx2+int8", "avx512", "avx512+int8", "avx512+bf16+int8", "neon"]
# By format and version, for each instruction set. A changed layout needs a new version. Never edit a released one.
EXPECTED_DIGESTS = {
    ("original", 1): ["ad6c29ed", "ad6c29ed", "db920e18", "db920e18", "4d234882", "ab635cbc"],
    ("bf16", 1): ["d4c2dbd6", "d4c2dbd6", "66889783", "66889783", "e3ae9bad", "e3143111"],
    ("int12", 2): ["36a69a4e", "36a69a4e", "17482697", "17482697", "17482697", "21e5a08d"],
    ("int8", 2): ["85130dff", "b090997c", "d728722d", "c005be08", "c005be08", "b11e1134"],
    ("int4", 2): ["393bf00b", "a0137695", "5754dceb", "5d07b9d1", "5d07b9d1", "68767378"],
}
CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "attention_bias": True,
}
LAYER_SHAPES = {
    "input_layernorm.weight": (72,),
    "post_attention_layernorm.weight": (72,),
    "self_attn.q_norm.weight": (8,),
    "self_attn.k_norm.weight": (8,),
    "self_attn.q_proj.weight": (32, 72),
    "self_attn.q_proj.bias": (32,),
    "self_attn.k_proj.weight": (16, 72),
    "self_attn.k_proj.bias": (16,),
    "self_attn.v_proj.weight": (16, 72),
    "self_attn.v_proj.bias": (16,),
    "self_attn.o_proj.weight": (72, 32),
    "self_attn.o_proj.bias": (72,),
    "mlp.gate_proj.weight": (100, 72),
    "mlp.up_proj.weight": (100, 72),
    "mlp.down_proj.weight": (72, 100),
}
TENSOR_SHAPES = {f"model.layers.0.{name}": shape for name, shape in LAYER_SHAPES.items()} | {
    "model.norm.weight": (72,),
    "model.embed_tokens.weight": (301, 72),
    "lm_head.weight": (301, 72),
}
# Calibration depends on the machine's math library, and the file stores its result. So it is not part of the layout.
SMOOTHING = {
    name: (2.0 ** (np.arange(depth) % 3)).astype(np.float32)
    for name, depth in {"0.qkv": 128, "0.output": 64, "0.gate_up": 128, "0.down": 128, "head": 128}.items()
}


def write_checkpoint(directory, dtype):
    """Write seeded weights. A row is small integers times one power of two, so the quantizer's sums are exact."""
    random_state = np.random.RandomState(0)
    tensors = {}
    for name, shape in TENSOR_SHAPES.items():
        row_scales = 2.0 ** random_state.randint(-12, 4, (*shape[:-1], 1))
        tensors[name] = (random_state.randint(-127, 128, shape) * row_scales).astype(dtype)
    save_file(tensors, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(CONFIG))


@pytest.fixture
def spec_factory(tmp_path):
    return lambda weights: ModelSpec("cpu", "model", str(tmp_path), weights, Vocabulary(301), 64, 1, 64, 2)


@pytest.mark.parametrize("weights", weight_layout.LAYOUT_VERSIONS)
def test_packed_bytes_match_the_digest_of_the_layout_version(tmp_path, spec_factory, monkeypatch, weights):
    monkeypatch.setattr(weight_builder, "calibrate_smoothing", lambda *arguments: SMOOTHING)
    # The table of 12-bit bf16 is also stored, and the default sort orders its ties differently on each processor.
    monkeypatch.setattr(np, "argsort", partial(np.argsort, kind="stable"))
    digest = hashlib.sha256()

    for dtype in (np.float32, np.float16, ml_dtypes.bfloat16) if weights == "original" else (ml_dtypes.bfloat16,):
        write_checkpoint(tmp_path, dtype)
        weight_builder.build_weights(spec_factory(weights), tmp_path, ignore_stage_progress)
        digest.update((tmp_path / "index.json").read_bytes() + (tmp_path / "weights.bin").read_bytes())

    expected_digests = EXPECTED_DIGESTS[weights, weight_layout.LAYOUT_VERSIONS[weights]]
    expected = expected_digests[INSTRUCTION_SETS.index(isa.describe_instruction_set())]
    assert digest.hexdigest()[:8] == expected, f"The packed weights changed. Increase LAYOUT_VERSIONS[{weights!r}]."


@pytest.mark.parametrize(("weights", "expected_label"), [("original", "497e9654dd45f7f1"), ("int8", "version 2")])
def test_manifest_label_matches_release_0_1_0_only_for_unchanged_layouts(spec_factory, weights, expected_label):
    assert weight_builder.get_platform(spec_factory(weights)).software == {"the weight layout": expected_label}


def test_calibrated_bytes_do_not_depend_on_the_kv_cache_dtype(tmp_path, spec_factory):
    write_checkpoint(tmp_path, ml_dtypes.bfloat16)

    def pack(kv_cache_dtype):
        spec = msgspec.structs.replace(spec_factory("int8"), kv_cache_dtype=kv_cache_dtype)
        weight_builder.build_weights(spec, tmp_path, ignore_stage_progress)
        return (tmp_path / "weights.bin").read_bytes()

    assert pack("int8") == pack("auto")
