"""The placement policy of each device type."""

from specd.backends.protocol import CPU, CUDA, NEURON
from specd.backends.registry import AUTO
from specd.config.core_ranges import ALL_CORES, parse_core_ranges
from specd.config.settings import ModelSettings
from specd.daemon.planning.cpu_policy import CpuPolicy
from specd.daemon.planning.cuda_policy import CudaPolicy
from specd.daemon.planning.devices import DeviceProbe
from specd.daemon.planning.neuron.policy import NeuronPolicy
from specd.daemon.planning.policy import Policies
from specd.utils.system import get_allowed_cpus


def create_policies(probe: DeviceProbe) -> Policies:
    """Return the policies in order of preference. A new device type adds its entry here, before the CPU's."""
    return {
        NEURON: NeuronPolicy(probe),
        CUDA: CudaPolicy(probe),
        CPU: CpuPolicy(),
    }


def find_preferred_device(policies: Policies) -> str:
    """Return the first device type that this machine has."""
    return next(device for device, policy in policies.items() if policy.has_devices())


def validate_core_ranges(settings: ModelSettings) -> None:
    """Validate `target_cores` and `draft_cores` as far as is possible without the models.

    On a machine with an accelerator, the models decide which device type the numbers refer to.
    """
    backends = {settings.backend, settings.draft_backend or settings.backend}
    runs_on_cpu = backends <= {AUTO, "cpu"}
    if runs_on_cpu and AUTO in backends:
        runs_on_cpu = find_preferred_device(create_policies(DeviceProbe())) == CPU
    allowed_cores = get_allowed_cpus() if runs_on_cpu else ALL_CORES
    for name, ranges in (("target_cores", settings.target_cores), ("draft_cores", settings.draft_cores)):
        if ranges is not None:
            parse_core_ranges(name, ranges, allowed_cores)
