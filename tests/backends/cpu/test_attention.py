"""Attention over the integer KV cache: its error, its limits, and the int8 variant."""

import numpy as np
import pytest
import torch

from specd.backends.cpu.memory_estimate import estimate_memory
from specd.backends.protocol import ROOT_INDEX, Span
from specd.checkpoint.files import Checkpoint
from tests.support.models import (
    compute_logits,
    compute_reference_logits,
    edit_tensors,
    make_model,
    make_random_tokens,
    stack_logits,
)

TOKEN_IDS = make_random_tokens(200)
HEAD_DIM = 64
MODEL_OPTIONS = {"head_dim": HEAD_DIM, "num_attention_heads": 2, "num_key_value_heads": 1, "attention_bias": True}
MAX_ERRORS = {"auto": 3e-4, "int8": 3e-2}  # the RMS error of logits whose standard deviation is about 1
QUERY, KEY, VALUE = (f"model.layers.0.self_attn.{name}_proj" for name in "qkv")

pytestmark = pytest.mark.parametrize("kv_cache_dtype", MAX_ERRORS)


@pytest.fixture
def model_directory(tmp_path):
    return make_model(tmp_path, dtype=torch.float32, **MODEL_OPTIONS)


def compute_rms_error(backend, directory):
    return np.sqrt(np.mean((compute_logits(backend, TOKEN_IDS) - compute_reference_logits(directory, TOKEN_IDS)) ** 2))


def test_logit_error_is_bounded(model_directory, backend_factory, kv_cache_dtype):
    error = compute_rms_error(backend_factory(model_directory, kv_cache_dtype=kv_cache_dtype), model_directory)
    assert MAX_ERRORS[kv_cache_dtype] / 10 < error < MAX_ERRORS[kv_cache_dtype]


def test_outlier_channel_of_the_keys_adds_little_error(model_directory, backend_factory, kv_cache_dtype):
    def add_outlier(tensors):
        slowest_channel = HEAD_DIM - 1  # for RoPE
        tensors[f"{KEY}.bias"][slowest_channel] = 30

    edit_tensors(model_directory, add_outlier)
    error = compute_rms_error(backend_factory(model_directory, kv_cache_dtype=kv_cache_dtype), model_directory)
    assert error < 2 * MAX_ERRORS[kv_cache_dtype]


@pytest.mark.parametrize("channels", [slice(0, 1), slice(None)], ids=["flat after rotation", "peaked after rotation"])
def test_parallel_queries_keys_and_values_do_not_overflow(model_directory, backend_factory, kv_cache_dtype, channels):
    def make_heads_equal(tensors):
        for name in (QUERY, KEY, VALUE):
            tensors[f"{name}.weight"].zero_()
            tensors[f"{name}.bias"].zero_().view(-1, HEAD_DIM)[:, channels] = 2
        # This leaves the last layer nothing to round.
        tensors["model.layers.1.self_attn.o_proj.weight"].zero_()
        tensors[f"{VALUE}.weight"][0].fill_(0.1)

    edit_tensors(model_directory, make_heads_equal)
    error = compute_rms_error(backend_factory(model_directory, kv_cache_dtype=kv_cache_dtype), model_directory)
    assert error < MAX_ERRORS[kv_cache_dtype]


@pytest.mark.parametrize(("projection", "embedding"), [(KEY, 1), (VALUE, 1), (VALUE, torch.nan)])
def test_non_finite_token_affects_only_its_descendants(
    model_directory, backend_factory, kv_cache_dtype, projection, embedding
):
    def overflow_token_0(tensors):
        """Give token 0, and no other, a hidden channel that `projection` multiplies by 1e30."""
        embeddings = tensors["model.embed_tokens.weight"]
        embeddings[:, 0] = 0
        embeddings[0, 0] = embedding
        tensors[f"{projection}.weight"][:, 0] = 1e30

    edit_tensors(model_directory, overflow_token_0)
    backend = backend_factory(model_directory, kv_cache_dtype=kv_cache_dtype)
    expected = compute_logits(backend, [1, 2, 3])
    logits_output = backend.forward([Span(0, 0, [1, 0, 2, 2, 3], [ROOT_INDEX, 0, 1, 0, 3], num_logits=5)])
    assert np.array_equal([logits_output.get_logits(row) for row in (0, 3, 4)], expected)
    with pytest.raises(FloatingPointError):
        logits_output.get_logits(2)


def test_branch_across_four_pages_has_the_logits_of_its_chain(model_directory, backend_factory, kv_cache_dtype):
    backend = backend_factory(model_directory, kv_cache_dtype=kv_cache_dtype)
    start, node_count = 63, backend.limits.max_span_tokens
    path = range(1, node_count, 2)
    token_ids = make_random_tokens(node_count, seed=1)
    expected = compute_logits(backend, [*TOKEN_IDS[:start], *token_ids[1::2], 5])[start:]

    parent_indices = [max(index - 2, ROOT_INDEX) for index in range(node_count)]
    logits_output = backend.forward([Span(0, start, token_ids, parent_indices, num_logits=node_count)])
    assert np.array_equal(stack_logits(logits_output, node_count)[path], expected[:-1])
    backend.compact_tree(0, start, path)
    assert np.array_equal(compute_logits(backend, [5], start=start + len(path)), expected[-1:])


def test_cache_has_the_estimated_size(model_directory, backend_factory, kv_cache_dtype):
    backend = backend_factory(model_directory, kv_cache_dtype=kv_cache_dtype)
    estimate = estimate_memory(Checkpoint("model", model_directory), "original", 0, kv_cache_dtype)
    layer_count, item_bytes, scale_bytes = 2, {"auto": 2, "int8": 1}[kv_cache_dtype], 4
    assert estimate.kv_bytes_per_token == layer_count * 2 * (HEAD_DIM * item_bytes + scale_bytes)
    assert backend._caches[0].pages.nbytes == backend.limits.kv_cache_tokens * estimate.kv_bytes_per_token
