"""Fits the models, their KV caches and their recurrent states into the available memory."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, product

from specd.config.settings import ModelSettings
from specd.errors import ModelError, SettingError
from specd.models.memory_estimate import MemoryEstimate
from specd.utils.formatting import format_bytes

MIN_CONTEXT = 256  # a model that leaves memory for fewer tokens is too large
MAX_CACHE_TOKENS = 2**40  # what fits if no layer's memory grows with the context
# The largest fractions of the memory left after the weights that one context and the KV cache take by default.
CONTEXT_MEMORY_FRACTION = 0.9
CACHE_MEMORY_FRACTION = 0.5
SLOT_MEMORY_FRACTION = 0.25  # the same, for the slots' recurrent states, and for their windows if the context needs it
DEFAULT_MAX_SEQUENCES = 16
MIN_TOKENS_PER_SEQUENCE = 256  # of KV cache. The default number of sequences is lowered to provide this.
SLOTS_PER_SEQUENCE = 3  # the spare slots keep cached prefixes and snapshots
MIN_SLOTS_PER_SEQUENCE = 2  # the default number of sequences is lowered to provide this


@dataclass(frozen=True, slots=True)
class MemoryUsage:
    """The memory that one worker needs. MemoryEstimate describes the fields that have the same name there."""

    fixed_bytes: int  # the weights and the worker's overhead
    kv_bytes_per_token: int
    window_bytes_per_token: int = 0
    window_tokens: int = 0
    state_bytes_per_slot: int = 0
    cache_fraction: float = CACHE_MEMORY_FRACTION  # the lowest in a pool applies

    @classmethod
    def from_estimate(cls, estimate: MemoryEstimate, overhead_bytes: int = 0) -> "MemoryUsage":
        return cls(
            estimate.weight_bytes + overhead_bytes,
            estimate.kv_bytes_per_token,
            estimate.window_bytes_per_token,
            estimate.window_tokens,
            estimate.state_bytes_per_slot,
        )

    def get_cache_bytes(self, kv_cache_tokens: int, slot_count: int) -> int:
        """Return the size of a full KV cache and of the recurrent states of all slots."""
        return (
            kv_cache_tokens * (self.kv_bytes_per_token - self.window_bytes_per_token)
            + min(kv_cache_tokens, slot_count * self.window_tokens) * self.window_bytes_per_token
            + slot_count * self.state_bytes_per_slot
        )


@dataclass(eq=False, slots=True)
class MemoryPool:
    """The memory of the host or of a device. All models in it have the same numbers of KV cache tokens and of slots."""

    name: str  # for messages. Workers whose pools have the same name share one.
    available_bytes: int
    oversize_hint: str = "a smaller model"  # what to use if no weight format fits
    usages: list[MemoryUsage] = field(default_factory=list)
    # Each model's SelectedModel.estimate_savings, by the flag that sets its weight format. The target's is first.
    savings_estimators: dict[str, Callable[[], dict[str, int]]] = field(default_factory=dict)

    @property
    def cache_budget_bytes(self) -> int:
        """The memory left after the weights. It is negative if they do not fit."""
        return self.available_bytes - sum(usage.fixed_bytes for usage in self.usages)

    @property
    def cache_fraction(self) -> float:
        return min(usage.cache_fraction for usage in self.usages)

    def get_cache_bytes(self, kv_cache_tokens: int, slot_count: int) -> int:
        return sum(usage.get_cache_bytes(kv_cache_tokens, slot_count) for usage in self.usages)

    def get_required_bytes(self, kv_cache_tokens: int, slot_count: int) -> int:
        return sum(usage.fixed_bytes for usage in self.usages) + self.get_cache_bytes(kv_cache_tokens, slot_count)

    def get_max_tokens(self, slot_count: int = 1, fraction: float = 1) -> int:
        """Return the largest KV cache that fits in `fraction` of `cache_budget_bytes`, or -1 if none does."""
        token_bytes = sum(usage.kv_bytes_per_token for usage in self.usages) or 1
        budget_bytes = int(fraction * (self.cache_budget_bytes // token_bytes)) * token_bytes
        token_counts = range(MAX_CACHE_TOKENS + 1)
        return bisect_right(token_counts, budget_bytes, key=lambda count: self.get_cache_bytes(count, slot_count)) - 1

    def validate_fits(self, kv_cache_tokens: int, hint: str, slot_count: int = 1) -> None:
        """Raise ModelError unless a KV cache of `kv_cache_tokens` fits. `hint` completes "Free some, or use"."""
        required_bytes = self.get_required_bytes(kv_cache_tokens, slot_count)
        if required_bytes > self.available_bytes:
            raise ModelError(
                f"The models need {format_bytes(required_bytes)} of {self.name}, and "
                f"{format_bytes(self.available_bytes)} is available. Free some, or use {hint}."
            )


@dataclass(frozen=True, slots=True)
class CacheCapacity:
    """The values of the settings with these names, with their defaults resolved, and the slots of a paged KV cache."""

    max_context: int
    kv_cache_tokens: int
    max_sequences: int
    slot_count: int


def fit_paged_cache(
    pools: Sequence[MemoryPool],
    model_max_context: int,
    settings: ModelSettings,
    default_max_sequences: int = DEFAULT_MAX_SEQUENCES,
) -> CacheCapacity:
    """Return the capacity of a KV cache that fits in each of `pools`, and whose pages all sequences share."""
    min_context = min(settings.max_context or model_max_context, MIN_CONTEXT)
    _validate_requested_capacity(pools, min_context, settings)

    min_tokens = max(min_context, settings.max_context or 0, settings.kv_cache_tokens or 0)
    desired_tokens = settings.kv_cache_tokens or settings.max_context or model_max_context
    max_slot_count = SLOTS_PER_SEQUENCE * (settings.max_sequences or default_max_sequences)
    slot_counts = range(settings.max_sequences or 1, max_slot_count + 1)
    slot_count = min(_fit_slot_count(pool, slot_counts, min_tokens, desired_tokens) for pool in pools)
    batch_size = settings.max_sequences or min(default_max_sequences, max(1, slot_count // MIN_SLOTS_PER_SEQUENCE))

    context_tokens = min(pool.get_max_tokens(slot_count, CONTEXT_MEMORY_FRACTION) for pool in pools)
    context_limit = settings.kv_cache_tokens or max(min_context, context_tokens)
    max_context = settings.max_context or min(model_max_context, context_limit)

    full_batch_tokens = batch_size * max(max_context, MIN_TOKENS_PER_SEQUENCE)
    cache_limit = min(full_batch_tokens, *(pool.get_max_tokens(slot_count, pool.cache_fraction) for pool in pools))
    kv_cache_tokens = settings.kv_cache_tokens or max(max_context, cache_limit)

    sequence_limit = max(1, kv_cache_tokens // MIN_TOKENS_PER_SEQUENCE)
    max_sequences = settings.max_sequences or min(batch_size, sequence_limit)
    slot_count = min(slot_count, SLOTS_PER_SEQUENCE * max_sequences)
    return CacheCapacity(max_context, kv_cache_tokens, max_sequences, slot_count)


def _validate_requested_capacity(pools: Sequence[MemoryPool], min_context: int, settings: ModelSettings) -> None:
    """Raise ModelError or SettingError unless `min_context` and `settings` fit in `pools`, without spare slots."""
    slot_count = settings.max_sequences or 1
    pool = min(pools, key=lambda pool: pool.get_max_tokens(slot_count))
    if pool.get_max_tokens() < min_context:
        pool.validate_fits(min_context, _get_quantization_hint(pool, min_context, slot_count), slot_count)
    pool.validate_fits(min_context, f"a --max-sequences below {slot_count}", slot_count)

    max_tokens = pool.get_max_tokens(slot_count)
    condition = f" with --max-sequences {slot_count}" if max_tokens < pool.get_max_tokens() else ""
    for flag, requested in (("--max-context", settings.max_context), ("--kv-cache-tokens", settings.kv_cache_tokens)):
        if requested and requested > max_tokens:
            raise SettingError(
                f"{flag} is {requested:,}, but the available {pool.name} holds {max_tokens:,} tokens{condition}."
            )


def _fit_slot_count(pool: MemoryPool, slot_counts: range, min_tokens: int, desired_tokens: int) -> int:
    """Return the largest of `slot_counts` that leaves memory for `min_tokens`, and whose recurrent states fit in
    SLOT_MEMORY_FRACTION; or else the smallest.

    Windows may exceed that fraction only if fewer slots would not bring the KV cache closer to `desired_tokens`.
    """
    slot_budget_bytes = SLOT_MEMORY_FRACTION * pool.cache_budget_bytes
    slot_bytes = sum(
        usage.state_bytes_per_slot + usage.window_tokens * usage.window_bytes_per_token for usage in pool.usages
    )
    budgeted_count = max(slot_counts[0], int(slot_budget_bytes // max(1, slot_bytes)))
    attainable_tokens = min(desired_tokens, pool.get_max_tokens(budgeted_count, CONTEXT_MEMORY_FRACTION))
    for slot_count in reversed(slot_counts):
        if (
            pool.get_cache_bytes(0, slot_count) <= slot_budget_bytes
            and pool.get_max_tokens(slot_count) >= min_tokens
            and pool.get_max_tokens(slot_count, CONTEXT_MEMORY_FRACTION) >= attainable_tokens
        ):
            return slot_count
    return slot_counts[0]


def _get_quantization_hint(pool: MemoryPool, kv_cache_tokens: int, slot_count: int) -> str:
    """Return the hint that names the most precise weight formats with which the models fit in `pool`.

    It changes one model if that suffices, and then prefers the target.
    """
    options = [
        [(f"{flag} {weight_format}", saved_bytes) for weight_format, saved_bytes in estimate_savings().items()]
        for flag, estimate_savings in pool.savings_estimators.items()
    ]
    for changes in [*zip(chain(*options)), *product(*options)]:
        required_bytes = pool.get_required_bytes(kv_cache_tokens, slot_count) - sum(saved for _, saved in changes)
        if required_bytes <= pool.available_bytes:
            return f"{' '.join(flag for flag, _ in changes)}, with which they need {format_bytes(required_bytes)}"
    return pool.oversize_hint
