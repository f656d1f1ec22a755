"""A token's logits depend bitwise on its own ancestors only. So speculation and load cannot change the output."""

import random

import numpy as np
import pytest
import torch

from specd.backends.protocol import ROOT_INDEX, SNAPSHOT_TAIL_TOKENS, Span
from tests.support.accelerators import GPU_MARKS
from tests.support.families import FAMILY_OPTIONS
from tests.support.models import compute_logits, make_model, make_random_tokens, stack_logits

TOKEN_IDS = make_random_tokens(300)
NODE_COUNT = 30
SLIDING_WINDOW_OPTIONS = {"family": "mistral", "dtype": torch.float16, "sliding_window": 70, "head_dim": 40}
MODELS = {  # the options of `make_model`, and the weight format
    "bf16": ({}, "bf16"),
    "int12": ({}, "int12"),
    "int8": ({}, "int8"),
    "int4": ({}, "int4"),
    "fp16, sliding window": (SLIDING_WINDOW_OPTIONS, "original"),
    "gpt-oss, int8": (FAMILY_OPTIONS["gpt_oss"], "int8"),
    "gemma 4, shared KV": (FAMILY_OPTIONS["gemma4_text"], "original"),
    "gemma 4, experts, int4": (FAMILY_OPTIONS["gemma4_text, experts"], "int4"),
    "gated delta net, shared expert": (FAMILY_OPTIONS["qwen3_5_moe"], "original"),
}
INT8_KV_MODEL = "gemma 4, shared KV, int8 KV cache"  # it also has sliding windows
MODELS[INT8_KV_MODEL] = MODELS["gemma 4, shared KV"]
# Triton's interpreter is too slow for these. Without a GPU, cuda/test_model.py has shorter ones.
CUDA_MODELS = [name for name in MODELS if name not in ("int12", INT8_KV_MODEL)]
MODEL_PARAMS = [
    *(pytest.param(("cpu", name), id=f"cpu-{name}") for name in MODELS),
    *(pytest.param(("cuda", name), id=f"cuda-{name}", marks=GPU_MARKS) for name in CUDA_MODELS),
]


@pytest.fixture(scope="module", params=MODEL_PARAMS)
def model_options(request, tiny_model, tmp_path_factory):
    backend, name = request.param
    options, weights = MODELS[name]
    directory = make_model(tmp_path_factory.mktemp("model"), **options) if options else tiny_model
    kv_cache_dtype = "int8" if name == INT8_KV_MODEL else "auto"
    return {"directory": directory, "backend": backend, "weights": weights, "kv_cache_dtype": kv_cache_dtype}


def make_random_parent_indices(seed):
    generator = random.Random(seed)
    return [generator.randint(max(ROOT_INDEX, index - 4), index - 1) for index in range(NODE_COUNT)]


def get_path(parent_indices, node_index):
    """Return the indices of the ancestors of `node_index` and of itself, ascending."""
    return [] if node_index == ROOT_INDEX else [*get_path(parent_indices, parent_indices[node_index]), node_index]


def compute_chain_logits(backend, prefix_token_ids, tree_token_ids, parent_indices):
    """Return the logits of each tree node, from a prefill of its path in slot 1."""
    paths = [get_path(parent_indices, node_index) for node_index in range(len(parent_indices))]
    logits = {}
    for path in reversed(paths):
        if path[-1] not in logits:
            span = Span(1, 0, prefix_token_ids + [tree_token_ids[index] for index in path], num_logits=len(path))
            logits.update(zip(path, stack_logits(backend.forward([span]), len(path)), strict=True))
    return np.array([logits[node_index] for node_index in range(len(paths))])


def test_logits_are_independent_of_prefill_chunking(model_options, backend_factory):
    backend = backend_factory(**model_options)
    expected = compute_logits(backend, TOKEN_IDS, chunk_size=1)
    for chunk_size in (2, 5, 7, 12, 13, 64, backend.limits.max_batched_tokens):
        assert np.array_equal(compute_logits(backend, TOKEN_IDS, chunk_size), expected)


@pytest.mark.parametrize("thread_count", [3, 16])
def test_logits_are_independent_of_thread_count(model_options, backend_factory, thread_count):
    expected = compute_logits(backend_factory(**model_options, thread_count=1), TOKEN_IDS, chunk_size=6)
    backend = backend_factory(**model_options, thread_count=thread_count)
    assert np.array_equal(compute_logits(backend, TOKEN_IDS, chunk_size=6), expected)


def test_logits_are_independent_of_other_sequences_in_the_batch(model_options, backend_factory):
    backend = backend_factory(**model_options, slot_count=3)
    other_token_ids = make_random_tokens(300, seed=1)
    expected = compute_logits(backend, TOKEN_IDS[:100], slot=2)
    for start in range(0, 100, 4):
        prefill_span = Span(0, 3 * start, other_token_ids[3 * start : 3 * start + 12], num_logits=0)
        tested_span = Span(1, start, TOKEN_IDS[start : start + 4], num_logits=4)
        decode_span = Span(2, start // 4, [9])
        logits_output = backend.forward([prefill_span, tested_span, decode_span])
        assert np.array_equal(stack_logits(logits_output, 4), expected[start : start + 4])


def test_logits_are_independent_of_rejected_draft_tokens(model_options, backend_factory):
    backend = backend_factory(**model_options)
    expected = compute_logits(backend, TOKEN_IDS[:140])
    backend.free_slot(0)
    for position, token_id in enumerate(TOKEN_IDS[:140]):
        draft_token_ids = make_random_tokens(8, seed=position)
        span = Span(0, position, [token_id, *draft_token_ids], num_logits=9, commit_length=position + 1)
        assert np.array_equal(backend.forward([span]).get_logits(0), expected[position])


def test_tree_node_has_the_logits_of_its_path_as_a_chain(model_options, backend_factory):
    backend = backend_factory(**model_options, slot_count=2)
    for start in (0, 1, 55, 64, 120):
        tree_token_ids = make_random_tokens(NODE_COUNT, seed=start)
        parent_indices = make_random_parent_indices(seed=start)
        if start:
            compute_logits(backend, TOKEN_IDS[:start])
        tree_span = Span(0, start, tree_token_ids, parent_indices, num_logits=NODE_COUNT)
        tree_logits = stack_logits(backend.forward([tree_span]), NODE_COUNT)
        expected = compute_chain_logits(backend, TOKEN_IDS[:start], tree_token_ids, parent_indices)
        assert np.array_equal(tree_logits, expected)

        path = get_path(parent_indices, NODE_COUNT - 1)
        chain = TOKEN_IDS[:start] + [tree_token_ids[index] for index in path]
        backend.compact_tree(0, start, path)
        logits_after_compaction = compute_logits(backend, [5, 6], start=len(chain))
        assert np.array_equal(logits_after_compaction, compute_logits(backend, [*chain, 5, 6], slot=1)[-2:])


def test_tree_that_grows_over_passes_and_keeps_a_subtree_has_the_logits_of_chains(model_options, backend_factory):
    """This is how a draft model uses its slot: it adds nodes, then keeps the subtree of the last accepted node."""
    backend = backend_factory(**model_options, slot_count=2)
    generator = random.Random(0)
    committed_token_ids = TOKEN_IDS[:55]
    compute_logits(backend, committed_token_ids)
    token_ids, parent_indices = [9], [ROOT_INDEX]
    computed_count = 0
    for _ in range(6):
        start = len(committed_token_ids)
        first_new_index = computed_count
        logits = []
        for node_count in (1, 4, 5):
            for _ in range(node_count):
                parent_indices.append(generator.randrange(max(0, len(token_ids) - 3), len(token_ids)))
                token_ids.append(generator.choice(TOKEN_IDS))
            new_count = len(token_ids) - computed_count
            span = Span(0, start, list(token_ids), list(parent_indices), new_count, computed_count)
            logits.extend(stack_logits(backend.forward([span]), new_count))
            computed_count = len(token_ids)
        expected = compute_chain_logits(backend, committed_token_ids, token_ids, parent_indices)
        assert np.array_equal(logits, expected[first_new_index:])

        *accepted_indices, root_index = get_path(parent_indices, computed_count - 1)[:-2]
        subtree = [index for index in range(computed_count) if root_index in get_path(parent_indices, index)]
        backend.compact_tree(0, start, accepted_indices + subtree)
        committed_token_ids += [token_ids[index] for index in accepted_indices]
        token_ids = [token_ids[index] for index in subtree]
        parent_indices = [ROOT_INDEX, *(subtree.index(parent_indices[index]) for index in subtree[1:])]
        computed_count = len(subtree)


def test_copy_of_a_slot_and_its_source_continue_independently(model_options, backend_factory):
    backend = backend_factory(**model_options, slot_count=3)
    other_token_ids = make_random_tokens(80, seed=1)
    for source_length, copied_length in [(100, 100), (128, 128), (135, 135 - SNAPSHOT_TAIL_TOKENS), (135, 130)]:
        commit_length = source_length - SNAPSHOT_TAIL_TOKENS
        backend.forward([Span(0, 0, TOKEN_IDS[:source_length], commit_length=commit_length)])
        assert backend.get_reusable_length(0, copied_length) == copied_length
        backend.copy_prefix(0, 1, copied_length)
        source_expected = compute_logits(backend, TOKEN_IDS[: source_length + 80], slot=2)[source_length:]
        copy_expected = compute_logits(backend, TOKEN_IDS[:copied_length] + other_token_ids, slot=2)[copied_length:]

        for offset in range(0, 80, 20):
            start = source_length + offset
            source_span = Span(0, start, TOKEN_IDS[start : start + 20], num_logits=20)
            copy_span = Span(1, copied_length + offset, other_token_ids[offset : offset + 20], num_logits=20)
            logits = stack_logits(backend.forward([source_span, copy_span]), 40)
            assert np.array_equal(logits[:20], source_expected[offset : offset + 20])
            assert np.array_equal(logits[20:], copy_expected[offset : offset + 20])


def test_every_reusable_length_continues_with_the_same_logits(model_options, backend_factory):
    backend = backend_factory(**model_options, slot_count=2)
    expected = compute_logits(backend, TOKEN_IDS)
    for num_tokens in range(0, len(TOKEN_IDS) - 2, 11):
        length = backend.get_reusable_length(0, num_tokens)
        assert length == num_tokens or (length < num_tokens and backend.limits.needs_snapshots)
        backend.copy_prefix(0, 1, length)
        logits = compute_logits(backend, TOKEN_IDS[length : length + 2], slot=1, start=length)
        assert np.array_equal(logits, expected[length : length + 2])
