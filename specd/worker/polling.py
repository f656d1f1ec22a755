"""Decides whether a worker may busy-wait for a message. Waking a sleeping process is slow, above all in a VM."""

from specd.backends.protocol import CPU, ModelSpec
from specd.utils.system import get_allowed_cpus, get_cpu_quota
from specd.worker.timed_backend import TimedBackend

MIN_POLLING_CPUS = 4  # one for each worker, one for the daemon, and one for ZeroMQ's I/O threads
MAX_POLLING_SECONDS = 0.02  # beside a longer wait, the wake-up is negligible


def has_spare_cores() -> bool:
    """Return whether both workers can keep a core busy, if neither computes its model on the CPU."""
    return min(len(get_allowed_cpus()), get_cpu_quota()) >= MIN_POLLING_CPUS


def is_on_device(model_spec: ModelSpec, backend: TimedBackend) -> bool:
    """Return whether the model's forward passes leave the other cores idle."""
    return model_spec.device != CPU or backend.is_pipelined
