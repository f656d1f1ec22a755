"""Finds the cache locations that the nodes of a tree attend to."""

from collections.abc import Iterator

from specd.backends.protocol import ROOT_INDEX, Span


def iterate_branches(span: Span) -> Iterator[tuple[int, int, list[int]]]:
    """Yield the index, the prefix length and the branch of each scheduled node that is not at its position.

    Such a node attends to the first `prefix_length` locations of its slot, then to its branch, which ends with itself.
    They are the last nodes of `span`: the others form a chain.
    """
    paths: dict[int, tuple[int, list[int]]] = {ROOT_INDEX: (span.start, [])}  # by node: prefix length and branch
    for node_index, parent_index in enumerate(span.parent_indices or ()):
        cache_loc = span.start + node_index
        prefix_length, branch = paths[parent_index]
        if prefix_length == cache_loc:
            paths[node_index] = prefix_length + 1, []
            continue
        branch = [*branch, cache_loc]
        paths[node_index] = prefix_length, branch
        if node_index >= span.num_computed_tokens:
            yield node_index, prefix_length, branch
