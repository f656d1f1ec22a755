"""Starts one worker process on its cores, samples its activity, describes its exit, and stops it."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from specd.backends.protocol import CPU
from specd.daemon.planning.environment import (
    create_scratch_directory,
    generate_scratch_path,
    get_inherited_environment,
    get_worker_variables,
)
from specd.daemon.planning.placement import Placement
from specd.utils.system import get_cache_directory

TERMINATE_TIMEOUT_SECONDS = 1
OUTPUT_TAIL_BYTES = 2000
UNINTERRUPTIBLE_SLEEP = "D"  # the state in /proc/PID/stat of a process that waits for a disk


class WorkerProcess:
    """A running worker. `exit_fd` becomes readable once it has exited.

    The kernel kills the worker when the thread that created this object ends, so that thread must outlive it.
    """

    def __init__(self, role: str, placement: Placement, runtime_directory: Path, endpoint: str) -> None:
        self._role = role
        self._device = placement.device
        self._output_file = tempfile.TemporaryFile(dir=runtime_directory)  # noqa: SIM115  (closed by stop)
        self.exit_fd, worker_fd = os.pipe()
        self._scratch_directory = generate_scratch_path(role)
        daemon_cpus = os.sched_getaffinity(0)
        if placement.needs_scratch_directory:
            create_scratch_directory(self._scratch_directory)
        os.sched_setaffinity(0, placement.cpus)  # the worker inherits this, so it never runs on another core
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-m", f"specd.{role}_proc", endpoint, str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=self._output_file,
                stderr=self._output_file,
                env=get_inherited_environment() | get_worker_variables(placement, self._scratch_directory),
                cwd=runtime_directory,  # keeps the user's modules off the worker's sys.path
                pass_fds=[worker_fd],
                start_new_session=True,  # Ctrl-C reaches only the daemon
            )
        finally:
            os.sched_setaffinity(0, daemon_cpus)
            os.close(worker_fd)
        self.pid = self._process.pid

    def sample_activity(self, include_children: bool) -> object:
        """Return a value that differs from the previous one if the worker has computed, done I/O, or waits for a disk.

        `include_children` also covers the rest of its session, such as a compiler. That scans every process.
        """
        directories = Path("/proc").glob("[0-9]*") if include_children else [Path(f"/proc/{self.pid}")]
        counters = []
        for directory in directories:
            with suppress(OSError):
                fields_after_name = (directory / "stat").read_text(errors="replace").rpartition(")")[2].split()
                state, _, _, session_id, *other_fields = fields_after_name
                if int(session_id) != self.pid:
                    continue
                if state == UNINTERRUPTIBLE_SLEEP:
                    return object()
                counters += other_fields[3:9]  # page faults and CPU time
                status = (directory / "status").read_text(errors="replace")
                counters += re.findall(r"ctxt_switches:.*", status)  # these rise while it polls a lock
                counters += (directory / "io").read_text().splitlines()
        return counters

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def has_crashed(self) -> bool:
        """Return whether native code in the worker has aborted or made an invalid memory access."""
        return self._process.poll() in (-signal.SIGABRT, -signal.SIGSEGV)

    def describe_failure(self) -> str:
        """Return how the worker exited, as the predicate of a sentence.

        The diagnostics of an accelerator's compiler or runtime are long, so its complete output is saved to a file.
        """
        if self._device != CPU and (log_path := self.save_output()):
            return f"{self._describe_exit_status()}. Its output is in {log_path}"
        return self._describe_exit_status()

    def save_output(self) -> Path | None:
        """Copy the worker's output so far into the cache directory. Return its path, or None if that fails."""
        log_path = get_cache_directory() / f"{self._role}-failure.log"
        try:
            log_path.touch(0o600)
            self._output_file.seek(0)
            log_path.write_bytes(self._output_file.read())
        except OSError:
            return None
        return log_path

    def _describe_exit_status(self) -> str:
        status = self._process.wait()
        if status == -signal.SIGKILL:
            return "was killed by SIGKILL, which is also how the system ends a process when memory runs out"
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        output_bytes = self._output_file.seek(0, os.SEEK_END)
        self._output_file.seek(max(0, output_bytes - OUTPUT_TAIL_BYTES))
        lines = self._output_file.read().decode(errors="replace").strip().splitlines()
        # torch follows the first line of a CUDA error with several of general advice.
        lines = [line for line in lines if "CUDA error: " in line] or lines
        return ": ".join([f"exited with status {status}", *lines[-1:]]).rstrip(".")

    def kill(self) -> None:
        """Kill the process group and reap the worker, so that its memory and devices are free for a replacement."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)  # also if the worker has exited, since a compiler can outlive it
        self._process.wait()

    def stop(self) -> None:
        """Terminate the worker, kill it after TERMINATE_TIMEOUT_SECONDS, and release its files."""
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(TERMINATE_TIMEOUT_SECONDS)
        self.kill()
        shutil.rmtree(self._scratch_directory, ignore_errors=True)
        self._output_file.close()
        os.close(self.exit_fd)
