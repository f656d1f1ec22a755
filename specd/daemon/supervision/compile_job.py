"""Compiles a model in a separate worker, with the placement and the watchdog that a daemon would use."""

import asyncio
from pathlib import Path
from typing import NoReturn

from specd.backends.protocol import ModelSpec
from specd.daemon.planning.placement import Placement
from specd.daemon.planning.plan import Plan
from specd.daemon.supervision.events import ProgressCallback, ignore_progress
from specd.daemon.supervision.runtime_directory import create_runtime_directory
from specd.daemon.supervision.worker_monitor import WorkerMonitor
from specd.errors import Error
from specd.ipc.messages import CompileRequest, CompileResponse, LoadProgress, Message


def create_compile_request(
    plan: Plan, role: str, spec: ModelSpec, output_directory: str | None, dry_run: bool
) -> CompileRequest:
    """Return the request for `role`. The target's includes lookup, since the draft process may have no model."""
    includes_lookup = role == "target" and plan.draft_placement is not None
    return CompileRequest(spec, output_directory, dry_run, includes_lookup)


def compile_model(
    role: str, request: CompileRequest, placement: Placement, on_progress: ProgressCallback = ignore_progress
) -> str | None:
    """Run `request` for the model of `role`. Return why the model needed compiling, or None if it did not."""

    async def run_worker(runtime_directory: Path) -> str | None:
        compile_reason: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()

        def handle_message(monitor: WorkerMonitor, message: Message) -> None:
            match message:
                case LoadProgress():
                    on_progress(role, message.stage, message.fraction)
                case CompileResponse():
                    compile_reason.set_result(message.compile_reason)

        monitor = WorkerMonitor("compile", placement, request, handle_message, _raise_failure)
        monitor_task: asyncio.Future[str | None] = asyncio.create_task(monitor.run(runtime_directory))
        await asyncio.wait([compile_reason, monitor_task], return_when=asyncio.FIRST_COMPLETED)
        return compile_reason.result() if compile_reason.done() else monitor_task.result()

    with create_runtime_directory() as directory:
        return asyncio.run(run_worker(Path(directory)))  # on return, it cancels the monitor, which stops the worker


def _raise_failure(monitor: WorkerMonitor, error: Error) -> NoReturn:
    raise error
