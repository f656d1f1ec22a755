"""Runs the monitors of the target and draft processes, and connects the two whenever both are ready."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash

from specd.backends.protocol import CheckpointReference
from specd.checkpoint.fingerprint import have_weights_changed
from specd.config.core_ranges import format_core_ranges
from specd.daemon.planning.placement import Placement
from specd.daemon.planning.plan import Plan
from specd.daemon.supervision.events import ProgressCallback, SupervisorEvent, TargetLost, WorkerAvailable
from specd.daemon.supervision.runtime_directory import create_runtime_directory
from specd.daemon.supervision.worker_monitor import WORKER_DOWN, WORKER_READY, WorkerMonitor
from specd.daemon.tasks import cancel_and_wait
from specd.errors import KERNEL_FAILURE, Error, WorkerError
from specd.ipc.messages import (
    ConnectDraft,
    ConnectTarget,
    DraftAddress,
    LoadDraft,
    LoadProgress,
    LoadTarget,
    Message,
    Ping,
    ProposerConfig,
    SequenceAborted,
    StepOutput,
    WorkerReady,
)
from specd.utils.hashing import compute_digest

MAX_FAILED_LOADS = 5  # consecutive, of a worker that the daemon cannot serve without

log = logging.getLogger("specd")


class CheckpointChangedError(Exception):
    """The target has loaded weights or a config.json other than those that the plan was made from."""


class Supervisor:
    """Keeps the workers of `plan` running, and reports to the observers `on_event` and `on_progress`.

    A worker that fails before all have been ready is restarted only with `retry_start`. Later it always is.
    """

    def __init__(
        self,
        plan: Plan,
        on_event: Callable[[SupervisorEvent], None],
        on_progress: ProgressCallback,
        retry_start: bool,
    ) -> None:
        self._plan = plan
        self._on_event = on_event
        self._on_progress = on_progress
        self._retry_start = retry_start
        self._small_files = tuple((plan.checkpoint.small_files or {}).items())
        self._runtime_directory = Path()
        self._epoch = 0
        self.model_digest = ""  # of the checkpoint and the weight format, once the target has loaded
        self.is_started = False  # whether all workers have been ready at the same time

        load_target = LoadTarget(plan.target, plan.settings.max_draft_tokens, self._small_files)
        self.target = self._create_monitor("target", plan.target_placement, load_target)
        self.draft: WorkerMonitor | None = None
        if plan.draft_placement:
            proposer_config = ProposerConfig(plan.settings.lookup_match, plan.settings.lookup_tokens)
            target_tokenizer = CheckpointReference(plan.target.name, plan.target.path) if plan.draft_tokenizer else None
            load_draft = LoadDraft(plan.draft, proposer_config, plan.drafts_ahead, target_tokenizer)
            self.draft = self._create_monitor("draft", plan.draft_placement, load_draft)
        self._monitors = [self.target, self.draft] if self.draft else [self.target]

    async def run(self) -> None:
        """Run the workers until cancelled. Raise an Error if the start fails, or if the target cannot be restarted."""
        with create_runtime_directory() as directory:
            self._runtime_directory = Path(directory)
            tasks = [asyncio.create_task(monitor.run(self._runtime_directory)) for monitor in self._monitors]
            try:
                await asyncio.gather(*tasks)
            finally:
                self.is_started = False
                await cancel_and_wait(*tasks)

    def get_status(self) -> dict[str, Any]:
        """Return the `workers` field of the status report."""
        return {"target": _get_worker_status(self.target), "draft": _get_worker_status(self.draft)}

    def _create_monitor(self, role: str, placement: Placement, initial_message: Message) -> WorkerMonitor:
        return WorkerMonitor(role, placement, initial_message, self._handle_message, self._handle_failure)

    def _handle_message(self, monitor: WorkerMonitor, message: Message) -> None:
        match message:
            case StepOutput():
                if message.draft_overdue:
                    self._ping_draft()
                self._on_event(message)
            case SequenceAborted():
                self._on_event(message)
            case Ping():
                monitor.set_awaiting_response(False)
            case LoadProgress():
                self._on_progress(monitor.role, message.stage, message.fraction)
            case WorkerReady():
                if monitor is self.target:
                    self._update_model_digest(message.weights_digest)
                self._handle_worker_ready(monitor)

    def _ping_draft(self) -> None:
        """Put the draft process under the watchdog until it has returned a Ping."""
        if self.draft and self.draft.is_ready and not self.draft.is_awaiting_response:
            self.draft.set_awaiting_response(True)
            self.draft.send_message(Ping())

    def _update_model_digest(self, weights_digest: str) -> None:
        if have_weights_changed(self._plan.checkpoint, self._plan.file_stamps["target"]):
            raise CheckpointChangedError
        small_file_digests = [(name, xxhash.xxh3_64_hexdigest(content)) for name, content in self._small_files]
        target = self._plan.target
        # Each backend rounds differently. Stored fingerprints of the other backends were computed without this part.
        backend = [target.backend] if target.backend == "cuda" else []
        self.model_digest = compute_digest(weights_digest, small_file_digests, *target.number_formats, *backend)

    def _handle_worker_ready(self, ready_monitor: WorkerMonitor) -> None:
        self._on_progress(ready_monitor.role, WORKER_READY, 1.0)
        if ready_monitor.restart_count:
            log.info("The new %s process is ready.", ready_monitor.role)
        if all(monitor.is_ready for monitor in self._monitors):
            if self.draft:
                self._connect_workers(self.draft)
            self.is_started = True
        self._on_event(WorkerAvailable())

    def _connect_workers(self, draft: WorkerMonitor) -> None:
        """Start a new epoch, with a new socket between the target and `draft`."""
        self._get_draft_socket_path().unlink(missing_ok=True)
        self._epoch += 1
        address = DraftAddress(f"ipc://{self._get_draft_socket_path()}", self._epoch)
        draft.send_message(ConnectTarget(address))
        self.target.send_message(ConnectDraft(address))

    def _handle_failure(self, monitor: WorkerMonitor, error: Error) -> None:
        can_retry_start = self._retry_start and error.code != KERNEL_FAILURE
        if not (self.is_started or can_retry_start):
            raise error
        is_required = monitor is self.target or not self.is_started
        if is_required and monitor.failed_load_count >= MAX_FAILED_LOADS:
            raise WorkerError(f"{error} It will not be started again.")
        if monitor is self.target:
            self._on_event(TargetLost(error))
        elif self.target.is_ready:
            self.target.send_message(ConnectDraft(None))

    def _get_draft_socket_path(self) -> Path:
        return self._runtime_directory / f"drafts-{self._epoch}"


def _get_worker_status(monitor: WorkerMonitor | None) -> dict[str, Any]:
    if monitor is None:
        return {"pid": None, "state": WORKER_DOWN, "device": None, "cores": None, "restarts": 0}
    return {
        "pid": monitor.pid,
        "state": monitor.state,
        "device": monitor.placement.device,
        "cores": format_core_ranges(monitor.placement.cores),
        "restarts": monitor.restart_count,
    }
