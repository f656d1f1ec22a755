"""The sequence lengths (buckets) that a model's graphs are compiled for."""

from collections.abc import Sequence

from specd.backends.protocol import GraphConfig
from specd.errors import SettingError

TILE_SIZE = 128  # a NeuronCore works on tiles of this many rows


def get_slot_tokens(max_context: int) -> int:
    """Return the KV cache capacity of one slot. It extends past `max_context`, for the padding of a forward pass."""
    return _round_up_to_tile(max_context) + TILE_SIZE


def get_context_buckets(max_context: int, requested_sizes: Sequence[int] | None) -> tuple[int, ...]:
    """Return the lengths of the prefill graphs."""
    return _get_buckets(TILE_SIZE, _round_up_to_tile(max_context), requested_sizes)


def get_token_buckets(max_context: int, requested_sizes: Sequence[int] | None) -> tuple[int, ...]:
    """Return the KV cache lengths of the decode graphs."""
    return _get_buckets(2 * TILE_SIZE, get_slot_tokens(max_context), requested_sizes)


def validate_max_draft_tokens(graph_config: GraphConfig) -> None:
    """Raise SettingError unless a verification pass is shorter than every bucket.

    Both Neuron libraries distinguish it from a prefill by its length alone.
    """
    min_bucket = min(TILE_SIZE, *graph_config.context_buckets, *graph_config.token_buckets)
    if graph_config.max_draft_tokens + 1 >= min_bucket:
        raise SettingError(
            f"--max-draft-tokens is {graph_config.max_draft_tokens}, but on Neuron it must be at most "
            f"{min_bucket - 2}: a verification pass must be shorter than a bucket of {min_bucket}."
        )


def _get_buckets(min_size: int, max_size: int, requested_sizes: Sequence[int] | None) -> tuple[int, ...]:
    """Return the `requested_sizes` below `max_size`, and then `max_size`.

    By default the sizes double from `min_size`, up to 4/5 of `max_size`.
    """
    doubling_sizes = [min_size << power for power in range(24)]
    sizes = requested_sizes or [size for size in doubling_sizes if 5 * size <= 4 * max_size]
    return (*(size for size in sizes if size < max_size), max_size)


def _round_up_to_tile(token_count: int) -> int:
    return -(-token_count // TILE_SIZE) * TILE_SIZE
