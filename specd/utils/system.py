"""The host resources that this process may use: cores, memory and disk space, within the limits of its cgroup."""

import ctypes
import errno
import gc
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from specd.errors import ModelError
from specd.utils.formatting import format_bytes

NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
NOT_WRITABLE_ERRNOS = (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.ENOENT, errno.EEXIST)


def get_cache_directory() -> Path:
    """Return specd's own directory in the user's cache directory."""
    return _get_xdg_directory(platformdirs.user_cache_path, "XDG_CACHE_HOME") / "specd"


def get_config_directory() -> Path:
    """Return the user's configuration directory, which all programs share."""
    return _get_xdg_directory(platformdirs.user_config_path, "XDG_CONFIG_HOME")


@contextmanager
def translate_write_errors(directory: Path | str, variable: str = "XDG_CACHE_HOME") -> Iterator[None]:
    """Convert the block's failures to write to `directory` to ModelError.

    `variable` is the environment variable or flag that relocates the directory. If `directory` is a Path, errors about
    unrelated paths propagate unchanged.
    """
    try:
        yield
    except OSError as error:
        directory_name = os.fspath(directory)
        failed_name = str(error.filename or directory)
        is_related = failed_name.startswith(directory_name) or directory_name.startswith(failed_name)
        if isinstance(directory, Path) and not is_related:
            raise
        if error.errno not in NO_SPACE_ERRNOS + NOT_WRITABLE_ERRNOS:
            raise
        hint = "Free disk space" if error.errno in NO_SPACE_ERRNOS else "Make it writable"
        raise ModelError(
            f"Cannot write to {directory}: {error.strerror}. {hint}, or point {variable} at another directory."
        ) from error


def get_allowed_cpus() -> frozenset[int]:
    """Return the logical CPUs in this process's affinity mask."""
    return frozenset(os.sched_getaffinity(0))


def get_physical_cores(cpus: Iterable[int], root: Path = Path("/")) -> list[set[int]]:
    """Return the logical `cpus` grouped by physical core."""
    cpus_by_core: dict[str | int, set[int]] = {}
    for cpu in sorted(cpus):
        siblings = _read_or_empty(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cpus_by_core.setdefault(siblings or cpu, set()).add(cpu)
    return list(cpus_by_core.values())


def get_cpu_quota(root: Path = Path("/")) -> float:
    """Return the CPU time that the cgroup allows, in cores, or infinity if there is no limit."""
    quotas = [math.inf]
    for cgroup in _iterate_cgroups("cpu", root):
        limit = _read_or_empty(cgroup / "cpu.max")
        if not limit:  # cgroup v1
            limit = f"{_read_or_empty(cgroup / 'cpu.cfs_quota_us')} {_read_or_empty(cgroup / 'cpu.cfs_period_us')}"
        match = re.fullmatch(r"(\d+) (\d+)", limit)
        if match:
            quotas.append(int(match[1]) / int(match[2]))
    return min(quotas)


def get_available_memory(root: Path = Path("/")) -> int:
    """Return the bytes that can be allocated without swapping. The page cache is reclaimable, so it counts as free."""
    available_bytes = 1024 * _read_counter(root / "proc/meminfo", "MemAvailable:")
    for cgroup in _iterate_cgroups("memory", root):
        limit = _read_or_empty(cgroup / "memory.max") or _read_or_empty(cgroup / "memory.limit_in_bytes")
        if limit.isdigit():
            used_bytes = _read_counter(cgroup / "memory.stat", "(?:anon|total_rss)")
            available_bytes = min(available_bytes, int(limit) - used_bytes)
    return available_bytes


def get_resident_bytes(pid: int) -> int:
    """Return the resident set size of a process, mapped weights included, or 0 if it has exited."""
    return 1024 * _read_counter(Path(f"/proc/{pid}/status"), "VmRSS:")


def release_unused_memory() -> None:
    """Collect garbage, and return the free pages of glibc's per-thread arenas to the kernel."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def validate_disk_space(
    requirements: Iterable[tuple[Path, int]], variables: str = "HF_HOME and XDG_CACHE_HOME"
) -> None:
    """Raise ModelError unless each file system has space for the sum of its (directory, bytes) `requirements`.

    The directories need not exist. `variables` names what relocates them, for the message.
    """
    bytes_by_device: dict[int, int] = {}
    for directory, size_bytes in requirements:
        existing_path = next(path for path in (directory, *directory.parents) if os.access(path, os.F_OK))
        device_id = existing_path.stat().st_dev
        required_bytes = bytes_by_device.get(device_id, 0) + size_bytes
        bytes_by_device[device_id] = required_bytes
        free_bytes = shutil.disk_usage(existing_path).free
        if required_bytes > free_bytes:
            raise ModelError(
                f"The models need {format_bytes(required_bytes)} on the disk that holds {directory}, which has "
                f"{format_bytes(free_bytes)} free. Free disk space, or point {variables} at a larger disk."
            )


def _get_xdg_directory(get_path: Callable[[], Path], variable: str) -> Path:
    # Without a home directory, some versions of platformdirs raise RuntimeError, and others leave the ~ unexpanded.
    with suppress(RuntimeError):
        directory = get_path()
        if directory.is_absolute():
            return directory
    raise ModelError(f"There is no home directory for specd's files. Set HOME or {variable} to a full path.")


def _iterate_cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, in the unified hierarchy and in that of `controller`."""
    for line in _read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup = Path(name.lstrip(os.sep))
            for path in (cgroup, *cgroup.parents):
                yield root / "sys/fs/cgroup" / controllers / path


def _read_counter(path: Path, name_pattern: str) -> int:
    """Return the integer on the line of `path` that starts with `name_pattern`, or 0 if there is none."""
    match = re.search(rf"^{name_pattern}\s+(\d+)", _read_or_empty(path), re.MULTILINE)
    return int(match[1]) if match else 0


def _read_or_empty(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
