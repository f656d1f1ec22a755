"""The observable effects of the Neuron runtime and compiler: resources held until the process exits, and CPU time."""

import fcntl
import os
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

from neuron_standin.machine import get_machine

BUSY_LOOP_CODE = "import sys, time\nend = time.monotonic() + float(sys.argv[1])\nwhile time.monotonic() < end: pass"

_lock_files = {}  # open and locked, by resource name
_visible_cores = []  # read from the environment once, when the runtime starts


def start_runtime(tp_degree):
    """Claim every visible core, whether it is used or not, and the port for collectives."""
    if not _visible_cores:
        cores = _read_visible_cores()
        claim_resources(*(f"core {core}" for core in cores))
        _visible_cores.extend(cores)
    if tp_degree > 1:  # collectives call getifaddrs(), which opens this socket
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE).close()
    if address := os.environ.get("NEURON_RT_ROOT_COMM_ID"):
        claim_resources(f"port {int(address.rpartition(':')[2])}")
    if tp_degree > len(_visible_cores):
        raise RuntimeError(f"tp degree {tp_degree} needs more cores than the {len(_visible_cores)} visible")
    if tp_degree not in get_machine().tp_degrees:
        raise RuntimeError(f"tp degree {tp_degree} is not one of {get_machine().tp_degrees}")


def _read_visible_cores():
    machine = get_machine()
    core_count = machine.chip_count * machine.cores_per_chip
    requested_count = int(os.environ.get("NEURON_RT_NUM_CORES", core_count))
    text = os.environ.get("NEURON_RT_VISIBLE_CORES", f"0-{requested_count - 1}")
    bounds_by_range = [part.split("-") for part in text.split(",")]
    core_ranges = [range(int(bounds[0]), int(bounds[-1]) + 1) for bounds in bounds_by_range]
    cores = [core for core_range in core_ranges for core in core_range]
    if not all(core_ranges) or cores != list(range(cores[0], cores[-1] + 1)):
        raise RuntimeError(f"NEURON_RT_VISIBLE_CORES={text} must ascend without gaps")
    if cores[-1] >= core_count:
        raise RuntimeError(f"NeuronCore(s) not available: requested {text}, but the machine has {core_count}")
    return cores


def claim_resources(*names):
    """Lock all of the resources `names`, or lock none and raise RuntimeError."""
    lock_directory = os.environ.get("STANDIN_LOCKS")
    if not lock_directory:
        return
    Path(lock_directory).mkdir(parents=True, exist_ok=True)
    paths = {name: Path(lock_directory, quote(name, safe=" ")[-200:]) for name in names if name not in _lock_files}
    files = {name: path.open("a") for name, path in paths.items()}
    for name, file in files.items():
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            for open_file in files.values():
                open_file.close()
            raise RuntimeError(f"NeuronCore(s) not available: another process holds {name}") from None
    _lock_files.update(files)


def release_resources():
    """Release every resource, as the exit of the process would. The real libraries have no such function."""
    _visible_cores.clear()
    for file in _lock_files.values():
        file.close()
    _lock_files.clear()


def run_compiler(description):
    _append_log_line("STANDIN_COMPILE_LOG", description)
    if seconds := os.environ.get("STANDIN_COMPILE_SECONDS"):
        subprocess.run([sys.executable, "-S", "-c", BUSY_LOOP_CODE, seconds], check=True)


def log_compiler_count(count):
    _append_log_line("STANDIN_COMPILER_COUNT_LOG", str(count))


def log_call(description):
    _append_log_line("STANDIN_CALL_LOG", description)


def _append_log_line(path_variable, line):
    if path := os.environ.get(path_variable):
        with Path(path).open("a") as file:
            file.write(line + "\n")
