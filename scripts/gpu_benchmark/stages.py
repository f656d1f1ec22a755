"""Runs each stage in a process of its own, so that a CUDA fault or a hang ends only that stage."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pkgutil import resolve_name

from scripts.gpu_benchmark.workload import Benchmark, Measurement
from specd.backends.cuda.support import is_interpreted

MAX_TEST_WORKERS = 12
EXIT_TIMEOUT_SECONDS = 30


class StageError(Exception):
    pass


@contextmanager
def start_stage(entry_point: str, benchmark: Benchmark, deadline: float) -> Iterator[Iterator[Measurement]]:
    """Start the function `entry_point`, and yield its measurements. They end in StageError if it fails or times out."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("spawn").Process(target=_run_stage, args=(entry_point, benchmark, sender))
    process.start()
    sender.close()

    def receive_measurements() -> Iterator[Measurement]:
        with suppress(EOFError):
            while receiver.poll(max(0, deadline - time.monotonic())):
                yield receiver.recv()
            raise StageError(f"{entry_point} timed out.")
        process.join(EXIT_TIMEOUT_SECONDS)
        if process.exitcode != 0:
            raise StageError(f"{entry_point} failed with exit status {process.exitcode}.")

    try:
        yield receive_measurements()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()  # it may not have its process group yet
        process.join()


def _run_stage(entry_point: str, benchmark: Benchmark, sender: Connection) -> None:
    os.setsid()
    sys.stdout.reconfigure(line_buffering=True)
    if is_interpreted():
        import tests.support.cuda  # noqa: F401
    for measurement in resolve_name(f"{__package__}.{entry_point}")(benchmark) or ():
        sender.send(measurement)


def run_tests(benchmark: Benchmark) -> Iterator[Measurement]:
    worker_count = min(MAX_TEST_WORKERS, len(os.sched_getaffinity(0)))
    options = ["-p", "xdist.plugin", f"--numprocesses={worker_count}", "-m", "gpu", "--quiet", "--tb=short"]
    start_time = time.monotonic()
    process = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *benchmark.pytest_arguments],
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"},
    )
    yield Measurement("tests", process.returncode, f"{time.monotonic() - start_time:.0f} s")
