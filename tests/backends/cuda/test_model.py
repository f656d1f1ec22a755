"""Whole models on the cuda backend: they agree with transformers, and a token's logits do not depend on its pass."""

import numpy as np
import pytest
import torch

from specd.backends.cuda import batch
from specd.backends.cuda.checks.comparison import KernelCheckError
from specd.backends.cuda.kernels import norm
from specd.backends.cuda.layers import attention
from specd.backends.pipelining import encode_token_reference
from specd.backends.protocol import ROOT_INDEX, Span
from specd.errors import KERNEL_FAILURE
from tests.support.accelerators import requires_gpu
from tests.support.cuda import CUDA_MARKS, skip_load_checks
from tests.support.families import FAMILY_OPTIONS, LAYER_TYPE_CASES
from tests.support.models import (
    compute_logits,
    compute_reference_logits,
    load_backend,
    make_model,
    make_random_tokens,
    stack_logits,
)

pytestmark = CUDA_MARKS

TOKEN_IDS = make_random_tokens(700)
SMALL_LLAMA = {"num_hidden_layers": 1, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 16}
SMALL_LLAMA["max_position_embeddings"] = 1024
# The interpreter runs the families that together have every feature of a kernel.
INTERPRETED_FAMILIES = (*LAYER_TYPE_CASES, "ministral3", "granite")
# transformers 5.17 ignores these two keys, and uses the published values.
FAMILIES = FAMILY_OPTIONS | {"gpt_oss": FAMILY_OPTIONS["gpt_oss"] | {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}}
# The options of `make_model`, the weight format, and the limit on a token's RMS error. The logits' stddev is about 1.
MODELS = [
    pytest.param(SMALL_LLAMA, "original", 0.04, id="bf16"),
    pytest.param(SMALL_LLAMA, "int8", 0.05, id="int8"),
    pytest.param(SMALL_LLAMA, "int4", 0.6, id="int4"),
    *(
        pytest.param(
            options | {"dtype": torch.float16},
            "original",
            0.012,
            id=name,
            marks=() if name in INTERPRETED_FAMILIES else requires_gpu,
        )
        for name, options in FAMILIES.items()
    ),
]


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("small"), **SMALL_LLAMA)


def load_unchecked(directory, **fields):
    with skip_load_checks():
        return load_backend(directory, backend="cuda", **fields)


@pytest.mark.parametrize(("options", "weights", "max_error"), MODELS)
def test_logits_match_transformers_and_are_equal_in_every_kind_of_pass(tmp_path, options, weights, max_error):
    directory = make_model(tmp_path, **options)
    backend = load_unchecked(directory, weights=weights, slot_count=3)
    token_ids = TOKEN_IDS[: batch.MIN_WIDE_ROWS]
    expected = compute_logits(backend, token_ids, chunk_size=len(token_ids))
    errors = np.sqrt(np.mean((expected - compute_reference_logits(directory, token_ids)) ** 2, axis=1))
    assert (
        np.quantile(errors, 0.75) < max_error
    )  # rounding may route a token to another expert, which affects later ones

    def assert_rows_equal(spans, positions_by_row):
        logits_output = backend.forward(spans)
        for row, position in positions_by_row.items():
            assert np.array_equal(logits_output.get_logits(row), expected[position]), position

    assert_rows_equal([Span(0, 0, token_ids[:62], commit_length=60)], {0: 61})
    backend.copy_prefix(0, 1, 61)
    # A tree that crosses a page boundary and grows in two passes, beside a copy of its prefix that diverges.
    tree = [token_ids[62], 7, token_ids[63], 8, 9, token_ids[64], token_ids[65]]
    parent_indices = [ROOT_INDEX, 0, 0, 1, 2, 2, 5]
    assert_rows_equal([Span(1, 61, [7, 7]), Span(0, 62, tree[:4], parent_indices[:4], 4)], {1: 62, 3: 63})
    assert_rows_equal([Span(0, 62, tree, parent_indices, 3, 4), Span(2, 0, token_ids[:3])], {1: 64, 2: 65, 3: 2})
    backend.compact_tree(0, 62, [0, 2, 5, 6])
    assert_rows_equal([Span(0, 66, token_ids[66:67])], {0: 66})
    assert_rows_equal([Span(2, 3, [5], num_logits=0), Span(0, 67, token_ids[67:70], num_logits=2)], {0: 68, 1: 69})


@pytest.mark.parametrize("window_size", [None, 300])
def test_logits_are_equal_wherever_the_partitions_are_computed(tmp_path, monkeypatch, window_size):
    """The starts are within a partition and at its ends. A window begins within another."""
    directory = make_model(tmp_path, "mistral", sliding_window=window_size, **SMALL_LLAMA)
    backend = load_unchecked(directory, max_context=1024)
    expected = stack_logits(backend.forward([Span(0, 0, TOKEN_IDS[:580], num_logits=140, commit_length=0)]), 140)
    reference_logits = compute_reference_logits(directory, TOKEN_IDS[:580])[440:]
    np.testing.assert_allclose(expected, reference_logits, atol=0.15)

    for start, end in [(440, 580), (447, 449), (500, 520), (575, 577), (576, 579), (579, 580)]:
        span = Span(0, start, TOKEN_IDS[start:end], num_logits=end - start, commit_length=0)
        assert np.array_equal(stack_logits(backend.forward([span]), end - start), expected[start - 440 : end - 440])
    monkeypatch.setattr(batch, "MAX_PARTIAL_RESULTS", 1)
    assert np.array_equal(backend.forward([span]).get_logits(0), expected[-1])


def test_pending_pass_supplies_the_tokens_of_the_next(small_model):
    backend = load_unchecked(small_model, slot_count=2)
    first_pass = backend.launch_forward([Span(0, 0, TOKEN_IDS[:3], num_logits=2)])
    second_pass = backend.launch_forward([Span(0, 3, [encode_token_reference(row=1, rank=2)])])
    token_id, _ = first_pass.wait().get_top_tokens(1)[2]
    logits = second_pass.wait().get_logits(0).copy()

    assert np.array_equal(logits, compute_logits(backend, [*TOKEN_IDS[:3], token_id], slot=1)[-1])


def test_tapped_layers_do_not_change_the_logits(small_model):
    expected = compute_logits(load_unchecked(small_model), TOKEN_IDS[:9])
    assert np.array_equal(compute_logits(load_unchecked(small_model, tapped_layers=(0, 1)), TOKEN_IDS[:9]), expected)


def test_correct_kernels_pass_the_load_checks_with_the_smallest_cache(small_model):
    backend = load_backend(small_model, backend="cuda", kv_cache_tokens=1)
    assert backend.can_allocate([Span(0, 0, TOKEN_IDS[:64])])


def scale_rotations(monkeypatch):
    compute_rotations = attention.compute_rotations
    monkeypatch.setattr(attention, "compute_rotations", lambda view, values, _: compute_rotations(view, 2 * values, 1))


def skip_norm_kernel(monkeypatch):
    monkeypatch.setattr(norm, "launch_kernel", lambda *arguments, **options: None)


def perturb_small_passes(monkeypatch):
    attend_projections = attention.AttentionBlock.attend_projections

    def attend_perturbed(block, projections, view):
        return attend_projections(block, projections * (1.01 if view.rows.capacity == 16 else 1), view)

    monkeypatch.setattr(attention.AttentionBlock, "attend_projections", attend_perturbed)


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (scale_rotations, "The kernel for attention differs from torch"),
        (skip_norm_kernel, "The kernel for the residual stream differs from torch"),
        (perturb_small_passes, "not batch-invariant: the logits of a decoded token differ"),
    ],
)
def test_load_checks_name_a_faulty_kernel(small_model, monkeypatch, inject_fault, message):
    inject_fault(monkeypatch)
    with pytest.raises(KernelCheckError, match=message) as raised:
        load_backend(small_model, backend="cuda", max_context=40)
    assert raised.value.code == KERNEL_FAILURE
