"""The spans of a block head."""

from dataclasses import replace

from specd.backends.protocol import Span


def split_block(span: Span) -> tuple[Span, int]:
    """Return `span` with only its context committed, and the size of its block."""
    context_count = 0 if span.hidden_states is None else len(span.hidden_states)
    block_size = len(span.token_ids) - context_count
    assert span.parent_indices is None and span.num_computed_tokens == 0 and span.num_logits <= block_size
    if span.commit_length is None:
        span = replace(span, commit_length=span.start + context_count)
    return span, block_size
