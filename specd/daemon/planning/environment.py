"""The environment that a worker starts with. Libraries read it when they are imported, so nothing is set later."""

import os
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path

from specd.daemon.planning.devices import DeviceProbe
from specd.daemon.planning.placement import Placement
from specd.daemon.planning.policy_registry import create_policies
from specd.utils.system import get_cache_directory

DAEMON_ONLY_PREFIXES = ("NOTIFY_SOCKET", "WATCHDOG_", "LISTEN_", "CREDENTIALS_DIRECTORY", "HF_TOKEN", "SPECD_API_KEY")
STALE_SCRATCH_SECONDS = 7 * 24 * 3600


def get_inherited_environment() -> dict[str, str]:
    """Return the daemon's environment without its systemd variables and its secrets."""
    return {name: value for name, value in os.environ.items() if not name.startswith(DAEMON_ONLY_PREFIXES)}


def get_worker_variables(placement: Placement, scratch_directory: Path) -> dict[str, str]:
    """Return the variables that specd sets for a worker. Call it for each start, since it may pick free ports."""
    # The cpu backend has its own thread pool. The threads of NumPy's libraries would only spin beside it.
    library_thread_count = str(placement.thread_count if placement.uses_torch else 1)
    variables = placement.variables | {
        "OMP_NUM_THREADS": library_thread_count,
        "MKL_NUM_THREADS": library_thread_count,
        "OPENBLAS_NUM_THREADS": "1",
    }
    if placement.uses_torch:
        # By default, idle OpenMP threads spin for milliseconds, on cores that the other worker needs.
        variables["GOMP_SPINCOUNT"] = "10000"
    policy = create_policies(DeviceProbe())[placement.device]
    return variables | policy.get_launch_variables(scratch_directory)


def generate_scratch_path(role: str) -> Path:
    return get_cache_directory() / "scratch" / f"{role}-{secrets.token_hex(4)}"


def create_scratch_directory(path: Path) -> None:
    """Create `path`, and remove the stale scratch directories that killed daemons left beside it."""
    path.mkdir(mode=0o700, parents=True)
    for sibling in path.parent.iterdir():
        with suppress(OSError):
            if time.time() - sibling.stat().st_mtime > STALE_SCRATCH_SECONDS:
                shutil.rmtree(sibling)
