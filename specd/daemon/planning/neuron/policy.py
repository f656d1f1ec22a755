"""The placement policy for NeuronCores."""

import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import msgspec

from specd.backends.neuron.stacks import get_backends, validate_stack
from specd.backends.protocol import NEURON, ModelSpec
from specd.backends.registry import BACKENDS
from specd.config.core_ranges import format_core_ranges
from specd.config.fields import format_flag
from specd.config.settings import ModelSettings
from specd.daemon.planning.cpu_policy import CPU_BACKENDS, get_host_thread_count
from specd.daemon.planning.devices import DeviceProbe, get_search_path
from specd.daemon.planning.memory_budget import CacheCapacity, MemoryPool, MemoryUsage
from specd.daemon.planning.neuron.detection import NEURON_TOOLS_DIRECTORY, NeuronCores, detect_neuron_cores
from specd.daemon.planning.neuron.split import (
    CoreRequest,
    get_sharded_kv_bytes_per_token,
    get_usable_bytes,
    split_neuron_cores,
)
from specd.daemon.planning.neuron.static_shapes import (
    DEFAULT_BATCH_SIZE,
    create_graph_config,
    fit_draft_context,
    fit_static_cache,
    get_min_cache_tokens,
)
from specd.daemon.planning.placement import Placement, get_requested_cores
from specd.daemon.planning.policy import PlacedModel, PlacementPolicy
from specd.daemon.planning.selected_model import SelectedModel
from specd.errors import SettingError


class NeuronPolicy(PlacementPolicy):
    """Each model is sharded over NeuronCores of its own, and is compiled for static shapes."""

    has_static_shapes = True

    def __init__(self, probe: DeviceProbe) -> None:
        self._probe = probe

    @cached_property
    def _detected_cores(self) -> NeuronCores | None:
        return detect_neuron_cores(self._probe)

    @property
    def _machine(self) -> NeuronCores:
        """The detected cores, for the methods that are called only if there are some."""
        assert self._detected_cores
        return self._detected_cores

    def has_devices(self) -> bool:
        return self._detected_cores is not None

    def list_backends(self) -> list[str]:
        backends = get_backends(self._machine.chip)
        return [backend for backend in backends if BACKENDS[backend].is_installed] or backends

    def list_draft_backends(self, target: SelectedModel) -> list[str]:
        if target.device == NEURON:  # the two Neuron libraries are never installed in one environment
            return [target.backend, *CPU_BACKENDS]
        return list(CPU_BACKENDS)

    def resolve_device(self, backend: str) -> str:
        if not self.has_devices():
            cause = " ".join(self._probe.errors) or "neuron-ls is not installed or lists none."
            raise SettingError(
                f"The {backend} backend needs NeuronCores, and none were found. {cause} To plan for another "
                "machine, name its cores in NEURON_RT_VISIBLE_CORES."
            )
        if self._machine.is_chip_known:
            validate_stack(backend, self._machine.chip)
        return NEURON

    def place_models(self, models: Sequence[SelectedModel], settings: ModelSettings) -> dict[str, Placement]:
        requests = [
            CoreRequest(model, get_requested_cores(model.role, settings), get_min_cache_tokens(model, settings))
            for model in models
        ]
        placements = {}
        for model, cores in zip(models, split_neuron_cores(self._machine, requests), strict=True):
            placements[model.role] = Placement(
                NEURON,
                cores,
                get_host_thread_count(settings),
                uses_torch=True,
                variables={"NEURON_RT_VISIBLE_CORES": format_core_ranges(cores)},
                needs_scratch_directory=True,
            )
        return placements

    def create_memory_pool(self, placement: Placement) -> MemoryPool:
        return MemoryPool(f"memory on {placement}", get_usable_bytes(self._machine, len(placement.cores)))

    def estimate_memory_usage(self, model: SelectedModel, placement: Placement) -> MemoryUsage:
        estimate = model.memory_estimate
        return MemoryUsage(estimate.weight_bytes, get_sharded_kv_bytes_per_token(estimate, len(placement.cores)))

    def get_default_max_sequences(self, model: SelectedModel) -> int:
        return DEFAULT_BATCH_SIZE

    def fit_cache(
        self,
        target: PlacedModel,
        paged_pools: Sequence[MemoryPool],
        settings: ModelSettings,
        default_max_sequences: int,
    ) -> CacheCapacity:
        # The target's graphs do not depend on the draft, so a draft on another device type has to fit beside them.
        capacity = fit_static_cache(target, settings)
        for pool in paged_pools:
            hint = "a smaller draft, --max-context or --max-sequences"
            pool.validate_fits(capacity.kv_cache_tokens, hint, capacity.slot_count)
        return capacity

    def specialize_spec(
        self, spec: ModelSpec, placed_model: PlacedModel, capacity: CacheCapacity, settings: ModelSettings
    ) -> ModelSpec:
        max_context = spec.max_context
        if placed_model.model.role == "draft":
            max_context = fit_draft_context(placed_model, max_context, capacity.max_sequences, settings)
        graph_config = create_graph_config(placed_model, self._machine.chip, max_context, settings)
        return msgspec.structs.replace(
            spec, max_context=max_context, slot_count=capacity.max_sequences, graph_config=graph_config
        )

    def get_warnings(self, models: Sequence[SelectedModel], settings: ModelSettings) -> list[str]:
        neuron_roles = [model.role for model in models if model.device == NEURON]
        warnings = []
        for name in settings.get_overrides():
            flag = format_flag(name)
            if name in ("context_buckets", "token_buckets") and not neuron_roles:
                warnings.append(f"{flag} has no effect without a Neuron backend.")
            if name == "kv_cache_tokens" and "target" in neuron_roles:
                warnings.append(f"{flag} has no effect on Neuron, where each sequence has a full context of its own.")
        return warnings

    def get_launch_variables(self, scratch_directory: Path) -> dict[str, str]:
        collectives_port, distributed_port = _find_free_ports(2)
        return {
            "NEURON_RT_ROOT_COMM_ID": f"127.0.0.1:{collectives_port}",
            "MASTER_PORT": str(distributed_port),
            "BASE_COMPILE_WORK_DIR": f"{scratch_directory}/nxd/",
            # specd caches finished graphs itself. A persistent compiler cache records an interrupted compile as failed.
            "NEURON_COMPILE_CACHE_URL": os.environ.get("NEURON_COMPILE_CACHE_URL") or f"{scratch_directory}/cache",
            "TMPDIR": str(scratch_directory),  # a service's private /tmp is in memory
            "PATH": get_search_path(NEURON_TOOLS_DIRECTORY),
        }


def _find_free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]
