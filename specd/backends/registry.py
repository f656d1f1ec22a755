"""The backend registry. It names functions as "module:name", so that only a process that uses a library imports it."""

from dataclasses import dataclass
from importlib.util import find_spec

from specd.backends.neuron.stacks import get_extra
from specd.backends.protocol import CPU, CUDA, NEURON

AUTO = "auto"


@dataclass(frozen=True, slots=True)
class BackendInfo:
    """The entry points and capabilities of one backend. `pkgutil.resolve_name` imports an entry point."""

    device: str  # the device type. Its placement policy may run the backend on the CPU instead.
    # (checkpoint, weights, file_bytes) -> MemoryEstimate. It runs in the daemon, and raises ModelError for a model
    # that the backend does not support. A `kv_cache_dtype` other than AUTO is passed as a keyword argument.
    estimate_memory: str
    load_backend: str  # (spec, artifacts_directory, report_progress) -> Backend
    validate_spec: str  # (spec) raises each ModelError of building or loading that config and tensor headers reveal
    build_artifacts: str | None = None  # (spec, artifacts_directory, report_progress) writes what `load_backend` reads
    get_platform: str | None = None  # (spec) -> Platform, which the artifacts are valid for
    has_cached_kernels: str | None = None  # (spec) -> bool, for a backend that also compiles kernels while it loads
    # (checkpoint) -> why the model cannot roll back a draft token, as a clause, or None. It runs in the daemon.
    find_rollback_limitation: str | None = None
    libraries: tuple[str, ...] = ()  # the modules that the extra of the backend's name installs
    weight_formats: tuple[str, ...] = ("original", "bf16", "int8")
    # (checkpoint, file_bytes) -> the target's weight format for AUTO, by default "original". It runs in the daemon.
    choose_weight_format: str | None = None
    choose_draft_weight_format: str | None = None  # the same for a draft model
    kv_cache_dtypes: tuple[str, ...] = (AUTO,)
    is_batch_invariant: bool = False  # a token's logits have the same bits in any pass, so speculation is exact
    # Set if the backend returns hidden states and runs draft heads. Its other entry points then take a head's spec.
    load_head: str | None = None  # (spec, artifacts_directory, report_progress) -> HeadBackend
    estimate_head_memory: str | None = None  # as `estimate_memory`, with the parameters (head, target, weights)
    head_weights: str = "int8"  # a head's weight format for AUTO

    @property
    def supports_heads(self) -> bool:
        return self.load_head is not None

    @property
    def is_installed(self) -> bool:
        return all(map(find_spec, self.libraries))


def _make_neuron_info(name: str, library: str, validation_module: str) -> BackendInfo:
    return BackendInfo(
        device=NEURON,
        estimate_memory=f"specd.backends.neuron.support:estimate_{name}_memory",
        load_backend=f"specd.backends.neuron.{name}:load_backend",
        validate_spec=f"specd.backends.neuron.{validation_module}:validate_spec",
        build_artifacts=f"specd.backends.neuron.{name}:build_artifacts",
        get_platform="specd.backends.neuron.support:get_platform",
        libraries=(library,),
    )


BACKENDS = {
    "cpu": BackendInfo(
        device=CPU,
        estimate_memory="specd.backends.cpu.memory_estimate:estimate_memory",
        load_backend="specd.backends.cpu.backend:CpuBackend",
        validate_spec="specd.backends.native.validation:validate_spec",
        build_artifacts="specd.backends.cpu.weight_builder:build_weights",
        get_platform="specd.backends.cpu.weight_builder:get_platform",
        has_cached_kernels="specd.backends.cpu.backend:has_cached_kernels",
        weight_formats=("original", "bf16", "int12", "int8", "int4"),
        choose_weight_format="specd.backends.cpu.auto_weights:choose_weight_format",
        choose_draft_weight_format="specd.backends.cpu.auto_weights:choose_draft_weight_format",
        kv_cache_dtypes=(AUTO, "int8"),
        is_batch_invariant=True,
        load_head="specd.backends.cpu.heads.backend:CpuHeadBackend",
        estimate_head_memory="specd.backends.cpu.memory_estimate:estimate_head_memory",
    ),
    "cuda": BackendInfo(
        device=CUDA,
        estimate_memory="specd.backends.cuda.memory_estimate:estimate_memory",
        load_backend="specd.backends.cuda.loader:load_backend",
        validate_spec="specd.backends.cuda.validation:validate_spec",
        has_cached_kernels="specd.backends.cuda.loader:has_cached_kernels",
        libraries=("torch", "triton"),
        weight_formats=("original", "bf16", "int8", "int4"),
        choose_draft_weight_format="specd.backends.cpu.auto_weights:choose_draft_weight_format",
        is_batch_invariant=True,
        load_head="specd.backends.cuda.loader:load_backend",
        estimate_head_memory="specd.backends.cuda.memory_estimate:estimate_head_memory",
    ),
    "torch": BackendInfo(
        device=CUDA,
        estimate_memory="specd.backends.torch.support:estimate_torch_memory",
        load_backend="specd.backends.torch.loader:load_backend",
        validate_spec="specd.backends.torch.validation:validate_spec",
        find_rollback_limitation="specd.backends.torch.support:find_rollback_limitation",
        libraries=("torch", "transformers"),
        weight_formats=("original", "bf16"),
    ),
    "nxd": _make_neuron_info("nxd", "neuronx_distributed_inference", validation_module="nxd"),
    "neuronx": _make_neuron_info("neuronx", "transformers_neuronx", validation_module="validation"),
}


def get_install_hint(backend: str, chip: str | None = None) -> str:
    """Return the sentence that tells the user how to install the libraries of `backend` for `chip`."""
    page = "neuron" if BACKENDS[backend].device == NEURON else "gpu"
    extra = get_extra(backend, chip)
    return f"Install the {extra} extra: run pip install '.[{extra}]' in specd's checkout (see docs/{page}.md)."
