"""Allocates cores and memory to the selected models, each through the policy of its device type."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from specd.backends.protocol import CheckpointReference, ModelSpec, Vocabulary
from specd.backends.registry import AUTO
from specd.config.settings import ModelSettings
from specd.daemon.planning.backend_selection import select_backend
from specd.daemon.planning.cpu_policy import CPU_BACKENDS, place_lookup_worker
from specd.daemon.planning.memory_budget import CacheCapacity, MemoryPool
from specd.daemon.planning.model_resolution import DraftHead
from specd.daemon.planning.placement import Placement
from specd.daemon.planning.policy import DraftPlacementError, PlacedModel, Policies
from specd.daemon.planning.selected_model import SelectedModel
from specd.errors import SettingError

UNLIMITED_BYTES = 2**60


def place_workers(
    models: list[SelectedModel], settings: ModelSettings, policies: Policies
) -> tuple[list[SelectedModel], dict[str, Placement]]:
    """Return the models, and the placements of both roles.

    If the target leaves the draft no cores, and `settings` allow it, the returned draft has a CPU backend.
    """
    try:
        return models, _place_on_devices(models, settings, policies)
    except DraftPlacementError as error:
        if settings.draft_cores or settings.draft_backend not in (None, AUTO):
            raise SettingError(f"{error} Use --draft-backend cpu, or --draft lookup.") from error
        target, draft = models
        cpu_draft = select_backend(draft, CPU_BACKENDS, settings, policies)
        models = [target, replace(cpu_draft, fallback_warning=f"{error} The draft runs on the CPU.")]
        return models, _place_on_devices(models, settings, policies)


def assign_memory_pools(
    models: Sequence[SelectedModel], placements: Mapping[str, Placement], policies: Policies, ignore_free_memory: bool
) -> list[PlacedModel]:
    """Return `models`, each with its memory pool. Models that share a memory get the same pool."""
    pools: dict[str, MemoryPool] = {}
    placed_models = []
    for model in models:
        policy = policies[model.device]
        placement = placements[model.role]
        new_pool = policy.create_memory_pool(placement)
        pool = pools.setdefault(new_pool.name, new_pool)
        pool.usages.append(policy.estimate_memory_usage(model, placement))
        if ignore_free_memory and not policy.has_static_shapes:
            pool.available_bytes = UNLIMITED_BYTES
        pool.savings_estimators["--weights" if model.role == "target" else "--draft-weights"] = model.estimate_savings
        placed_models.append(PlacedModel(model, placement, pool))
    return placed_models


def fit_capacity(placed_models: Sequence[PlacedModel], settings: ModelSettings, policies: Policies) -> CacheCapacity:
    """Return the KV cache capacity for all of `placed_models`. The first is the target, whose policy decides."""
    target = placed_models[0]
    model_max_context = target.model.memory_estimate.max_context
    if settings.max_context and settings.max_context > model_max_context:
        raise SettingError(
            f"--max-context is {settings.max_context:,}, but the target supports at most {model_max_context:,} tokens."
        )
    paged_pools = [
        placed.memory_pool for placed in placed_models if not policies[placed.model.device].has_static_shapes
    ]
    default_max_sequences = min(
        policies[placed.model.device].get_default_max_sequences(placed.model) for placed in placed_models
    )
    return policies[target.model.device].fit_cache(target, paged_pools, settings, default_max_sequences)


def create_model_spec(
    placed_model: PlacedModel,
    capacity: CacheCapacity,
    vocabulary: Vocabulary,
    settings: ModelSettings,
    policies: Policies,
    head: DraftHead | None,
) -> ModelSpec:
    """Return the spec of `placed_model`. `head` is the plan's draft head, for which the target taps its layers."""
    model = placed_model.model
    head_target = None
    if model.head:
        head_target = CheckpointReference(model.head.target.name, str(model.head.target.path))
    spec = ModelSpec(
        backend=model.backend,
        name=model.name,
        path=str(model.checkpoint.path),
        weights=model.weight_format,
        vocabulary=vocabulary,
        max_context=min(capacity.max_context, model.memory_estimate.max_context),
        slot_count=capacity.slot_count,
        kv_cache_tokens=capacity.kv_cache_tokens,
        thread_count=placed_model.placement.thread_count,
        device=model.device,
        kv_cache_dtype=model.kv_cache_dtype,
        tapped_layers=head.config.tapped_layers if head and model.role == "target" else (),
        head_target=head_target,
    )
    return policies[model.device].specialize_spec(spec, placed_model, capacity, settings)


def _place_on_devices(
    models: Sequence[SelectedModel], settings: ModelSettings, policies: Policies
) -> dict[str, Placement]:
    placements: dict[str, Placement] = {}
    for device, policy in policies.items():
        device_models = [model for model in models if model.device == device]
        if device_models:
            placements |= policy.place_models(device_models, settings)
    if "draft" not in placements:
        placements["draft"] = place_lookup_worker(settings)
    return placements
