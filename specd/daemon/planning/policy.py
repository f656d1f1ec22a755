"""The interface through which planning treats every device type alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from specd.backends.protocol import ModelSpec
from specd.backends.registry import BACKENDS
from specd.config.settings import ModelSettings
from specd.daemon.planning.memory_budget import (
    DEFAULT_MAX_SEQUENCES,
    CacheCapacity,
    MemoryPool,
    MemoryUsage,
    fit_paged_cache,
)
from specd.daemon.planning.placement import Placement
from specd.daemon.planning.selected_model import SelectedModel
from specd.errors import SettingError


class DraftPlacementError(SettingError):
    """The target needs all the cores that the draft could have. The draft then falls back to the CPU, if it may."""


@dataclass(frozen=True, slots=True)
class PlacedModel:
    model: SelectedModel
    placement: Placement
    memory_pool: MemoryPool


class PlacementPolicy(Protocol):
    """The planning decisions for one device type, in the order in which `create_plan` makes them.

    A policy subclasses this for the defaults, which suit a device with a paged KV cache. It detects its devices only
    when a method needs them.
    """

    # True if the KV cache is compiled into the graphs. Its capacity then depends on the device's total memory, never
    # on the memory that is free at the moment.
    has_static_shapes: bool = False

    def has_devices(self) -> bool:
        """Return whether this process may use a device of this type."""

    def list_backends(self) -> list[str]:
        """Return the backends that `auto` tries, in order, if this is the machine's preferred device type."""

    def list_draft_backends(self, target: SelectedModel) -> list[str]:
        """Return the same as `list_backends`, for the draft model of `target`."""
        return self.list_backends()

    def validate_backend(self, backend: str, role: str, settings: ModelSettings) -> None:
        """Raise ModelError or SettingError if this machine cannot run `backend` for `role`, whatever the model."""
        return

    def validate_candidate(self, backend: str, is_first_choice: bool) -> None:
        """Raise ModelError to make `auto` skip `backend`, which supports the model."""
        return

    def resolve_device(self, backend: str) -> str:
        """Return the device type that `backend` runs on here. Raise SettingError if it cannot run here."""
        return BACKENDS[backend].device

    def place_models(self, models: Sequence[SelectedModel], settings: ModelSettings) -> dict[str, Placement]:
        """Return the placements of `models` by role. They all run on this device type, and the target is first."""

    def create_memory_pool(self, placement: Placement) -> MemoryPool:
        """Return the memory that is available at `placement`, with no model in it."""

    def estimate_memory_usage(self, model: SelectedModel, placement: Placement) -> MemoryUsage:
        """Return what the worker of `model` takes from its memory pool."""

    def get_default_max_sequences(self, model: SelectedModel) -> int:
        """Return the default of `max_sequences`. The lower of the target's and the draft's applies."""
        return DEFAULT_MAX_SEQUENCES

    def fit_cache(
        self,
        target: PlacedModel,
        paged_pools: Sequence[MemoryPool],
        settings: ModelSettings,
        default_max_sequences: int,
    ) -> CacheCapacity:
        """Return the KV cache capacity if `target` runs here. `paged_pools` are those without static shapes."""
        return fit_paged_cache(paged_pools, target.model.memory_estimate.max_context, settings, default_max_sequences)

    def specialize_spec(
        self, spec: ModelSpec, placed_model: PlacedModel, capacity: CacheCapacity, settings: ModelSettings
    ) -> ModelSpec:
        """Return `spec` with the changes that this device type needs."""
        return spec

    def get_warnings(self, models: Sequence[SelectedModel], settings: ModelSettings) -> list[str]:
        """Return a warning for each of `settings` that has no effect. `models` may run on any device type."""
        return []

    def get_launch_variables(self, scratch_directory: Path) -> dict[str, str]:
        """Return the environment variables that differ for each start of a worker."""
        return {}


Policies = Mapping[str, PlacementPolicy]  # by device type, the preferred one first
