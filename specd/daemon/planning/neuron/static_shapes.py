"""Chooses the shapes that a model is compiled for: its context, batch size, draft tokens and buckets.

Each sequence has a KV cache slot of full size. No result depends on what else is running, so that a later start finds
the same compiled graphs.
"""

from collections.abc import Sequence

from specd.backends.protocol import GraphConfig
from specd.config.fields import format_flag
from specd.config.settings import NO_DRAFT, ModelSettings
from specd.daemon.planning.memory_budget import SLOTS_PER_SEQUENCE, CacheCapacity, MemoryPool
from specd.daemon.planning.neuron.buckets import (
    TILE_SIZE,
    get_context_buckets,
    get_slot_tokens,
    get_token_buckets,
    validate_max_draft_tokens,
)
from specd.daemon.planning.policy import PlacedModel
from specd.daemon.planning.selected_model import SelectedModel
from specd.errors import SettingError

DEFAULT_BATCH_SIZE = 4  # every forward pass computes all slots, used or not
DEFAULT_CONTEXT = 4096  # a longer one takes longer to compile
MIN_DEFAULT_CONTEXT = 2048
# Each further draft token adds vocab_size logits for every slot, which are copied to the host in every forward pass.
DEFAULT_MAX_DRAFT_TOKENS = 5


def get_min_cache_tokens(model: SelectedModel, settings: ModelSettings) -> int:
    """Return the smallest KV cache that the cores of `model` must have memory for."""
    context = min(settings.max_context or MIN_DEFAULT_CONTEXT, model.memory_estimate.max_context)
    if model.role == "draft":  # past the draft model's own context, n-gram lookup continues alone
        context = min(context, MIN_DEFAULT_CONTEXT)
    return (settings.max_sequences or 1) * get_slot_tokens(context)


def fit_static_cache(target: PlacedModel, settings: ModelSettings) -> CacheCapacity:
    """Return the capacity of a KV cache that fits on the cores of `target`."""
    pool = target.memory_pool
    preferred_context = min(target.model.memory_estimate.max_context, DEFAULT_CONTEXT)
    max_context = settings.max_context or _fit_context(pool, settings.max_sequences or 1, preferred_context)
    slot_tokens = get_slot_tokens(max_context)
    max_sequences = settings.max_sequences or min(DEFAULT_BATCH_SIZE, pool.get_max_tokens() // slot_tokens)
    return CacheCapacity(max_context, max_sequences * slot_tokens, max_sequences, SLOTS_PER_SEQUENCE * max_sequences)


def fit_draft_context(draft: PlacedModel, max_context: int, max_sequences: int, settings: ModelSettings) -> int:
    """Return the context that `draft` was compiled for, or else the longest up to `max_context` that fits."""
    compiled_context: int | None = draft.model.get_compiled_setting("max_context")
    preferred_context = max_context if settings.max_context else min(max_context, DEFAULT_CONTEXT)
    return compiled_context or _fit_context(draft.memory_pool, max_sequences, preferred_context)


def create_graph_config(placed_model: PlacedModel, chip: str, max_context: int, settings: ModelSettings) -> GraphConfig:
    """Return the shapes of the graphs of `placed_model`. Raise SettingError if `settings` request unusable ones."""
    model = placed_model.model
    context_buckets = settings.context_buckets
    token_buckets = settings.token_buckets
    if model.role == "draft":
        context_buckets = model.get_compiled_setting("context_buckets") or context_buckets
        token_buckets = model.get_compiled_setting("token_buckets") or token_buckets
    graph_config = GraphConfig(
        chip=chip,
        tensor_parallel_size=len(placed_model.placement.cores),
        max_draft_tokens=_get_max_draft_tokens(model, settings),
        greedy_only=settings.greedy_only,
        context_buckets=get_context_buckets(max_context, context_buckets),
        token_buckets=get_token_buckets(max_context, token_buckets),
    )
    validate_max_draft_tokens(graph_config)
    if model.role == "target":
        _validate_largest_bucket("context_buckets", context_buckets, graph_config.context_buckets[-1], max_context)
        _validate_largest_bucket("token_buckets", token_buckets, graph_config.token_buckets[-1], max_context)
    return graph_config


def _fit_context(pool: MemoryPool, max_sequences: int, preferred_context: int) -> int:
    """Return the longest context up to `preferred_context` for which `max_sequences` slots fit in `pool`."""
    min_slot_tokens = get_slot_tokens(min(preferred_context, TILE_SIZE))
    pool.validate_fits(max_sequences * min_slot_tokens, "a smaller --max-sequences")
    tiles_per_slot = pool.get_max_tokens() // max_sequences // TILE_SIZE
    return min(preferred_context, (tiles_per_slot - 1) * TILE_SIZE)  # the last tile is for padding


def _get_max_draft_tokens(model: SelectedModel, settings: ModelSettings) -> int:
    """Return the number of draft tokens that the graphs verify. A model that verifies none keeps a compiled value."""
    if model.role == "draft" or settings.draft == NO_DRAFT:
        return model.get_compiled_setting("max_draft_tokens") or 0
    return settings.max_draft_tokens or DEFAULT_MAX_DRAFT_TOKENS


def _validate_largest_bucket(name: str, requested_sizes: Sequence[int] | None, max_size: int, max_context: int) -> None:
    if requested_sizes and requested_sizes[-1] > max_size:
        raise SettingError(
            f"{format_flag(name)} has {requested_sizes[-1]:,}, but a context of {max_context:,} needs only "
            f"{max_size:,}."
        )
