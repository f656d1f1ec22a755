"""Checks that a token's logits have the same bits in a long prefill, in small chunks, alone, and in a tree."""

import random
from contextlib import suppress

import numpy as np

from specd.backends.cuda.checks.comparison import KernelCheckError
from specd.backends.protocol import ROOT_INDEX, Backend, Span

PREFIX_CHUNKS = (3, 120, 61, 130)  # with the tail, they span several partitions, and every kind of attention tile
TREE_DEPTH = 9


def validate_invariance(backend: Backend) -> None:
    """Raise KernelCheckError if any logit differs. Slot 0 must be free."""
    limits = backend.limits
    prefix_length = min(sum(PREFIX_CHUNKS), min(limits.max_context, limits.kv_cache_tokens) - 2 * TREE_DEPTH - 2)
    if prefix_length < 0:
        return
    token_ids = random.Random(0).choices(range(limits.vocab_size), k=prefix_length + TREE_DEPTH + 2)
    with suppress(FloatingPointError):  # damaged weights are reported by the request that reaches them
        output = backend.forward([Span(0, 0, token_ids, num_logits=TREE_DEPTH + 2)])
        expected = [output.get_logits(row).copy() for row in range(TREE_DEPTH + 2)]
        for subject, logits, expected_logits in zip(
            ["a decoded token", *["a tree"] * TREE_DEPTH, "a token after a tree"],
            _compute_incrementally(backend, token_ids, prefix_length),
            expected,
            strict=True,
        ):
            if not np.array_equal(logits, expected_logits):
                raise KernelCheckError(
                    f"The kernels are not batch-invariant: the logits of {subject} differ from prefill."
                )
    backend.free_slot(0)


def _compute_incrementally(backend: Backend, token_ids: list[int], prefix_length: int) -> list[np.ndarray]:
    """Return the logits of the tokens after `prefix_length`: one alone, TREE_DEPTH in a tree, and another alone."""
    start = 0
    for chunk_size in PREFIX_CHUNKS:
        if chunk := token_ids[start : min(start + chunk_size, prefix_length)]:
            backend.forward([Span(0, start, chunk, num_logits=0)])
            start += len(chunk)
    logits = [backend.forward([Span(0, start, [token_ids[start]])]).get_logits(0).copy()]

    # Each token follows a sibling, so that none is at its position.
    nodes = [node for token_id in token_ids[start + 1 : -1] for node in (0, token_id)]
    parent_indices = [max(ROOT_INDEX, index // 2 * 2 - 1) for index in range(len(nodes))]
    path = range(1, len(nodes), 2)
    output = backend.forward([Span(0, start + 1, nodes, parent_indices, num_logits=len(nodes))])
    logits += [output.get_logits(row).copy() for row in path]
    backend.compact_tree(0, start + 1, path)
    return [*logits, backend.forward([Span(0, len(token_ids) - 1, token_ids[-1:])]).get_logits(0)]
