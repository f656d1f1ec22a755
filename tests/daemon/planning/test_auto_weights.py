"""The weight format that `--weights auto` selects."""

import runpy

import pytest

from specd.backends.cpu import auto_weights, isa
from specd.config.settings import ModelSettings
from specd.daemon.planning.plan import create_plan
from tests.support.models import edit_json

AVX2_FEATURES = "+avx,+avx2,+fma,+f16c"
AVX512_FEATURES = f"{AVX2_FEATURES},+avx512f,+avx512bw,+avx512dq,+avx512vl"
AVX512_BF16_FEATURES = f"{AVX512_FEATURES},+avx512bf16"


@pytest.fixture
def set_processor(monkeypatch):
    def set_processor(features, machine="x86_64"):
        monkeypatch.setattr("platform.machine", lambda: machine)
        monkeypatch.setenv("NUMBA_CPU_FEATURES", features)

    return set_processor


def get_weight_format(directory, backend="cpu"):
    return create_plan(ModelSettings(target=str(directory), backend=backend), dry_run=True).target.weights


@pytest.mark.parametrize(
    ("machine", "features", "declared_dtype", "expected"),
    [
        ("x86_64", AVX2_FEATURES, "bfloat16", "int12"),
        ("x86_64", AVX2_FEATURES, "float32", "int12"),  # the tensors have 16 bits nevertheless
        ("x86_64", AVX512_FEATURES, "bfloat16", "int12"),
        ("x86_64", AVX512_BF16_FEATURES, "bfloat16", "original"),
        ("x86_64", AVX512_BF16_FEATURES, None, "original"),
        ("x86_64", AVX512_BF16_FEATURES, "float16", "int12"),
        ("aarch64", "+neon,+dotprod", "bfloat16", "original"),
    ],
)
def test_16_bit_checkpoint_is_int12_where_that_is_faster(
    model_copy, set_processor, machine, features, declared_dtype, expected
):
    edit_json(model_copy / "config.json", dtype=declared_dtype)
    set_processor(features, machine)
    assert get_weight_format(model_copy) == expected


def test_float32_checkpoint_and_torch_backend_keep_original_weights(float32_model, tiny_model, set_processor):
    set_processor(AVX2_FEATURES)
    assert get_weight_format(float32_model) == "original"
    assert get_weight_format(tiny_model, backend="torch") == "original"


def test_draft_is_int8_unless_a_format_is_requested(tiny_model):
    models = {"target": str(tiny_model), "draft": str(tiny_model), "backend": "cpu"}
    for requested, expected in [(None, "int8"), ("auto", "int8"), ("int12", "int12")]:
        assert create_plan(ModelSettings.parse(models | {"draft_weights": requested})).draft.weights == expected


@pytest.mark.parametrize(
    "features",
    [AVX512_FEATURES, AVX512_BF16_FEATURES, f"{AVX512_FEATURES},-avx512bf16", f"{AVX2_FEATURES},+avx512bf16"],
)
def test_planner_and_kernels_agree_on_numba_cpu_features(set_processor, features):
    set_processor(features)
    assert auto_weights.has_bf16_dot() == runpy.run_path(isa.__file__)["BF16_DOT"]


def test_planner_and_kernels_agree_on_this_processor():
    assert auto_weights.has_bf16_dot() == isa.BF16_DOT


@pytest.mark.parametrize(("last_flag", "expected"), [("avx512_bf16", True), ("avx512_vnni", False)])
def test_host_features_are_read_from_cpuinfo(monkeypatch, tmp_path, last_flag, expected):
    cpuinfo_path = tmp_path / "cpuinfo"
    cpuinfo_path.write_text(f"processor\t: 0\nflags\t\t: avx2 avx512f avx512dq avx512bw avx512vl {last_flag}\n")
    monkeypatch.setattr(auto_weights, "CPUINFO_PATH", cpuinfo_path)
    monkeypatch.delenv("NUMBA_CPU_FEATURES", raising=False)
    assert auto_weights.has_bf16_dot() == expected
